//! The path of a frame that leaves, at tc egress.
//!
//! A frame that must go elsewhere than the host's routes say is redirected to ingress on the loopback
//! interface. So one program does all the balancing, and netfilter's conntrack sees each leg by itself.

use lb_common::{
    counters::{DropReason, Hook},
    layout::{IndexValue, RoleFlags},
    net::{Hop, Mac, Port, Tuple},
    tcp::{Mode, Phase, Side, StateFlags, TcpFlags},
};

use super::{
    Steps as _, TcSteps as _, admit, fast_path, forward, handed_over, local, mtu, next_hop, policy,
    retry,
};
use crate::{
    conntrack::{Entry, table},
    observe::trace,
    packet::{self, Bare, FrameClass, Packet as _, Segment, Tc},
    select::NO_BACKEND,
    sys::{Attempt, Outcome, Verdict, field, maps, setting},
};

/// Handles a frame that leaves.
#[inline(always)]
pub(crate) fn run(packet: &mut Tc) -> Verdict {
    if packet.take_sent_mark() || packet.is_from_agent() {
        // A CNI's program has not seen this flow begin, and Calico's would drop it for that.
        packet.end_chain();
        return Ok(Outcome::Foreign);
    }
    if packet.is_copy() {
        return handed_over::on_copy(packet);
    }
    let is_bare = Bare::is(packet);
    if is_bare && !packet.adopt_segment(true) {
        return Ok(Outcome::Foreign);
    }
    let outcome = handle(packet)?;
    if is_bare && !packet.is_sent() && !matches!(outcome, Outcome::Consumed) {
        // Only a redirect takes the header off again.
        let interface = packet.interface();
        packet.send(&Hop { interface, neighbour: Mac::UNKNOWN, own: Mac::UNKNOWN })?;
    }
    Ok(outcome)
}

/// Whether [`handle`] might do anything with the segment.
#[inline(always)]
pub(super) fn may_be_ours(segment: &Segment) -> bool {
    let tuple = segment.tuple();
    table::look_up(tuple).is_found()
        || (segment.flags().is_initial_syn()
            && (maps::frontend(&tuple.receiver()).is_some() || needs_port_reservation(tuple)))
}

#[inline(always)]
fn handle(packet: &mut Tc) -> Verdict {
    let class = packet::prefilter(packet);
    if matches!(class, FrameClass::Foreign | FrameClass::Icmp) || packet.has_vlan_tag() {
        return Ok(Outcome::Foreign);
    }
    if class != FrameClass::Unusual && !packet.is_on_loopback() {
        let attempt = packet.fast_path_from_local(class == FrameClass::TcpIpv4);
        if let Some(verdict) = fast_path::verdict(attempt, Outcome::Local) {
            packet.end_chain();
            return verdict;
        }
    }
    let mut segment = Segment::blank();
    if !packet.parse(&mut segment) {
        return Ok(Outcome::Foreign);
    }
    if policy::may_show_consent(packet, &segment) {
        match packet.resume_pod_syn(&segment) {
            Attempt::Declined => {}
            Attempt::Sent | Attempt::Redirected => return Ok(Outcome::Admitted),
            Attempt::Failed => return Err(DropReason::Contended),
        }
    }
    let (tuple, is_syn) = (segment.tuple(), segment.flags().is_initial_syn());
    let found = table::look_up(tuple);
    if let Some((entry, side)) = found.entry()
        && !(is_syn && entry.state().is_over() && !table::is_frozen() && entry.release())
    {
        if found.is_sent_by_host() && !packet.is_on_loopback() {
            trace_and_check(packet, &segment)?;
            return nat_in_place(packet, &segment, entry, side);
        }
        if packet.is_on_loopback() || is_from_host_client(&entry, side) {
            return redirect_to_ingress(packet);
        }
    } else if is_syn {
        if packet.is_from_host() && local::needs_entry(packet, &segment) {
            return redirect_to_ingress(packet);
        }
        if !packet.is_on_loopback() && needs_port_reservation(tuple) {
            return reserve_port(packet, &segment);
        }
    }
    Ok(Outcome::Foreign)
}

/// Creates a [`Mode::PortReservation`] for a SYN, which gets another port if its own is taken.
#[inline(always)]
fn reserve_port(packet: &mut Tc, segment: &Segment) -> Verdict {
    trace_and_check(packet, segment)?;
    match admit::create_entry(packet, segment, NO_BACKEND, Mode::PortReservation.flags(), Port::ANY)
    {
        Ok(entry) => nat_in_place(packet, segment, entry, Side::Client),
        // The connection can do without an entry, unless its replies would match another's.
        Err(_) if !table::look_up(&segment.tuple().reversed()).is_found() => Ok(Outcome::Foreign),
        Err(_) => Err(DropReason::Contended),
    }
}

/// Traces a segment that egress is about to change, and checks that it may.
#[inline(always)]
fn trace_and_check(packet: &mut Tc, segment: &Segment) -> Result<(), DropReason> {
    trace::begin(packet, Hook::Egress);
    if table::is_frozen() {
        return Err(DropReason::Resizing);
    }
    segment.defect().map_or(Ok(()), Err)
}

/// Applies NAT to a segment that goes on by the host's route.
#[inline(always)]
fn nat_in_place(packet: &mut Tc, segment: &Segment, entry: Entry, side: Side) -> Verdict {
    if side == Side::Client {
        return forward::track_and_nat(packet, segment, entry, side).map(|()| Outcome::Local);
    }
    if let Some(verdict) = retry::if_rejected(packet, segment, &entry) {
        return verdict;
    }
    let has_nat = !entry.tuple(Side::Client).equals(&segment.tuple().reversed());
    if has_nat {
        // Later programs saw the client's segments after NAT, and would not know the reply.
        packet.end_chain();
        if entry.state().allows_local_fast_path() {
            forward::fill_flow_cache(segment.tuple(), IndexValue::new(entry.slot(), side).0);
        }
    }
    let is_remote = !entry.state().contains(StateFlags::LOCAL_CLIENT);
    let hop = if has_nat && is_remote { next_hop::by_rule(&entry) } else { None };
    if let Some(hop) = &hop {
        mtu::enforce_for_host(packet, segment, hop.interface)?;
    }
    let needs_report = handed_over::on_backend_segment(packet, segment, &entry);
    forward::track_and_nat(packet, segment, entry, side)?;
    if needs_report {
        packet.report_reply(entry.slot());
        if entry.state().phase() == Phase::SynSent && segment.flags().contains(TcpFlags::RST) {
            // The entry node gives the client another backend.
            return Ok(Outcome::Consumed);
        }
    }
    hop.map_or(Ok(()), |hop| packet.send(&hop)).map(|()| Outcome::Local)
}

#[inline(always)]
fn redirect_to_ingress(packet: &mut Tc) -> Verdict {
    packet.recirculate(&Hop::LOOPBACK, 0).map(|()| Outcome::Looped)
}

/// Whether `side` is the client, and is one of the host's own sockets.
#[inline(always)]
fn is_from_host_client(entry: &Entry, side: Side) -> bool {
    side == Side::Client
        && entry.state().contains(StateFlags::LOCAL_CLIENT)
        && field!(entry.client_hop(), Hop.interface).get() == Hop::LOOPBACK.interface
}

/// Whether a SYN goes straight to a backend, from an address and port that SNAT uses too.
///
/// kube-proxy masquerades pods to any port from 1024 up, so no range is safe from that.
#[inline(always)]
fn needs_port_reservation(tuple: &Tuple) -> bool {
    setting!(node_ports).contains(tuple.source_port)
        && maps::roles(&tuple.destination, tuple.destination_port).contains(RoleFlags::BACKEND)
        && maps::roles(&tuple.source, Port::ANY).contains(RoleFlags::SNAT_SOURCE)
}
