//! Which connections to reset, from one pass over the conntrack table.

use std::{cmp::Reverse, collections::HashMap, net::SocketAddr, time::Duration};

use lb_common::{
    layout::ConntrackEntry,
    tcp::{Side, State},
    time::{Instant, Ticks},
};

use super::{Plan, survey::silence};
use crate::model::{BackendKey, health::Cause};

/// Asks for resets of one backend's connections.
#[derive(Clone, Debug)]
pub(crate) struct Order {
    pub key: BackendKey,
    /// The index by which its connections refer to the backend.
    pub index: u16,
    pub cause: Cause,
    /// Why, for the log.
    pub evidence: String,
    /// Upper bound on the connections. The oldest go first, since short ones end by themselves.
    pub count: usize,
    /// The order is void if the backend sent a segment on any connection within this time.
    pub unless_heard_within: Duration,
    /// The clients behind this interface are left alone.
    pub spared_interface: Option<u32>,
    /// Limits it to the connections of this frontend that are handed over to the backend's node.
    pub only_handed_over_from: Option<SocketAddr>,
}

impl Order {
    /// An order for all of the backend's connections.
    pub(crate) fn new(key: BackendKey, index: u16, cause: Cause, evidence: String) -> Self {
        let unless_heard_within = Duration::ZERO;
        Self {
            key,
            index,
            cause,
            evidence,
            count: usize::MAX,
            unless_heard_within,
            spared_interface: None,
            only_handed_over_from: None,
        }
    }

    /// Whether it is about this connection of its backend.
    fn covers(&self, entry: &ConntrackEntry, plan: &Plan) -> bool {
        // A lost connection is lost whichever node it enters by, and that node may be lost too.
        (if self.cause.is_loss() { plan.may_carry(entry) } else { plan.carries(entry) })
            && (entry.state.is_guarded()
                || Some(entry.client_hop.interface) != self.spared_interface)
            && (self.only_handed_over_from)
                .is_none_or(|frontend| entry.state.hands_over() && entry.frontend() == frontend)
    }
}

/// For each order, the slots to reset, each if it still has that generation.
pub(crate) fn decide(
    orders: &[&Order],
    plan: &Plan,
    entries: impl Iterator<Item = (u32, ConntrackEntry)>,
    now: Instant,
) -> Vec<Vec<(u32, State)>> {
    // Traffic under any service shows that an address is alive.
    let mut silences: HashMap<_, _> =
        orders.iter().map(|order| (order.key.address, Duration::MAX)).collect();
    let mut by_backend = HashMap::<_, Vec<_>>::new();
    for (place, order) in orders.iter().enumerate() {
        by_backend.entry(order.index).or_default().push(place);
    }
    let mut found = vec![Vec::new(); orders.len()];
    for (slot, entry) in entries {
        let Some(shortest) = silences.get_mut(&entry.backend_address()) else { continue };
        if entry.state.is_opening() || plan.is_standby_for(&entry) {
            continue;
        }
        *shortest = silence(&entry, Side::Backend, now).min(*shortest);
        for &place in by_backend.get(&entry.backend).into_iter().flatten() {
            if orders[place].covers(&entry, plan) {
                found[place].push((slot, entry.state, now.since(entry.opened)));
            }
        }
    }
    let choose = |(order, mut own): (&&Order, Vec<(u32, State, Ticks)>)| {
        if silences[&order.key.address] < order.unless_heard_within {
            return Vec::new();
        }
        if order.count < own.len() {
            own.select_nth_unstable_by_key(order.count, |&(.., age)| Reverse(age));
        }
        own.into_iter().take(order.count).map(|(slot, state, ..)| (slot, state)).collect()
    };
    orders.iter().zip(found).map(choose).collect()
}

#[cfg(test)]
mod tests {
    use lb_common::tcp::Phase;

    use super::*;
    use crate::plan::{
        VipRole,
        replicas::tests::{entry, plan_with},
    };

    const NOW: Instant = Instant(1 << 20);

    fn order() -> Order {
        let key = BackendKey { service: 1, address: entry(Phase::Established).backend_address() };
        Order::new(key, 7, Cause::Hung, String::new())
    }

    /// The slots that are reset. Each entry is a phase, a backend's index, and its silence and age.
    fn resets(role: VipRole, order: &Order, table: &[(Phase, u16, u32)]) -> Vec<u32> {
        let entries = table.iter().map(|&(phase, backend, silence)| {
            let opened = NOW.before(Ticks::milliseconds(silence));
            let mut entry = ConntrackEntry { backend, opened, ..entry(phase) };
            entry.seq[Side::Backend as usize].last_seen = opened;
            entry
        });
        let chosen = decide(&[order], &plan_with(role), (0..).zip(entries), NOW).remove(0);
        chosen.into_iter().map(|(slot, _)| slot).collect()
    }

    #[test]
    fn only_the_backends_own_established_connections_are_reset_and_the_oldest_first() {
        let table = [
            (Phase::Established, 7, 900),
            (Phase::SynSent, 7, 0),
            (Phase::Established, 8, 900),
            (Phase::Closed, 7, 900),
            (Phase::Established, 7, 9000),
        ];
        assert_eq!(resets(VipRole::Active, &order(), &table), [0, 4]);
        assert_eq!(resets(VipRole::Active, &Order { count: 1, ..order() }, &table), [4]);
        assert_eq!(resets(VipRole::Standby, &order(), &table), [0; 0]);
        let spared = Order { spared_interface: Some(0), ..order() };
        assert_eq!(resets(VipRole::Active, &spared, &table), [0; 0]);
    }

    #[test]
    fn traffic_under_any_service_voids_an_order_that_rests_on_silence() {
        let table = [(Phase::Established, 7, 9000), (Phase::Established, 8, 100)];
        let silent = Order { unless_heard_within: Duration::from_millis(750), ..order() };
        assert_eq!(resets(VipRole::Active, &silent, &table), [0; 0]);
        assert_eq!(resets(VipRole::Active, &order(), &table), [0]);
    }
}
