//! The path of a frame that leaves.
//!
//! What must go elsewhere than the host's routes say is handed to ingress on the loopback
//! interface. So one program does all the balancing, and conntrack sees each leg by itself.

use lb_common::{
    counters::{DropReason, Hook},
    layout::{Connection, Roles},
    net::{Hop, Port},
    tcp::{Side, State},
};

use crate::{
    admit, forward, local,
    maps::{self, setting},
    packet::{self, Glance, Packet as _, Segment, Steps as _, Tc},
    report::Outcome,
    retry,
    select::NO_BACKEND,
    shared::field,
    table::{self, Entry},
    trace,
};

/// Handles a frame that leaves.
#[inline(always)]
pub fn outgoing(packet: &mut Tc) -> Result<Outcome, DropReason> {
    if packet.take_sent_mark()
        || matches!(packet::glance(packet), Glance::Foreign | Glance::Icmp)
        || packet.is_tagged()
    {
        return Ok(Outcome::Foreign);
    }
    let mut segment = Segment::blank();
    if !packet.read(&mut segment) {
        return Ok(Outcome::Foreign);
    }
    let opens = segment.control.flags.opens();
    let known = table::find(&segment.tuple).filter(|(entry, _)| {
        !(opens && entry.state.is_over() && !table::is_frozen() && entry.release())
    });
    match known {
        Some((entry, side)) if entry.is_sent_by_host(side) && !packet.is_on_loopback() => {
            begin(packet, &segment)?;
            translate(packet, &segment, entry, side)
        }
        Some((entry, side)) if packet.is_on_loopback() || is_host_client(&entry, side) => {
            hand_over(packet)
        }
        None if opens && packet.is_from_host() && local::is_balanced(packet, &segment) => {
            hand_over(packet)
        }
        None if opens && !packet.is_on_loopback() && needs_nat_port(&segment) => {
            begin(packet, &segment)?;
            match admit::open(packet, &segment, NO_BACKEND, State::OWN) {
                Ok(entry) => translate(packet, &segment, entry, Side::Client),
                // It can do without an entry, unless its replies would be taken for another's.
                Err(_) if table::find(&segment.tuple.reversed()).is_none() => Ok(Outcome::Foreign),
                Err(_) => Err(DropReason::Contended),
            }
        }
        _ => Ok(Outcome::Foreign),
    }
}

#[inline(always)]
fn begin(packet: &mut Tc, segment: &Segment) -> Result<(), DropReason> {
    trace::begin(packet, Hook::Egress);
    if table::is_frozen() {
        return Err(DropReason::Resizing);
    }
    segment.defect.map_or(Ok(()), Err)
}

#[inline(always)]
fn translate(
    packet: &mut Tc,
    segment: &Segment,
    entry: Entry,
    side: Side,
) -> Result<Outcome, DropReason> {
    if side == Side::Backend
        && let Some(outcome) = retry::if_turned_away(packet, segment, &entry)
    {
        return outcome;
    }
    forward::translate(packet, segment, entry, side).map(|()| Outcome::Local)
}

#[inline(always)]
fn hand_over(packet: &mut Tc) -> Result<Outcome, DropReason> {
    packet.receive_again(&Hop::LOOPBACK, 0).map(|()| Outcome::Looped)
}

#[inline(always)]
fn is_host_client(entry: &Entry, side: Side) -> bool {
    let hop = field!(entry.connection, Connection.client_hop);
    side == Side::Client
        && entry.state.has(State::INNER)
        && field!(hop, Hop.interface).get() == Hop::LOOPBACK.interface
}

/// Whether the SYN goes to a backend from an address and port that balanced connections use too.
///
/// kube-proxy masquerades pods to any port from 1024 up, so no range is safe from that.
#[inline(always)]
fn needs_nat_port(Segment { tuple, .. }: &Segment) -> bool {
    setting!(node_ports).contain(tuple.source_port)
        && maps::roles(&tuple.destination, tuple.destination_port).has(Roles::BACKEND)
        && maps::roles(&tuple.source, Port::ANY).has(Roles::NAT_SOURCE)
}
