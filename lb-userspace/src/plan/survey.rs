//! Which connections to ask their backend about, since they may have ended unseen.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use lb_common::{
    layout::ConntrackEntry,
    net::Hop,
    tcp::{Phase, Side, StateFlags},
    time::Instant,
};

use super::Plan;

/// How long a backend may be quiet on a connection that looks wrong, before it is asked.
const DOUBTFUL: Duration = Duration::from_secs(5);
/// The same for any connection. Kubernetes' clients send more often, so they are never asked about.
pub(crate) const IDLE: Duration = Duration::from_mins(2);
/// An answer renews the entry, so asking ends when the client has been quiet for this long.
const ABANDONED: Duration = Duration::from_hours(24);

/// Whether none of that end's segments has passed here, so that its sequence numbers are not known.
pub(crate) fn is_unheard(entry: &ConntrackEntry, side: Side) -> bool {
    let seq = entry.seq[side as usize];
    seq.next_seq == 0 && seq.last_ack == 0
}

/// How long ago that end last sent a segment.
pub(crate) fn silence(entry: &ConntrackEntry, side: Side, now: Instant) -> Duration {
    now.since(entry.seq[side as usize].last_seen).into()
}

/// Whether it is time to ask about an established connection.
pub(crate) fn is_due(entry: &ConntrackEntry, is_draining: bool, now: Instant) -> bool {
    let ([client, backend], client_silence) = (entry.seq, silence(entry, Side::Client, now));
    // A client that vanishes leaves the backend's last segment, or its keep-alive, unacknowledged.
    let is_doubtful = backend.next_seq != client.last_ack
        || entry.state.intersects(StateFlags::BOTH_FINS | StateFlags::RST_UNVERIFIED);
    let patience = if is_unheard(entry, Side::Backend) {
        Duration::ZERO
    } else if is_draining {
        DOUBTFUL
    } else if is_doubtful {
        (client_silence / 2).clamp(DOUBTFUL, IDLE)
    } else {
        IDLE
    };
    silence(entry, Side::Backend, now) >= patience && client_silence < ABANDONED
}

/// Whether the backend has answered with a RST.
pub(crate) fn is_gone(entry: &ConntrackEntry) -> bool {
    entry.state.phase() == Phase::Reset && entry.state.contains(StateFlags::RESET_BY_BACKEND)
}

/// Whether the client is one of this host's own sockets, and sends from an address that the host has
/// lost: one that has `departed`, or a VIP that another node has.
pub(crate) fn is_stranded(
    entry: &ConntrackEntry,
    plan: &Plan,
    departed: &BTreeSet<IpAddr>,
) -> bool {
    if !entry.state.contains(StateFlags::LOCAL_CLIENT) {
        return false;
    }
    let (client, frontend) = (entry.client().ip(), entry.frontend());
    entry.client_hop.interface == Hop::LOOPBACK.interface
        && (departed.contains(&client)
            || (client == frontend.ip() && plan.vip_role(frontend) == super::VipRole::Standby))
}

#[cfg(test)]
mod tests {
    use lb_common::{tcp::SeqState, time::Ticks};

    use super::*;
    use crate::plan::{
        VipRole,
        replicas::tests::{entry, plan_with},
    };

    const NOW: Instant = Instant(1 << 30);

    /// A connection whose ends have been quiet for these seconds, with this much unacknowledged.
    fn quiet(client: u32, backend: u32, in_flight: u32) -> ConntrackEntry {
        let seq = |next_seq, last_ack, seconds| SeqState {
            next_seq,
            last_ack,
            last_seen: NOW.before(Ticks::seconds(seconds)),
        };
        let seq = [seq(100, 200, client), seq(200 + in_flight, 100, backend)];
        ConntrackEntry { seq, ..entry(Phase::Established) }
    }

    #[test]
    fn a_doubtful_connection_is_asked_about_soon_and_then_ever_less_often() {
        for (row, (entry, is_draining, expected)) in [
            (quiet(100, 100, 0), false, false),
            (quiet(121, 121, 0), false, true),
            (quiet(100, 6, 0), true, true),
            (quiet(9, 6, 5), false, true),
            (quiet(60, 6, 5), false, false),
            (quiet(900, 121, 5), false, true),
            (quiet(90_000, 121, 5), false, false),
        ]
        .into_iter()
        .enumerate()
        {
            assert_eq!(is_due(&entry, is_draining, NOW), expected, "row {row}");
        }
    }

    #[test]
    fn a_replica_is_asked_about_at_once() {
        let mut replica = entry(Phase::Established);
        replica.seq.iter_mut().for_each(|seq| seq.last_seen = NOW);
        assert!(is_due(&replica, false, NOW));
    }

    #[test]
    fn only_the_hosts_own_socket_on_a_lost_address_is_stranded() {
        let mut own = ConntrackEntry { client_hop: Hop::LOOPBACK, ..entry(Phase::Established) };
        own.state = own.state | StateFlags::LOCAL_CLIENT;
        let (standby, none) = (plan_with(VipRole::Standby), BTreeSet::new());
        assert!(!is_stranded(&own, &standby, &none), "it sends from the node's address");
        assert!(is_stranded(&own, &standby, &[own.client().ip()].into()));
        own.tuples[0].source = own.tuples[0].destination;
        assert!(is_stranded(&own, &standby, &none));
        assert!(!is_stranded(&own, &plan_with(VipRole::Active), &none));
    }
}
