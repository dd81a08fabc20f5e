//! Takes a segment of a known connection to its other side.

use lb_common::{
    counters::DropReason,
    layout::{Backend, Connection, Roles},
    net::{Hop, Mac, Tuple},
    tcp::{Control, Flags, Marks, Phase, Side, State, Track},
};

use crate::{
    hints, kernel, local,
    maps::{self, setting},
    mtu,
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
    if entry.state.has(State::SHARED) && is_standby(&entry) {
        // A pod's connection through the peer that has the address must get there.
        let is_pod = local::is_inner(packet) && !packet.is_on_loopback();
        return if is_pod { Ok(Outcome::Foreign) } else { Err(DropReason::Standby) };
    }
    if !entry.state.is_established() {
        check_phase(segment, &entry, side)?;
        if side == Side::Backend
            && let Some(outcome) = retry::if_turned_away(packet, segment, &entry)
        {
            return outcome;
        }
    }
    if side == Side::Client {
        if !entry.state.has(State::INNER) {
            remember_way_back(packet, &entry);
        } else if way_to_client(&entry).interface != packet.interface() {
            return Err(DropReason::OutOfState);
        }
    }
    if entry.state.has_any(State::LOCAL | State::OWN) {
        // The stack builds a socket buffer anyway, and tc sees segments after they were merged.
        if P::CAN_DEFER {
            return Ok(Outcome::Deferred);
        }
        translate(packet, segment, entry, side)?;
        return Ok(Outcome::Local);
    }

    let hop = way_to(&entry, side.peer())?;
    if !packet.reaches(&hop) {
        return Ok(Outcome::Deferred);
    }
    if entry.state.is_plain() && hop.interface == packet.interface() {
        hints::remember(&segment.tuple, entry.link_of(side));
    }
    mtu::fit(packet, segment, hop.interface)?;
    packet::spend_hop(packet, segment.tuple.source.is_ipv4())?;
    translate(packet, segment, entry, side)?;
    packet.send(&hop)?;
    Ok(Outcome::Forwarded)
}

#[inline(always)]
pub fn is_standby(entry: &Entry) -> bool {
    let client = entry.tuple(Side::Client);
    let client = client.lend();
    setting!(has_standby) != 0
        && maps::roles(&client.destination, client.destination_port).has(Roles::STANDBY)
}

/// What ends a connection before, or after, it is established.
#[inline(always)]
fn check_phase(segment: &Segment, entry: &Entry, side: Side) -> Result<(), DropReason> {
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
    Ok(())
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

/// Replies go back the way that the client's last segment came, which needs no route look-up.
#[inline(always)]
pub fn remember_way_back(packet: &impl Packet, entry: &Entry) {
    let (hop, epoch) = (
        field!(entry.connection, Connection.client_hop),
        field!(entry.connection, Connection.hop_epoch),
    );
    if let Ok(arrival) = packet::arrival(packet)
        && !hop.holds(&arrival)
    {
        hop.set(arrival);
    }
    epoch.update(epoch.get(), setting!(hop_epoch));
}

/// Where frames for this side of the connection go.
#[inline(always)]
pub fn way_to(entry: &Entry, side: Side) -> Result<Hop, DropReason> {
    let hop = match side {
        Side::Client => way_to_client(entry),
        Side::Backend => {
            field!(maps::backend(entry.backend()).ok_or(DropReason::Internal)?, Backend.hop).get()
        }
    };
    if hop.interface == 0 { Err(DropReason::NoRoute) } else { Ok(hop) }
}

/// If the network changed since the client last spoke, the kernel's tables know better than we.
#[inline(always)]
fn way_to_client(entry: &Entry) -> Hop {
    let mut hop = field!(entry.connection, Connection.client_hop).get();
    if field!(entry.connection, Connection.hop_epoch).get() != setting!(hop_epoch)
        && !entry.state.has(State::INNER)
    {
        hop.neighbour = Mac::UNKNOWN;
    }
    hop
}
