//! The commands of a guide, taken from the page itself.

use std::fs;

use testbed::kubeadm::{FILES, Node};

/// The machine's kernel is not one that kubeadm knows, and it may have one core.
const PREFLIGHT: &str = "--ignore-preflight-errors=SystemVerification,NumCPU";

pub(crate) struct Page(pub &'static str);

impl Page {
    /// The lines of the first block of code in this language.
    pub(crate) fn block(&self, language: &str) -> Vec<&'static str> {
        let lines = self.0.lines().map(|line| line.strip_prefix("   ").unwrap_or(line));
        let block = lines.skip_while(|line| *line != format!("```{language}")).skip(1);
        block.take_while(|line| *line != "```").collect()
    }

    /// The first command that starts so: a line of a block, or code in the text.
    #[track_caller]
    pub(crate) fn command(&self, start: &str) -> &'static str {
        let mut code = self.0.split('`').flat_map(str::lines).map(str::trim);
        code.find(|code| code.starts_with(start))
            .unwrap_or_else(|| panic!("the guide has no `{start}`"))
    }

    /// The rest of the page, from this heading on.
    #[track_caller]
    pub(crate) fn from(&self, heading: &str) -> Self {
        Self(self.0.split_once(&format!("# {heading}\n")).expect("the guide lacks the heading").1)
    }

    /// Runs `kubeadm init` with the page's config and `more`. Returns the commands that join a
    /// control-plane node and a worker.
    pub(crate) fn init(&self, first: &Node, more: &str) -> [String; 2] {
        let version = first.sh("kubeadm version --output short");
        let rest = fs::read_to_string(format!("{FILES}/kubeadm.yaml")).unwrap();
        let start = self.block("yaml").join("\n");
        first.write(
            "/root/kubeadm.yaml",
            &format!("{start}{more}kubernetesVersion: {version}{rest}"),
        );
        let advice = first.sh(&format!("cd; {} {PREFLIGHT}", self.command("sudo kubeadm init")));
        let advice = advice.replace("\\\n", "");
        let joins = advice.lines().filter(|line| line.contains("kubeadm join"));
        let joins: Vec<_> = joins.map(|join| format!("{join} {PREFLIGHT}")).collect();
        joins.try_into().unwrap_or_else(|_| panic!("kubeadm says:\n{advice}"))
    }
}
