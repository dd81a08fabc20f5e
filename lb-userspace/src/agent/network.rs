//! The loop's view of the host's network.

use std::{net::IpAddr, sync::Arc};

use anyhow::Result;

use super::{
    event::{Event, Events},
    services::Resolved,
    view::Failure,
};
use crate::{
    datapath::Installed,
    host::{Host, Watcher},
    plan::Attached,
};

pub(super) struct Network {
    watcher: Watcher,
    /// Empty until the first reading.
    host: Arc<Host>,
    failure: Failure,
}

impl Network {
    pub(super) fn start(events: Events) -> Result<Self> {
        let watcher = Watcher::start(move |host| events.send(Event::Host(host)))?;
        Ok(Self { watcher, host: Arc::default(), failure: Failure::default() })
    }

    /// Takes in a reading. Says whether the way to a client may have changed.
    pub(super) fn record(&mut self, reading: Result<Arc<Host>>, attached: &Attached) -> bool {
        let Some(host) = self.failure.record(reading) else { return false };
        let before = std::mem::replace(&mut self.host, host);
        attached
            .uplinks
            .union(&attached.transit)
            .any(|index| before.hop_changes.get(index) != self.host.hop_changes.get(index))
    }

    pub(super) fn host(&self) -> &Arc<Host> {
        &self.host
    }

    pub(super) fn failure(&self) -> &Failure {
        &self.failure
    }

    /// Asks for the routes that plans for `states` need.
    pub(super) fn track<'a>(
        &self,
        states: impl Iterator<Item = &'a Resolved>,
        installed: &Installed,
    ) {
        let of_states = states.flat_map(|state| state.addresses.iter().copied());
        self.watcher.track_routes(of_states.chain(addresses(installed)).collect());
    }

    /// Whether the host has been read, with every route that a plan for `state` needs.
    pub(super) fn has_routes_for(&self, state: &Resolved, installed: &Installed) -> bool {
        let mut needed = state.addresses.iter().copied().chain(addresses(installed));
        !self.host.links.is_empty() && needed.all(|address| self.host.routes.contains_key(&address))
    }

    /// See [`Watcher::refresh`].
    pub(super) fn refresh(&self) -> u64 {
        self.watcher.refresh()
    }
}

/// A removed backend needs its route for as long as it has connections.
fn addresses(installed: &Installed) -> impl Iterator<Item = IpAddr> {
    installed.keys().map(|key| key.address.ip())
}
