//! What the loop knows about direct return, from the peers and from the tests. [`crate::plan::direct`]
//! decides what to make of it.

mod tester;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

pub(super) use tester::{Findings, start as start_tester};

use crate::{
    model::direct::{Announcement, PathTest},
    plan::{Plan, direct::Knowledge},
};

pub(super) struct DirectState {
    known: Knowledge,
    /// Each peer's last announcement.
    announcements: BTreeMap<IpAddr, Announcement>,
}

impl DirectState {
    pub(super) fn new(adopted: Knowledge) -> Self {
        Self { known: adopted, announcements: BTreeMap::new() }
    }

    pub(super) fn knowledge(&self) -> &Knowledge {
        &self.known
    }

    /// Takes in a peer's announcement, or with `None`, that it runs a release which makes none.
    pub(super) fn record_announcement(&mut self, peer: IpAddr, announcement: Option<Announcement>) {
        self.withdraw(peer);
        self.known.heard.insert(peer, announcement.as_ref().map(|it| it.heard.clone()));
        let announcement = announcement.unwrap_or_default();
        self.known.entry_nodes.extend(&announcement.entry_nodes);
        self.known.offers.extend(&announcement.offers);
        self.announcements.insert(peer, announcement);
    }

    /// A withdrawn offer stays until its port is found closed, since connections may still use it.
    fn withdraw(&mut self, peer: IpAddr) {
        let Announcement { entry_nodes, offers, .. } =
            self.announcements.remove(&peer).unwrap_or_default();
        self.known.entry_nodes.retain(|address, _| !entry_nodes.contains_key(address));
        for handover in offers.into_keys() {
            self.known.offers.entry(handover).and_modify(|offer| offer.is_open = false);
        }
        self.known.heard.remove(&peer);
    }

    pub(super) fn record_findings(&mut self, Findings { tests, unused_ports }: Findings) {
        let known = &mut self.known;
        known.ports.retain(|number, port| port.is_open || !unused_ports.contains(number));
        for (&(handover, _), test) in &tests {
            if let &PathTest::Passed { mtu } = test {
                known.mtus.insert(handover, mtu);
            }
        }
        known.tests.extend(tests);
        known.offers.retain(|&handover, offer| {
            offer.is_open || known.tests.get(&(handover, offer.port)) != Some(&PathTest::Closed)
        });
    }

    /// Keeps a new plan's ports, and forgets what it has no use for. Returns whether that outdates it.
    pub(super) fn follow(&mut self, plan: &Plan) -> bool {
        self.known.ports.clone_from(&plan.direct.ports);
        let before = (self.announcements.len(), self.known.entry_nodes.len());
        let gone = self.announcements.keys().filter(|peer| !plan.peers.contains_key(peer));
        for peer in gone.copied().collect::<Vec<_>>() {
            self.withdraw(peer);
        }
        let (known, announcements) = (&mut self.known, &self.announcements);
        // An entry node that was adopted may be any peer's, until all have spoken.
        if plan.peers.keys().all(|peer| announcements.contains_key(peer)) {
            known.entry_nodes.retain(|address, _| {
                announcements.values().any(|it| it.entry_nodes.contains_key(address))
            });
        }
        let routed: BTreeSet<_> = plan.direct.routes.values().map(|route| route.handover).collect();
        known.offers.retain(|handover, _| {
            routed.contains(handover)
                || announcements.values().any(|it| it.offers.contains_key(handover))
        });
        known.tests.retain(|(handover, port), _| {
            known.offers.get(handover).is_some_and(|it| it.port == *port)
        });
        known.mtus.retain(|handover, _| known.offers.contains_key(handover));
        before != (announcements.len(), known.entry_nodes.len())
    }
}
