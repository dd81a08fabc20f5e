//! The connection table: an array of slots, a hash index over both tuples of each, and a queue of
//! the slots that may be used again.
//!
//! A slot's state word decides every race. Whoever swaps it from one phase to another does the
//! counting for that step, and whoever makes it `Busy` owns the slot and its keys until done.

use aya_ebpf::bindings::BPF_NOEXIST;
use lb_common::{
    layout::{Connection, Handshake, Load, MAX_HANDSHAKES, Settings, Totals},
    net::Tuple,
    tcp::{Marks, Phase, Side, State},
    time::{Instant, Ticks},
};

use crate::{
    kernel,
    maps::{self, setting},
    shared::{Shared, field},
};

/// Queued slots that one SYN looks at. All but a revived or busy one are usable.
const SLOT_ATTEMPTS: u32 = 4;

/// A slot, and its state when we read it.
#[derive(Clone, Copy)]
pub struct Entry {
    pub connection: Shared<Connection>,
    pub slot: u32,
    pub state: State,
}

/// What a look-up found, in one register: the value in the index and the slot's state, or 0.
#[derive(Clone, Copy)]
pub struct Found(pub u64);

impl Found {
    /// The connection, and the side that sends the tuple.
    #[inline(always)]
    pub fn entry(self) -> Option<(Entry, Side)> {
        let [link, state] = bytemuck::cast::<u64, [u32; 2]>(self.0);
        let (slot, state) = (link >> 1, State(state));
        if !state.is_occupied() {
            return None;
        }
        let side = if link & 1 == 0 { Side::Client } else { Side::Backend };
        Some((Entry { connection: maps::connection(slot)?, slot, state }, side))
    }
}

/// Finds the connection that has `tuple`, and the side that sends it.
#[inline(always)]
pub fn find(tuple: &Tuple) -> Option<(Entry, Side)> {
    look_up(tuple).entry()
}

/// Not global: Linux 6.1 takes no argument of a global function as a map key.
#[inline(never)]
pub fn look_up(tuple: &Tuple) -> Found {
    // The kernel reuses a deleted hash element at once, so the index too is only a hint.
    let found = maps::index(tuple).and_then(|link| Entry::linked(link.get()));
    let found = found.filter(|(entry, side)| entry.tuple(*side).holds(tuple));
    Found(found.map_or(0, |(entry, side)| bytemuck::cast([entry.link_of(side), entry.state.0])))
}

/// Whether `max-connections` are established.
#[inline(always)]
pub fn is_full() -> bool {
    let (Some(totals), Some(settings)) = (maps::totals(), maps::settings()) else { return true };
    field!(totals, Totals.established).get() >= field!(settings, Settings.max_connections).get()
}

/// Takes the slot that has been reusable for longest, and makes it busy.
#[inline(always)]
pub fn take_slot() -> Option<Entry> {
    let mut slot = NO_SLOT;
    for _ in 0..SLOT_ATTEMPTS {
        slot = dequeue();
        if slot != NO_SLOT {
            break;
        }
    }
    Entry::at(slot)
}

const NO_SLOT: u32 = u32::MAX;

#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn dequeue() -> u32 {
    let Some(mut entry) = maps::REUSABLE.pop().ok().flatten().and_then(Entry::at) else {
        return NO_SLOT;
    };
    if entry.state.is_over() {
        entry.release();
        entry.state = entry.word().get();
    }
    let unqueued = entry.state.without(State::QUEUED);
    if entry.state.phase() == Phase::Free {
        if entry.word().swap_if(entry.state, unqueued.with_phase(Phase::Busy)) {
            return entry.slot;
        }
    } else if entry.state.is_established() && entry.word().swap_if(entry.state, unqueued) {
        // Traffic revived it after a RST. It joins the queue again when it ends.
        return NO_SLOT;
    }
    entry.enqueue();
    NO_SLOT
}

/// Whether the agent is copying the table, so that nothing may change it.
#[inline(always)]
pub fn is_frozen() -> bool {
    setting!(frozen_at).0 != 0 && is_frozen_at(kernel::now())
}

#[inline(always)]
pub fn is_frozen_at(now: Instant) -> bool {
    setting!(frozen_at).is_within(Settings::FREEZE, now)
}

/// Gives a new connection a place among the handshakes, and ends the one that had it unless that
/// completed. So a flood of SYNs can displace nothing but other handshakes.
#[inline(always)]
pub fn take_handshake(entry: &Entry) -> Option<Shared<Handshake>> {
    let position = field!(maps::totals()?, Totals.next_handshake).add(1) % MAX_HANDSHAKES;
    let place = maps::handshake(position)?;
    let (slot, state) = (field!(place, Handshake.slot), field!(place, Handshake.state));
    if let Some(previous) = Entry::at(slot.get())
        && state.get().is_opening()
        && previous.state.is_opening()
        && previous.state.same_connection(state.get())
    {
        previous.release();
    }
    slot.set(entry.slot);
    state.set(entry.state.with_phase(Phase::SynSent));
    field!(entry.connection, Connection.handshake).set(kernel::low_half(position));
    Some(place)
}

/// Moves a hand over the next `count` slots, and frees those that have timed out.
#[inline(always)]
pub fn sweep(count: u32) {
    let (Some(totals), Some(settings)) = (maps::totals(), maps::settings()) else { return };
    let (hand, slots) =
        (field!(totals, Totals.next_sweep), field!(settings, Settings.slots).get().max(1));
    // CPUs that race here sweep some slots twice, which does no harm.
    let first = hand.get();
    hand.set((first + count) % slots);
    let now = kernel::now();
    for step in 0..count {
        inspect((first + step) % slots, now.0);
    }
}

/// Returns whether it made the slot reusable.
#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn inspect(slot: u32, now: u32) -> bool {
    let Some(entry) = Entry::at(slot) else { return false };
    if entry.state.is_occupied() && entry.has_expired(Instant(now)) {
        return entry.release();
    }
    // This is how the slots of a new table enter the queue.
    let unused = (entry.state.phase() == Phase::Free || entry.state.is_over())
        && !entry.state.has(State::QUEUED)
        && entry.word().swap_if(entry.state, entry.state.with(State::QUEUED));
    if unused {
        entry.enqueue();
    }
    unused
}

impl Entry {
    #[inline(always)]
    pub fn at(slot: u32) -> Option<Self> {
        let connection = maps::connection(slot)?;
        let state = field!(connection, Connection.state).get();
        Some(Self { connection, slot, state })
    }

    /// The slot and the side that a value of the index names.
    #[inline(always)]
    pub fn linked(link: u32) -> Option<(Self, Side)> {
        Some((Self::at(link >> 1)?, if link & 1 == 0 { Side::Client } else { Side::Backend }))
    }

    #[inline(always)]
    pub fn link_of(&self, side: Side) -> u32 {
        self.slot << 1 | side as u32
    }

    #[inline(always)]
    pub fn word(&self) -> Shared<State> {
        field!(self.connection, Connection.state)
    }

    #[inline(always)]
    pub fn tuple(&self, side: Side) -> Shared<Tuple> {
        field!(self.connection, Connection.tuples).at(side as usize)
    }

    #[inline(always)]
    pub fn marks(&self, side: Side) -> Shared<Marks> {
        field!(self.connection, Connection.marks).at(side as usize)
    }

    #[inline(always)]
    pub fn backend(&self) -> u32 {
        field!(self.connection, Connection.backend).get().into()
    }

    /// Whether that side's segments are translated on their way out. Coming in, they are forgeries.
    #[inline(always)]
    pub fn is_sent_by_host(&self, side: Side) -> bool {
        self.state.has(if side == Side::Backend { State::LOCAL } else { State::OWN })
    }

    /// Its place in the ring of handshakes, unless it has lost that.
    #[inline(always)]
    pub fn handshake(&self) -> Option<Shared<Handshake>> {
        let place = maps::handshake(field!(self.connection, Connection.handshake).get().into())?;
        (field!(place, Handshake.slot).get() == self.slot).then_some(place)
    }

    /// The time since the last segment from either side.
    #[inline(always)]
    pub fn idle(&self, now: Instant) -> Ticks {
        let since = |side| now.since(field!(self.marks(side), Marks.seen).get());
        since(Side::Client).min(since(Side::Backend))
    }

    #[inline(always)]
    pub fn has_expired(&self, now: Instant) -> bool {
        self.idle(now) > self.state.timeout()
    }

    /// Claims `tuple` for one side of a busy slot. Fails if any connection has it.
    #[inline(always)]
    pub fn link(&self, side: Side, tuple: &Tuple) -> bool {
        self.tuple(side).set(*tuple);
        self.index(side)
    }

    /// The same for the tuple that the slot has already.
    #[inline(always)]
    pub fn index(&self, side: Side) -> bool {
        maps::INDEX.insert(self.tuple(side).lend(), self.link_of(side), BPF_NOEXIST.into()).is_ok()
    }

    /// Gives up the tuple that one side of a busy slot has claimed.
    #[inline(always)]
    pub fn unlink(&self, side: Side) {
        let _ = maps::INDEX.remove(self.tuple(side).lend());
    }

    /// Frees a busy slot that has no tuple claimed.
    #[inline(always)]
    pub fn free(&self) {
        self.word().set(self.state.freed().with(State::QUEUED));
        if !self.state.has(State::QUEUED) {
            self.enqueue();
        }
    }

    /// Changes the state, unless another CPU was first.
    #[inline(always)]
    pub fn transition(&self, next: State) -> bool {
        transition(self.slot, self.state.0, next.0)
    }

    /// Ends the connection and frees its slot, unless another CPU changed its state first.
    #[inline(always)]
    pub fn release(&self) -> bool {
        release(self.slot, self.state.0)
    }

    #[inline(always)]
    fn enqueue(&self) {
        // It has room for every slot, and `QUEUED` keeps each from entering twice.
        let _ = maps::REUSABLE.push(self.slot, 0);
    }
}

#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn transition(slot: u32, state: u32, next: u32) -> bool {
    let (state, next) = (State(state), State(next));
    let Some(entry) = Entry::at(slot) else { return false };
    // Read first: after the swap, another CPU may reuse the slot.
    let (load, Some(totals)) = (maps::load(entry.backend()), maps::totals()) else { return false };
    let next = if next.is_over() { next.with(State::QUEUED) } else { next };
    if !entry.word().swap_if(state, next) {
        return false;
    }
    let established = i32::from(next.is_established()) - i32::from(state.is_established());
    if established != 0 {
        field!(totals, Totals.established).add(established);
        let is_import = established > 0 && next.has(State::REPLICA);
        if next.has_any(setting!(reported))
            && !(is_import || next.has(State::OWN))
            && maps::EVENTS.output(entry.connection.lend(), 0).is_err()
        {
            field!(totals, Totals.lost_events).add(1);
        }
    }
    if next.has(State::QUEUED) && !state.has(State::QUEUED) {
        entry.enqueue();
    }
    let Some(load) = load else { return true };
    if established != 0 {
        field!(load, Load.established).add(established);
    }
    let opening = i32::from(next.is_opening()) - i32::from(state.is_opening());
    if opening != 0 {
        field!(load, Load.opening).add(opening);
        if next.is_established() {
            field!(load, Load.total).increment();
        }
    }
    true
}

#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn release(slot: u32, state: u32) -> bool {
    let Some(connection) = maps::connection(slot) else { return false };
    let entry = Entry { connection, slot, state: State(state) };
    if !entry.transition(entry.state.with_phase(Phase::Busy)) {
        return false;
    }
    entry.unlink(Side::Client);
    entry.unlink(Side::Backend);
    entry.free();
    true
}
