//! Changes a frame's headers, and its checksums with them.

use lb_common::{
    checksum::Sum,
    counters::DropReason,
    net::{Address, Hop, Tuple},
};

use super::{
    Packet, Segment, Window,
    offsets::{ethernet, ipv4, ipv6, tcp},
};
use crate::sys::{low_half, narrow, opaque};

/// A window on a header that the parser has found to exist.
#[inline(always)]
pub(super) fn header<const N: usize>(
    packet: &impl Packet,
    offset: usize,
) -> Result<Window<'_, N>, DropReason> {
    packet.window(offset).ok_or(DropReason::Internal)
}

/// Applies SNAT and DNAT: gives the segment the addresses and ports of `to`.
#[inline(always)]
pub(crate) fn apply_nat(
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

/// Undoes an entry node's DNAT, in the frame and in `segment`. `original` is what the client sent.
#[inline(always)]
pub(crate) fn restore_frontend(
    packet: &mut impl Packet,
    segment: &mut Segment,
    original: &Tuple,
) -> Result<(), DropReason> {
    apply_nat(packet, segment, original)?;
    segment.direct_port = segment.tuple.destination_port;
    segment.tuple.destination =
        Address(original.destination.0.map(|word| narrow(opaque(word as usize))));
    segment.tuple.destination_port = original.destination_port;
    Ok(())
}

/// Changes the addresses of the IP header at `offset`, and returns the change in their sum.
#[inline(always)]
pub(super) fn set_addresses(
    packet: &impl Packet,
    offset: usize,
    source: Option<&Address>,
    destination: &Address,
) -> Result<Sum, DropReason> {
    #[inline(always)]
    fn replace<const N: usize>(ip: Window<'_, N>, at: usize, words: &[u32], change: &mut Sum) {
        for (index, &word) in words.iter().enumerate() {
            *change = change.replace(ip.get::<u32>(at + 4 * index), word);
            ip.set(at + 4 * index, word);
        }
    }
    let mut change = Sum::ZERO;
    if destination.is_ipv4() {
        let ip = header::<{ ipv4::LEN }>(packet, offset)?;
        if let Some(source) = source {
            replace(ip, ipv4::SOURCE, &source.0[3..], &mut change);
        }
        replace(ip, ipv4::DESTINATION, &destination.0[3..], &mut change);
        ip.set(ipv4::CHECKSUM, change.update(ip.get(ipv4::CHECKSUM)));
    } else {
        let ip = header::<{ ipv6::LEN }>(packet, offset)?;
        if let Some(source) = source {
            replace(ip, ipv6::SOURCE, &source.0, &mut change);
        }
        replace(ip, ipv6::DESTINATION, &destination.0, &mut change);
    }
    Ok(change)
}

/// Lowers a SYN's maximum segment size to what fits `mtu`. Every common stack puts that option first.
#[inline(always)]
pub(crate) fn clamp_mss(packet: &mut impl Packet, segment: &Segment, mtu: u32) -> Option<()> {
    let (offset, ip) =
        (segment.tcp as usize, if segment.tuple.source.is_ipv4() { ipv4::LEN } else { ipv6::LEN });
    packet.pull(offset + tcp::LEN + 4);
    let option = packet.window::<4>(offset + tcp::LEN)?;
    let (kind, size): (u16, u16) = (option.get(0), option.get(2));
    let limit = mtu.checked_sub(narrow(ip + tcp::LEN))?;
    if segment.header_length() > tcp::LEN
        && kind == tcp::MSS_OPTION
        && u32::from(u16::from_be(size)) > limit
    {
        let limit = low_half(limit).to_be();
        option.set(2, limit);
        let change = Sum::ZERO.replace(size, limit);
        packet.update_checksum(offset + tcp::CHECKSUM, Sum::ZERO, change).ok()?;
    }
    Some(())
}

/// Decrements the TTL, as a router does, so that balancers which point at each other form no endless loop.
#[inline(always)]
pub(crate) fn decrement_ttl(packet: &mut impl Packet, is_ipv4: bool) -> Result<(), DropReason> {
    if is_ipv4 {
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
    let ttl: u8 = ip.get(at);
    if ttl <= 1 {
        return Err(DropReason::HopLimit);
    }
    let word = at & !1;
    let before: u16 = ip.get(word);
    ip.set(at, ttl - 1);
    Ok(Sum::ZERO.replace(before, ip.get::<u16>(word)))
}

/// The bits of the DSCP in the first 16 of an IP header, in network byte order.
#[inline(always)]
fn dscp_bits(is_ipv4: bool) -> u16 {
    if is_ipv4 { 0x00fc_u16.to_be() } else { 0x0fc0_u16.to_be() }
}

/// Whether the packet's DSCP is other than the default.
#[inline(always)]
pub(crate) fn has_dscp(packet: &impl Packet, is_ipv4: bool) -> bool {
    packet.window::<2>(ethernet::LEN).is_some_and(|ip| ip.get::<u16>(0) & dscp_bits(is_ipv4) != 0)
}

/// Makes the packet's DSCP an odd one, and so other than the default.
#[inline(always)]
pub(crate) fn set_some_dscp(packet: &mut impl Packet, is_ipv4: bool) -> Option<()> {
    let ip = packet.window::<{ ipv4::LEN }>(ethernet::LEN)?;
    let before: u16 = ip.get(0);
    let after = before | if is_ipv4 { 0x0004_u16.to_be() } else { 0x0040_u16.to_be() };
    ip.set(0, after);
    let change = Sum::ZERO.replace(before, after);
    if is_ipv4 {
        ip.set(ipv4::CHECKSUM, change.update(ip.get(ipv4::CHECKSUM)));
    } else {
        packet.update_frame_sum(change);
    }
    Some(())
}

/// Writes `hop`'s MAC addresses to the frame.
#[inline(always)]
pub(super) fn address_frame(packet: &impl Packet, hop: &Hop) -> Result<(), DropReason> {
    let frame = header::<{ ethernet::LEN }>(packet, 0)?;
    frame.set_mac(ethernet::DESTINATION, hop.neighbour);
    frame.set_mac(ethernet::SOURCE, hop.own);
    Ok(())
}
