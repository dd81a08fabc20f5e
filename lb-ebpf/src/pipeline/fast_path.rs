//! The fast path, which nearly every packet takes: data or an ACK on an established connection with
//! at least one end on another host. A frame that it declines is untouched.
//!
//! Each case is one function and reads no hash map. Where the kernel guards returns against
//! speculation, the slow path's calls cost more than all of this.

use lb_common::{
    counters::{DropReason, Path},
    layout::{Backend, ConntrackEntry, ExtraSettings, GlobalSettings},
    net::{Hop, Mac, Port},
    tcp::{SeqState, Side, StateFlags},
    time::Instant,
};

use super::{handed_over, interface_cache};
use crate::{
    conntrack::{Entry, flow_cache, table},
    observe::{counters, trace},
    packet::{DataSegment, IPV4_HEADERS, IPV6_HEADERS, Packet, Tc},
    sys::{self, Fast, MapPtr, Outcome, Verdict, field, maps},
};

/// Calls a function for the family that the prefilter has found.
macro_rules! in_family {
    ($is_ipv4:expr, $function:ident($($argument:expr),+)) => {
        if $is_ipv4 {
            $function::<IPV4_HEADERS>($($argument),+)
        } else {
            $function::<IPV6_HEADERS>($($argument),+)
        }
        .unwrap_or(Fast::Declined)
    };
}

/// Counts a frame that the fast path has taken, and returns its verdict. `None` if it has declined.
#[inline(always)]
pub(super) fn verdict(done: Fast) -> Option<Verdict> {
    let outcome = match done {
        Fast::Declined | Fast::ForLocalClient => return None,
        Fast::Failed => return Some(Err(DropReason::Contended)),
        Fast::Guarded => Outcome::Guarded,
        Fast::Local => Outcome::Local,
        Fast::Sent | Fast::Redirected => Outcome::Forwarded,
    };
    counters::count(Path::FastPath);
    Some(Ok(outcome))
}

/// Tries to forward a segment to another host.
#[inline(always)]
pub(crate) fn run(packet: &mut impl Packet, is_ipv4: bool) -> Fast {
    in_family!(is_ipv4, forward(packet))
}

/// Tries to apply NAT to a segment for a local backend.
#[inline(always)]
pub(crate) fn run_to_local(packet: &mut Tc, is_ipv4: bool) -> Fast {
    in_family!(is_ipv4, to_local(packet))
}

/// The same for a local backend's segment, which goes on by the host's route.
#[inline(always)]
pub(crate) fn run_from_local(packet: &mut Tc, is_ipv4: bool) -> Fast {
    in_family!(is_ipv4, from_local(packet))
}

/// Tries to forward or to track a segment between this host or a pod and a remote backend.
#[inline(always)]
pub(crate) fn run_for_local_client(packet: &mut Tc, is_ipv4: bool, is_egress: bool) -> Fast {
    in_family!(is_ipv4, for_local_client(packet, is_egress))
}

#[inline(always)]
fn forward<const HEADERS: usize>(packet: &mut impl Packet) -> Option<Fast> {
    let segment = DataSegment::<HEADERS>::of(packet)?;
    let (entry, side) = flow_cache::find(&segment.tuple())?;
    if !entry.state().allows_fast_path() || !segment.has_tuple(entry.tuple(side)) {
        return decline(&entry);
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
        false => Fast::Failed,
        true if is_redirected => Fast::Redirected,
        true => Fast::Sent,
    })
}

#[inline(always)]
fn to_local<const HEADERS: usize>(packet: &mut Tc) -> Option<Fast> {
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
fn from_local<const HEADERS: usize>(packet: &mut Tc) -> Option<Fast> {
    let segment = DataSegment::<HEADERS>::of(packet)?;
    let (entry, side) = flow_cache::find(&segment.tuple())?;
    if !entry.state().allows_local_fast_path() {
        return decline(&entry);
    }
    let last_ack = field!(entry.seq(Side::Backend), SeqState.last_ack).get();
    if side != Side::Backend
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
fn decline(entry: &Entry) -> Option<Fast> {
    entry.state().contains(StateFlags::LOCAL_CLIENT).then_some(Fast::ForLocalClient)
}

/// The host's own segment goes from egress on the loopback interface straight to the backend's next hop.
#[inline(always)]
fn for_local_client<const HEADERS: usize>(packet: &mut Tc, is_egress: bool) -> Option<Fast> {
    let segment = DataSegment::<HEADERS>::of(packet)?;
    let (entry, side) = flow_cache::find(&segment.tuple())?;
    if !entry.state().allows_client_fast_path() || !segment.has_tuple(entry.tuple(side)) {
        return None;
    }
    let now = time_unless_suspended(packet, maps::settings()?)?;
    if entry.state().is_guarded() {
        let is_tracked = entry.is_transparent()
            && is_egress == (side == Side::Client)
            && record(&entry, side, SeqState::after(&segment.fields(), now));
        return is_tracked.then_some(Fast::Guarded);
    }
    let mut hop = entry.client_hop();
    if side == Side::Client {
        if !segment.is_from(packet, hop.as_ref()) {
            return None;
        }
        hop = field!(maps::backend(entry.backend())?, Backend.hop);
    } else if is_egress || !packet.is_for_host() {
        return None;
    }
    let way_out = hop.as_ref().interface;
    if way_out != Hop::LOOPBACK.interface
        && segment.wire_length(packet) > interface_cache::get(way_out, now)?.as_ref().mtu
    {
        return None;
    }
    let (segment, opposite) =
        (DataSegment::<HEADERS>::again(packet)?, entry.tuple(side.opposite()));
    let seq = SeqState::after(&segment.fields(), now);
    let delta = segment.apply_nat(opposite, opposite.as_ref().ports().rotate_left(16), true);
    let is_sent = record(&entry, side, seq)
        && delta.apply(packet).is_ok()
        && packet.send(hop.as_ref()).is_ok();
    Some(if is_sent { Fast::Redirected } else { Fast::Failed })
}

#[inline(always)]
fn nat_in_place<const HEADERS: usize>(
    packet: &mut Tc,
    entry: &Entry,
    side: Side,
    now: Instant,
) -> Option<Fast> {
    let (segment, opposite) =
        (DataSegment::<HEADERS>::again(packet)?, entry.tuple(side.opposite()));
    let seq = SeqState::after(&segment.fields(), now);
    let delta = segment.apply_nat(opposite, opposite.as_ref().ports().rotate_left(16), false);
    let is_done = record(entry, side, seq) && delta.apply(packet).is_ok();
    Some(if is_done { Fast::Local } else { Fast::Failed })
}

/// The time, unless the state of the datapath or of the host calls for the slow path.
#[inline(always)]
fn time_unless_held_back(packet: &impl Packet, entry: &Entry) -> Option<Instant> {
    let settings = maps::settings()?;
    let now = time_unless_suspended(packet, settings)?;
    let epoch = field!(settings, GlobalSettings.hop_epoch).get();
    let is_held_back =
        !ConntrackEntry::is_hop_current(entry.hop_epoch().get(), epoch) || entry.is_standby();
    (!is_held_back).then_some(now)
}

/// The same for a local client's connection, which follows neither the routes nor a VIP.
#[inline(always)]
fn time_unless_suspended(
    packet: &impl Packet,
    settings: MapPtr<GlobalSettings>,
) -> Option<Instant> {
    let now = sys::now();
    let is_suspended =
        table::is_frozen_at(settings, now) || trace::is_on(now) || packet.has_vlan_tag();
    (!is_suspended).then_some(now)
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
