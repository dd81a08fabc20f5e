//! Keeps packets within the MTUs of this host's interfaces.

use lb_common::{counters::DropReason, layout::InterfaceInfo, tcp::TcpFlags};

use super::Steps;
use crate::{
    packet::{self, Segment},
    sys::{field, maps},
};

/// Clamps the MSS of a SYN that leaves through `interface`, and answers a segment above that
/// interface's MTU with an ICMP error.
#[inline(always)]
pub(super) fn enforce<P: Steps>(
    packet: &mut P,
    segment: &Segment,
    interface: u32,
) -> Result<(), DropReason> {
    if segment.flags().contains(TcpFlags::SYN) {
        // A frame above the MTU of its ingress interface is lost before any program sees it.
        packet.clamp_mss(segment, mtu_of(packet.interface()).min(mtu_of(interface)));
    }
    if P::CAN_DEFER || interface == packet.interface() {
        return Ok(());
    }
    let mtu = mtu_of(interface);
    if packet.wire_length(segment) <= mtu {
        return Ok(());
    }
    let back = packet::return_hop(packet)?;
    if !segment.has_ip_options() && packet.replace_with_too_big(segment, mtu) {
        packet.send(&back)?;
    }
    Err(DropReason::TooBig)
}

#[inline(always)]
fn mtu_of(interface: u32) -> u32 {
    maps::interface(interface).map_or(u32::MAX, |found| field!(found, InterfaceInfo.mtu).get())
}
