//! Commands that put the datapath in the kernel, and take it out.

use std::path::Path;

use anyhow::Result;

use super::{Run, output::print};
use crate::{agent, config::Config, datapath};

pub fn run(
    Run { config: path, frontend, backend, pins, cgroup, metrics, .. }: Run,
    state_dir: &Path,
) -> Result<()> {
    let config = match &path {
        Some(path) => Config::load(path)?,
        None if frontend.is_empty() => Config::default(),
        None => Config::single(frontend, backend)?,
    };
    let reloadable = path.filter(|path| path != Path::new("-"));
    super::block_on(agent::run(
        config,
        reloadable,
        state_dir,
        &pins.pin_dir,
        cgroup.as_deref(),
        metrics,
    ))
}

pub fn detach(state_dir: &Path, pin_dir: &Path) -> Result<()> {
    if datapath::detach(pin_dir, state_dir)? {
        print("detached")
    } else {
        print(format!("nothing to detach in {}", pin_dir.display()))
    }
}
