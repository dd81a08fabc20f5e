//! The fast path's view of a segment.
//!
//! Each field is read where it is needed. A parsed copy would not fit the registers.

use lb_common::{
    checksum::Sum,
    counters::DropReason,
    net::{Address, Hop, Mac, Tuple},
    tcp::{TcpFields, TcpFlags},
};

use super::{
    Packet, Window,
    offsets::{ethernet, ipv4, ipv6, tcp},
};
use crate::sys::{MapPtr, field, narrow};

const IP: usize = ethernet::LEN;
/// The length of the Ethernet, IPv4 and TCP headers without options.
pub(crate) const IPV4_HEADERS: usize = IP + ipv4::LEN + tcp::LEN;
/// The length of the Ethernet, IPv6 and TCP headers without options.
pub(crate) const IPV6_HEADERS: usize = IP + ipv6::LEN + tcp::LEN;

/// A segment that only acknowledges or carries data, right behind its IP header, with no defect.
///
/// `N` is [`IPV4_HEADERS`] or [`IPV6_HEADERS`], and so gives the family.
#[derive(Clone, Copy)]
pub(crate) struct DataSegment<'frame, const N: usize>(Window<'frame, N>);

impl<'frame, const N: usize> DataSegment<'frame, N> {
    const TCP: usize = N - tcp::LEN;
    /// The length of an address in words. In both families, the addresses end where TCP begins.
    const WORDS: usize = if N == IPV4_HEADERS { 1 } else { 4 };
    const SOURCE: usize = Self::TCP - 8 * Self::WORDS;
    const DESTINATION: usize = Self::TCP - 4 * Self::WORDS;
    const TTL: usize = IP + if N == IPV4_HEADERS { ipv4::TTL } else { ipv6::HOP_LIMIT };

    /// `None` unless the frame is such a segment. The prefilter must have found it to be of this family.
    #[inline(always)]
    pub(crate) fn of<P: Packet>(packet: &'frame P) -> Option<Self> {
        let this = Self(packet.window(0)?);
        let is_whole = if N == IPV4_HEADERS {
            this.0.get::<u16>(IP + ipv4::FRAGMENT) & (ipv4::MORE_FRAGMENTS | ipv4::FRAGMENT_OFFSET)
                == 0
        } else {
            this.0.get::<u8>(IP + ipv6::VERSION) >> 4 == 6 && !this.0.ipv6(Self::SOURCE).is_ipv4()
        };
        let flags = TcpFlags::from_bits_retain(this.0.get(Self::TCP + tcp::FLAGS));
        let (end, header) = (this.end(), this.header_length());
        let is_eligible = is_whole
            && flags.is_data_or_ack()
            && this.0.get::<u8>(Self::TTL) > 1
            && header >= narrow(tcp::LEN)
            && narrow(Self::TCP) + header <= end
            && packet.is_at_least(end as usize)
            && !(P::CAN_DEFER && this.has_partial_checksum(end));
        is_eligible.then_some(this)
    }

    /// The segment that [`of`](Self::of) has found, for a caller that could not keep it.
    #[inline(always)]
    pub(crate) fn again(packet: &'frame impl Packet) -> Option<Self> {
        packet.window(0).map(Self)
    }

    /// The length of the longest IP packet that the segment will leave as.
    #[inline(always)]
    pub(crate) fn wire_length(self, packet: &impl Packet) -> u32 {
        self.end() - narrow(IP) - packet.split_off(self.fields().payload_len)
    }

    /// Where the IP packet ends.
    #[inline(always)]
    pub(crate) fn end(self) -> u32 {
        let (start, at) = if N == IPV4_HEADERS {
            (IP, ipv4::TOTAL_LENGTH)
        } else {
            (Self::TCP, ipv6::PAYLOAD_LENGTH)
        };
        narrow(start) + u32::from(u16::from_be(self.0.get(IP + at)))
    }

    #[inline(always)]
    fn header_length(self) -> u32 {
        u32::from(self.0.get::<u8>(Self::TCP + tcp::DATA_OFFSET) >> 4) * 4
    }

    #[inline(always)]
    fn has_partial_checksum(self, end: u32) -> bool {
        let start = Sum::ZERO
            .word(u32::from(tcp::PROTOCOL).to_be())
            .word((end - narrow(Self::TCP)).to_be());
        let sum = (0..2 * Self::WORDS)
            .fold(start, |sum, word| sum.word(self.0.get::<u32>(Self::SOURCE + 4 * word)));
        self.0.get::<u16>(Self::TCP + tcp::CHECKSUM) == sum.fold()
    }

    #[inline(always)]
    fn address(self, at: usize) -> Address {
        if N == IPV4_HEADERS { Address::from_ipv4(self.0.get(at)) } else { self.0.ipv6(at) }
    }

    #[inline(always)]
    pub(crate) fn tuple(self) -> Tuple {
        let [source_port, destination_port] = bytemuck::cast(self.0.get::<u32>(Self::TCP));
        Tuple {
            source: self.address(Self::SOURCE),
            destination: self.address(Self::DESTINATION),
            source_port,
            destination_port,
        }
    }

    #[inline(always)]
    pub(crate) fn has_tuple(self, tuple: MapPtr<Tuple>) -> bool {
        field!(tuple, Tuple.source).equals(&self.address(Self::SOURCE))
            && field!(tuple, Tuple.destination).equals(&self.address(Self::DESTINATION))
            && tuple.as_ref().ports() == self.0.get(Self::TCP)
    }

    #[inline(always)]
    pub(crate) fn fields(self) -> TcpFields {
        TcpFields::new(
            u32::from_be(self.0.get(Self::TCP + tcp::SEQUENCE)),
            u32::from_be(self.0.get(Self::TCP + tcp::ACK_NUMBER)),
            self.end() - narrow(Self::TCP) - self.header_length(),
            TcpFlags::ACK,
        )
    }

    /// Whether the frame's destination is this MAC address.
    #[inline(always)]
    pub(crate) fn is_for(self, mac: Mac) -> bool {
        self.0.mac(ethernet::DESTINATION) == mac
    }

    /// Whether the frame has come from `hop`.
    #[inline(always)]
    pub(crate) fn is_from(self, packet: &impl Packet, hop: &Hop) -> bool {
        self.0.mac(ethernet::SOURCE) == hop.neighbour
            && self.is_for(hop.own)
            && hop.interface == packet.interface()
    }

    /// Applies NAT, and decrements the TTL if the segment `is_forwarded`.
    ///
    /// The addresses come from `opposite`, the entry's tuple for the other direction. `ports` is the
    /// new first word of the TCP header.
    #[inline(always)]
    pub(crate) fn apply_nat(
        self,
        opposite: MapPtr<Tuple>,
        ports: u32,
        is_forwarded: bool,
    ) -> ChecksumDelta<N> {
        let mut addresses = Sum::ZERO;
        for (at, new) in [
            (Self::SOURCE, field!(opposite, Tuple.destination)),
            (Self::DESTINATION, field!(opposite, Tuple.source)),
        ] {
            for word in 0..Self::WORDS {
                let new = new.as_ref().0[4 - Self::WORDS + word];
                addresses = addresses.replace(self.0.get::<u32>(at + 4 * word), new);
                self.0.set(at + 4 * word, new);
            }
        }
        let new = ports;
        let ports = Sum::ZERO.replace(self.0.get::<u32>(Self::TCP), new);
        self.0.set(Self::TCP, new);

        let mut header = addresses;
        if is_forwarded {
            let before: u16 = self.0.get(Self::TTL & !1);
            let one = u16::from_ne_bytes(if Self::TTL % 2 == 0 { [1, 0] } else { [0, 1] });
            self.0.set(Self::TTL & !1, before - one);
            header = header.replace(before, before - one);
        }
        if N == IPV4_HEADERS {
            self.0.set(IP + ipv4::CHECKSUM, header.update(self.0.get(IP + ipv4::CHECKSUM)));
        }
        ChecksumDelta { header, addresses, ports }
    }
}

/// The changes of a rewrite that the TCP checksum and the frame's sum do not yet reflect.
pub(crate) struct ChecksumDelta<const N: usize> {
    header: Sum,
    addresses: Sum,
    ports: Sum,
}

impl<const N: usize> ChecksumDelta<N> {
    /// Updates those sums, in the way of the hook.
    #[inline(always)]
    pub(crate) fn apply(self, packet: &mut impl Packet) -> Result<(), DropReason> {
        if N == IPV6_HEADERS {
            packet.update_frame_sum(self.header);
        }
        packet.update_checksum(N - tcp::LEN + tcp::CHECKSUM, self.addresses, self.ports)
    }
}
