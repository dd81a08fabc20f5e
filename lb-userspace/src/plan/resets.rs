//! Which connections of lost backends to reset, from one pass over the conntrack table.

use std::{collections::HashMap, time::Duration};

use lb_common::{
    layout::ConntrackEntry,
    tcp::{Side, State},
    time::Instant,
};

use super::Plan;
use crate::model::{BackendKey, health::Loss};

/// A backend that its probes show to be lost.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LostBackend {
    pub key: BackendKey,
    /// The index by which its connections refer to it.
    pub index: u16,
    pub loss: Loss,
    /// How long it may be silent: its `reset-after`.
    pub limit: Duration,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Action {
    /// The backend spoke on a connection too recently to count as silent. Look again after this long.
    Wait(Duration),
    /// Reset the connections in these slots, each if it still has that generation.
    Reset(Vec<(u32, State)>),
}

/// What to do about each of `lost`, given all `entries` of the table with their slots.
pub(crate) fn decide(
    lost: &[LostBackend],
    plan: &Plan,
    entries: impl Iterator<Item = (u32, ConntrackEntry)>,
    now: Instant,
) -> Vec<Action> {
    // Traffic under any service shows that an address is alive.
    let mut silences: HashMap<_, _> =
        lost.iter().map(|lost| (lost.key.address, Duration::MAX)).collect();
    let mut slots: HashMap<_, _> = lost.iter().map(|lost| (lost.index, Vec::new())).collect();
    for (slot, entry) in entries {
        let Some(silence) = silences.get_mut(&entry.backend_address()) else { continue };
        if entry.state.is_opening() || plan.is_standby_for(&entry) {
            continue;
        }
        *silence = backend_silence(&entry, now).min(*silence);
        if let Some(slots) = slots.get_mut(&entry.backend).filter(|_| entry.state.is_established())
        {
            slots.push((slot, entry.state));
        }
    }
    let action = |lost: &LostBackend| match lost.limit.checked_sub(silences[&lost.key.address]) {
        Some(left) if lost.loss == Loss::Silent => Action::Wait(left),
        _ => Action::Reset(slots.remove(&lost.index).unwrap_or_default()),
    };
    lost.iter().map(action).collect()
}

/// How long ago the backend last sent a segment on the connection.
pub(crate) fn backend_silence(entry: &ConntrackEntry, now: Instant) -> Duration {
    now.since(entry.seq[Side::Backend as usize].last_seen).into()
}

#[cfg(test)]
mod tests {
    use lb_common::{tcp::Phase, time::Ticks};

    use super::*;
    use crate::plan::{
        VipRole,
        replicas::tests::{entry, plan_with},
    };

    const NOW: Instant = Instant(1 << 20);

    /// The slots that are reset, or `None` for a wait. Each entry is a phase, a backend's index and its silence.
    fn resets(role: VipRole, loss: Loss, table: &[(Phase, u16, u32)]) -> Option<Vec<u32>> {
        let entries = table.iter().map(|&(phase, backend, silence)| {
            let mut entry = ConntrackEntry { backend, ..entry(phase) };
            entry.seq[Side::Backend as usize].last_seen = NOW.before(Ticks::milliseconds(silence));
            entry
        });
        let key = BackendKey { service: 1, address: entry(Phase::Established).backend_address() };
        let backend = LostBackend { key, index: 7, loss, limit: Duration::from_millis(750) };
        match decide(&[backend], &plan_with(role), (0..).zip(entries), NOW).remove(0) {
            Action::Wait(_) => None,
            Action::Reset(slots) => Some(slots.into_iter().map(|(slot, _)| slot).collect()),
        }
    }

    #[test]
    fn only_the_backends_own_established_connections_are_reset() {
        let table = [
            (Phase::Established, 7, 900),
            (Phase::SynSent, 7, 0),
            (Phase::Established, 8, 900),
            (Phase::Closed, 7, 900),
            (Phase::Established, 7, 9000),
        ];
        assert_eq!(resets(VipRole::Active, Loss::Silent, &table), Some(vec![0, 4]));
        assert_eq!(resets(VipRole::Standby, Loss::Silent, &table), Some(vec![]));
    }

    #[test]
    fn traffic_under_any_service_spares_a_silent_backend_but_not_a_hung_one() {
        let table = [(Phase::Established, 7, 9000), (Phase::Established, 8, 100)];
        assert_eq!(resets(VipRole::Active, Loss::Silent, &table), None);
        assert_eq!(resets(VipRole::Active, Loss::Hung, &table), Some(vec![0]));
    }
}
