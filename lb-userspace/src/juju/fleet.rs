//! What each unit reports to the others, and what follows from all reports together.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{
    Version,
    host::{Endpoint, Host},
    model::{Databag, Model, PEERS},
};

/// Its key in a unit's databag of the peer relation.
pub(super) const ENTRY: &str = "report";

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Report {
    pub version: Version,
    pub state: UnitState,
    /// The addresses that are now this unit's alone.
    pub own: BTreeSet<Host>,
    /// What is in its datapath, and what it cannot put there. Of the rest it has not heard yet.
    pub serves: BTreeSet<Endpoint>,
    pub lacks: BTreeSet<Endpoint>,
    /// The shared addresses that its machine has, and the names that lead to it.
    pub holds: BTreeSet<Host>,
    /// Whether its hacluster has said `clustered`.
    pub clustered: bool,
    /// What it had asked for by then, and so what that word is about.
    pub vouches: BTreeSet<Host>,
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum UnitState {
    /// It serves all that was granted.
    Serving,
    /// The old charm's nginx still serves in its place.
    Nginx,
    #[default]
    #[serde(other)]
    Lacking,
}

impl Report {
    /// The one that this unit made in an earlier hook.
    pub(super) fn previous(model: &Model) -> Option<Self> {
        model.relations(PEERS).find_map(|relation| Self::read(&relation.own))
    }

    fn read(databag: &Databag) -> Option<Self> {
        serde_json::from_str(databag.get(ENTRY)?).ok()
    }

    /// `None` if the unit has yet to say.
    pub(super) fn serves(&self, host: &Host, ports: &[u16]) -> Option<bool> {
        let endpoints = || ports.iter().map(|&port| (host.clone(), port));
        if endpoints().any(|endpoint| self.lacks.contains(&endpoint)) {
            return Some(false);
        }
        endpoints().all(|endpoint| self.serves.contains(&endpoint)).then_some(true)
    }
}

/// A unit that runs another charm, or none yet, has no report.
struct Peer {
    /// Whether it has joined the peer relation, and its machine is not silent.
    is_there: bool,
    report: Option<Report>,
}

/// The application's units that are not being removed.
pub(super) struct Fleet {
    /// This unit's.
    pub report: Report,
    peers: BTreeMap<String, Peer>,
    /// Whether `peers` has those too that have not joined the peer relation.
    is_whole: bool,
}

impl Fleet {
    pub(super) fn new(model: &Model, silent: &BTreeSet<String>, report: Report) -> Self {
        let others = model.living.iter().flatten().filter(|unit| **unit != model.unit);
        let mut peers: BTreeMap<_, _> =
            others.map(|unit| (unit.clone(), Peer { is_there: false, report: None })).collect();
        for (unit, databag) in model.relations(PEERS).flat_map(|relation| &relation.units) {
            // Juju 4 goes on listing a unit that was removed.
            if model.living.as_ref().is_none_or(|living| living.contains(unit)) {
                let mut report = Report::read(databag).or_else(|| peers.remove(unit)?.report);
                let is_there = !silent.contains(unit);
                if let Some(report) = report.as_mut().filter(|_| !is_there) {
                    report.holds.clear();
                }
                peers.insert(unit.clone(), Peer { is_there, report });
            }
        }
        Self { report, peers, is_whole: model.living.is_some() }
    }

    fn reports(&self) -> impl Iterator<Item = Option<&Report>> {
        self.peers.values().map(|peer| peer.report.as_ref()).chain([Some(&self.report)])
    }

    pub(super) fn any(&self, test: impl Fn(&Report) -> bool) -> bool {
        self.reports().flatten().any(test)
    }

    /// Whether every unit is known, has reported, and passes the test.
    pub(super) fn all(&self, test: impl Fn(&Report) -> bool) -> bool {
        self.is_whole && self.reports().all(|report| report.is_some_and(&test))
    }

    /// The other units that have not reported, or fail the test.
    pub(super) fn failing(&self, test: impl Fn(&Report) -> bool) -> Vec<&str> {
        let failing =
            self.peers.iter().filter(|(_, peer)| !peer.report.as_ref().is_some_and(&test));
        failing.map(|(unit, _)| &**unit).collect()
    }

    pub(super) fn has(&self, unit: &str) -> bool {
        self.peers.contains_key(unit)
    }

    /// The other unit whose own address this is.
    pub(super) fn owner(&self, host: &Host) -> Option<(&str, &Report)> {
        self.peers.iter().find_map(|(unit, peer)| {
            Some((&**unit, peer.report.as_ref().filter(|report| report.own.contains(host))?))
        })
    }

    /// The other units that may get the clients of a shared address, and do not serve it.
    ///
    /// If a unit holds the address, only that one matters. Otherwise any may, but one that cannot
    /// serve has said so in its status, and Pacemaker avoids it.
    pub(super) fn behind(&self, host: &Host, ports: &[u16]) -> Vec<&str> {
        let is_held = self.any(|report| report.holds.contains(host));
        let is_behind = |peer: &Peer| match &peer.report {
            Some(report) if is_held => {
                report.holds.contains(host) && report.serves(host, ports) != Some(true)
            }
            Some(report) => report.serves(host, ports).is_none(),
            None => !is_held,
        };
        let behind = self.peers.iter().filter(|(_, peer)| peer.is_there && is_behind(peer));
        behind.map(|(unit, _)| &**unit).collect()
    }
}
