//! The path of a frame, the same at both hooks and for both address families.

use lb_common::{
    counters::DropReason,
    tcp::{Flags, Side, State},
};

use crate::{
    admit, forward, kernel,
    packet::{self, Packet, Segment, Steps as _, Tc},
    report::{self, Outcome},
    table::{self, Entry},
};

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
    let (entry, side, is_new) = match known {
        Some((entry, side)) if !make_way(&entry, segment) => {
            if segment.control.flags.opens() {
                admit::readmit(segment)?;
            }
            (entry, side, false)
        }
        _ => match admit::admit(packet, segment)? {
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

/// Frees the entry of a connection that is over, if the segment cannot be one of its stragglers.
#[inline(always)]
fn make_way(entry: &Entry, segment: &Segment) -> bool {
    let stale = entry.state.is_over()
        && (segment.control.flags.opens() || entry.has_expired(kernel::now()));
    if stale {
        entry.release();
    }
    stale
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
