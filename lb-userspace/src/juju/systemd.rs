//! The agent's service, and the files that the charm puts on the machine.

use std::{fmt::Write as _, fs, io::ErrorKind, path::absolute};

use anyhow::{Context as _, Result};

use super::{
    Paths, certificates,
    cos::METRICS,
    memory::Memory,
    model::{COS_AGENT, Model},
    replication, source, tools,
};
use crate::{
    datapath,
    host::machine::Machine,
    store::{StateDir, replace_file},
};

const SERVICE: &str = "apilb.service";
const UNIT_FILE: &str = "etc/systemd/system/apilb.service";
/// The package's unit. The charm changes only its command lines.
const UNIT: &str = include_str!("../../../deploy/apilb.service");
/// A copy, since Juju replaces the charm's directory during an upgrade.
const BINARY: &str = "usr/local/bin/apilb";
/// It stays when the unit is removed, since Pacemaker fences a node on which a resource fails to stop.
const RESOURCE_AGENT: &str = "usr/lib/ocf/resource.d/apilb/readiness";

pub(super) fn systemctl(arguments: &[&str]) -> Result<()> {
    tools::run("systemctl", arguments, &[]).map(drop)
}

/// An agent that cannot start must not fail the hook. The unit's status gets its error.
fn launch(verb: &str) {
    if let Err(error) = systemctl(&[verb, SERVICE]) {
        log::warn!("{error:#}");
    }
}

/// Installs this binary and starts it. An agent that ran before leaves its datapath to the new one.
pub(super) fn install(paths: &Paths) -> Result<()> {
    let binary = fs::read("/proc/self/exe").context("cannot read the running binary")?;
    replace_file(&paths.root.join(BINARY), &binary, 0o755)?;
    let script = include_bytes!("../../../deploy/charm/readiness");
    replace_file(&paths.root.join(RESOURCE_AGENT), script, 0o755)?;
    write_unit(paths, has_metrics(paths))?;
    systemctl(&["enable", SERVICE])?;
    launch("restart");
    Ok(())
}

fn has_metrics(paths: &Paths) -> bool {
    fs::read_to_string(paths.root.join(UNIT_FILE)).is_ok_and(|unit| unit.contains(" --metrics "))
}

fn write_unit(paths: &Paths, with_metrics: bool) -> Result<()> {
    let (binary, state_dir) = (absolute(paths.root.join(BINARY))?, absolute(&paths.state_dir)?);
    let mut unit = String::new();
    for line in UNIT.lines().filter(|line| !line.starts_with("ExecReload=")) {
        if !line.starts_with("ExecStart=") {
            writeln!(unit, "{line}")?;
            continue;
        }
        writeln!(
            unit,
            r#"ExecStart="{}" run --state-dir "{}" --pin-dir "{}"{}"#,
            binary.display(),
            state_dir.display(),
            absolute(&paths.pin_dir)?.display(),
            if with_metrics { format!(" --metrics {METRICS}") } else { String::new() },
        )?;
    }
    replace_file(&paths.root.join(UNIT_FILE), unit.as_bytes(), 0o644)?;
    systemctl(&["daemon-reload"])
}

/// Has the agent serve its metrics while `cos-agent` is related. Returns why it cannot.
pub(super) fn serve_metrics(
    paths: &Paths,
    model: &Model,
    machine: &Machine,
) -> Result<Option<String>> {
    let is_wanted = model.relations(COS_AGENT).next().is_some();
    if is_wanted == has_metrics(paths) || !paths.root.join(UNIT_FILE).exists() {
        return Ok(None);
    }
    if let Some(user) = machine.user_of(METRICS, true).filter(|_| is_wanted) {
        return Ok(Some(format!("no metrics, since {METRICS} is used by {user}")));
    }
    write_unit(paths, is_wanted)?;
    launch("restart");
    Ok(None)
}

pub(super) fn start() {
    launch("start");
}

/// The datapath goes on forwarding until [`remove`].
pub(super) fn stop(paths: &Paths) -> Result<()> {
    // A unit whose install hook failed can be removed too.
    if paths.root.join(UNIT_FILE).exists() {
        systemctl(&["disable", "--now", SERVICE])
    } else {
        Ok(())
    }
}

pub(super) fn remove(paths: &Paths) -> Result<()> {
    stop(paths)?;
    let state_dir = StateDir::lock(&paths.state_dir)?;
    // Where no agent could ever start there is nothing to detach, and no privilege to do it.
    if paths.pin_dir.exists() {
        datapath::check_privilege()?;
        datapath::detach(&paths.pin_dir, &paths.state_dir)?;
    }
    Memory::forget(&paths.state_dir);
    let (mut applied, _) = state_dir.load()?;
    applied.replace(&source(), Vec::new(), Vec::new())?;
    state_dir.save(&applied)?;
    certificates::forget(&paths.state_dir);
    replication::store(None, &paths.state_dir)?;
    for path in [UNIT_FILE, BINARY].map(|file| paths.root.join(file)) {
        match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            result => result.with_context(|| format!("cannot remove {}", path.display()))?,
        }
    }
    systemctl(&["daemon-reload"])
}
