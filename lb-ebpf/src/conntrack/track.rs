//! Runs the TCP [`Tracker`] on an entry that the other direction's CPU may be changing too.

use lb_common::{
    counters::DropReason,
    layout::DirectPort,
    net::Tuple,
    tcp::{Phase, SeqState, Side, State, TcpFields, Tracker},
};

use super::Entry;
use crate::sys::{self, field};

/// How often a segment is tracked when the other direction keeps changing the state first.
const ATTEMPTS: usize = 3;

/// Tracks a segment from `side`, and writes the tuple that it must have after NAT to `translated`.
#[inline(always)]
pub(crate) fn track(
    entry: &Entry,
    side: Side,
    segment: &TcpFields,
    translated: &mut Tuple,
) -> Result<(), DropReason> {
    match conntrack_track(entry.slot(), entry.state().0, side == Side::Client, segment, translated)
    {
        Tracked::Forward => Ok(()),
        Tracked::OutOfState => Err(DropReason::OutOfState),
        Tracked::Contended => Err(DropReason::Contended),
    }
}

#[repr(u32)]
enum Tracked {
    Forward,
    OutOfState,
    Contended,
}

/// What stands for the two states where the tracker has none to give.
const OUT_OF_STATE: u64 = 0;
const REUSED: u64 = 1;

/// Calls the tracker and the change of state side by side, so that the stack never holds both.
#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn conntrack_track(
    slot: u32,
    state_at_look_up: u32,
    from_client: bool,
    segment: &TcpFields,
    translated: &mut Tuple,
) -> Tracked {
    for _ in 0..ATTEMPTS {
        let [before, after] =
            match conntrack_observe(slot, state_at_look_up, from_client, segment, translated) {
                OUT_OF_STATE => return Tracked::OutOfState,
                REUSED => break,
                states => bytemuck::cast::<u64, [State; 2]>(states),
            };
        let store = |entry: Entry| {
            if after.phase() == Phase::Free { entry.release() } else { entry.transition(after) }
        };
        if after == before || Entry::as_seen(slot, before).is_some_and(store) {
            return Tracked::Forward;
        }
    }
    Tracked::Contended
}

/// Stores the sequence numbers, and returns the entry's state with the one that it should get.
#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn conntrack_observe(
    slot: u32,
    state_at_look_up: u32,
    from_client: bool,
    segment: &TcpFields,
    translated: &mut Tuple,
) -> u64 {
    let (Some(mut entry), Some(segment), Some(translated)) =
        (Entry::at(slot), sys::checked(segment), sys::checked_mut(translated))
    else {
        return REUSED;
    };
    let side = if from_client { Side::Client } else { Side::Backend };
    // Another CPU may free and reuse the slot during the copy, which would send the segment to a
    // stranger. So the tuple is copied first, and the generation is checked afterwards.
    *translated = entry.wire_tuple(side.opposite()).reversed();
    entry.reload();
    if !entry.state().same_connection(State(state_at_look_up)) {
        return REUSED;
    }
    let (sender, receiver) = (entry.seq(side), entry.seq(side.opposite()));
    let before = Tracker { state: entry.state(), sender: sender.get(), receiver: receiver.get() };
    let mut after = before;
    if !after.on_segment(side, segment, sys::now()) {
        return OUT_OF_STATE;
    }
    field!(sender, SeqState.next_seq).update(before.sender.next_seq, after.sender.next_seq);
    field!(sender, SeqState.last_ack).update(before.sender.last_ack, after.sender.last_ack);
    field!(sender, SeqState.last_seen).update(before.sender.last_seen, after.sender.last_seen);
    field!(receiver, SeqState.next_seq).update(before.receiver.next_seq, after.receiver.next_seq);
    field!(receiver, SeqState.last_ack).update(before.receiver.last_ack, after.receiver.last_ack);
    field!(receiver, SeqState.last_seen)
        .update(before.receiver.last_seen, after.receiver.last_seen);

    if from_client
        && after.state.hands_over()
        && after.state.is_opening()
        && !segment.flags.is_initial_syn()
    {
        translated.destination_port = DirectPort::asking(translated.destination_port);
    }

    bytemuck::cast([before.state, after.state])
}
