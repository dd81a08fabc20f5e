//! The path of a frame that arrives, at XDP or at tc ingress.

use lb_common::{
    counters::{DropReason, Hook, Path},
    layout::{InterfaceInfo, SynCounts},
    net::Hop,
    tcp::{Phase, Side, StateFlags, TcpFlags},
    time::Ticks,
};

use super::{Steps, TcSteps as _, admit, forward, next_hop};
use crate::{
    conntrack::{
        Entry,
        table::{self, Lookup},
    },
    observe::{counters, log, trace},
    packet::{self, Bare, FrameClass, Packet, Segment, Tc},
    select::NO_BACKEND,
    sys::{self, Attempt, Outcome, Verdict, field, maps},
};

/// A second SYN within this time is a duplicate that the network made, not a retransmission.
const DUPLICATE_SYN: Ticks = Ticks::milliseconds(150);

/// Handles a frame that arrived at tc, perhaps from a tunnel.
#[inline(always)]
pub(crate) fn run_at_tc(packet: &mut Tc) -> Verdict {
    let verdict = 'verdict: {
        if Bare::is(packet) {
            if !packet.adopt_segment(false) && !packet.adopt_icmp() {
                break 'verdict Ok(Outcome::Foreign);
            }
            // Other programs on a tunnel would misread the header.
            packet.end_chain();
        }
        run(packet, Hook::Ingress)
    };
    if !packet.is_sent() {
        packet.clear_mark();
    }
    verdict
}

/// Handles a frame that arrived.
#[inline(always)]
pub(crate) fn run<P: Steps>(packet: &mut P, hook: Hook) -> Verdict {
    if packet.is_on_loopback() && !packet.is_recirculated() {
        // Egress has seen the frame already.
        return Ok(Outcome::Foreign);
    }
    match packet::prefilter(packet) {
        FrameClass::Foreign => return Ok(Outcome::Foreign),
        FrameClass::Icmp => return packet.relay_icmp(),
        FrameClass::Unusual => {}
        class => match packet.fast_path(class == FrameClass::TcpIpv4) {
            Attempt::Sent => {
                counters::count(Path::FastPath);
                return Ok(Outcome::Forwarded);
            }
            Attempt::Failed => return Err(DropReason::Contended),
            Attempt::Declined => {}
        },
    }
    let mut segment = Segment::blank();
    if !packet.parse(&mut segment) {
        return Ok(Outcome::Foreign);
    }
    let Some(found) = look_up(packet, &segment).filter(|_| packet.is_for_host()) else {
        return Ok(Outcome::Foreign);
    };
    trace::begin(packet, hook);
    if let Some(defect) = segment.defect() {
        return Err(defect);
    }
    if table::is_frozen() {
        return Err(DropReason::Resizing);
    }
    if P::CAN_DEFER && segment.has_partial_checksum(packet) {
        return Ok(Outcome::Deferred);
    }
    match slow_path(packet, &segment, found) {
        Err(reason) if reason.is_refusal() || reason == DropReason::Challenged => {
            Err(refuse(packet, &segment, reason))
        }
        // A packet from the host has lost its route in the redirect from egress.
        Ok(outcome @ (Outcome::Foreign | Outcome::Local)) if packet.is_on_loopback() => {
            packet.send(&Hop::LOOPBACK).map(|()| outcome)
        }
        verdict => verdict,
    }
}

/// The conntrack entry of a segment that is ours, which need not have one. `None` for any other.
#[inline(always)]
pub(super) fn look_up(packet: &impl Packet, segment: &Segment) -> Option<Lookup> {
    let mut found = table::look_up(segment.tuple());
    if found.is_sent_by_host() && !packet.is_on_loopback() {
        // The host sends this tuple itself, so the segment is spoofed and must not touch the entry.
        found = Lookup::NONE;
    }
    // A transit interface carries only what is open. A pod's bridge gets what its veth has handed on.
    let is_open = found.is_found() && !found.is_local_client() && !segment.flags().is_initial_syn();
    let is_ours = is_open
        || ((found.is_found() || admit::is_ours(segment))
            && (packet.is_recirculated()
                || maps::interface_role(packet.interface()) != InterfaceInfo::TRANSIT));
    is_ours.then_some(found)
}

/// Forwards a segment of ours by its conntrack entry, which a SYN may first create or replace.
#[inline(always)]
fn slow_path(packet: &mut impl Steps, segment: &Segment, found: Lookup) -> Verdict {
    let (entry, side, is_new) = 'entry: {
        let mut avoided = NO_BACKEND;
        if let Some((entry, side)) = found.entry() {
            if side == Side::Client && is_unanswered(&entry, segment) {
                avoided = entry.backend();
                if let Some(counts) = maps::syn_counts(avoided) {
                    field!(counts, SynCounts.unanswered).increment();
                }
            }
            if !evict_stale(&entry, segment, avoided != NO_BACKEND) {
                if segment.flags().is_initial_syn() {
                    admit::readmit(packet, segment)?;
                }
                break 'entry (entry, side, false);
            }
        }
        let mut has_asked = false;
        let Some(entry) = admit::admit(packet, segment, avoided, &mut has_asked)? else {
            return Ok(if has_asked { Outcome::Asked } else { Outcome::Foreign });
        };
        (entry, Side::Client, true)
    };
    let verdict = forward::forward(packet, segment, entry, side);
    if is_new && verdict.is_err() {
        entry.release();
    }
    verdict
}

/// Whether the segment is another SYN from a client whose last SYN the backend left unanswered.
#[inline(always)]
fn is_unanswered(entry: &Entry, segment: &Segment) -> bool {
    if entry.state().phase() != Phase::SynSent || !segment.flags().is_initial_syn() {
        return false;
    }
    entry.client_isn_plus_one() != segment.fields().seq.wrapping_add(1)
        || (!entry.state().contains(StateFlags::CHALLENGE_ACK_SEEN)
            && entry.idle(sys::now()) > DUPLICATE_SYN)
}

/// Evicts an entry that the segment should not follow. Returns whether the segment now has no entry.
#[inline(always)]
fn evict_stale(entry: &Entry, segment: &Segment, is_unanswered: bool) -> bool {
    let is_stale = entry.state().is_over()
        && (segment.flags().is_initial_syn() || entry.has_timed_out(sys::now()));
    let is_released = (is_stale || is_unanswered) && entry.release();
    // The backend's SYN-ACK may change the state of an unanswered entry on another CPU first. The
    // release then fails, and the SYN follows the entry as a retransmission.
    is_released || is_stale
}

/// Sends a RST or a challenge to the segment's sender. Returns `reason`, or else why none was sent.
#[inline(always)]
fn refuse(packet: &mut impl Steps, segment: &Segment, reason: DropReason) -> DropReason {
    if segment.flags().contains(TcpFlags::RST) {
        return DropReason::OutOfState;
    }
    if segment.has_ip_options() {
        return DropReason::IpOptions;
    }
    if !packet.replace_with_reply(segment, reason == DropReason::Challenged)
        || next_hop::answer(packet, segment.tuple()).is_err()
    {
        return DropReason::Internal;
    }
    log::refusal(reason);
    reason
}
