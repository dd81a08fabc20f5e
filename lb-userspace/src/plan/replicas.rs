//! What to make of the connections that a peer reports.
//!
//! The node that has a frontend's address, the active one, is right about that frontend's
//! connections. From a standby it only takes what it lacks, so that a split brain heals with nothing
//! lost or mixed up.
//!
//! Of a connection with direct return, its backend's node tells all others, since only that one sees
//! both directions wherever the client enters.

use std::{
    collections::{BTreeSet, HashSet},
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use bytemuck::Zeroable as _;
use lb_common::{
    layout::ConntrackEntry,
    net::{Hop, Mac, Port, Tuple},
    tcp::{Mode, Phase, SeqState, Side, StateFlags},
    time::{Instant, Ticks},
};

use super::{Plan, VipRole};
use crate::{config::Forwarding, host::Host, model::BackendKey};

/// Upper bound on how late a peer's news of a connection comes.
const LATE_NEWS: Ticks = Ticks::seconds(1);

/// The connections of which a node's full sync has all.
#[derive(Clone, Default)]
pub(crate) struct Authority {
    /// Those with SNAT to one of these frontends, for which it is active.
    pub frontends: BTreeSet<SocketAddr>,
    /// Those with direct return from one of these backends, which are on its host.
    pub backends: BTreeSet<SocketAddr>,
}

/// Whether `found` hands the connection with `tuples` over. Each node has its own port for that.
fn is_same_direct(found: &ConntrackEntry, [original, reply]: &[Tuple; 2]) -> bool {
    found.state.hands_over()
        && found.tuples[0] == *original
        && found.tuples[1].sender() == reply.sender()
}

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

    /// The frontends whose connections may be replicated.
    pub(crate) fn replicated_frontends(&self) -> BTreeSet<SocketAddr> {
        let chosen = self.frontends.iter().filter(|(_, frontend)| {
            frontend.vip_role != VipRole::None || frontend.forwarding == Forwarding::Direct
        });
        chosen.map(|(&address, _)| address).collect()
    }

    /// Whether the connection is another node's to carry, and to end.
    pub(crate) fn is_standby_for(&self, entry: &ConntrackEntry) -> bool {
        entry.state.intersects(StateFlags::SNAT_TO_VIP | StateFlags::DIRECT)
            && self.vip_role(entry.frontend()) == VipRole::Standby
    }

    /// Whether the connection's client enters by another node, as far as this one knows.
    pub(crate) fn enters_elsewhere(&self, entry: &ConntrackEntry) -> bool {
        let is_second_hand = entry.state.contains(StateFlags::DIRECT)
            && (entry.state.contains(StateFlags::REPLICA) || entry.handed_over_to().is_some());
        self.is_standby_for(entry)
            || (is_second_hand && self.vip_role(entry.frontend()) != VipRole::Active)
    }

    /// Whether the entry hands over a connection that may have moved to another node unseen, as it
    /// does when a router rehashes.
    pub(crate) fn may_enter_elsewhere(&self, entry: &ConntrackEntry) -> bool {
        let is_held = self.frontends.get(&entry.frontend()).is_some_and(|it| it.is_held);
        entry.state.hands_over() && (!is_held || self.enters_elsewhere(entry))
    }

    /// Whether the entry is a balanced or guarded connection that is established, and whose client a
    /// router may send here at any time.
    pub(crate) fn may_carry(&self, entry: &ConntrackEntry) -> bool {
        entry.state.is_established()
            && entry.state.mode() != Mode::PortReservation
            && !self.is_standby_for(entry)
    }

    /// Whether the entry is such a connection, and this node balances it now.
    pub(crate) fn carries(&self, entry: &ConntrackEntry) -> bool {
        self.may_carry(entry) && !self.enters_elsewhere(entry) && !entry.state.is_guarded()
    }

    /// Whether it is for this node to find out if the connection has ended unseen.
    pub(crate) fn looks_after(&self, entry: &ConntrackEntry) -> bool {
        self.carries(entry)
            || (entry.state.is_established()
                && matches!(entry.state.mode(), Mode::DirectLocal | Mode::Guarded))
    }

    /// Those of a batch of starts and ends that the peers are to hear of. A start is left out if its end
    /// is there too. The end is not, since a full sync may have had the connection.
    pub(crate) fn news<'a>(
        &self,
        batch: &'a [ConntrackEntry],
    ) -> impl Iterator<Item = &'a ConntrackEntry> + use<'a> {
        let mut ended = HashSet::new();
        let is_news = |entry: &&ConntrackEntry| {
            let tuples: [u32; 18] = bytemuck::must_cast(entry.tuples);
            if entry.state.is_established() {
                !ended.contains(&tuples)
            } else {
                ended.insert(tuples);
                true
            }
        };
        let told = batch.iter().rev().filter(|entry| self.tells_of(entry));
        told.filter(is_news).collect::<Vec<_>>().into_iter().rev()
    }

    /// Whether the peers are to hear that the connection has become established, or has ceased to be.
    fn tells_of(&self, entry: &ConntrackEntry) -> bool {
        match entry.state.mode() {
            // What a standby merely forgets may live on elsewhere.
            Mode::SnatToVip => {
                entry.state.is_established()
                    || entry.state.is_over()
                    || self.vip_role(entry.frontend()) == VipRole::Active
            }
            Mode::DirectLocal => true,
            _ => false,
        }
    }

    /// Whether a peer's word counts for more than this entry.
    pub(crate) fn yields_to_peers(&self, entry: &ConntrackEntry) -> bool {
        self.is_standby_for(entry) || entry.state.contains(StateFlags::REPLICA)
    }

    /// The entry for a connection that a peer reports, and its backend, unless no frontend here takes it.
    pub(crate) fn replica(
        &self,
        host: &Host,
        (tuples, is_direct): ([Tuple; 2], bool),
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
            _ if is_direct => {
                entry.tuples[Side::Backend as usize].destination_port = Port::ANY;
                (Mode::Direct.flags() | StateFlags::REPLICA).into()
            }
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
        if replica.state.hands_over() {
            return self.merge_direct(found, replica);
        }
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

    fn merge_direct(&self, found: &ConntrackEntry, replica: &ConntrackEntry) -> Merge {
        let is_same = is_same_direct(found, &replica.tuples);
        if found.state.is_over() {
            // The news of a short connection comes after its end. One that this node gave up may live on.
            let is_late = is_same
                && found.state.phase() != Phase::Aborted
                && replica.opened.since(found.opened) < LATE_NEWS;
            if is_late { Merge::Keep } else { Merge::Replace }
        } else if !self.yields_to_peers(found) || found.state.mode() == Mode::DirectLocal {
            if is_same { Merge::Keep } else { Merge::Reject }
        } else if is_same && found.state.is_established() {
            Merge::Refresh
        } else {
            Merge::Replace
        }
    }

    /// Whether a peer's word that the connection with `tuples` has ended also ends `found`.
    pub(crate) fn is_ended_by(
        &self,
        found: &ConntrackEntry,
        (tuples, is_direct): ([Tuple; 2], bool),
        now: Instant,
    ) -> bool {
        if !is_direct {
            return found.tuples == tuples && self.yields_to_peers(found);
        }
        // This node would have seen the end itself, had the client still entered here.
        let has_moved = found.state.is_established()
            && now.since(found.seq[Side::Client as usize].last_seen) > LATE_NEWS;
        is_same_direct(found, &tuples) && (has_moved || self.yields_to_peers(found))
    }

    /// Whether a full sync that `began` then, from a node with this `authority`, left the entry out.
    pub(crate) fn was_left_out(
        &self,
        entry: &ConntrackEntry,
        authority: &Authority,
        began: Instant,
        now: Instant,
    ) -> bool {
        let is_covered = match entry.state.mode() {
            Mode::SnatToVip => {
                self.is_standby_for(entry) && authority.frontends.contains(&entry.frontend())
            }
            Mode::Direct => {
                self.yields_to_peers(entry) && authority.backends.contains(&entry.backend_address())
            }
            _ => false,
        };
        is_covered && now.since(entry.seq[Side::Client as usize].last_seen) > now.since(began)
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
    use lb_common::{layout::Policy, tcp::State};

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
            forwarding: Forwarding::default(),
            own_address: OwnAddress::default(),
            allow: None,
            candidates,
            preferred: None,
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

    /// The same with direct return, at a node that hands it over.
    fn handed_over(phase: Phase, flags: StateFlags) -> ConntrackEntry {
        let state = State::from(Mode::Direct.flags() | flags).with_phase(phase);
        ConntrackEntry { state, ..entry(phase) }
    }

    #[test]
    fn a_direct_connection_that_enters_here_yields_to_no_news() {
        use {Merge::*, Phase::*};
        let (own, copied) = (StateFlags::empty(), StateFlags::REPLICA);
        let same = ConntrackEntry { opened: Instant(1), ..handed_over(Established, copied) };
        let later = ConntrackEntry { opened: Instant(1_000_000), ..same };
        let mut rival = same;
        rival.tuples[1].source_port = Port::new(6444);
        for (row, (phase, flags, news, expected)) in [
            (Established, own, same, Keep),
            (Established, own, rival, Reject),
            (Established, copied, same, Refresh),
            (Established, copied, rival, Replace),
            (Closed, own, same, Keep),
            (Closed, own, later, Replace),
            (Aborted, copied, same, Replace),
        ]
        .into_iter()
        .enumerate()
        {
            let found = handed_over(phase, flags);
            assert_eq!(plan_with(VipRole::None).merge(&found, &news, false), expected, "row {row}");
        }
    }

    #[test]
    fn only_the_backends_node_speaks_for_a_direct_connection() {
        let plan = plan_with(VipRole::None);
        let [own, copied] = [StateFlags::empty(), StateFlags::REPLICA]
            .map(|flags| handed_over(Phase::Established, flags));
        assert!(plan.tells_of(&handed_over(Phase::Established, StateFlags::LOCAL_BACKEND)));
        assert!(!plan.tells_of(&own) && !plan.tells_of(&copied));
        assert!(plan.carries(&own) && !plan.carries(&copied) && plan.may_carry(&copied));

        let is_ended = |entry, now| plan.is_ended_by(entry, (own.tuples, true), Instant(now));
        assert!(is_ended(&copied, 1) && !is_ended(&own, 1) && is_ended(&own, 5000));

        let sync = Authority { backends: [own.backend_address()].into(), ..Authority::default() };
        let is_left_out = |entry, sync| plan.was_left_out(entry, sync, Instant(50), Instant(60));
        assert!(is_left_out(&copied, &sync) && !is_left_out(&own, &sync));
        assert!(!plan.was_left_out(&copied, &Authority::default(), Instant(50), Instant(60)));
    }

    #[test]
    fn a_start_is_no_news_if_its_end_follows_in_the_same_batch() {
        use Phase::{Closed, Established};
        let batch = [Established, Closed, Established].map(entry);
        let news = plan_with(VipRole::Active).news(&batch).map(|it| it.state.phase());
        assert_eq!(news.collect::<Vec<_>>(), [Closed, Established]);
    }

    #[test]
    fn the_active_node_doubts_a_replica_and_a_plain_frontend_takes_none() {
        let is_doubted = |role| {
            let tuples = entry(Phase::Established).tuples;
            let replica = plan_with(role).replica(
                &Host::default(),
                (tuples, false),
                Duration::ZERO,
                Instant(9),
            );
            replica.map(|(_, entry)| entry.state.contains(StateFlags::RST_UNVERIFIED))
        };
        let roles = [VipRole::Active, VipRole::Standby, VipRole::None];
        assert_eq!(roles.map(is_doubted), [Some(true), Some(false), None]);
    }

    #[test]
    fn a_full_sync_ends_only_the_standbys_entries_that_it_did_not_refresh() {
        let (frontends, began, now) = (
            Authority { frontends: [VIP.parse().unwrap()].into(), ..Authority::default() },
            Instant(5000),
            Instant(12_000),
        );
        let is_left_out = |role, seen, frontends| {
            let mut entry = entry(Phase::Established);
            entry.seq[Side::Client as usize].last_seen = Instant(seen);
            plan_with(role).was_left_out(&entry, frontends, began, now)
        };
        assert!(is_left_out(VipRole::Standby, 4999, &frontends));
        assert!(!is_left_out(VipRole::Standby, 5000, &frontends));
        assert!(!is_left_out(VipRole::Active, 4999, &frontends));
        assert!(!is_left_out(VipRole::Standby, 4999, &Authority::default()));
    }
}
