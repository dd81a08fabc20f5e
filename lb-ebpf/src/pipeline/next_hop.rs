//! The next hop towards each end of a connection.
//!
//! Replies go where the host's routes say. Where those give no more than the interface that the
//! client's segments come in on, or nothing at all, replies go to the MAC address that they come from.
//! So do they where the route may depend on a mark, a port or a VRF.

use lb_common::{
    counters::DropReason,
    layout::{Backend, ConntrackEntry, Route, RouteKey},
    net::{Hop, Mac, Tuple},
    tcp::{Side, StateFlags},
};

use super::{Steps, local};
use crate::{
    conntrack::Entry,
    packet::{self, Packet},
    sys::{self, field, maps, setting},
};

/// Chooses the next hop of replies anew if the routes have changed, or the client has moved.
///
/// A connection that is handed over keeps the hop that it comes from, whose interface its reports leave by.
#[inline(always)]
pub(super) fn follow_client(packet: &mut impl Steps, entry: &Entry, is_handed_over: bool) {
    let (epoch, current) = (entry.hop_epoch().get(), setting!(hop_epoch));
    let has_stayed = || packet::return_hop(packet).is_ok_and(|hop| entry.client_hop().equals(&hop));
    let is_routed = epoch == current | ConntrackEntry::ASYMMETRIC && !is_handed_over;
    if !(is_routed || (epoch == current && has_stayed())) {
        packet.choose_client_hop(entry.slot(), !is_handed_over);
    }
}

/// Stores the next hop of replies, for a segment of the client's. Only a remote client's are routed.
#[inline(always)]
pub(crate) fn choose_client_hop(packet: &impl Packet, slot: u32, is_remote: bool) -> Option<()> {
    // The agent writes the routes first and the epoch after them, so a stale hop has a stale epoch.
    let (entry, mut epoch) = (Entry::at(slot)?, setting!(hop_epoch));
    let mut hop = packet::return_hop(packet).ok()?;
    if is_remote && route_reply(entry.tuple(Side::Client).as_ref(), &mut hop, false) {
        epoch |= ConntrackEntry::ASYMMETRIC;
    }
    entry.client_hop().set(hop);
    entry.hop_epoch().set(epoch);
    Some(())
}

/// The next hop of frames that go to `side`.
#[inline(always)]
pub(super) fn to(entry: &Entry, side: Side) -> Result<Hop, DropReason> {
    let hop = match side {
        Side::Client => to_client(entry),
        Side::Backend => {
            field!(maps::backend(entry.backend()).ok_or(DropReason::Internal)?, Backend.hop).get()
        }
    };
    if hop.interface == 0 { Err(DropReason::NoRoute) } else { Ok(hop) }
}

/// The next hop of replies, which the routes give if they have changed since the client's last segment.
#[inline(always)]
fn to_client(entry: &Entry) -> Hop {
    let is_current = ConntrackEntry::is_hop_current(entry.hop_epoch().get(), setting!(hop_epoch));
    let mut hop = entry.client_hop().get();
    if !is_current && !entry.state().contains(StateFlags::LOCAL_CLIENT) {
        route_reply(entry.tuple(Side::Client).as_ref(), &mut hop, true);
    }
    hop
}

/// Sends the frame, which has become a RST or an error, to the sender of the segment with `tuple`.
///
/// If this hook cannot send to the route's hop, the frame goes back the way that the segment came.
#[inline(always)]
pub(super) fn answer(packet: &mut impl Packet, tuple: &Tuple) -> Result<(), DropReason> {
    let is_remote = !local::is_local_client(packet);
    let mut hop = packet::return_hop(packet)?;
    if is_remote && route_reply(tuple, &mut hop, false) && !packet.can_send_to(&hop) {
        hop = packet::return_hop(packet)?;
    }
    packet.send(&hop)
}

/// Turns `hop`, which segments with `tuple` came from, into the next hop of their replies. Returns
/// whether that is another. With `is_outdated`, the kernel finds a neighbour on the same link anew.
#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn route_reply(tuple: &Tuple, hop: &mut Hop, is_outdated: bool) -> bool {
    let (Some(tuple), Some(hop)) = (sys::checked(tuple), sys::checked_mut(hop)) else {
        return false;
    };
    let route = maps::route(&tuple.destination, &tuple.source)
        .or_else(|| maps::route(&RouteKey::ANY_SOURCE, &tuple.source));
    let Some(route) = route else { return false };
    let (routed, is_on_link) =
        (field!(route, Route.hop), field!(route, Route.has_gateway).get() == 0);
    let interface = field!(routed, Hop.interface).get();
    if interface == 0 || (is_on_link && interface == hop.interface && !is_outdated) {
        return false;
    }
    let is_another = !routed.equals(hop) && !keeps_replies(hop.interface);
    if is_another {
        *hop = routed.get();
    }
    is_another
}

#[inline(always)]
fn keeps_replies(interface: u32) -> bool {
    let key = RouteKey::way_in(interface);
    maps::route(&key.source, &key.destination).is_some()
}

/// The next hop of a local backend's reply, if the frontend's address has routes of its own.
///
/// The stack has routed the reply by the backend's address.
#[inline(always)]
pub(super) fn by_rule(entry: &Entry) -> Option<Hop> {
    let way_in = field!(entry.client_hop(), Hop.interface).get();
    let interface = interface_by_rule(entry.tuple(Side::Client).as_ref(), way_in);
    (interface != 0).then_some(Hop { interface, neighbour: Mac::UNKNOWN, own: Mac::UNKNOWN })
}

#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn interface_by_rule(tuple: &Tuple, way_in: u32) -> u32 {
    let route =
        sys::checked(tuple).and_then(|tuple| maps::route(&tuple.destination, &tuple.source));
    let routed = |route: sys::MapPtr<Route>| field!(field!(route, Route.hop), Hop.interface).get();
    route.map_or(0, |route| if keeps_replies(way_in) { way_in } else { routed(route) })
}
