//! ICMP errors, which quote the start of the packet that they are about.

use lb_common::{
    checksum::Sum,
    counters::DropReason,
    net::{Address, Tuple},
};

use super::{
    Frame, Packet, Segment, Tc, compose,
    offsets::{ethernet, icmp, ipv4, ipv6, tcp},
    rewrite::{header, set_addresses},
};
use crate::sys::{self, narrow};

/// The ports and the sequence number: all of a TCP header that an error has to quote.
const QUOTED_TCP: usize = 8;

/// An ICMP or `ICMPv6` error about a TCP segment.
pub(crate) struct IcmpError {
    reverse_tuple: Tuple,
    /// The quoted segment's sequence number.
    seq: u32,
    is_too_big: bool,
    /// Where the quoted TCP header starts.
    tcp: u32,
}

impl IcmpError {
    /// An empty error to [`parse`](Self::parse) into.
    #[inline(always)]
    pub(crate) fn blank() -> Self {
        let [seq, tcp] = sys::zeros();
        Self { reverse_tuple: bytemuck::cast(sys::zeros::<9>()), seq, is_too_big: false, tcp }
    }

    /// The reverse of the quoted segment's tuple, which is what the conntrack index has.
    #[inline(always)]
    pub(crate) fn reverse_tuple(&self) -> &Tuple {
        &self.reverse_tuple
    }

    /// Whether the error quotes the SYN with the client's ISN, and is about more than its size.
    #[inline(always)]
    pub(crate) fn refuses_syn(&self, isn_plus_one: u32) -> bool {
        !self.is_too_big && self.seq.wrapping_add(1) == isn_plus_one
    }

    /// Parses the frame. `None` unless it is an error about a segment, addressed to that one's sender.
    #[inline(always)]
    pub(crate) fn parse(&mut self, packet: &mut impl Frame) -> Option<()> {
        packet.pull(ethernet::LEN + 2 * ipv6::LEN + icmp::LEN + QUOTED_TCP);
        if packet.ether_type()? == ethernet::IPV4 {
            self.parse_ipv4(packet)?;
        } else {
            self.parse_ipv6(packet)?;
        }
        let quoted = packet.window::<QUOTED_TCP>(self.tcp as usize)?;
        self.reverse_tuple.destination_port = quoted.get(tcp::SOURCE);
        self.reverse_tuple.source_port = quoted.get(tcp::DESTINATION);
        self.seq = u32::from_be(quoted.get(tcp::SEQUENCE));
        Some(())
    }

    #[inline(always)]
    fn parse_ipv4(&mut self, packet: &impl Frame) -> Option<()> {
        const INNER: usize = ipv4::LEN + icmp::LEN;
        let ip = packet.window::<{ INNER + ipv4::LEN }>(ethernet::LEN)?;
        let kind: [u8; 2] = [ip.get(ipv4::LEN + icmp::TYPE), ip.get(ipv4::LEN + icmp::CODE)];
        let [unreachable, expired, faulty] = icmp::V4_ERRORS;
        let is_ours = ip.get::<u8>(ipv4::VERSION_AND_LENGTH) == ipv4::NO_OPTIONS
            && ip.get::<u8>(ipv4::PROTOCOL) == icmp::V4
            && ip.get::<u16>(ipv4::FRAGMENT) & (ipv4::MORE_FRAGMENTS | ipv4::FRAGMENT_OFFSET) == 0
            && (kind[0] == unreachable || kind[0] == expired || kind[0] == faulty)
            && ip.get::<u8>(INNER + ipv4::PROTOCOL) == tcp::PROTOCOL
            && ip.get::<u16>(INNER + ipv4::FRAGMENT) & ipv4::FRAGMENT_OFFSET == 0
            && ip.get::<u32>(INNER + ipv4::SOURCE) == ip.get(ipv4::DESTINATION);
        let inner_length = u32::from(ip.get::<u8>(INNER + ipv4::VERSION_AND_LENGTH) & 0xf) * 4;
        self.reverse_tuple.destination = Address::from_ipv4(ip.get(INNER + ipv4::SOURCE));
        self.reverse_tuple.source = Address::from_ipv4(ip.get(INNER + ipv4::DESTINATION));
        self.is_too_big = u16::from_ne_bytes(kind) == u16::from_ne_bytes(icmp::V4_TOO_BIG);
        self.tcp = narrow(ethernet::LEN + INNER) + inner_length;
        (is_ours && inner_length >= narrow(ipv4::LEN)).then_some(())
    }

    #[inline(always)]
    fn parse_ipv6(&mut self, packet: &impl Frame) -> Option<()> {
        const INNER: usize = ipv6::LEN + icmp::LEN;
        let ip = packet.window::<{ INNER + ipv6::LEN }>(ethernet::LEN)?;
        let kind: u8 = ip.get(ipv6::LEN + icmp::TYPE);
        self.reverse_tuple.destination = ip.ipv6(INNER + ipv6::SOURCE);
        self.reverse_tuple.source = ip.ipv6(INNER + ipv6::DESTINATION);
        self.is_too_big = kind == icmp::V6_TOO_BIG[0];
        self.tcp = narrow(ethernet::LEN + INNER + ipv6::LEN);
        let is_ours = (1..=icmp::V6_LAST_ERROR).contains(&kind)
            && ip.get::<u8>(ipv6::NEXT_HEADER) == icmp::V6
            && ip.get::<u8>(INNER + ipv6::NEXT_HEADER) == tcp::PROTOCOL
            && !self.reverse_tuple.source.is_ipv4()
            && self.reverse_tuple.destination == ip.ipv6(ipv6::DESTINATION);
        is_ours.then_some(())
    }

    /// Rewrites the error to quote a segment with the tuple `original`, and to go to its sender.
    ///
    /// With `as_receiver`, the error comes from that segment's receiver. An error for this host keeps
    /// its source, since the stack would take its own address as spoofed. All changes cancel out in
    /// the frame's `CHECKSUM_COMPLETE` sum.
    #[inline(always)]
    pub(crate) fn apply_nat(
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

/// Replaces the segment with the ICMP "too big" error that tells its sender of `mtu`.
#[inline(always)]
pub(crate) fn replace_with_too_big(
    packet: &mut Tc,
    segment: &Segment,
    mtu: u32,
) -> Result<(), DropReason> {
    let is_ipv4 = segment.tuple.source.is_ipv4();
    let ip_length = if is_ipv4 { ipv4::LEN } else { ipv6::LEN };
    let (message, length) = (ethernet::LEN + ip_length, icmp::LEN + ip_length + tcp::LEN);
    packet.resize(message + tcp::LEN)?;
    packet.insert_before_ip(ip_length + icmp::LEN)?;
    let (protocol, [kind, code]) =
        if is_ipv4 { (icmp::V4, icmp::V4_TOO_BIG) } else { (icmp::V6, icmp::V6_TOO_BIG) };
    let back = segment.tuple.reversed();
    compose::write_ip_header(packet, &back, protocol, length, compose::DEFAULT_TTL)?;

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
