//! `cargo xtask test` on this machine's kernel: the lints, the unit tests, and the suites that need root.

use std::process::Command;

use anyhow::{Context as _, Result};
use serde_json::Value;

use crate::{
    ebpf, ebpf_dir, next_layout, package, python, released,
    shell::{Run as _, cargo, say, sudo, target_dir, workspace},
    toolchain, tools,
};

/// The package whose suites need root.
const TESTBED: &str = "testbed";
/// Its suites that only `--cluster`, `--kernel` and `--install` can run.
const SEPARATE_SUITES: [&str; 3] = ["cluster", "guest", "install"];

/// How many histories the verdicts' simulation plays. `--unit` plays only its default few.
const HISTORIES: &str = "10000";

/// Runs the lints and every test, or only the tests that match `filter`.
pub(crate) fn all(filter: Option<&str>) -> Result<()> {
    tools::install(
        &[tools::LAB, tools::KUBERNETES, tools::TESTS, tools::PARTNERS, tools::PACKAGING].concat(),
    )?;
    python::install()?;
    if filter.is_none() {
        lint()?;
    }
    next_layout::build()?;
    // Built apart, since only the testbed's tests need root, and they run both binaries.
    cargo("build --locked --workspace --all-targets").run()?;
    unit_tests(filter)?.env("APILB_HISTORIES", HISTORIES).run()?;
    package::build(&target_dir().join("debug/apilb"), &target_dir().join("debug/package"))?;
    released::build()?;
    // Scenarios spend much of their time waiting.
    let threads = std::thread::available_parallelism().map_or(1, usize::from) + 2;
    privileged(&suites(|package, suite| package == TESTBED && !SEPARATE_SUITES.contains(&suite))?)?
        .args(filter)
        .args(["--", &format!("--test-threads={threads}")])
        .run()
}

/// Runs the tests that need neither root nor any tool.
pub(crate) fn unit(filter: Option<&str>) -> Result<()> {
    unit_tests(filter)?.run()
}

fn unit_tests(filter: Option<&str>) -> Result<Command> {
    let suites = suites(|package, _| package != TESTBED)?;
    // Always the whole workspace: fewer packages would mean other features, and so another build.
    let mut test =
        cargo(&format!("test --locked --workspace --lib --bin xtask --bin lab {suites}"));
    test.args(filter);
    Ok(test)
}

/// A `cargo test` of the testbed's `suites`, which run as root.
pub(crate) fn privileged(suites: &str) -> Result<Command> {
    let mut test = cargo(&format!("test --locked --workspace {suites} --no-fail-fast"));
    if let Some(sudo) = sudo("to make network namespaces and load eBPF")? {
        test.arg("--config").arg(format!("target.'cfg(unix)'.runner={sudo:?}"));
    }
    Ok(test)
}

fn lint() -> Result<()> {
    toolchain::install_lints()?;
    say("checking the formatting and lints");
    cargo("fmt --all --check").run()?;
    cargo("clippy --locked --workspace --all-targets -- -D warnings").run()?;
    ebpf::cargo("clippy", workspace(), &ebpf_dir()).args(["--", "-D", "warnings"]).run()?;
    python::lint()
}

/// Cargo's flags for each integration test that is `wanted`, by its package's name and its own.
fn suites(wanted: impl Fn(&str, &str) -> bool) -> Result<String> {
    let metadata = cargo("metadata --no-deps --format-version 1").read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let mut flags = Vec::new();
    for package in metadata["packages"].as_array().context("cargo lists no packages")? {
        for target in package["targets"].as_array().into_iter().flatten() {
            let [owner, name] = [package, target].map(|it| it["name"].as_str().unwrap_or_default());
            if target["kind"][0] == "test" && wanted(owner, name) {
                flags.push(format!("--test {name}"));
            }
        }
    }
    Ok(flags.join(" "))
}
