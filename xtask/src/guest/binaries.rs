//! Builds the test suites and the programs that they start.

use std::{fs, path::Path};

use anyhow::{Context as _, Result};
use serde_json::Value;

use crate::{arch::Arch, cross, deb, package, shell::Run as _};

pub(super) const SUITES: [&str; 3] = ["guest", "packets", "scenarios"];

/// A cross build may compile `std` with the tests' profile. Unoptimised and emulated, one packet
/// test would then take so long that the guest seems hung.
const OPTIMISED: &str = "--config profile.dev.opt-level=1 --config profile.dev.debug=false";

/// Puts the suites, `lab` and `apilb` into `directory`, safe from the next build.
pub(super) fn build(arch: Arch, directory: &Path) -> Result<()> {
    if arch.is_host() {
        // The same targets as `cargo xtask test`, so that the two share one build.
        return link(arch, "--workspace --all-targets", &["apilb", "lab"], directory);
    }
    let targets = format!("--package testbed --bin lab --test {}", SUITES.join(" --test "));
    link(arch, &format!("{targets} {OPTIMISED}"), &["lab"], directory)?;
    take_from_deb(arch, directory)
}

/// Builds what cargo's `options` select, and links the suites and `programs` into `directory`.
fn link(arch: Arch, options: &str, programs: &[&str], directory: &Path) -> Result<()> {
    let line = format!("build --locked {options} --message-format json-render-diagnostics");
    let messages = cross::cargo(arch, &line)?.read()?;
    let artifacts: Vec<Value> = messages.lines().flat_map(serde_json::from_str).collect();
    for name in programs.iter().copied().chain(SUITES) {
        let built = artifacts
            .iter()
            .filter(|artifact| artifact["target"]["name"] == name)
            .filter(|artifact| artifact["profile"]["test"] == SUITES.contains(&name))
            .find_map(|artifact| artifact["executable"].as_str())
            .with_context(|| format!("cargo built no binary `{name}`"))?;
        fs::hard_link(built, directory.join(name))?;
    }
    Ok(())
}

/// Only a guest can try another architecture's package, so it gets the `apilb` that users install.
fn take_from_deb(arch: Arch, directory: &Path) -> Result<()> {
    let binary = package::build_binary(&package::Base::fetch(arch)?)?;
    let [_, deb] = package::build(&binary, &directory.join("package"))?;
    let root = directory.join("unpacked");
    deb::extract(&deb, &root)?;
    Ok(fs::rename(root.join("usr/bin/apilb"), directory.join("apilb"))?)
}
