//! The leader's record of the addresses that consumers were given. Every unit serves by it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{
    Version, hacluster,
    host::{Endpoint, Host},
    memory::Memory,
    model::Model,
};

/// Its key in the peers' application databag.
pub(super) const ENTRY: &str = "ledger";

#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(super) struct Ledger {
    version: Version,
    /// The current answers.
    pub answers: BTreeSet<Endpoint>,
    /// For each current answer that is a unit's own address, that unit.
    pub owners: BTreeMap<Host, String>,
    /// What hacluster floats and was ever answered, until the operator releases it.
    pub floated: BTreeSet<Host>,
    /// The same for `loadbalancer-ips`.
    pub external: BTreeSet<Host>,
    /// Pacemaker's names for what it floats, since another charm may have chosen them.
    pub resources: BTreeMap<Host, String>,
    /// Whether no leader has written one yet, so that this is a guess from what an earlier charm left.
    #[serde(skip)]
    pub is_guess: bool,
}

impl Ledger {
    pub(super) fn read(model: &Model, memory: &Memory) -> Self {
        let shared = model.leaders_entry(ENTRY).and_then(|text| serde_json::from_str(text).ok());
        shared.or_else(|| memory.ledger.clone()).unwrap_or_else(|| {
            let is_clustered = hacluster::is_clustered(model);
            let floated = hacluster::names(model).into_keys().filter(|_| is_clustered).collect();
            Self { floated, is_guess: true, ..Self::default() }
        })
    }

    /// The addresses and names in front of all units that consumers may use.
    pub(super) fn shared(&self) -> impl Iterator<Item = &Host> {
        self.floated.union(&self.external)
    }

    pub(super) fn is_shared(&self, host: &Host) -> bool {
        self.floated.contains(host) || self.external.contains(host)
    }

    /// Whether clients of a shared address may arrive at the units' own addresses.
    pub(super) fn leads_to_units(&self) -> bool {
        !self.external.is_empty() || self.floated.iter().any(|host| host.ip().is_none())
    }

    pub(super) fn release(&mut self, host: &Host) {
        self.floated.remove(host);
        self.external.remove(host);
    }
}
