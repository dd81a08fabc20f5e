//! Commands that put the datapath in the kernel, and take it out.

use std::path::Path;

use anyhow::Result;

use super::{Run, output::print};
use crate::{
    agent,
    config::Config,
    datapath::{self, Refusal},
    error,
    store::{StateDir, start_error},
};

pub(super) fn run(
    Run { config: path, frontend, backend, pins, cgroup, metrics, detach_on_stop, .. }: Run,
    state_dir: &Path,
) -> Result<()> {
    let config = match &path {
        Some(path) => Config::load(path)?,
        None if frontend.is_empty() => Config::default(),
        None => Config::single(frontend, backend)?,
    };
    let reloadable = path.filter(|path| path != Path::new("-"));
    agent::run(
        config,
        agent::Options {
            config_path: reloadable,
            state_dir,
            pin_dir: &pins.pin_dir,
            cgroup: cgroup.as_deref(),
            default_metrics: metrics,
            detach_on_stop,
        },
    )
    .map_err(|error| with_verifier_log(error, state_dir))
    .inspect_err(|error| start_error::write(state_dir, error))
}

/// Saves the log of a program that the kernel refused, and has the error name the file.
fn with_verifier_log(error: anyhow::Error, state_dir: &Path) -> anyhow::Error {
    let Some(refusal) = error.downcast_ref::<Refusal>() else { return error };
    let file = start_error::write_verifier_log(state_dir, refusal.log());
    let log = file.map(|file| format!("; the verifier's log is in {}", file.display()));
    let needs = datapath::KERNEL_NEEDS;
    error::with_help(error, format!("apilb needs {needs}{}", log.unwrap_or_default()))
}

pub(super) fn detach(state_dir: &Path, pin_dir: &Path) -> Result<()> {
    let _no_agent = keep_agent_out(state_dir)?;
    if datapath::detach(pin_dir, state_dir)? {
        print("detached")
    } else {
        print(format!("nothing to detach in {}", pin_dir.display()))
    }
}

pub(super) fn downgrade(state_dir: &Path, pin_dir: &Path, layout: u32) -> Result<()> {
    let _no_agent = keep_agent_out(state_dir)?;
    if datapath::change_layout(pin_dir, state_dir, layout)? {
        print(format!("the pins now have layout version {layout}; start the older apilb"))
    } else {
        print(format!("nothing to do: {} has no pins of another layout", pin_dir.display()))
    }
}

/// Locks the state directory if there is one, for a command that changes the pins.
fn keep_agent_out(state_dir: &Path) -> Result<Option<StateDir>> {
    datapath::check_privilege()?;
    state_dir.exists().then(|| StateDir::lock(state_dir)).transpose()
}
