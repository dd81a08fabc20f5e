//! Which tests the guest runs.

use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use serde_json::Value;

use crate::shell::{Run as _, cargo, command};

/// Runs first. If the kernel refuses a program, every other test would only repeat the log.
const VERIFIER: &str = "verifier::";

/// Each test binary, and what runs of it without a filter: the tests that start with one of these.
const CORE: [(&str, &[&str]); 3] = [
    ("guest", &[""]),
    ("packets", &[""]),
    ("scenarios", &["forwarding::backends_on_the_same_link"]),
];

/// One run of a test binary.
pub struct Batch {
    pub binary: PathBuf,
    /// Never empty.
    pub tests: Vec<String>,
    /// Whether its failure ends the run.
    pub is_vital: bool,
}

/// Builds the tests, and picks at least one.
pub fn choose(filter: Option<&str>) -> Result<Vec<Batch>> {
    let messages =
        cargo("build --locked --workspace --all-targets --message-format json-render-diagnostics")
            .read()?;
    let artifacts: Vec<Value> = messages.lines().flat_map(serde_json::from_str).collect();
    let mut batches = Vec::new();
    for (name, core) in CORE {
        let binary = artifacts
            .iter()
            .filter(|artifact| artifact["target"]["name"] == name)
            .find_map(|artifact| artifact["executable"].as_str())
            .with_context(|| format!("cargo built no test binary `{name}`"))?;
        let list = command(binary).args(["--list", "--format", "terse"]).read()?;
        let all: Vec<_> = list.lines().filter_map(|line| line.strip_suffix(": test")).collect();
        let chosen = match filter {
            Some(filter) => all.into_iter().filter(|test| test.contains(filter)).collect(),
            None => core_of(&all, core)?,
        };
        let (first, rest): (Vec<_>, _) =
            chosen.into_iter().map(str::to_owned).partition(|test| test.starts_with(VERIFIER));
        for (tests, is_vital) in [(first, true), (rest, false)] {
            if !tests.is_empty() {
                batches.push(Batch { binary: binary.into(), tests, is_vital });
            }
        }
    }
    ensure!(!batches.is_empty(), "no test has {:?} in its name", filter.unwrap_or_default());
    Ok(batches)
}

fn core_of<'a>(all: &[&'a str], core: &[&str]) -> Result<Vec<&'a str>> {
    for start in core {
        let exists = all.iter().any(|test| test.starts_with(start));
        ensure!(exists, "{} names the test `{start}`, which is gone", file!());
    }
    Ok(all
        .iter()
        .copied()
        .filter(|test| core.iter().any(|start| test.starts_with(start)))
        .collect())
}
