//! The charm. Only this module knows Juju; `docs/juju.md` describes what it does.
//!
//! Every hook does the same: read everything, decide in a pure function, and write what differs.

mod actions;
mod answer;
mod certificates;
mod claims;
mod cos;
mod decision;
mod facts;
mod fleet;
mod hacluster;
mod handover;
mod host;
mod ledger;
mod legacy;
mod memory;
mod model;
mod nginx;
mod open_ports;
mod options;
mod placement;
mod provider;
pub(crate) mod readiness;
mod reading;
mod reconcile;
mod replication;
mod request;
mod response;
pub(crate) mod show_unit;
mod sightings;
mod systemd;
mod tenancy;
#[cfg(test)]
mod tests;
mod tools;
mod translate;
mod unit_status;

use std::{env, path::PathBuf};

use anyhow::{Context as _, Result};
use reconcile::Unit;
use serde::{Deserialize, Serialize};
use tenancy::Tenancy;

use crate::{config::Name, error};

/// Where the charm's agent keeps its things.
pub(crate) struct Paths {
    pub state_dir: PathBuf,
    pub pin_dir: PathBuf,
    pub root: PathBuf,
}

/// The version of what the charm stores, and of what its units tell each other.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
struct Version(u32);

impl Default for Version {
    fn default() -> Self {
        Self(1)
    }
}

fn source() -> Name {
    Name::fixed("juju")
}

/// Handles the hook or action that Juju is running. An error makes Juju discard our writes and try again.
pub(crate) fn hook(paths: &Paths) -> Result<()> {
    let path = env::var("JUJU_DISPATCH_PATH").map_err(|_| {
        error::with_help(
            "JUJU_DISPATCH_PATH is not set",
            "this command is for the charm's `dispatch` script",
        )
    })?;
    let unit = env::var("JUJU_UNIT_NAME").context("JUJU_UNIT_NAME is not set")?;
    let tenancy = tenancy::claim(&paths.state_dir, &unit)?;
    if let Some(action) = path.strip_prefix("actions/") {
        return actions::run(action, paths, unit, &tenancy);
    }
    let name = path.rsplit('/').next().unwrap_or_default();
    match (tenancy, name) {
        (Tenancy::Theirs(other), _) => {
            return tools::set_status(false, "blocked", &tenancy::conflict(&other));
        }
        (_, "stop") => return systemd::stop(paths),
        (_, "remove") => {
            return systemd::remove(paths).map(|()| tenancy::give_up(&paths.state_dir));
        }
        (Tenancy::Dying, _) => return Ok(()),
        (_, "install" | "upgrade-charm") => systemd::install(paths)?,
        (_, "start") => systemd::start(),
        _ => {}
    }
    let unit = Unit::read(paths, unit, name.ends_with("-relation-broken"))?;
    unit.map_or(Ok(()), |unit| unit.reconcile(paths))
}
