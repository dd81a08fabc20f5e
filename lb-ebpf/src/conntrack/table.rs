//! The conntrack table as a whole: look-up, allocation of slots, and the sweep for timeouts.

use lb_common::{
    layout::{self, GlobalSettings, IndexValue, Totals},
    net::Tuple,
    tcp::{Phase, Side, State, StateFlags},
    time::Instant,
};

use super::Entry;
use crate::sys::{self, MapPtr, field, maps, setting};

/// Upper bound on the queued slots that one allocation tries. Only a revived or busy one is unusable.
const SLOT_ATTEMPTS: u32 = 4;
/// Stands for `None` where a global function returns a slot.
const NO_SLOT: u32 = u32::MAX;

/// The result of a look-up, packed into one register: the [`IndexValue`] and the [`State`], or 0.
///
/// Code that goes on with or without an entry should keep this, and not an `Option` of an [`Entry`].
/// The compiler spills the unset fields of a `None`, which the verifier refuses.
#[derive(Clone, Copy, PartialEq, bytemuck::NoUninit)]
#[repr(transparent)]
pub(crate) struct Lookup(pub(crate) u64);

impl Lookup {
    /// The result when no entry has the tuple.
    pub(crate) const NONE: Self = Self(0);

    #[inline(always)]
    pub(crate) fn new(value: IndexValue, state: State) -> Self {
        Self(bytemuck::cast([value.0, state.0]))
    }

    /// The state of the entry, which is [`Phase::Free`] if there is none.
    #[inline(always)]
    pub(crate) fn state(self) -> State {
        self.unpack().1
    }

    #[inline(always)]
    fn unpack(self) -> (IndexValue, State) {
        let [value, state] = bytemuck::cast::<u64, [u32; 2]>(self.0);
        (IndexValue(value), State(state))
    }

    /// Whether an entry has the tuple.
    #[inline(always)]
    pub(crate) fn is_found(self) -> bool {
        self.unpack().1.is_occupied()
    }

    /// Whether an entry has the tuple as that of a local client's segments.
    #[inline(always)]
    pub(crate) fn is_local_client(self) -> bool {
        let (value, state) = self.unpack();
        value.side() == Side::Client && state.contains(StateFlags::LOCAL_CLIENT)
    }

    /// Whether the tuple's segments come from this host's own stack, and get NAT at egress.
    #[inline(always)]
    pub(crate) fn is_sent_by_host(self) -> bool {
        let (value, state) = self.unpack();
        state.contains(match value.side() {
            Side::Backend => StateFlags::LOCAL_BACKEND,
            Side::Client => StateFlags::PORT_RESERVATION,
        })
    }

    /// Whether an entry was found, and [is transparent](Entry::is_transparent).
    #[inline(always)]
    pub(crate) fn is_transparent(self) -> bool {
        self.state().contains(StateFlags::PORT_RESERVATION)
            && self.entry().is_some_and(|(entry, _)| entry.is_transparent())
    }

    /// The entry that was found, and the side that sends the tuple.
    #[inline(always)]
    pub(crate) fn entry(self) -> Option<(Entry, Side)> {
        if !self.is_found() {
            return None;
        }
        let (value, state) = self.unpack();
        Some((Entry::as_seen(value.slot(), state)?, value.side()))
    }
}

/// Finds the entry that has `tuple`, and the side that sends it.
#[inline(always)]
pub(crate) fn find(tuple: &Tuple) -> Option<(Entry, Side)> {
    look_up(tuple).entry()
}

/// [`find`], with a result that a function can return.
///
/// Not global: Linux 6.1 takes no argument of a global function as a map key.
#[inline(never)]
pub(crate) fn look_up(tuple: &Tuple) -> Lookup {
    // Between the look-up and the read of its value, another CPU may delete the hash element and
    // reuse it for another tuple. The segment would then get another connection's NAT, so the
    // entry's own tuple is compared too.
    let found = maps::index(tuple).and_then(|value| Entry::indexed(value.get()));
    let found = found.filter(|(entry, side)| entry.tuple(*side).equals(tuple));
    found.map_or(Lookup::NONE, |(entry, side)| {
        Lookup::new(IndexValue::new(entry.slot(), side), entry.state())
    })
}

/// Whether `max-connections` connections are established.
#[inline(always)]
pub(crate) fn is_full() -> bool {
    let (Some(totals), Some(settings)) = (maps::totals(), maps::settings()) else { return true };
    field!(totals, Totals.established).get()
        >= field!(settings, GlobalSettings.max_connections).get()
}

/// Whether the table has room for another connection that goes straight to a backend.
#[inline(always)]
pub(crate) fn has_room_for_straight() -> bool {
    let limit = layout::guard_limit(setting!(max_connections));
    maps::totals().is_some_and(|totals| field!(totals, Totals.established).get() < limit)
}

/// Whether the agent is copying the table, so that nothing may change it.
#[inline(always)]
pub(crate) fn is_frozen() -> bool {
    setting!(frozen_at).0 != 0 && maps::settings().is_some_and(|it| is_frozen_at(it, sys::now()))
}

/// [`is_frozen`], for a caller that has the settings and the time already.
#[inline(always)]
pub(crate) fn is_frozen_at(settings: MapPtr<GlobalSettings>, now: Instant) -> bool {
    field!(settings, GlobalSettings.frozen_at).get().is_within(GlobalSettings::FREEZE_TIMEOUT, now)
}

/// Takes the slot that has been reusable for longest, and makes it busy.
#[inline(always)]
pub(crate) fn allocate() -> Option<Entry> {
    let mut slot = NO_SLOT;
    for _ in 0..SLOT_ATTEMPTS {
        slot = conntrack_dequeue();
        if slot != NO_SLOT {
            break;
        }
    }
    Entry::at(slot)
}

/// Makes the first slot of the queue busy and returns it, or returns [`NO_SLOT`].
#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn conntrack_dequeue() -> u32 {
    let Some(mut entry) = maps::REUSABLE.pop().ok().flatten().and_then(Entry::at) else {
        return NO_SLOT;
    };
    if entry.state().is_over() {
        entry.release();
        entry.reload();
    }
    let (state, word) = (entry.state(), entry.state_word());
    let dequeued = state - StateFlags::QUEUED;
    if state.phase() == Phase::Free {
        if word.compare_and_swap(state, dequeued.with_phase(Phase::Busy)) {
            return entry.slot();
        }
    } else if state.is_established() && word.compare_and_swap(state, dequeued) {
        // Traffic revived the connection after a RST. Its slot is queued again when it ends.
        return NO_SLOT;
    }
    entry.enqueue();
    NO_SLOT
}

/// Moves the sweep's cursor over the next `count` slots, and deletes the entries that have timed out.
#[inline(always)]
pub(crate) fn sweep(count: u32) {
    let (Some(totals), Some(settings)) = (maps::totals(), maps::settings()) else { return };
    let cursor = field!(totals, Totals.next_sweep);
    let slots = field!(settings, GlobalSettings.slots).get().max(1);
    // Two CPUs may read the cursor before either writes it. At worst they sweep the same slots.
    let first = cursor.get();
    cursor.set((first + count) % slots);
    let now = sys::now();
    for step in 0..count {
        conntrack_sweep_slot((first + step) % slots, now.0);
    }
}

/// Sweeps one slot, and returns whether that made it reusable.
#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn conntrack_sweep_slot(slot: u32, now: u32) -> bool {
    let Some(entry) = Entry::at(slot) else { return false };
    let state = entry.state();
    if state.is_occupied() && entry.has_timed_out(Instant(now)) {
        return entry.release();
    }
    // This is how the slots of a new table enter the queue.
    let is_unused = (state.phase() == Phase::Free || state.is_over())
        && !state.contains(StateFlags::QUEUED)
        && entry.state_word().compare_and_swap(state, state | StateFlags::QUEUED);
    if is_unused {
        entry.enqueue();
    }
    is_unused
}
