//! The path of a frame that arrives, at XDP or at tc ingress.

use lb_common::{
    counters::{DropReason, Hook},
    layout::InterfaceInfo,
    net::Hop,
    tcp::{Phase, Side, TcpFlags},
};

use super::{
    Steps, TcSteps as _, admit, direct, fast_path,
    handed_over::{self, About},
    next_hop, retry,
};
use crate::{
    conntrack::table::{self, Lookup},
    observe::{log, trace},
    packet::{self, Bare, FrameClass, Packet, Segment, Tc},
    sys::{Fast, Outcome, Verdict, maps},
};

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
        class => {
            let is_ipv4 = class == FrameClass::TcpIpv4;
            let done = match packet.fast_path(is_ipv4) {
                Fast::Declined => packet.fast_path_to_local(is_ipv4),
                Fast::ForLocalClient => packet.fast_path_of_local_client(is_ipv4, false),
                done => done,
            };
            if let Some(verdict) = fast_path::verdict(done) {
                return verdict;
            }
        }
    }
    let mut segment = Segment::blank();
    if !packet.parse(&mut segment) {
        return Ok(Outcome::Foreign);
    }
    let is_to_direct_port = |segment: &Segment| handed_over::direct_port(segment.tuple()).is_some();
    let found = 'found: {
        if direct::may_be_report(&segment) && packet.is_for_host() {
            let found = packet.take_report(&mut segment);
            if segment.is_report() {
                break 'found found;
            }
        }
        if P::CAN_DEFER && is_to_direct_port(&segment) {
            return Ok(Outcome::Deferred);
        }
        match look_up(packet, &segment) {
            Some(found) if packet.is_for_host() => found,
            None if !P::CAN_DEFER && is_to_direct_port(&segment) && packet.is_for_host() => {
                let found = packet.take_handed_over(&mut segment);
                if !segment.is_handed_over() {
                    let is_test = handed_over::is_test(&segment);
                    return Ok(if is_test { Outcome::Consumed } else { Outcome::Foreign });
                }
                found
            }
            _ => return Ok(Outcome::Foreign),
        }
    };
    if segment.is_report() && !found.is_found() {
        return Ok(Outcome::Consumed);
    }
    if found.is_transparent() {
        return packet.observe(&segment, &found);
    }
    trace::begin(packet, hook);
    if let Some(defect) = segment.defect() {
        return Err(defect);
    }
    if table::is_frozen() {
        return Err(DropReason::Resizing);
    }
    if P::CAN_DEFER && !segment.is_report() && segment.has_partial_checksum(packet) {
        return Ok(Outcome::Deferred);
    }
    match slow_path(packet, &segment, found) {
        Err(reason) if reason.is_refusal() || reason == DropReason::Challenged => {
            packet.refuse(&segment, reason)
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
    if segment.tuple().destination.is_loopback() && !packet.is_on_loopback() {
        // A neighbour or a pod can send such a frame, and must not reach a loopback frontend by it.
        return None;
    }
    let mut found = table::look_up(segment.tuple());
    if found.is_sent_by_host() && !packet.is_on_loopback() {
        // The host sends this tuple itself, so the segment is spoofed and must not touch the entry.
        found = Lookup::NONE;
    }
    // A transit interface carries only what is open. A pod's bridge gets what its veth has handed on.
    let is_open = found.is_found() && !found.is_local_client() && !segment.flags().is_initial_syn();
    let is_ours = is_open
        || ((found.is_found() || admit::is_to_admit(segment))
            && (packet.is_recirculated()
                || maps::interface_role(packet.interface()) != InterfaceInfo::TRANSIT));
    is_ours.then_some(found)
}

/// Forwards a segment of ours by its conntrack entry, which a SYN may first create or replace.
#[inline(always)]
fn slow_path(packet: &mut impl Steps, segment: &Segment, found: Lookup) -> Verdict {
    let mut admitted = found;
    let is_open = found.is_found() && !found.state().is_over();
    if !segment.is_report() && (!is_open || segment.flags().is_initial_syn()) {
        let outcome = packet.admit(segment, &mut admitted)?;
        if !admitted.is_found() {
            return Ok(outcome);
        }
    }
    if admitted.state().phase() == Phase::SynSent
        && let Some((entry, Side::Backend)) = admitted.entry()
        && !entry.is_standby()
        && let Some(verdict) = retry::if_rejected(packet, segment, &entry)
    {
        return verdict;
    }
    if segment.is_report() {
        return packet.on_report(segment, &admitted);
    }
    let verdict = packet.forward(segment, &admitted);
    if verdict.is_err()
        && admitted != found
        && let Some((new, _)) = admitted.entry()
    {
        new.release();
    }
    verdict
}

/// Sends a RST or a challenge to the segment's sender. Returns `reason`, or else why none was sent.
#[inline(always)]
pub(crate) fn refuse<P: Steps>(
    packet: &mut P,
    segment: &Segment,
    reason: DropReason,
) -> DropReason {
    if segment.flags().contains(TcpFlags::RST) || segment.is_report() {
        return DropReason::OutOfState;
    }
    if segment.has_ip_options() {
        return DropReason::IpOptions;
    }
    if !P::CAN_DEFER && segment.is_handed_over() {
        // The entry node answers the client, or gives it another backend.
        if reason.is_refusal() {
            packet.report_to_sender(segment.direct_port().0.into(), About::Refusal);
        }
        return reason;
    }
    if !packet.replace_with_reply(segment, reason == DropReason::Challenged)
        || next_hop::answer(packet, segment.tuple()).is_err()
    {
        return DropReason::Internal;
    }
    log::refusal(reason);
    reason
}
