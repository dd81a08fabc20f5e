//! Keeps packets within the MTUs of our own interfaces.

use lb_common::{counters::DropReason, layout::Interface, tcp::Flags};

use crate::{
    maps,
    packet::{self, Packet, Segment},
    shared::field,
};

/// Readies a segment to leave through `interface`, or tells its sender that it is too big for that.
#[inline(always)]
pub fn fit<P: Packet>(packet: &mut P, segment: &Segment, interface: u32) -> Result<(), DropReason> {
    if segment.control.flags.any(Flags::SYN) {
        // A frame above the MTU of its way in is lost before we could object.
        packet.clamp_mss(segment, of(packet.interface()).min(of(interface)));
    }
    if P::CAN_DEFER || interface == packet.interface() {
        return Ok(());
    }
    let mtu = of(interface);
    if packet.longest(segment) <= mtu {
        return Ok(());
    }
    let back = packet::arrival(packet)?;
    if !segment.has_ip_options() && packet.turn_into_too_big(segment, mtu) {
        packet.send(&back)?;
    }
    Err(DropReason::TooBig)
}

#[inline(always)]
fn of(interface: u32) -> u32 {
    maps::interface(interface).map_or(u32::MAX, |found| field!(found, Interface.mtu).get())
}
