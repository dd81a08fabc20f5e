//! The slow path of a segment that has a conntrack entry: tracking, NAT, and the way to the other end.

use lb_common::{
    counters::{DropReason, Path},
    layout::{IndexValue, InterfaceInfo, SynCounts},
    net::{Hop, Tuple},
    tcp::{Phase, Side, StateFlags, TcpFlags},
};

use super::{Steps, mtu, next_hop, retry};
use crate::{
    conntrack::{self, Entry, clients, flow_cache, table},
    observe::counters,
    packet::{self, Segment},
    sys::{self, Outcome, Verdict, field, maps},
};

/// Handles a segment that arrived from `side`.
///
/// XDP defers before it changes the frame or the connection's state, so tc starts from scratch.
#[inline(always)]
pub(super) fn forward<P: Steps>(
    packet: &mut P,
    segment: &Segment,
    entry: Entry,
    side: Side,
) -> Verdict {
    if entry.is_standby() {
        // A pod's connection through the peer that has the VIP must get there, also across a bridge.
        let is_pod = !packet.is_on_loopback()
            && maps::interface_role(packet.interface()) != InterfaceInfo::UPLINK;
        return if is_pod { Ok(Outcome::Foreign) } else { Err(DropReason::Standby) };
    }
    if !entry.state().is_established() {
        check_phase(segment, &entry, side)?;
        if side == Side::Backend
            && let Some(verdict) = retry::if_rejected(packet, segment, &entry)
        {
            return verdict;
        }
    }
    if side == Side::Client {
        if !entry.state().contains(StateFlags::LOCAL_CLIENT) {
            next_hop::follow_client(packet, &entry);
        } else if field!(entry.client_hop(), Hop.interface).get() != packet.interface() {
            return Err(DropReason::OutOfState);
        }
    }
    if entry.ends_on_host() {
        // The stack builds a socket buffer anyway, and tc sees segments after GRO has merged them.
        if P::CAN_DEFER {
            return Ok(Outcome::Deferred);
        }
        track_and_nat(packet, segment, entry, side)?;
        return Ok(Outcome::Local);
    }

    let hop = next_hop::to(&entry, side.opposite())?;
    if !packet.can_send_to(&hop) {
        return Ok(Outcome::Deferred);
    }
    mtu::enforce(packet, segment, hop.interface)?;
    packet::decrement_ttl(packet, segment.tuple().source.is_ipv4())?;
    track_and_nat(packet, segment, entry, side)?;
    packet.send(&hop)?;
    if entry.state().allows_fast_path() && hop.interface == packet.interface() {
        fill_flow_cache(segment.tuple(), IndexValue::new(entry.slot(), side).0);
    }
    Ok(Outcome::Forwarded)
}

/// Lets the next segment with `tuple` take the fast path, and counts a miss. Returns whether it was one.
#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn fill_flow_cache(tuple: &Tuple, index_value: u32) -> bool {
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
    if phase == Phase::SynReceived
        && side == Side::Client
        && (flags - TcpFlags::FIN).is_data_or_ack()
    {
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
