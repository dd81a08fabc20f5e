//! One slot of the conntrack table: its fields, and the changes of its state word.

use aya_ebpf::bindings::BPF_NOEXIST;
use lb_common::{
    layout::{
        ConntrackEntry, DIRECT_PORTS, HalfOpen, IndexValue, Load, RoleFlags, SynCounts, Totals,
    },
    net::{Hop, Port, Tuple},
    tcp::{Mode, Phase, SeqState, Side, State, StateFlags},
    time::{Instant, Ticks},
};

use super::{clients, flood};
use crate::sys::{self, MapPtr, field, maps, setting};

/// A slot of the conntrack table, and its state when this CPU read it.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    value: MapPtr<ConntrackEntry>,
    slot: u32,
    state: State,
}

impl Entry {
    /// The entry in `slot`, with its present state.
    #[inline(always)]
    pub(crate) fn at(slot: u32) -> Option<Self> {
        let value = maps::conntrack_entry(slot)?;
        Some(Self { value, slot, state: field!(value, ConntrackEntry.state).get() })
    }

    /// The entry in `slot`, with the state that a caller read earlier.
    #[inline(always)]
    pub(crate) fn as_seen(slot: u32, state: State) -> Option<Self> {
        Some(Self { value: maps::conntrack_entry(slot)?, slot, state })
    }

    /// The entry and the side that a value of the index or the flow cache names.
    #[inline(always)]
    pub(super) fn indexed(value: IndexValue) -> Option<(Self, Side)> {
        Some((Self::at(value.slot())?, value.side()))
    }

    #[inline(always)]
    pub(crate) fn slot(&self) -> u32 {
        self.slot
    }

    /// The state when the entry was read. Another CPU may have changed it since.
    #[inline(always)]
    pub(crate) fn state(&self) -> State {
        self.state
    }

    /// The state word in the map.
    #[inline(always)]
    pub(super) fn state_word(&self) -> MapPtr<State> {
        field!(self.value, ConntrackEntry.state)
    }

    /// Reads the state word again.
    #[inline(always)]
    pub(super) fn reload(&mut self) {
        self.state = self.state_word().get();
    }

    /// Whether the slot still has the same connection, so that all that was read from it is valid.
    #[inline(always)]
    pub(crate) fn is_current(&self) -> bool {
        self.state_word().get().same_connection(self.state)
    }

    /// The tuple that `side`'s segments carry before NAT.
    #[inline(always)]
    pub(crate) fn tuple(&self, side: Side) -> MapPtr<Tuple> {
        field!(self.value, ConntrackEntry.tuples).at(side as usize)
    }

    /// A copy of that tuple as it is on the wire. See [`ConntrackEntry::wire_tuple`].
    #[inline(always)]
    pub(crate) fn wire_tuple(&self, side: Side) -> Tuple {
        let tuple = self.tuple(side).get();
        if side == Side::Backend && self.state.hands_over() {
            tuple.handed_over(self.tuple(Side::Client).as_ref())
        } else {
            tuple
        }
    }

    /// The direct port of the backend's node, if the entry [hands over](State::hands_over).
    #[inline(always)]
    pub(crate) fn direct_port(&self) -> MapPtr<Port> {
        field!(self.tuple(Side::Backend), Tuple.destination_port)
    }

    /// The direct port of this node at which the client's last segment came, or [`Port::ANY`].
    #[inline(always)]
    pub(crate) fn handed_over_to(&self) -> Port {
        let port = Port::new(self.handshake().get());
        if DIRECT_PORTS.contains(port) { port } else { Port::ANY }
    }

    /// Changes what [`handed_over_to`](Self::handed_over_to) returns.
    #[inline(always)]
    pub(crate) fn set_handed_over_to(&self, port: Port) {
        if self.handed_over_to() != port {
            self.handshake().set(port.number());
        }
    }

    /// The time since the connection's first SYN.
    #[inline(always)]
    pub(crate) fn age(&self, now: Instant) -> Ticks {
        now.since(field!(self.value, ConntrackEntry.opened).get())
    }

    /// The sequence numbers that `side` sent last.
    #[inline(always)]
    pub(crate) fn seq(&self, side: Side) -> MapPtr<SeqState> {
        field!(self.value, ConntrackEntry.seq).at(side as usize)
    }

    /// The client's ISN + 1. Valid only during the handshake.
    #[inline(always)]
    pub(crate) fn client_isn_plus_one(&self) -> u32 {
        field!(self.seq(Side::Client), SeqState.next_seq).get()
    }

    /// The index of the connection's backend.
    #[inline(always)]
    pub(crate) fn backend(&self) -> u32 {
        field!(self.value, ConntrackEntry.backend).get().into()
    }

    /// The next hop of replies.
    #[inline(always)]
    pub(crate) fn client_hop(&self) -> MapPtr<Hop> {
        field!(self.value, ConntrackEntry.client_hop)
    }

    /// The settings' `hop_epoch` when [`client_hop`](Self::client_hop) was chosen, and a flag.
    #[inline(always)]
    pub(crate) fn hop_epoch(&self) -> MapPtr<u32> {
        field!(self.value, ConntrackEntry.hop_epoch)
    }

    /// Has the routes decide on the next hop of replies, until the client is heard from.
    #[inline(always)]
    pub(crate) fn guess_client_hop(&self, hop: Hop) {
        self.client_hop().set(hop);
        self.hop_epoch().set(setting!(hop_epoch).wrapping_sub(1) & !ConntrackEntry::ASYMMETRIC);
    }

    /// The connection's position in the ring of handshakes.
    #[inline(always)]
    pub(super) fn handshake(&self) -> MapPtr<u16> {
        field!(self.value, ConntrackEntry.handshake)
    }

    /// Whether one end's segments go to this host's own stack, and are not forwarded.
    #[inline(always)]
    pub(crate) fn ends_on_host(&self) -> bool {
        self.state.intersects(StateFlags::LOCAL_BACKEND | StateFlags::PORT_RESERVATION)
    }

    /// Whether the connection goes straight to its backend from its own port, and so needs no NAT.
    #[inline(always)]
    pub(crate) fn is_transparent(&self) -> bool {
        self.state.contains(StateFlags::PORT_RESERVATION)
            && field!(self.tuple(Side::Client), Tuple.source_port).get()
                == field!(self.tuple(Side::Backend), Tuple.destination_port).get()
    }

    /// Whether the connection has SNAT to a VIP that this host lacks now, and must not send from.
    #[inline(always)]
    pub(crate) fn is_standby(&self) -> bool {
        self.state.contains(StateFlags::SNAT_TO_VIP) && {
            let original = self.tuple(Side::Client);
            let original = original.as_ref();
            setting!(has_standby) != 0
                && maps::roles(&original.destination, original.destination_port)
                    .contains(RoleFlags::STANDBY)
        }
    }

    /// The time since the last segment from either side.
    #[inline(always)]
    pub(crate) fn idle(&self, now: Instant) -> Ticks {
        let since = |side| now.since(field!(self.seq(side), SeqState.last_seen).get());
        since(Side::Client).min(since(Side::Backend))
    }

    #[inline(always)]
    pub(crate) fn has_timed_out(&self, now: Instant) -> bool {
        self.idle(now) > self.state.timeout()
    }

    /// Stores `tuple` for one side of a busy slot, and indexes it. Fails if any entry has that tuple.
    #[inline(always)]
    pub(crate) fn insert_tuple(&self, side: Side, tuple: &Tuple) -> bool {
        self.tuple(side).set(*tuple);
        self.index_tuple(side)
    }

    /// Indexes the tuple that one side of a busy slot has. Fails if any entry has that tuple.
    #[inline(always)]
    pub(crate) fn index_tuple(&self, side: Side) -> bool {
        let value = IndexValue::new(self.slot, side);
        maps::INDEX.insert(self.tuple(side).as_ref(), value, BPF_NOEXIST.into()).is_ok()
    }

    /// Removes the tuple of one side of a busy slot from the index.
    #[inline(always)]
    pub(crate) fn remove_tuple(&self, side: Side) {
        let _ = maps::INDEX.remove(self.tuple(side).as_ref());
    }

    /// Stores the backend's index and the time of the first SYN in a busy slot.
    #[inline(always)]
    pub(crate) fn init(&self, backend: u32, opened: Instant) {
        field!(self.value, ConntrackEntry.backend).set(sys::low_half(backend));
        field!(self.value, ConntrackEntry.opened).set(opened);
    }

    /// Makes a port reservation a guarded connection to the backend with this index, unless another
    /// CPU changes it first. The slot is busy meanwhile, so that it is counted anew.
    #[inline(always)]
    pub(crate) fn guard(&self, backend: u32) {
        let busy = Self { state: self.state.with_phase(Phase::Busy), ..*self };
        if self.transition(busy.state) {
            field!(self.value, ConntrackEntry.backend).set(sys::low_half(backend));
            busy.transition(self.state | Mode::Guarded.flags());
        }
    }

    /// Gives a busy slot its first state, from which on other CPUs use the entry.
    #[inline(always)]
    pub(crate) fn publish(&mut self, phase: Phase, flags: StateFlags) -> bool {
        let first = self.state.with_phase(phase) | flags;
        let is_published = self.transition(first);
        self.state = first;
        is_published
    }

    /// Frees a busy slot that has no tuple in the index.
    #[inline(always)]
    pub(crate) fn free(&self) {
        self.state_word().set(self.state.freed() | StateFlags::QUEUED);
        if !self.state.contains(StateFlags::QUEUED) {
            self.enqueue();
        }
    }

    /// Changes the state and adjusts the counts. Fails if another CPU changed the state first.
    #[inline(always)]
    pub(crate) fn transition(&self, next: State) -> bool {
        conntrack_transition(self.slot, self.state.0, next.0)
    }

    /// Deletes the entry and frees its slot. Fails if another CPU changed the state first.
    #[inline(always)]
    pub(crate) fn release(&self) -> bool {
        // One after the other, so that the stack never holds both.
        self.transition(self.state.with_phase(Phase::Busy))
            && conntrack_vacate(self.slot, self.state.0)
    }

    /// Appends the slot to the queue of reusable slots.
    #[inline(always)]
    pub(super) fn enqueue(&self) {
        // The queue has room for every slot, and `QUEUED` keeps each from entering twice.
        let _ = maps::REUSABLE.push(self.slot, 0);
    }
}

#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn conntrack_transition(slot: u32, state: u32, next: u32) -> bool {
    let (state, next) = (State(state), State(next));
    let Some(entry) = Entry::at(slot) else { return false };
    // The backend is read before the swap. After it, another CPU may reuse the slot for another
    // backend, whose load would then be off by one for good.
    let backend = entry.backend();
    let (load, Some(totals)) = (maps::load(backend), maps::totals()) else { return false };
    let next = if next.is_over() { next | StateFlags::QUEUED } else { next };
    if !entry.state_word().compare_and_swap(state, next) {
        return false;
    }
    let established = i32::from(next.is_established()) - i32::from(state.is_established());
    if let Some(load) = load {
        if established != 0 {
            field!(load, Load.established).fetch_add(established);
            if next.is_guarded() {
                field!(load, Load.padding).fetch_add(established);
            }
        }
        let opening = i32::from(next.is_opening()) - i32::from(state.is_opening());
        let opening = if next.is_guarded() { 0 } else { opening };
        if opening != 0 {
            field!(load, Load.opening).fetch_add(opening);
        }
        if opening != 0 && next.is_established() {
            field!(load, Load.total).increment();
            if !next.contains(StateFlags::LOCAL_CLIENT)
                && let Some(counts) = maps::syn_counts(backend)
            {
                if next.hands_over() {
                    let completed = field!(counts, SynCounts.direct_completed);
                    completed.set(completed.get().wrapping_add(1));
                } else {
                    field!(counts, SynCounts.completed).fetch_add(1);
                }
            }
        }
    }
    if established != 0 {
        field!(totals, Totals.established).fetch_add(established);
        let is_new_replica = established > 0 && next.contains(StateFlags::REPLICA);
        if setting!(reported).matches(next)
            && !(is_new_replica || next.contains(StateFlags::PORT_RESERVATION))
            && maps::EVENTS.output(entry.value.as_ref(), 0).is_err()
        {
            field!(totals, Totals.lost_events).fetch_add(1);
        }
        // These come last, when the fewest values must be kept on the stack beside theirs.
        if !next.is_guarded() {
            if established > 0 {
                flood::note_real(&entry.tuple(Side::Client).as_ref().source);
            }
            clients::count(backend, entry.tuple(Side::Client).as_ref(), established);
        }
    }
    if next.contains(StateFlags::QUEUED) && !state.contains(StateFlags::QUEUED) {
        entry.enqueue();
    }
    true
}

/// Frees a slot that has just become busy, from `state`.
#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn conntrack_vacate(slot: u32, state: u32) -> bool {
    let Some(entry) = Entry::as_seen(slot, State(state)) else { return false };
    entry.remove_tuple(Side::Client);
    if !entry.state.hands_over() {
        entry.remove_tuple(Side::Backend);
    }
    if entry.state.phase() == Phase::SynReceived
        && !entry.state.contains(StateFlags::PORT_RESERVATION)
    {
        maps::report_half_open(|report| {
            field!(report, HalfOpen.reply).set(entry.wire_tuple(Side::Backend));
            field!(report, HalfOpen.next_seq).set(entry.client_isn_plus_one());
            field!(report, HalfOpen.backend).set(entry.backend());
        });
    }
    entry.free();
    true
}
