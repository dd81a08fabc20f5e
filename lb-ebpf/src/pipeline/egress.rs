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
    HookSteps as _, Steps as _, TcSteps as _, admit, fast_path, forward, guard, handed_over, local,
    mtu, next_hop, policy, retry,
};
use crate::{
    conntrack::{
        Entry,
        table::{self, Lookup},
    },
    observe::trace,
    packet::{self, Bare, FrameClass, Packet as _, Segment, Tc},
    select::NO_BACKEND,
    sys::{Attempt, Fast, Outcome, Verdict, field, maps, setting},
};

/// Handles a frame that leaves.
#[inline(always)]
pub(crate) fn run(packet: &mut Tc) -> Verdict {
    if packet.take_sent_mark() || packet.is_from_agent() {
        // A CNI's program has not seen this flow begin, and Calico's would drop it for that.
        packet.end_chain();
        return Ok(Outcome::Foreign);
    }
    if packet.is_to_turn_round() {
        packet.turn_round();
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
        || guard::guarded_backend(tuple, 0) != NO_BACKEND
        || (segment.flags().is_initial_syn()
            && (maps::frontend(&tuple.receiver()).is_some() || needs_port_reservation(tuple)))
}

#[inline(always)]
fn handle(packet: &mut Tc) -> Verdict {
    let class = packet::prefilter(packet);
    if matches!(class, FrameClass::Foreign | FrameClass::Icmp) || packet.has_vlan_tag() {
        return Ok(Outcome::Foreign);
    }
    if class != FrameClass::Unusual {
        let (is_ipv4, mut done) = (class == FrameClass::TcpIpv4, Fast::ForLocalClient);
        if !packet.is_on_loopback() {
            done = packet.fast_path_from_local(is_ipv4);
        }
        if done == Fast::ForLocalClient {
            done = packet.fast_path_of_local_client(is_ipv4, true);
        } else if done == Fast::Local {
            packet.end_chain();
        }
        if let Some(verdict) = fast_path::verdict(done) {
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
            Attempt::Sent => return Ok(Outcome::Admitted),
            Attempt::Failed => return Err(DropReason::Contended),
        }
    }
    let (tuple, is_syn) = (segment.tuple(), segment.flags().is_initial_syn());
    let found = table::look_up(tuple);
    if let Some((entry, side)) = found.entry()
        && !(is_syn && entry.state().is_over() && !table::is_frozen() && entry.release())
    {
        if found.is_sent_by_host() && !packet.is_on_loopback() {
            if entry.is_transparent() {
                return packet.observe(&segment, &found);
            }
            trace_and_check(packet, &segment)?;
            return nat_in_place(packet, &segment, entry, side);
        }
        if packet.is_on_loopback() || is_from_host_client(&entry, side) {
            return redirect_to_ingress(packet);
        }
    } else if is_syn && packet.is_from_host() && local::needs_entry(packet, &segment) {
        return redirect_to_ingress(packet);
    } else if !packet.is_on_loopback() {
        return enter_straight(packet, &segment);
    }
    Ok(Outcome::Foreign)
}

/// Creates the entry of a straight connection to a backend, if it is guarded or needs a port
/// reservation. Only in the latter case may it get another port, if its own is taken.
#[inline(always)]
fn enter_straight(packet: &mut Tc, segment: &Segment) -> Verdict {
    let has_room = table::has_room_for_straight();
    // Without a reservation, a balanced SYN from that port draws a challenge ACK and takes the next.
    let needs_port = segment.flags().is_initial_syn()
        && needs_port_reservation(segment.tuple())
        && (has_room || is_port_taken(segment));
    let (mut backend, mut without_entry) = (guard::backend_of(packet, segment), Outcome::Foreign);
    if backend != NO_BACKEND {
        without_entry = Outcome::Unguarded;
        if !has_room || table::is_frozen() || segment.defect().is_some() {
            backend = NO_BACKEND;
        }
    }
    if needs_port {
        trace_and_check(packet, segment)?;
    } else if backend == NO_BACKEND {
        return Ok(without_entry);
    }
    let mode = if backend == NO_BACKEND { Mode::PortReservation } else { Mode::Guarded };
    match admit::create_entry(packet, segment, backend, mode.flags(), Port::ANY) {
        Ok(entry) if entry.is_transparent() => {
            let found = Lookup::new(IndexValue::new(entry.slot(), Side::Client), entry.state());
            packet.observe(segment, &found)
        }
        Ok(entry) if needs_port => nat_in_place(packet, segment, entry, Side::Client),
        Ok(entry) => {
            entry.release();
            Ok(without_entry)
        }
        // The connection can do without an entry, unless its replies would match another's.
        Err(_) if needs_port && is_port_taken(segment) => Err(DropReason::Contended),
        Err(_) => Ok(without_entry),
    }
}

/// Whether the replies to a straight connection would match another connection's entry.
#[inline(always)]
fn is_port_taken(segment: &Segment) -> bool {
    table::look_up(&segment.tuple().reversed()).is_found()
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
