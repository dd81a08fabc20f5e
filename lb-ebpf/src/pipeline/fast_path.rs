//! The fast path, which nearly every packet takes: data or an ACK on an established connection of a
//! remote client. A frame that it declines is untouched.
//!
//! Each case is one function and reads no hash map. Where the kernel guards returns against
//! speculation, the slow path's calls cost more than all of this.

use lb_common::{
    counters::{DropReason, Path},
    layout::{Backend, ConntrackEntry, ExtraSettings, GlobalSettings},
    net::{Hop, Mac, Port},
    tcp::{SeqState, Side},
    time::Instant,
};

use super::{handed_over, interface_cache};
use crate::{
    conntrack::{Entry, flow_cache, table},
    observe::{counters, trace},
    packet::{DataSegment, IPV4_HEADERS, IPV6_HEADERS, Packet, Tc},
    sys::{self, Attempt, MapPtr, Outcome, Verdict, field, maps},
};

/// Calls a function for the family that the prefilter has found.
macro_rules! in_family {
    ($is_ipv4:expr, $function:ident($packet:expr)) => {
        if $is_ipv4 {
            $function::<IPV4_HEADERS>($packet)
        } else {
            $function::<IPV6_HEADERS>($packet)
        }
        .unwrap_or(Attempt::Declined)
    };
}

/// Counts a frame that the fast path has taken, and returns its verdict. `None` if it has declined.
#[inline(always)]
pub(super) fn verdict(attempt: Attempt, outcome: Outcome) -> Option<Verdict> {
    match attempt {
        Attempt::Declined => None,
        Attempt::Failed => Some(Err(DropReason::Contended)),
        Attempt::Sent | Attempt::Redirected => {
            counters::count(Path::FastPath);
            Some(Ok(outcome))
        }
    }
}

/// Tries to forward a segment to another host.
#[inline(always)]
pub(crate) fn run(packet: &mut impl Packet, is_ipv4: bool) -> Attempt {
    in_family!(is_ipv4, forward(packet))
}

/// Tries to apply NAT to a segment for a local backend. [`Attempt::Sent`] leaves it to the stack.
#[inline(always)]
pub(crate) fn run_to_local(packet: &mut Tc, is_ipv4: bool) -> Attempt {
    in_family!(is_ipv4, to_local(packet))
}

/// The same for a local backend's segment, which goes on by the host's route.
#[inline(always)]
pub(crate) fn run_from_local(packet: &mut Tc, is_ipv4: bool) -> Attempt {
    in_family!(is_ipv4, from_local(packet))
}

#[inline(always)]
fn forward<const HEADERS: usize>(packet: &mut impl Packet) -> Option<Attempt> {
    let segment = DataSegment::<HEADERS>::of(packet)?;
    let (entry, side) = flow_cache::find(&segment.tuple())?;
    if !entry.state().allows_fast_path() || !segment.has_tuple(entry.tuple(side)) {
        return None;
    }
    let now = time_unless_held_back(packet, &entry)?;
    let opposite = entry.tuple(side.opposite());
    let (mut hop, mut ports) = (entry.client_hop(), opposite.as_ref().ports().rotate_left(16));
    if side == Side::Client {
        if has_client_moved(packet, segment, &entry) {
            return None;
        }
        let backend = maps::backend(entry.backend())?;
        hop = field!(backend, Backend.hop);
        if entry.state().hands_over() {
            if segment.wire_length(packet) > backend.as_ref().direct_mtu() {
                return None;
            }
            ports =
                opposite.as_ref().handed_over(entry.tuple(side).as_ref()).ports().rotate_left(16);
        }
    }
    let is_redirected = hop.as_ref().interface != packet.interface();
    let can_leave = if is_redirected {
        can_redirect(packet, segment, hop, now)?
    } else {
        segment.is_for(hop.as_ref().own)
    };
    if !can_leave || hop.as_ref().neighbour == Mac::UNKNOWN {
        return None;
    }

    let seq = SeqState::after(&segment.fields(), now);
    let delta = segment.apply_nat(opposite, ports, true);
    let sent = record(&entry, side, seq) && delta.apply(packet).is_ok();
    Some(match sent && packet.send(hop.as_ref()).is_ok() {
        false => Attempt::Failed,
        true if is_redirected => Attempt::Redirected,
        true => Attempt::Sent,
    })
}

#[inline(always)]
fn to_local<const HEADERS: usize>(packet: &mut Tc) -> Option<Attempt> {
    let segment = DataSegment::<HEADERS>::of(packet)?;
    let (mut tuple, mut direct_port) = (segment.tuple(), Port::ANY);
    if let Some(port) = handed_over::direct_port(&tuple) {
        (direct_port, tuple) = (tuple.destination_port, handed_over::original(&tuple, port));
    }
    let (entry, side) = flow_cache::find(&tuple)?;
    if !entry.state().allows_local_fast_path()
        || side != Side::Client
        || !entry.tuple(Side::Client).equals(&tuple)
        || entry.handed_over_to() != direct_port
        || has_client_moved(packet, segment, &entry)
        || packet.is_on_loopback()
        || !packet.is_for_host()
    {
        return None;
    }
    let now = time_unless_held_back(packet, &entry)?;
    nat_in_place::<HEADERS>(packet, &entry, Side::Client, now)
}

#[inline(always)]
fn from_local<const HEADERS: usize>(packet: &mut Tc) -> Option<Attempt> {
    let segment = DataSegment::<HEADERS>::of(packet)?;
    let (entry, side) = flow_cache::find(&segment.tuple())?;
    let last_ack = field!(entry.seq(Side::Backend), SeqState.last_ack).get();
    if !entry.state().allows_local_fast_path()
        || side != Side::Backend
        || !segment.has_tuple(entry.tuple(Side::Backend))
        || field!(maps::extra_settings()?, ExtraSettings.has_plain_routes).get() == 0
        || (entry.handed_over_to() != Port::ANY
            && segment.fields().needs_report(entry.state(), last_ack))
    {
        return None;
    }
    let now = time_unless_held_back(packet, &entry)?;
    nat_in_place::<HEADERS>(packet, &entry, Side::Backend, now)
}

#[inline(always)]
fn nat_in_place<const HEADERS: usize>(
    packet: &mut Tc,
    entry: &Entry,
    side: Side,
    now: Instant,
) -> Option<Attempt> {
    let (segment, opposite) =
        (DataSegment::<HEADERS>::again(packet)?, entry.tuple(side.opposite()));
    let seq = SeqState::after(&segment.fields(), now);
    let delta = segment.apply_nat(opposite, opposite.as_ref().ports().rotate_left(16), false);
    let is_done = record(entry, side, seq) && delta.apply(packet).is_ok();
    Some(if is_done { Attempt::Sent } else { Attempt::Failed })
}

/// The time, unless the state of the datapath or of the host calls for the slow path.
#[inline(always)]
fn time_unless_held_back(packet: &impl Packet, entry: &Entry) -> Option<Instant> {
    let (now, settings) = (sys::now(), maps::settings()?);
    let epoch = field!(settings, GlobalSettings.hop_epoch).get();
    let is_held_back = table::is_frozen_at(settings, now)
        || trace::is_on(now)
        || !ConntrackEntry::is_hop_current(entry.hop_epoch().get(), epoch)
        || entry.is_standby()
        || packet.has_vlan_tag();
    (!is_held_back).then_some(now)
}

/// Whether the slow path must learn the client's new hop.
#[inline(always)]
fn has_client_moved<const HEADERS: usize>(
    packet: &impl Packet,
    segment: DataSegment<HEADERS>,
    entry: &Entry,
) -> bool {
    entry.hop_epoch().get() & ConntrackEntry::ASYMMETRIC == 0
        && !segment.is_from(packet, entry.client_hop().as_ref())
}

/// Whether the frame is for this host, and can leave as it is through the other interface of `hop`.
#[inline(always)]
fn can_redirect<const HEADERS: usize>(
    packet: &impl Packet,
    segment: DataSegment<HEADERS>,
    hop: MapPtr<Hop>,
    now: Instant,
) -> Option<bool> {
    let own = interface_cache::get(packet.interface(), now)?;
    let other = interface_cache::get(hop.as_ref().interface, now)?;
    let (own, other) = (own.as_ref(), other.as_ref());
    Some(
        segment.is_for(own.mac)
            && segment.wire_length(packet) <= other.mtu
            && packet.can_redirect(own, other, segment.end()),
    )
}

/// Tracks a segment that has been rewritten. Returns whether it may go on.
#[inline(always)]
fn record(entry: &Entry, side: Side, seq: SeqState) -> bool {
    // Another CPU may have reused the slot since the tuple was compared. The frame then has a
    // stranger's addresses, and must not leave.
    if !entry.is_current() {
        return false;
    }
    let own = entry.seq(side);
    if entry.state().hands_over() {
        counters::count(Path::Direct);
        if own.as_ref().is_advanced_by(seq.last_ack) {
            let backend = entry.seq(Side::Backend);
            field!(backend, SeqState.next_seq).set(seq.last_ack);
            field!(backend, SeqState.last_seen).set(seq.last_seen);
        }
    }
    if !own.equals(&seq) {
        own.set(seq);
    }
    true
}
