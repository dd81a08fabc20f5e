//! Direct return at the backend's node. [`direct`](super::direct) is the entry node's end.
//!
//! A segment that comes to a direct port gets its frontend back, and is then one for a local backend
//! like any other. What the entry node must know, it is told in reports. Each is built at egress from
//! a copy of a frame, and leaves by the interface that the client's segments come in on.

use lb_common::{
    counters::DropReason,
    layout::{DirectPort, InterfaceInfo, TestAnswer},
    net::{Hop, Mac, Port, Tuple},
    tcp::{Mode, Phase, SeqState, Side, TcpFlags},
};

use super::Steps;
use crate::{
    conntrack::{
        Entry,
        table::{self, Lookup},
    },
    packet::{self, Bare, Packet, Segment, Tc},
    sys::{self, MapPtr, Outcome, Verdict, field, maps, sockets::Socket},
};

/// What a report says of the frame that it is built from.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum About {
    /// It is the backend's segment, after NAT.
    Reply = 0,
    /// It is the client's, and draws a RST.
    Refusal = 1,
    /// It is the client's, and its connection is established.
    Confirmation = 2,
}

/// What stands for the port that `tuple` goes to, if that is one of this node's direct ports.
#[inline(always)]
pub(super) fn direct_port(tuple: &Tuple) -> Option<MapPtr<DirectPort>> {
    maps::direct_port(tuple.destination_port)
        .filter(|port| field!(*port, DirectPort.address).equals(&tuple.destination))
}

/// The tuple that the client sent, for a segment with `tuple` that came to `port`.
#[inline(always)]
pub(super) fn original(tuple: &Tuple, port: MapPtr<DirectPort>) -> Tuple {
    Tuple::new(&tuple.sender(), &field!(port, DirectPort.frontend).get())
}

/// Whether a segment to a direct port that has no entry is an entry node's test of its route.
#[inline(always)]
pub(super) fn is_test(segment: &Segment) -> bool {
    segment.tuple().source_port == segment.tuple().destination_port
        && segment.flags().is_data_or_ack()
}

/// Gives a segment to a direct port its frontend back, if it is a SYN or has an entry, and returns that.
///
/// Any other stays untouched, since it may answer a connection that a masquerade gave this port. The
/// entry node is told, in case it has handed the segment over.
#[inline(always)]
pub(crate) fn take(packet: &mut Tc, segment: &mut Segment) -> Option<Lookup> {
    let port = direct_port(segment.tuple())?;
    let is_syn = segment.flags().is_initial_syn();
    if segment.defect().is_some()
        || maps::interface_role(packet.interface()) != InterfaceInfo::UPLINK
        || (is_syn && packet.find_socket(segment.tuple()) != Socket::None)
    {
        return None;
    }
    let original = original(segment.tuple(), port);
    let found = table::look_up(&original);
    let is_taken = match found.state() {
        state if !state.is_occupied() || (is_syn && state.is_over()) => is_syn,
        state => state.mode() == Mode::DirectLocal,
    };
    if is_taken {
        packet::restore_frontend(packet, segment, &original).ok()?;
        return Some(found);
    }
    if !segment.flags().contains(TcpFlags::RST) {
        report_to_sender(packet, segment.tuple().destination_port, About::Refusal);
    }
    None
}

/// The backend for a segment that was handed over and has no entry, if its port takes new connections.
#[inline(always)]
pub(super) fn backend(segment: &Segment) -> Result<u32, DropReason> {
    let port = maps::direct_port(segment.direct_port()).ok_or(DropReason::Internal)?;
    if !segment.flags().is_initial_syn() {
        Err(DropReason::NoConnection)
    } else if field!(port, DirectPort.is_open).get() == 0 {
        Err(DropReason::NoBackend)
    } else {
        Ok(field!(port, DirectPort.backend).get().into())
    }
}

/// Notes where a client's segment entered, and confirms its connection if the entry node asks.
#[inline(always)]
pub(super) fn on_client_segment(packet: &mut impl Steps, segment: &Segment, entry: &Entry) {
    let port = segment.direct_port();
    entry.set_handed_over_to(DirectPort::even(port));
    if port == DirectPort::even(port) || !(segment.flags() - TcpFlags::FIN).is_data_or_ack() {
        return;
    }
    let isn_plus_one = field!(entry.seq(Side::Backend), SeqState.next_seq).get();
    if entry.state().is_established()
        || (entry.state().phase() == Phase::SynReceived && segment.fields().ack == isn_plus_one)
    {
        packet.report_to_sender(port.0.into(), About::Confirmation);
    }
}

/// Lowers the MSS of a SYN-ACK to what the entry node takes, and says whether the backend's segment
/// must be reported. To be called before it is tracked.
#[inline(always)]
pub(super) fn on_backend_segment(packet: &mut Tc, segment: &Segment, entry: &Entry) -> bool {
    let Some(port) = maps::direct_port(entry.handed_over_to()) else { return false };
    if segment.flags().contains(TcpFlags::SYN) {
        packet.clamp_mss(segment, field!(port, DirectPort.mtu).get());
    }
    let last_ack = field!(entry.seq(Side::Backend), SeqState.last_ack).get();
    segment.fields().needs_report(entry.state(), last_ack)
}

/// Reports a frame that has just come to `port`.
#[inline(always)]
pub(crate) fn report_to_sender(packet: &mut Tc, port: Port, about: About) -> Option<()> {
    packet.send_copy(packet.interface(), note(port, about))
}

/// Reports the backend's segment on the connection in `slot`, which may just have ended.
#[inline(always)]
pub(crate) fn report_reply(packet: &mut Tc, slot: u32) -> Option<()> {
    let entry = Entry::at(slot)?;
    let interface = field!(entry.client_hop(), Hop.interface).get();
    packet.send_copy(interface, note(entry.handed_over_to(), About::Reply))
}

#[inline(always)]
fn note(port: Port, about: About) -> u32 {
    (about as u32) << 16 | u32::from(DirectPort::even(port).0)
}

/// Rebuilds a copy of a frame, which has come to egress, into its report.
#[inline(always)]
pub(super) fn on_copy(packet: &mut Tc) -> Verdict {
    use super::TcSteps as _;

    let note = packet.take_copy();
    if (Bare::is(packet) && Bare(packet).add_header().is_none()) || !packet.build_report(note) {
        return Err(DropReason::Internal);
    }
    // The routes choose the neighbour. The frame's sender may be anyone, and must not get the token.
    let hop = Hop { interface: packet.interface(), neighbour: Mac::UNKNOWN, own: Mac::UNKNOWN };
    packet.send(&hop).map(|()| Outcome::Reporting)
}

/// Replaces the frame with the report that `note` asks for.
#[inline(always)]
pub(crate) fn build_report(packet: &mut Tc, note: u32) -> Option<()> {
    let mut segment = Segment::blank();
    if !packet.parse(&mut segment) || segment.has_ip_options() {
        return None;
    }
    let (number, about) = (Port(sys::low_half(note)), note >> 16);
    let port = maps::direct_port(number)?;
    let (port, tuple, fields) = (port.as_ref(), segment.tuple(), segment.fields());
    let mut report = packet::blank_report();
    report.token = port.token;
    let mut source = &port.address;
    if about == About::Reply as u32 {
        report.tuple = tuple.reversed();
        report.set_fields(fields);
    } else {
        report.tuple = Tuple::new(&tuple.sender(), &port.frontend);
        let is_refusal = about == About::Refusal as u32;
        report.set_fields(&if is_refusal { fields.rst_reply() } else { fields.confirmation() });
        if is_test(&segment) && fields.ack & TestAnswer::FROM_FRONTEND != 0 {
            source = &port.frontend.address;
        }
    }
    let tuple = Tuple {
        source: *source,
        destination: port.entry_node,
        source_port: number,
        destination_port: number,
    };
    packet::replace_with_report(packet, &tuple, &report).ok()
}
