//! The slow path of a segment that has a conntrack entry: tracking, NAT, and the way to the other end.

use lb_common::{
    counters::{DropReason, Path},
    layout::{IndexValue, InterfaceInfo, SynCounts},
    net::{Hop, Tuple},
    tcp::{Phase, SeqState, Side, StateFlags, TcpFlags},
};

use super::{Steps, direct, handed_over, interface_cache, mtu, next_hop};
use crate::{
    conntrack::{
        self, Entry, clients, flow_cache,
        table::{self, Lookup},
    },
    observe::counters,
    packet::{self, Segment},
    sys::{self, Outcome, Verdict, field, maps},
};

/// Handles a segment that arrived, by the entry that was `found`.
///
/// XDP defers before it changes the frame or the connection's state, so tc starts from scratch.
#[inline(always)]
pub(crate) fn run<P: Steps>(packet: &mut P, segment: &Segment, found: Lookup) -> Verdict {
    let (entry, side) = found.entry().ok_or(DropReason::Internal)?;
    if entry.is_standby() {
        // A pod's connection through the peer that has the VIP must get there, also across a bridge.
        let is_pod = !packet.is_on_loopback()
            && maps::interface_role(packet.interface()) != InterfaceInfo::UPLINK;
        return if is_pod { Ok(Outcome::Foreign) } else { Err(DropReason::Standby) };
    }
    if !entry.state().is_established() {
        check_phase(segment, &entry, side)?;
    }
    if side == Side::Client {
        if !entry.state().contains(StateFlags::LOCAL_CLIENT) {
            next_hop::follow_client(packet, &entry, !P::CAN_DEFER && segment.is_handed_over());
        } else if field!(entry.client_hop(), Hop.interface).get() != packet.interface() {
            return Err(DropReason::OutOfState);
        }
    }
    if entry.ends_on_host() {
        // The stack builds a socket buffer anyway, and tc sees segments after GRO has merged them.
        if P::CAN_DEFER {
            return Ok(Outcome::Deferred);
        }
        if entry.state().contains(StateFlags::DIRECT) {
            handed_over::on_client_segment(packet, segment, &entry);
        }
        track_and_nat(packet, segment, entry, side)?;
        if entry.state().allows_local_fast_path() {
            fill_flow_cache(segment.tuple(), IndexValue::new(entry.slot(), side).0);
        }
        return Ok(Outcome::Local);
    }

    let hop = next_hop::to(&entry, side.opposite())?;
    let direct_mtu = direct::mtu(&entry).unwrap_or(mtu::NO_LIMIT);
    if !packet.can_send_to(&hop) || (P::CAN_DEFER && packet.wire_length(segment) > direct_mtu) {
        return Ok(Outcome::Deferred);
    }
    mtu::enforce(packet, segment, hop.interface, direct_mtu)?;
    direct::ensure_port(&entry)?;
    packet::decrement_ttl(packet, segment.tuple().source.is_ipv4())?;
    track_and_nat(packet, segment, entry, side)?;
    packet.send(&hop)?;
    if entry.state().hands_over() {
        counters::count(Path::Direct);
    }
    if entry.state().allows_fast_path()
        || (!P::CAN_DEFER && entry.state().allows_client_fast_path())
    {
        if hop.interface != packet.interface() {
            interface_cache::cache_interface(hop.interface);
            interface_cache::cache_interface(packet.interface());
        }
        fill_flow_cache(segment.tuple(), IndexValue::new(entry.slot(), side).0);
    }
    if !P::CAN_DEFER && side == Side::Client && may_open_for_local_client(&entry) {
        // The slow path costs this host's first request a second pass through the loopback interface.
        for side in [Side::Client, Side::Backend] {
            fill_flow_cache(entry.tuple(side).as_ref(), IndexValue::new(entry.slot(), side).0);
        }
    }
    Ok(Outcome::Forwarded)
}

#[inline(always)]
fn may_open_for_local_client(entry: &Entry) -> bool {
    entry.state().phase() == Phase::SynReceived && entry.state().contains(StateFlags::LOCAL_CLIENT)
}

/// Lets the next segment with `tuple` take the fast path, and counts a miss. Returns whether it was one.
#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
pub(super) extern "C" fn fill_flow_cache(tuple: &Tuple, index_value: u32) -> bool {
    let is_miss =
        sys::checked(tuple).is_some_and(|tuple| flow_cache::fill(tuple, IndexValue(index_value)));
    if is_miss {
        counters::count(Path::FlowCacheMiss);
    }
    is_miss
}

/// Refuses the ACK that would establish one connection too many, and any segment of an aborted one.
/// Notes a client's reply to the agent's challenge.
#[inline(always)]
fn check_phase(segment: &Segment, entry: &Entry, side: Side) -> Result<(), DropReason> {
    let (phase, flags) = (entry.state().phase(), segment.flags());
    let may_complete = phase == Phase::SynReceived
        || (phase == Phase::SynSent
            && entry.state().intersects(StateFlags::DIRECT | StateFlags::REOPENING));
    if may_complete && side == Side::Client && (flags - TcpFlags::FIN).is_data_or_ack() {
        if entry.state().contains(StateFlags::REOPENING) && !acks_syn_ack(segment, entry) {
            // The client has taken a late SYN-ACK of its first try, whose entry is gone.
            return Err(DropReason::NoConnection);
        }
        // Other handshakes may have reached a limit while this one was under way.
        let is_full = table::is_full();
        if is_full || clients::is_at_limit(entry.backend(), segment.tuple()) {
            entry.release();
            return Err(if is_full { DropReason::TableFull } else { DropReason::ClientLimit });
        }
    }
    if phase == Phase::SynSent
        && side == Side::Client
        && flags.contains(TcpFlags::RST)
        && let Some(counts) = maps::syn_counts(entry.backend())
    {
        let offset = segment.fields().seq.wrapping_sub(entry.client_isn_plus_one());
        field!(counts, SynCounts.last_client_rst).set(offset);
    }
    if phase == Phase::Aborted && !flags.contains(TcpFlags::RST) {
        return Err(DropReason::BackendLost);
    }
    Ok(())
}

/// Whether a client's segment acknowledges one of the last two SYN-ACKs that have passed.
#[inline(always)]
fn acks_syn_ack(segment: &Segment, entry: &Entry) -> bool {
    let ack = segment.fields().ack;
    ack == field!(entry.seq(Side::Backend), SeqState.next_seq).get()
        || ack == field!(entry.seq(Side::Client), SeqState.last_ack).get()
}

/// Tracks a segment from `side`, and applies SNAT and DNAT to it.
#[inline(always)]
pub(super) fn track_and_nat(
    packet: &mut impl Steps,
    segment: &Segment,
    entry: Entry,
    side: Side,
) -> Result<(), DropReason> {
    let mut translated: Tuple = bytemuck::cast(sys::zeros::<9>());
    conntrack::track(&entry, side, segment.fields(), &mut translated)?;
    packet.apply_nat(segment, &translated).then_some(()).ok_or(DropReason::Internal)
}
