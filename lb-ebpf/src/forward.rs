//! Takes a segment of a known connection to its other side.

use lb_common::{
    counters::DropReason,
    layout::{Backend, Connection, Settings},
    net::{Hop, Mac, Tuple},
    tcp::{Control, Flags, Marks, Phase, Side, State, Track},
};

use crate::{
    kernel, maps,
    packet::{self, Packet, Segment},
    report::Outcome,
    retry,
    shared::field,
    table::{self, Entry},
};

/// How often a segment's effect is worked out anew when the other direction changed the state first.
const ATTEMPTS: usize = 3;

/// Handles a segment that came in from `side`.
///
/// XDP defers before it changes the frame or the connection's state, so tc starts from scratch.
#[inline(always)]
pub fn incoming<P: Packet>(
    packet: &mut P,
    segment: &Segment,
    entry: Entry,
    side: Side,
) -> Result<Outcome, DropReason> {
    let acknowledges =
        segment.control.flags.0 & (Flags::ACK | Flags::SYN | Flags::RST) == Flags::ACK;
    if entry.state.phase() == Phase::SynReceived
        && side == Side::Client
        && acknowledges
        && table::is_full()
    {
        // Other handshakes took the last places while this one was under way.
        entry.release();
        return Err(DropReason::TableFull);
    }
    if entry.state.phase() == Phase::Aborted && !segment.control.flags.any(Flags::RST) {
        return Err(DropReason::BackendLost);
    }
    if side == Side::Client {
        remember_way_back(packet, &entry)?;
    } else if let Some(outcome) = retry::if_turned_away(packet, segment, &entry) {
        return outcome;
    }
    if entry.state.has(State::LOCAL) {
        // The stack builds a socket buffer anyway, and tc sees segments after they were merged.
        if P::CAN_DEFER {
            return Ok(Outcome::Deferred);
        }
        translate(packet, segment, entry, side)?;
        return Ok(Outcome::Local);
    }

    let hop = match side {
        Side::Client => way_to_backend(&entry)?,
        Side::Backend => way_to_client(&entry),
    };
    if !packet.reaches(&hop) {
        return Ok(Outcome::Deferred);
    }
    packet::spend_hop(packet, segment)?;
    translate(packet, segment, entry, side)?;
    packet.send(&hop)?;
    Ok(Outcome::Forwarded)
}

/// Tracks a segment from `side`, and gives it the tuple that the other side expects.
#[inline(always)]
pub fn translate(
    packet: &mut impl Packet,
    segment: &Segment,
    entry: Entry,
    side: Side,
) -> Result<(), DropReason> {
    let mut to: Tuple = bytemuck::cast(kernel::zeros::<9>());
    for _ in 0..ATTEMPTS {
        match track(entry.slot, entry.state.0, side == Side::Client, &segment.control, &mut to) {
            Tracked::Forward => {
                return packet.translate(segment, &to).then_some(()).ok_or(DropReason::Internal);
            }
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
extern "C" fn track(
    slot: u32,
    found_in: u32,
    from_client: bool,
    segment: &Control,
    to: &mut Tuple,
) -> Tracked {
    let (Some(mut entry), Some(segment), Some(to)) =
        (Entry::at(slot), kernel::checked(segment), kernel::checked_mut(to))
    else {
        return Tracked::Contended;
    };
    let side = if from_client { Side::Client } else { Side::Backend };
    // Copied before the state is read again, which shows whether the slot was reused meanwhile.
    *to = entry.tuple(side.peer()).get().reversed();
    entry.state = entry.word().get();
    if !entry.state.same_connection(State(found_in)) {
        return Tracked::Contended;
    }
    let (own, peer) = (entry.marks(side), entry.marks(side.peer()));
    let before = Track { state: entry.state, own: own.get(), peer: peer.get() };
    let mut after = before;
    if !after.advance(side, segment, kernel::now()) {
        return Tracked::OutOfState;
    }
    field!(own, Marks.end).update(before.own.end, after.own.end);
    field!(own, Marks.acknowledged).update(before.own.acknowledged, after.own.acknowledged);
    field!(own, Marks.seen).update(before.own.seen, after.own.seen);
    field!(peer, Marks.acknowledged).update(before.peer.acknowledged, after.peer.acknowledged);

    let settled = after.state == before.state
        || if after.state.phase() == Phase::Free {
            entry.release()
        } else {
            entry.transition(after.state)
        };
    if settled { Tracked::Forward } else { Tracked::Contended }
}

#[inline(always)]
fn hop_epoch() -> u32 {
    maps::settings().map_or(0, |settings| field!(settings, Settings.hop_epoch).get())
}

/// Replies go back the way that the client's last segment came, which needs no route look-up.
#[inline(always)]
fn remember_way_back(packet: &impl Packet, entry: &Entry) -> Result<(), DropReason> {
    let (hop, epoch) = (
        field!(entry.connection, Connection.client_hop),
        field!(entry.connection, Connection.hop_epoch),
    );
    hop.update(hop.get(), packet::arrival(packet)?);
    epoch.update(epoch.get(), hop_epoch());
    Ok(())
}

/// If the network changed since the client last spoke, the kernel's tables know better than we.
#[inline(always)]
fn way_to_client(entry: &Entry) -> Hop {
    let mut hop = field!(entry.connection, Connection.client_hop).get();
    if field!(entry.connection, Connection.hop_epoch).get() != hop_epoch() {
        hop.neighbour = Mac::UNKNOWN;
    }
    hop
}

#[inline(always)]
fn way_to_backend(entry: &Entry) -> Result<Hop, DropReason> {
    let backend = maps::backend(entry.backend()).ok_or(DropReason::Internal)?;
    let hop = field!(backend, Backend.hop).get();
    if hop.interface == 0 { Err(DropReason::NoRoute) } else { Ok(hop) }
}
