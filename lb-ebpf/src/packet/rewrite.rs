//! Changes a frame's headers, and its checksums with them.

use lb_common::{
    checksum::Sum,
    counters::DropReason,
    net::{Hop, Tuple},
};

use super::{
    Packet, Segment, Window,
    offsets::{ethernet, ipv4, ipv6, tcp},
};

#[inline(always)]
pub(super) fn header<const N: usize>(
    packet: &impl Packet,
    offset: usize,
) -> Result<Window<'_, N>, DropReason> {
    packet.window(offset).ok_or(DropReason::Internal)
}

/// Gives the segment the addresses and ports of `to`.
#[inline(always)]
pub fn translate(
    packet: &mut impl Packet,
    segment: &Segment,
    to: &Tuple,
) -> Result<(), DropReason> {
    let from = &segment.tuple;
    let addresses = Sum::ZERO.replace(Sum::addresses(from).fold(), Sum::addresses(to).fold());
    let ports = Sum::ZERO.replace(from.ports(), to.ports());

    header::<{ tcp::LEN }>(packet, segment.tcp as usize)?.set(tcp::SOURCE, to.ports());
    if from.source.is_ipv4() {
        let ip = header::<{ ipv4::LEN }>(packet, ethernet::LEN)?;
        ip.set(ipv4::SOURCE, to.source.0[3]);
        ip.set(ipv4::DESTINATION, to.destination.0[3]);
        ip.set(ipv4::CHECKSUM, addresses.update(ip.get(ipv4::CHECKSUM)));
    } else {
        let ip = header::<{ ipv6::LEN }>(packet, ethernet::LEN)?;
        ip.set_ipv6(ipv6::SOURCE, &to.source);
        ip.set_ipv6(ipv6::DESTINATION, &to.destination);
        packet.update_frame_sum(addresses);
    }
    packet.update_checksum(segment.tcp as usize + tcp::CHECKSUM, addresses, ports)
}

/// Lowers the TTL, as a router does, so that balancers which point at each other form no endless loop.
#[inline(always)]
pub fn spend_hop(packet: &mut impl Packet, segment: &Segment) -> Result<(), DropReason> {
    if segment.tuple.source.is_ipv4() {
        let ip = header::<{ ipv4::LEN }>(packet, ethernet::LEN)?;
        let change = decrement(ip, ipv4::TTL)?;
        ip.set(ipv4::CHECKSUM, change.update(ip.get(ipv4::CHECKSUM)));
    } else {
        let change = decrement(header::<{ ipv6::LEN }>(packet, ethernet::LEN)?, ipv6::HOP_LIMIT)?;
        packet.update_frame_sum(change);
    }
    Ok(())
}

#[inline(always)]
fn decrement<const N: usize>(ip: Window<'_, N>, at: usize) -> Result<Sum, DropReason> {
    let hops: u8 = ip.get(at);
    if hops <= 1 {
        return Err(DropReason::HopLimit);
    }
    let word = at & !1;
    let before: u16 = ip.get(word);
    ip.set(at, hops - 1);
    Ok(Sum::ZERO.replace(before, ip.get::<u16>(word)))
}

/// Addresses the frame to `hop`.
#[inline(always)]
pub(super) fn address_frame(packet: &impl Packet, hop: &Hop) -> Result<(), DropReason> {
    let frame = header::<{ ethernet::LEN }>(packet, 0)?;
    frame.set_mac(ethernet::DESTINATION, hop.neighbour);
    frame.set_mac(ethernet::SOURCE, hop.own);
    Ok(())
}
