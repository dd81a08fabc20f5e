//! Runs the TCP [`Tracker`] on an entry that the other direction's CPU may be changing too.

use lb_common::{
    counters::DropReason,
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
    let from_client = side == Side::Client;
    for _ in 0..ATTEMPTS {
        match conntrack_track(entry.slot(), entry.state().0, from_client, segment, translated) {
            Tracked::Forward => return Ok(()),
            Tracked::OutOfState => return Err(DropReason::OutOfState),
            Tracked::Contended => {}
        }
    }
    Err(DropReason::Contended)
}

#[repr(u32)]
enum Tracked {
    Forward,
    OutOfState,
    Contended,
}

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
    let (Some(mut entry), Some(segment), Some(translated)) =
        (Entry::at(slot), sys::checked(segment), sys::checked_mut(translated))
    else {
        return Tracked::Contended;
    };
    let side = if from_client { Side::Client } else { Side::Backend };
    // Another CPU may free and reuse the slot during the copy, which would send the segment to a
    // stranger. So the tuple is copied first, and the generation is checked afterwards.
    *translated = entry.tuple(side.opposite()).get().reversed();
    entry.reload();
    if !entry.state().same_connection(State(state_at_look_up)) {
        return Tracked::Contended;
    }
    let (sender, receiver) = (entry.seq(side), entry.seq(side.opposite()));
    let before = Tracker { state: entry.state(), sender: sender.get(), receiver: receiver.get() };
    let mut after = before;
    if !after.on_segment(side, segment, sys::now()) {
        return Tracked::OutOfState;
    }
    field!(sender, SeqState.next_seq).update(before.sender.next_seq, after.sender.next_seq);
    field!(sender, SeqState.last_ack).update(before.sender.last_ack, after.sender.last_ack);
    field!(sender, SeqState.last_seen).update(before.sender.last_seen, after.sender.last_seen);
    field!(receiver, SeqState.last_ack).update(before.receiver.last_ack, after.receiver.last_ack);

    let is_stored = after.state == before.state
        || if after.state.phase() == Phase::Free {
            entry.release()
        } else {
            entry.transition(after.state)
        };
    if is_stored { Tracked::Forward } else { Tracked::Contended }
}
