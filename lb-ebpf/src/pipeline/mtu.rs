//! Keeps packets within the MTUs of this host's interfaces.

use lb_common::{counters::DropReason, layout::InterfaceInfo, tcp::TcpFlags};

use super::{HookSteps as _, Steps, next_hop};
use crate::{
    packet::{self, Packet as _, Segment, Tc},
    sys::{field, maps},
};

/// Stands for no MTU.
pub(super) const NO_LIMIT: u32 = u32::MAX;

/// Clamps the MSS of a SYN that leaves through `interface`, and answers a segment above that
/// interface's MTU with an ICMP error.
///
/// A segment that is handed over must fit `direct_mtu` too. Its MSS stays, since no reply comes here.
#[inline(always)]
pub(super) fn enforce<P: Steps>(
    packet: &mut P,
    segment: &Segment,
    interface: u32,
    direct_mtu: u32,
) -> Result<(), DropReason> {
    if segment.flags().contains(TcpFlags::SYN) && direct_mtu == NO_LIMIT {
        // A frame above the MTU of its ingress interface is lost before any program sees it.
        packet.clamp_mss(segment, mtu_of(packet.interface()).min(mtu_of(interface)));
    }
    if P::CAN_DEFER {
        return Ok(());
    }
    let mtu =
        direct_mtu.min(if interface == packet.interface() { NO_LIMIT } else { mtu_of(interface) });
    if packet.wire_length(segment) <= mtu {
        return Ok(());
    }
    if !segment.has_ip_options() && packet.replace_with_too_big(segment, mtu) {
        next_hop::answer(packet, segment.tuple())?;
    }
    Err(DropReason::TooBig)
}

/// Answers a segment that the host sized for another interface, if it is too long for `interface`.
#[inline(always)]
pub(super) fn enforce_for_host(
    packet: &mut Tc,
    segment: &Segment,
    interface: u32,
) -> Result<(), DropReason> {
    let mtu = mtu_of(interface);
    if packet.wire_length(segment) <= mtu {
        return Ok(());
    }
    if !segment.has_ip_options() && packet.replace_with_too_big(segment, mtu) {
        packet.recirculate(&packet::return_hop(packet)?, 0)?;
    }
    Err(DropReason::TooBig)
}

#[inline(always)]
fn mtu_of(interface: u32) -> u32 {
    maps::interface(interface).map_or(NO_LIMIT, |found| field!(found, InterfaceInfo.mtu).get())
}
