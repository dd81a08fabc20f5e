//! ICMP errors, which quote the start of the packet that they are about.

use lb_common::{
    checksum::Sum,
    counters::DropReason,
    net::{Address, Tuple},
};

use super::{
    Packet, Segment, Tc, compose,
    offsets::{ethernet, icmp, ipv4, ipv6, tcp},
    rewrite::{header, set_addresses},
};
use crate::kernel::{self, narrow};

/// The ports and the sequence number: all of a TCP header that an error has to quote.
const QUOTED_TCP: usize = 8;

/// An error about a TCP segment.
pub struct Quote {
    /// The tuple that an answer to that segment would have.
    pub answer: Tuple,
    pub sequence: u32,
    pub is_too_big: bool,
    /// Where the quoted TCP header starts.
    tcp: u32,
}

impl Quote {
    /// Something to [`read`](Self::read) into.
    #[inline(always)]
    pub fn blank() -> Self {
        let [sequence, tcp] = kernel::zeros();
        Self { answer: bytemuck::cast(kernel::zeros::<9>()), sequence, is_too_big: false, tcp }
    }

    /// `None` unless the ICMP message is such an error, and is addressed to the segment's sender.
    #[inline(always)]
    pub fn read(&mut self, packet: &mut Tc) -> Option<()> {
        packet.expose(ethernet::LEN + 2 * ipv6::LEN + icmp::LEN + QUOTED_TCP);
        if packet.window::<{ ethernet::LEN }>(0)?.get::<u16>(ethernet::TYPE) == ethernet::IPV4 {
            self.read_ipv4(packet)?;
        } else {
            self.read_ipv6(packet)?;
        }
        let quoted = packet.window::<QUOTED_TCP>(self.tcp as usize)?;
        self.answer.destination_port = quoted.get(tcp::SOURCE);
        self.answer.source_port = quoted.get(tcp::DESTINATION);
        self.sequence = u32::from_be(quoted.get(tcp::SEQUENCE));
        Some(())
    }

    #[inline(always)]
    fn read_ipv4(&mut self, packet: &Tc) -> Option<()> {
        const INNER: usize = ipv4::LEN + icmp::LEN;
        let ip = packet.window::<{ INNER + ipv4::LEN }>(ethernet::LEN)?;
        let kind: [u8; 2] = [ip.get(ipv4::LEN + icmp::TYPE), ip.get(ipv4::LEN + icmp::CODE)];
        let [unreachable, expired, faulty] = icmp::V4_ERRORS;
        let is_ours = ip.get::<u8>(ipv4::VERSION_AND_LENGTH) == 0x45
            && ip.get::<u16>(ipv4::FRAGMENT) & (ipv4::MORE_FRAGMENTS | ipv4::FRAGMENT_OFFSET) == 0
            && (kind[0] == unreachable || kind[0] == expired || kind[0] == faulty)
            && ip.get::<u8>(INNER + ipv4::PROTOCOL) == tcp::PROTOCOL
            && ip.get::<u16>(INNER + ipv4::FRAGMENT) & ipv4::FRAGMENT_OFFSET == 0
            && ip.get::<u32>(INNER + ipv4::SOURCE) == ip.get(ipv4::DESTINATION);
        let inner_length = u32::from(ip.get::<u8>(INNER + ipv4::VERSION_AND_LENGTH) & 0xf) * 4;
        self.answer.destination = Address::from_ipv4(ip.get(INNER + ipv4::SOURCE));
        self.answer.source = Address::from_ipv4(ip.get(INNER + ipv4::DESTINATION));
        self.is_too_big = u16::from_ne_bytes(kind) == u16::from_ne_bytes(icmp::V4_TOO_BIG);
        self.tcp = narrow(ethernet::LEN + INNER) + inner_length;
        (is_ours && inner_length >= narrow(ipv4::LEN)).then_some(())
    }

    #[inline(always)]
    fn read_ipv6(&mut self, packet: &Tc) -> Option<()> {
        const INNER: usize = ipv6::LEN + icmp::LEN;
        let ip = packet.window::<{ INNER + ipv6::LEN }>(ethernet::LEN)?;
        let kind: u8 = ip.get(ipv6::LEN + icmp::TYPE);
        self.answer.destination = ip.ipv6(INNER + ipv6::SOURCE);
        self.answer.source = ip.ipv6(INNER + ipv6::DESTINATION);
        self.is_too_big = kind == icmp::V6_TOO_BIG[0];
        self.tcp = narrow(ethernet::LEN + INNER + ipv6::LEN);
        let is_ours = (1..=icmp::V6_LAST_ERROR).contains(&kind)
            && ip.get::<u8>(INNER + ipv6::NEXT_HEADER) == tcp::PROTOCOL
            && !self.answer.source.is_ipv4()
            && self.answer.destination == ip.ipv6(ipv6::DESTINATION);
        is_ours.then_some(())
    }

    /// Makes it an error about a segment with the tuple `original`, for that one's sender.
    ///
    /// With `as_receiver` it comes from that one's receiver. The host would take its own address
    /// for a forgery. All changes cancel out in the frame's sum, which some NICs hand over.
    #[inline(always)]
    pub fn translate(
        &self,
        packet: &Tc,
        original: &Tuple,
        as_receiver: bool,
    ) -> Result<(), DropReason> {
        let is_ipv4 = original.source.is_ipv4();
        let message = ethernet::LEN + if is_ipv4 { ipv4::LEN } else { ipv6::LEN };
        let outer = set_addresses(
            packet,
            ethernet::LEN,
            as_receiver.then_some(&original.destination),
            &original.source,
        )?;
        let inner = set_addresses(
            packet,
            message + icmp::LEN,
            Some(&original.source),
            &original.destination,
        )?;
        let quoted = header::<QUOTED_TCP>(packet, self.tcp as usize)?;
        let mut change = Sum::ZERO.replace(quoted.get::<u32>(tcp::SOURCE), original.ports());
        quoted.set(tcp::SOURCE, original.ports());
        // An IPv4 header's own checksum balances its addresses, and ICMP has no pseudo-header.
        if !is_ipv4 {
            change = change.plus(outer).plus(inner);
        }
        let message = header::<{ icmp::LEN }>(packet, message)?;
        message.set(icmp::CHECKSUM, change.update(message.get(icmp::CHECKSUM)));
        Ok(())
    }
}

/// Replaces the segment with the error that tells its sender of `mtu`.
#[inline(always)]
pub fn turn_into_too_big(packet: &mut Tc, segment: &Segment, mtu: u32) -> Result<(), DropReason> {
    let is_ipv4 = segment.tuple.source.is_ipv4();
    let ip_length = if is_ipv4 { ipv4::LEN } else { ipv6::LEN };
    let (message, length) = (ethernet::LEN + ip_length, icmp::LEN + ip_length + tcp::LEN);
    packet.resize(message + tcp::LEN)?;
    packet.insert_before_ip(ip_length + icmp::LEN)?;
    let (protocol, [kind, code]) =
        if is_ipv4 { (icmp::V4, icmp::V4_TOO_BIG) } else { (icmp::V6, icmp::V6_TOO_BIG) };
    let back = segment.tuple.reversed();
    compose::write_ip_header(packet, &back, protocol, length, compose::HOP_LIMIT)?;

    // An offload may still fill in the quoted TCP checksum. With this urgent pointer the header
    // sums to zero, so that it writes what is there already.
    let quoted = header::<{ tcp::LEN }>(packet, message + icmp::LEN + ip_length)?;
    let rest = [0, 4, 8, 12].into_iter().fold(Sum::ZERO, |sum, at| sum.word(quoted.get::<u32>(at)));
    quoted.set(tcp::CHECKSUM, 0_u16);
    quoted.set(tcp::CHECKSUM + 2, rest.checksum());

    let mut sum = Sum::ZERO.word(u16::from_ne_bytes([kind, code])).word(mtu.to_be());
    if !is_ipv4 {
        // A quoted IPv4 header sums to zero as well.
        let inner = header::<{ ipv6::SOURCE }>(packet, message + icmp::LEN)?;
        let addresses = Sum::addresses(&back);
        sum = sum.word(inner.get::<u32>(0)).word(inner.get::<u32>(4)).plus(addresses);
        sum = sum.plus(addresses).word(u32::from(protocol).to_be()).word(narrow(length).to_be());
    }
    let message = header::<{ icmp::LEN }>(packet, message)?;
    message.set(icmp::TYPE, u16::from_ne_bytes([kind, code]));
    message.set(icmp::CHECKSUM, sum.checksum());
    message.set(icmp::MTU, mtu.to_be());
    Ok(())
}
