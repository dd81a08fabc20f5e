//! The path of a frame that comes in, the same at both hooks and for both address families.

use lb_common::{
    counters::{DropReason, Hook, Path},
    net::Hop,
    tcp::{Flags, Marks, Phase, Side, State},
    time::Ticks,
};

use crate::{
    admit, forward, kernel,
    packet::{self, Glance, Packet, Segment},
    report::{self, Attempt, Outcome},
    select::NO_BACKEND,
    shared::field,
    table::{self, Entry},
    trace,
};

/// A second SYN within this time is a copy that the network made, not a retransmission.
const DUPLICATE_SYN: Ticks = Ticks::milliseconds(150);

/// Handles a frame that came in.
#[inline(always)]
pub fn incoming<P: Packet>(packet: &mut P, hook: Hook) -> Result<Outcome, DropReason> {
    if packet.is_on_loopback() && !packet.came_again() {
        // Egress has seen it already.
        return Ok(Outcome::Foreign);
    }
    match packet::glance(packet) {
        Glance::Foreign => return Ok(Outcome::Foreign),
        Glance::Icmp => return packet.relay_icmp(),
        Glance::Unusual => {}
        family => match packet.shortcut(family == Glance::Ipv4) {
            Attempt::Sent => {
                report::increment(Path::FastPath.into());
                return Ok(Outcome::Forwarded);
            }
            Attempt::Failed => return Err(DropReason::Contended),
            Attempt::Declined => {}
        },
    }
    let mut segment = Segment::blank();
    if !packet.read(&mut segment) {
        return Ok(Outcome::Foreign);
    }
    let known = table::find(&segment.tuple)
        .filter(|(entry, side)| packet.is_on_loopback() || !entry.is_sent_by_host(*side));
    if (known.is_none() && !admit::concerns_us(&segment)) || !packet.is_for_host() {
        return Ok(Outcome::Foreign);
    }
    trace::begin(packet, hook);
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
        Err(reason) if reason.is_refusal() => Err(refuse(packet, &segment, reason)),
        // A packet from the host has lost its route on the way here.
        Ok(outcome @ (Outcome::Foreign | Outcome::Local)) if packet.is_on_loopback() => {
            packet.send(&Hop::LOOPBACK).map(|()| outcome)
        }
        outcome => outcome,
    }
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
                admit::readmit(packet, segment)?;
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

/// Sends a RST back the way that the segment came. Returns `reason`, or else why it could not.
#[inline(always)]
fn refuse(packet: &mut impl Packet, segment: &Segment, reason: DropReason) -> DropReason {
    if segment.control.flags.any(Flags::RST) {
        return DropReason::OutOfState;
    }
    if segment.has_ip_options() {
        return DropReason::IpOptions;
    }
    let Ok(back) = packet::arrival(packet) else { return DropReason::Internal };
    if !packet.turn_into_reset(segment) || packet.send(&back).is_err() {
        return DropReason::Internal;
    }
    report::shortage(reason);
    reason
}
