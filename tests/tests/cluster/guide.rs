//! `docs/kubeadm.md`, with its commands and its config taken from the page itself.

use std::fs;

use testbed::kubeadm::{FILES, Node, Nodes};

use crate::{CONNECTION_LOG, CONTROL_PLANE, Cluster, RELEASED, SAMPLES, STATIC_POD, audit};

const PAGE: &str = include_str!("../../../docs/kubeadm.md");
/// The machine's kernel is not one that kubeadm knows, and it may have one core.
const PREFLIGHT: &str = "--ignore-preflight-errors=SystemVerification,NumCPU";

/// The lines of the page's first block of code in this language.
fn block(language: &str) -> Vec<&'static str> {
    let lines = PAGE.lines().map(|line| line.strip_prefix("   ").unwrap_or(line));
    let block = lines.skip_while(|line| *line != format!("```{language}")).skip(1);
    block.take_while(|line| *line != "```").collect()
}

/// The command in the page's text that starts so.
pub(crate) fn inline(start: &str) -> &'static str {
    let found = PAGE.split('`').find(|code| code.starts_with(start));
    found.unwrap_or_else(|| panic!("the guide has no `{start}`"))
}

/// Installs the `.deb` from `/supplies/current` or `/supplies/released`.
pub(crate) fn install(node: &Node, version: &str) {
    node.sh(&format!("apt-get install --yes /supplies/{version}/apilb_*.deb"));
}

pub(crate) fn follow(nodes: Nodes) -> Cluster {
    let (once, each): (Vec<_>, Vec<_>) =
        block("sh").into_iter().partition(|line| line.ends_with("# once"));
    let first = &nodes.all[0];
    let key = first.sh(&format!("cd; {}\ncat peer.key", once.join("\n")));
    for (index, node) in nodes.all[..CONTROL_PLANE].iter().enumerate() {
        install(node, if index == RELEASED { "released" } else { "current" });
        assert_eq!(node.try_sh("systemctl is-active apilb").stdout, "inactive\n");
        node.write("/root/peer.key", &key);
        // The sample's timers are for nodes with cores of their own, and a stall would move the VIP.
        let timers = "s/fall 5/fall 30/; s/advert_int 0.1/advert_int 0.5/";
        node.sh(&format!("sed -i '{timers}' {SAMPLES}/keepalived/keepalived.conf"));
        // `auto` means tc on a veth, and one node stays with that.
        let setting = match index {
            STATIC_POD => format!("connection-log: {CONNECTION_LOG}"),
            _ => "datapath: xdp".into(),
        };
        node.sh(&format!("echo '{setting}' >> {SAMPLES}/keepalived/apilb.yaml"));
        node.sh(&format!("cd; {}", each.join("\n")));
        audit::write_policy(node);
    }

    let version = first.sh("kubeadm version --output short");
    let rest = fs::read_to_string(format!("{FILES}/kubeadm.yaml")).unwrap();
    let start = block("yaml").join("\n");
    let config = format!("{start}{}kubernetesVersion: {version}{rest}", audit::SETTINGS);
    first.write("/root/kubeadm.yaml", &config);
    let advice = first.sh(&format!("cd; {} {PREFLIGHT}", inline("sudo kubeadm init")));
    let advice = advice.replace("\\\n", "");
    let joins: Vec<_> = advice.lines().filter(|line| line.contains("kubeadm join")).collect();
    let [as_control_plane, as_worker] = joins[..] else { panic!("kubeadm says:\n{advice}") };
    for (index, node) in nodes.all.iter().enumerate().skip(1) {
        let join = if index < CONTROL_PLANE { as_control_plane } else { as_worker };
        node.sh(&format!("{join} {PREFLIGHT}"));
    }
    let cluster = Cluster { api: nodes.log_in(), nodes };
    cluster.await_whole();
    cluster
}

pub(crate) fn consult_doctor(cluster: &Cluster) {
    for (index, node) in cluster.control_plane().iter().enumerate() {
        let report = node.try_sh(inline("sudo apilb doctor"));
        assert_eq!(report.code, Some(0), "on {}: {report:#?}", node.name);
        let status = node.sh("apilb status");
        let uplink = if index == STATIC_POD { "eth0 (tc" } else { "eth0 (xdp" };
        assert!(status.contains(uplink), "on {}: {status}", node.name);
    }
}
