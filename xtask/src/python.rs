//! The environment of the test peers that are written in Python.

use std::{fs, path::PathBuf};

use anyhow::Result;

use crate::{
    shell::{Run as _, command, say, tools_dir, workspace},
    tools,
};

const PEERS: &str = "tests/peers";

fn environment() -> PathBuf {
    tools_dir().join("python")
}

pub(crate) fn install() -> Result<()> {
    let requirements = workspace().join(PEERS).join("requirements.txt");
    let installed = environment().join("requirements.txt");
    if fs::read(&installed).ok() == Some(fs::read(&requirements)?) {
        return Ok(());
    }
    if !command("python3").args(["-c", "import ensurepip"]).output()?.status.success() {
        tools::apt(&["python3-venv"], &[])?;
    }
    say(format!("installing the charm's peers and ruff into {}", environment().display()));
    command("python3").args(["-m", "venv", "--clear"]).arg(environment()).run()?;
    let pip = ["install", "--quiet", "--disable-pip-version-check", "--requirement"];
    command(environment().join("bin/pip")).args(pip).arg(&requirements).run()?;
    fs::copy(requirements, installed)?;
    Ok(())
}

pub(crate) fn lint() -> Result<()> {
    let ruff = || command(environment().join("bin/ruff"));
    ruff().args(["format", "--check", "--no-cache", PEERS]).run()?;
    ruff().args(["check", "--no-cache", PEERS]).run()
}
