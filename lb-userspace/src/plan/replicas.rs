//! What to make of the connections that a peer reports.
//!
//! The node that has a frontend's address, the active one, is right about that frontend's
//! connections. From a standby it only takes what it lacks, so that a split brain heals with nothing
//! lost or mixed up.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use bytemuck::Zeroable as _;
use lb_common::{
    layout::ConntrackEntry,
    net::{Hop, Mac, Tuple},
    tcp::{Mode, SeqState, Side, StateFlags},
    time::{Instant, Ticks},
};

use super::{Plan, VipRole};
use crate::{host::Host, model::BackendKey};

/// What to do with an entry that has one of a reported connection's tuples.
#[derive(Debug, PartialEq)]
pub(crate) enum Merge {
    /// It is that connection, and stays as it is.
    Keep,
    /// It is that connection, which the peer now carries.
    Refresh,
    /// It is evicted for the replica.
    Replace,
    /// It is another connection, and wins.
    Reject,
}

impl Plan {
    pub(crate) fn vip_role(&self, frontend: SocketAddr) -> VipRole {
        self.frontends.get(&frontend).map_or(VipRole::None, |frontend| frontend.vip_role)
    }

    /// The frontends that have one of these roles.
    pub(crate) fn frontends_in(&self, roles: &[VipRole]) -> BTreeSet<SocketAddr> {
        let chosen =
            self.frontends.iter().filter(|(_, frontend)| roles.contains(&frontend.vip_role));
        chosen.map(|(&address, _)| address).collect()
    }

    /// Whether the connection is another node's to carry, and to end.
    pub(crate) fn is_standby_for(&self, entry: &ConntrackEntry) -> bool {
        entry.state.mode() == Mode::SnatToVip && self.vip_role(entry.frontend()) == VipRole::Standby
    }

    /// Whether the entry is a balanced connection that is established, and that this node carries.
    pub(crate) fn carries(&self, entry: &ConntrackEntry) -> bool {
        entry.state.is_established()
            && entry.state.mode() != Mode::PortReservation
            && !self.is_standby_for(entry)
    }

    /// Whether a peer's word counts for more than this entry.
    pub(crate) fn yields_to_peers(&self, entry: &ConntrackEntry) -> bool {
        self.is_standby_for(entry) || entry.state.contains(StateFlags::REPLICA)
    }

    /// The entry for a connection that a peer reports, and its backend, unless no frontend here takes it.
    pub(crate) fn replica(
        &self,
        host: &Host,
        tuples: [Tuple; 2],
        age: Duration,
        now: Instant,
    ) -> Option<(BackendKey, ConntrackEntry)> {
        let mut entry = ConntrackEntry {
            tuples,
            seq: [SeqState { last_seen: now, ..SeqState::zeroed() }; 2],
            opened: now.before(Ticks::milliseconds(age.as_millis().try_into().unwrap_or(u32::MAX))),
            ..ConntrackEntry::zeroed()
        };
        let frontend = self.frontends.get(&entry.frontend())?;
        let flags = Mode::SnatToVip.flags() | StateFlags::REPLICA;
        entry.state = match frontend.vip_role {
            VipRole::None => return None,
            VipRole::Standby => flags.into(),
            // This node may have seen it end, so it gets ten minutes to show a sign of life.
            VipRole::Active => (flags | StateFlags::RST_UNVERIFIED).into(),
        };
        entry.client_hop = self.likely_client_hop(host, entry.frontend().ip());
        Some((BackendKey { service: frontend.service, address: entry.backend_address() }, entry))
    }

    /// Judges `found`, which has a tuple of `replica`. `from_active` if the peer has the frontend's address.
    pub(crate) fn merge(
        &self,
        found: &ConntrackEntry,
        replica: &ConntrackEntry,
        from_active: bool,
    ) -> Merge {
        let is_same = found.tuples == replica.tuples;
        if is_same && (self.vip_role(replica.frontend()) == VipRole::Active || !from_active) {
            Merge::Keep
        } else if is_same && found.state.is_established() {
            Merge::Refresh
        } else if found.state.is_over() || (from_active && self.yields_to_peers(found)) {
            Merge::Replace
        } else {
            Merge::Reject
        }
    }

    /// Whether a full sync that `began` then, from the node that is active for `frontends`, left the entry out.
    pub(crate) fn was_left_out(
        &self,
        entry: &ConntrackEntry,
        frontends: &BTreeSet<SocketAddr>,
        began: Instant,
        now: Instant,
    ) -> bool {
        self.is_standby_for(entry)
            && frontends.contains(&entry.frontend())
            && now.since(entry.seq[Side::Client as usize].last_seen) > now.since(began)
    }

    /// A guess that the kernel's routes complete, and that the client's first segment puts right.
    fn likely_client_hop(&self, host: &Host, frontend: IpAddr) -> Hop {
        let uplinks = &self.interfaces.uplinks;
        let uplink = |index: u32| uplinks.iter().find(|interface| interface.index == index);
        let mut likely = host.links_with_subnet(frontend).chain(host.default_links.iter().copied());
        likely.find_map(uplink).or(uplinks.first()).map_or(Hop::zeroed(), |found| Hop {
            interface: found.index,
            neighbour: Mac::UNKNOWN,
            own: found.mac,
        })
    }
}

#[cfg(test)]
pub(super) mod tests {
    use lb_common::{
        layout::Policy,
        net::Port,
        tcp::{Phase, State},
    };

    use super::*;
    use crate::config::OwnAddress;
    use crate::plan::Frontend;

    const VIP: &str = "192.0.2.100:6443";

    /// A plan whose only frontend has this role.
    pub(crate) fn plan_with(vip_role: VipRole) -> Plan {
        let (policy, candidates) = (Policy::ROUND_ROBIN, Vec::new());
        let frontend = Frontend {
            service: 1,
            policy,
            local: true,
            is_held: true,
            vip_role,
            own_address: OwnAddress::default(),
            allow: None,
            candidates,
        };
        Plan { frontends: [(VIP.parse().unwrap(), frontend)].into(), ..Plan::default() }
    }

    /// A connection through that frontend.
    pub(crate) fn entry(phase: Phase) -> ConntrackEntry {
        let endpoint = |text: &str| text.parse::<SocketAddr>().unwrap().into();
        let tuples = [("192.0.2.10:40000", VIP), ("192.0.2.11:6443", "192.0.2.100:1024")]
            .map(|(from, to)| Tuple::new(&endpoint(from), &endpoint(to)));
        let state = State::from(Mode::SnatToVip.flags()).with_phase(phase);
        ConntrackEntry { state, tuples, ..ConntrackEntry::zeroed() }
    }

    #[test]
    fn the_active_node_is_right() {
        use {
            Merge::*,
            VipRole::{Active, Standby},
        };
        let (same, ended) = (entry(Phase::Established), entry(Phase::Closed));
        let mut rival = same;
        rival.tuples[0].source_port = Port::new(40_001);
        let (ended_rival, replicated_rival) = (
            ConntrackEntry { state: ended.state, ..rival },
            ConntrackEntry { state: rival.state | StateFlags::REPLICA, ..rival },
        );
        for (row, (role, found, from_active, expected)) in [
            (Active, same, true, Keep),
            (Active, ended, false, Keep),
            (Active, rival, true, Reject),
            (Active, replicated_rival, true, Replace),
            (Active, ended_rival, false, Replace),
            (Standby, same, true, Refresh),
            (Standby, same, false, Keep),
            (Standby, ended, true, Replace),
            (Standby, rival, true, Replace),
            (Standby, rival, false, Reject),
        ]
        .into_iter()
        .enumerate()
        {
            assert_eq!(plan_with(role).merge(&found, &same, from_active), expected, "row {row}");
        }
    }

    #[test]
    fn the_active_node_doubts_a_replica_and_a_plain_frontend_takes_none() {
        let is_doubted = |role| {
            let tuples = entry(Phase::Established).tuples;
            let replica =
                plan_with(role).replica(&Host::default(), tuples, Duration::ZERO, Instant(9));
            replica.map(|(_, entry)| entry.state.contains(StateFlags::RST_UNVERIFIED))
        };
        let roles = [VipRole::Active, VipRole::Standby, VipRole::None];
        assert_eq!(roles.map(is_doubted), [Some(true), Some(false), None]);
    }

    #[test]
    fn a_full_sync_ends_only_the_standbys_entries_that_it_did_not_refresh() {
        let (frontends, began, now) =
            ([VIP.parse().unwrap()].into(), Instant(5000), Instant(12_000));
        let is_left_out = |role, seen, frontends| {
            let mut entry = entry(Phase::Established);
            entry.seq[Side::Client as usize].last_seen = Instant(seen);
            plan_with(role).was_left_out(&entry, frontends, began, now)
        };
        assert!(is_left_out(VipRole::Standby, 4999, &frontends));
        assert!(!is_left_out(VipRole::Standby, 5000, &frontends));
        assert!(!is_left_out(VipRole::Active, 4999, &frontends));
        assert!(!is_left_out(VipRole::Standby, 4999, &BTreeSet::new()));
    }
}
