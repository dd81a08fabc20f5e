//! The agent's service. Only the install, upgrade, start, stop and remove hooks come here.

use std::{fs, io::ErrorKind, path::absolute};

use anyhow::{Context as _, Result};

use super::{Paths, certificates, replication, source, tools};
use crate::{
    datapath,
    store::{StateDir, replace_file},
};

const SERVICE: &str = "apilb.service";
const UNIT_FILE: &str = "etc/systemd/system/apilb.service";
/// A copy, since Juju replaces the charm's directory during an upgrade.
const BINARY: &str = "usr/local/bin/apilb";

fn systemctl(arguments: &[&str]) -> Result<()> {
    tools::run("systemctl", arguments, &[]).map(drop)
}

/// Installs this binary and starts it. An agent that ran before leaves its datapath to the new one.
pub(super) fn install(paths: &Paths) -> Result<()> {
    let binary = absolute(paths.root.join(BINARY))?;
    replace_file(
        &binary,
        &fs::read("/proc/self/exe").context("cannot read the running binary")?,
        0o755,
    )?;
    let unit = format!(
        r#"[Unit]
Description=apilb, the load balancer for Kubernetes apiservers
Wants=network-online.target
After=network-online.target
StartLimitIntervalSec=0

[Service]
# systemd does not mount it in a container.
ExecStartPre=/bin/sh -c "mountpoint -q /sys/fs/bpf || mount -t bpf bpf /sys/fs/bpf"
ExecStart="{}" run --state-dir "{}" --pin-dir "{}"
Restart=always
RestartSec=1

[Install]
WantedBy=multi-user.target
"#,
        binary.display(),
        absolute(&paths.state_dir)?.display(),
        absolute(&paths.pin_dir)?.display(),
    );
    replace_file(&paths.root.join(UNIT_FILE), unit.as_bytes(), 0o644)?;
    systemctl(&["daemon-reload"])?;
    systemctl(&["enable", SERVICE])?;
    systemctl(&["restart", SERVICE])
}

pub(super) fn start() -> Result<()> {
    systemctl(&["start", SERVICE])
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
    datapath::check_privilege()?;
    let state_dir = StateDir::lock(&paths.state_dir)?;
    datapath::detach(&paths.pin_dir, &paths.state_dir)?;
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
