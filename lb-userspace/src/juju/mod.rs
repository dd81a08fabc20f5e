//! The charm. Only this module knows Juju; `docs/juju.md` describes what it does.
//!
//! Every hook does the same: read everything, decide in a pure function, and write what differs.

mod certificates;
mod hacluster;
mod handover;
mod legacy;
mod model;
mod open_ports;
mod options;
mod placement;
mod provider;
mod replication;
mod request;
mod response;
pub(crate) mod show_unit;
mod systemd;
mod tenancy;
#[cfg(test)]
mod tests;
mod tools;
mod translate;
mod unit_status;

use std::{env, path::PathBuf};

use anyhow::{Context as _, Result};
use handover::Handover;
use model::{CONSUMERS, Model, databag};
use options::Options;
use tenancy::Tenancy;

use crate::{
    config::{Name, NatSource},
    error,
    host::machine::Machine,
};

/// Where the charm's agent keeps its things.
pub(crate) struct Paths {
    pub state_dir: PathBuf,
    pub pin_dir: PathBuf,
    pub root: PathBuf,
}

fn source() -> Name {
    Name::fixed("juju")
}

/// Handles the hook that Juju is running. An error makes Juju discard our writes and try again.
pub(crate) fn hook(paths: &Paths) -> Result<()> {
    let path = env::var("JUJU_DISPATCH_PATH").map_err(|_| {
        error::with_help(
            "JUJU_DISPATCH_PATH is not set",
            "this command is for the charm's `dispatch` script",
        )
    })?;
    let name = path.rsplit('/').next().unwrap_or_default();
    let unit = env::var("JUJU_UNIT_NAME").context("JUJU_UNIT_NAME is not set")?;
    let just_started = match (tenancy::claim(&paths.state_dir, &unit)?, name) {
        (Tenancy::Theirs(other), _) => {
            return tools::set_status(
                false,
                "blocked",
                &format!("{other} already runs on this machine"),
            );
        }
        (_, "stop") => return systemd::stop(paths),
        (_, "remove") => {
            return systemd::remove(paths).map(|()| tenancy::give_up(&paths.state_dir));
        }
        (Tenancy::Dying, _) => return Ok(()),
        (_, "install" | "upgrade-charm") => systemd::install(paths).map(|()| true)?,
        (_, "start") => systemd::start().map(|()| true)?,
        _ => false,
    };

    let model = tools::read_model(unit, name.ends_with("-relation-broken"))?;
    if model.leader {
        // A consumer sends nothing before it has seen this.
        let version = databag([("version", response::VERSION.to_owned())]);
        model.relations(CONSUMERS).try_for_each(|relation| tools::publish(relation, &version))?;
    }
    match Options::read(&model.config) {
        Ok(options) => reconcile(&model, &options, paths, just_started),
        // What is being served and answered stays as it is.
        Err(error) => tools::set_status(model.leader, "blocked", &format!("{error:#}")),
    }
}

fn reconcile(model: &Model, options: &Options, paths: &Paths, just_started: bool) -> Result<()> {
    let (agent, sources) = Handover::open(&paths.state_dir, just_started)?;
    let machine = Machine::inspect()?;
    let certificate = certificates::store(model, &paths.state_dir)?;
    let decision = provider::decide(model, options, &machine, &sources, certificate.as_deref());
    let is_shared =
        decision.services.iter().any(|service| service.nat_source == NatSource::Frontend);
    let key = replication::key(model)?.filter(|_| is_shared);
    replication::store(key.as_deref(), &paths.state_dir)?;
    // Served before it is answered, so that no consumer learns of an address that does not work.
    agent.apply(decision.services.clone(), model.peers())?;
    if certificate.is_none() {
        certificates::forget(&paths.state_dir);
    }

    for relation in &model.relations {
        let wanted = match &*relation.endpoint {
            CONSUMERS if model.leader => decision.responses(relation),
            model::PEERS if model.leader => {
                let key = key.iter().map(|key| (replication::ENTRY.to_owned(), key.clone()));
                decision.for_peers().into_iter().chain(key).collect()
            }
            model::WEBSITE | model::LOADBALANCER => {
                legacy::announce(&relation.endpoint, model, options, &decision)
            }
            model::HA => hacluster::resources(model, options, &relation.own),
            model::CERTIFICATES => certificates::request(model),
            _ => continue,
        };
        tools::publish(relation, &wanted)?;
    }
    open_ports::adjust(options.open_ports, &decision.ports());
    let (state, message) = unit_status::describe(&decision, agent.status()?.as_ref());
    tools::set_status(model.leader, state, &message)
}
