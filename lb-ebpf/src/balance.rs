//! The path of a frame, the same at both hooks and for both address families.

use lb_common::{
    counters::DropReason,
    tcp::{Flags, Marks, Phase, Side, State},
    time::Ticks,
};

use crate::{
    admit, forward, kernel,
    packet::{self, Packet, Segment, Steps as _, Tc},
    report::{self, Outcome},
    retry,
    select::NO_BACKEND,
    shared::field,
    table::{self, Entry},
};

/// A second SYN within this time is a copy that the network made, not a retransmission.
const DUPLICATE_SYN: Ticks = Ticks::milliseconds(150);

/// Handles a frame that came in.
#[inline(always)]
pub fn incoming<P: Packet>(packet: &mut P) -> Result<Outcome, DropReason> {
    let mut segment = Segment::blank();
    if !packet.read(&mut segment) {
        return Ok(Outcome::Foreign);
    }
    // What a local backend sends is translated on its way out. Coming in, it is a forgery.
    let known = table::find(&segment.tuple).filter(|(entry, side)| !is_local_reply(entry, *side));
    if (known.is_none() && !admit::concerns_us(&segment)) || !packet.is_for_host() {
        return Ok(Outcome::Foreign);
    }
    if let Some(defect) = segment.defect {
        return Err(defect);
    }
    if table::is_frozen() {
        return Err(DropReason::Resizing);
    }
    if P::CAN_DEFER && segment.checksum_is_unfinished(packet) {
        return Ok(Outcome::Deferred);
    }
    match balance(packet, &segment, known) {
        Err(reason) if reason.is_refusal() => refuse(packet, &segment, reason),
        outcome => outcome,
    }
}

/// Handles a frame that leaves.
#[inline(always)]
pub fn outgoing(packet: &mut Tc) -> Result<Outcome, DropReason> {
    let mut segment = Segment::blank();
    if packet.is_from_host()
        && packet.read(&mut segment)
        && let Some((entry, side)) = table::find(&segment.tuple)
        && is_local_reply(&entry, side)
    {
        if let Some(defect) = segment.defect {
            return Err(defect);
        }
        if table::is_frozen() {
            return Err(DropReason::Resizing);
        }
        if let Some(outcome) = retry::if_turned_away(packet, &segment, &entry) {
            return outcome;
        }
        forward::translate(packet, &segment, entry, side)?;
        return Ok(Outcome::Local);
    }
    Ok(Outcome::Foreign)
}

#[inline(always)]
fn is_local_reply(entry: &Entry, side: Side) -> bool {
    side == Side::Backend && entry.state.has(State::LOCAL)
}

#[inline(always)]
fn balance(
    packet: &mut impl Packet,
    segment: &Segment,
    known: Option<(Entry, Side)>,
) -> Result<Outcome, DropReason> {
    let unanswered =
        known.filter(|(entry, side)| *side == Side::Client && is_unanswered(entry, segment));
    let avoided = unanswered.map_or(NO_BACKEND, |(entry, _)| entry.backend());
    let (entry, side, is_new) = match known {
        Some((entry, side)) if !make_way(&entry, segment, avoided != NO_BACKEND) => {
            if segment.control.flags.opens() {
                admit::readmit(segment)?;
            }
            (entry, side, false)
        }
        _ => match admit::admit(packet, segment, avoided)? {
            Some(entry) => (entry, Side::Client, true),
            None => return Ok(Outcome::Foreign),
        },
    };
    let outcome = forward::incoming(packet, segment, entry, side);
    if is_new && outcome.is_err() {
        entry.release();
    }
    outcome
}

/// Whether the segment is a client's SYN again, after its backend said nothing to the last.
#[inline(always)]
fn is_unanswered(entry: &Entry, segment: &Segment) -> bool {
    if entry.state.phase() != Phase::SynSent || !segment.control.flags.opens() {
        return false;
    }
    let first_byte = field!(entry.marks(Side::Client), Marks.end).get();
    first_byte != segment.control.sequence.wrapping_add(1)
        || (!entry.state.has(State::CHALLENGED) && entry.idle(kernel::now()) > DUPLICATE_SYN)
}

/// Frees an entry that the segment should not follow, and says whether the way is clear.
#[inline(always)]
fn make_way(entry: &Entry, segment: &Segment, is_unanswered: bool) -> bool {
    let stale = entry.state.is_over()
        && (segment.control.flags.opens() || entry.has_expired(kernel::now()));
    let released = (stale || is_unanswered) && entry.release();
    // A SYN-ACK may win the race for an unanswered one, which then stays.
    released || stale
}

/// Sends a RST back the way that the segment came.
#[inline(always)]
fn refuse(
    packet: &mut impl Packet,
    segment: &Segment,
    reason: DropReason,
) -> Result<Outcome, DropReason> {
    if segment.control.flags.any(Flags::RST) {
        return Err(DropReason::OutOfState);
    }
    if segment.has_ip_options() {
        return Err(DropReason::IpOptions);
    }
    let back = packet::arrival(packet)?;
    if !packet.turn_into_reset(segment) {
        return Err(DropReason::Internal);
    }
    packet.send(&back)?;
    report::refusal(reason);
    Ok(Outcome::Refused)
}
