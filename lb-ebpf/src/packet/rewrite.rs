//! Changes a frame's headers, and its checksums with them.

use lb_common::{
    checksum::Sum,
    counters::DropReason,
    net::{Hop, Tuple},
};

use super::{
    Packet, Segment, Window,
    offsets::{ethernet, ipv4, ipv6, tcp},
    parse::length,
};

/// The TTL of the packets that we make, as in Linux.
const HOP_LIMIT: u8 = 64;

#[inline(always)]
fn header<const N: usize>(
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

/// Replaces the IP packet with the RST that a closed port would send.
///
/// The segment must have no [IP options](Segment::has_ip_options): the TCP header has to stay where
/// it is, since the kernel may have noted the place of its checksum.
#[inline(always)]
pub fn turn_into_reset(packet: &mut impl Packet, segment: &Segment) -> Result<(), DropReason> {
    let (tuple, reset) = (segment.tuple.reversed(), segment.control.reset());
    let offset = segment.tcp as usize;
    packet.truncate(offset + tcp::LEN)?;

    if tuple.source.is_ipv4() {
        let total_length = length(ipv4::LEN + tcp::LEN).to_be_bytes();
        let fragment = ipv4::DONT_FRAGMENT.to_ne_bytes();
        let words = [
            u32::from_ne_bytes([0x45, 0, total_length[2], total_length[3]]),
            u32::from_ne_bytes([0, 0, fragment[0], fragment[1]]),
            u32::from_ne_bytes([HOP_LIMIT, tcp::PROTOCOL, 0, 0]),
            tuple.source.0[3],
            tuple.destination.0[3],
        ];
        let ip = header::<{ ipv4::LEN }>(packet, ethernet::LEN)?;
        ip.set(ipv4::CHECKSUM, fill(ip, words).checksum());
    } else {
        let ip = header::<{ ipv6::LEN }>(packet, ethernet::LEN)?;
        ip.set(ipv6::VERSION, u32::from_ne_bytes([0x60, 0, 0, 0]));
        ip.set(
            ipv6::PAYLOAD_LENGTH,
            u32::from_ne_bytes([0, length(tcp::LEN).to_be_bytes()[3], tcp::PROTOCOL, HOP_LIMIT]),
        );
        ip.set_ipv6(ipv6::SOURCE, &tuple.source);
        ip.set_ipv6(ipv6::DESTINATION, &tuple.destination);
    }

    let words = [
        tuple.ports(),
        reset.sequence.to_be(),
        reset.acknowledged.to_be(),
        u32::from_ne_bytes([0x50, reset.flags.0, 0, 0]),
        0,
    ];
    let sum = fill(header::<{ tcp::LEN }>(packet, offset)?, words);
    // Built as an update of the empty checksum, which tc does right with and without offload.
    packet.update_checksum(
        offset + tcp::CHECKSUM,
        Sum::pseudo_header(&tuple, length(tcp::LEN)),
        sum,
    )
}

/// Writes a header of five words and returns its sum.
#[inline(always)]
fn fill(header: Window<'_, 20>, words: [u32; 5]) -> Sum {
    words.into_iter().enumerate().fold(Sum::ZERO, |sum, (index, word)| {
        header.set(4 * index, word);
        sum.word(word)
    })
}
