//! Whether Pacemaker should prefer this unit for the VIP.

use std::{
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use super::{memory::Memory, source, tenancy};
use crate::{
    api::control::{self, Request},
    model::status::Status,
};

const POLL: Duration = Duration::from_millis(250);

/// Succeeds as soon as the unit serves all that was granted, and fails once `patience` has run out.
pub(crate) fn wait(state_dir: &Path, patience: Duration) -> Result<()> {
    let began = Instant::now();
    loop {
        // Neither of these passes with a restart of the agent.
        ensure!(!tenancy::is_dying(state_dir), "the unit is being removed");
        let lacks = Memory::load(state_dir).lacks;
        ensure!(lacks.is_empty(), "{}", lacks.join("; "));
        match check_agent(state_dir) {
            Err(_) if began.elapsed() < patience => thread::sleep(POLL),
            result => return result,
        }
    }
}

fn check_agent(state_dir: &Path) -> Result<()> {
    let status: Status = control::call(state_dir, &Request::Status)?;
    // A service that lists no backend fails on every unit alike.
    let granted =
        status.services.iter().filter(|it| it.source == source() && !it.backends.is_empty());
    let names: Vec<_> = granted.map(|service| service.name.clone()).collect();
    ensure!(!names.is_empty(), "the unit serves no relation");
    status.check_ready(&names)
}
