//! A segment that only acknowledges or carries data, right behind its IP header, with no defect.
//!
//! Each field is read where it is needed. A parsed copy would not fit the registers.

use lb_common::{
    checksum::Sum,
    counters::DropReason,
    net::{Address, Hop, Tuple},
    tcp::{Control, Flags},
};

use super::{
    Packet, Window,
    offsets::{ethernet, ipv4, ipv6, tcp},
};
use crate::{
    kernel::narrow,
    shared::{Shared, field},
};

const IP: usize = ethernet::LEN;
/// The length of the headers, by which [`Plain`] knows the family.
pub const IPV4: usize = IP + ipv4::LEN + tcp::LEN;
pub const IPV6: usize = IP + ipv6::LEN + tcp::LEN;

#[derive(Clone, Copy)]
pub struct Plain<'frame, const N: usize>(Window<'frame, N>);

impl<'frame, const N: usize> Plain<'frame, N> {
    const TCP: usize = N - tcp::LEN;
    /// Both addresses end where TCP begins.
    const WORDS: usize = if N == IPV4 { 1 } else { 4 };
    const SOURCE: usize = Self::TCP - 8 * Self::WORDS;
    const DESTINATION: usize = Self::TCP - 4 * Self::WORDS;
    const HOPS: usize = IP + if N == IPV4 { ipv4::TTL } else { ipv6::HOP_LIMIT };

    /// For a frame that [`glance`](super::glance) has found to be of that family.
    #[inline(always)]
    pub fn of<P: Packet>(packet: &'frame P) -> Option<Self> {
        let this = Self(packet.window(0)?);
        let is_whole = if N == IPV4 {
            this.0.get::<u16>(IP + ipv4::FRAGMENT) & (ipv4::MORE_FRAGMENTS | ipv4::FRAGMENT_OFFSET)
                == 0
        } else {
            this.0.get::<u8>(IP + ipv6::VERSION) >> 4 == 6 && !this.0.ipv6(Self::SOURCE).is_ipv4()
        };
        let flags = this.0.get::<u8>(Self::TCP + tcp::FLAGS);
        let (end, header) = (this.end(), this.header_length());
        let is_plain = is_whole
            && flags & (Flags::ACK | Flags::SYN | Flags::FIN | Flags::RST) == Flags::ACK
            && this.0.get::<u8>(Self::HOPS) > 1
            && header >= narrow(tcp::LEN)
            && narrow(Self::TCP) + header <= end
            && packet.is_at_least(end as usize)
            && !(P::CAN_DEFER && this.checksum_is_unfinished(end));
        is_plain.then_some(this)
    }

    #[inline(always)]
    fn end(self) -> u32 {
        let (start, at) =
            if N == IPV4 { (IP, ipv4::TOTAL_LENGTH) } else { (Self::TCP, ipv6::PAYLOAD_LENGTH) };
        narrow(start) + u32::from(u16::from_be(self.0.get(IP + at)))
    }

    #[inline(always)]
    fn header_length(self) -> u32 {
        u32::from(self.0.get::<u8>(Self::TCP + tcp::DATA_OFFSET) >> 4) * 4
    }

    #[inline(always)]
    fn checksum_is_unfinished(self, end: u32) -> bool {
        let start = Sum::ZERO
            .word(u32::from(tcp::PROTOCOL).to_be())
            .word((end - narrow(Self::TCP)).to_be());
        let sum = (0..2 * Self::WORDS)
            .fold(start, |sum, word| sum.word(self.0.get::<u32>(Self::SOURCE + 4 * word)));
        self.0.get::<u16>(Self::TCP + tcp::CHECKSUM) == sum.fold()
    }

    #[inline(always)]
    fn address(self, at: usize) -> Address {
        if N == IPV4 { Address::from_ipv4(self.0.get(at)) } else { self.0.ipv6(at) }
    }

    #[inline(always)]
    pub fn tuple(self) -> Tuple {
        let [source_port, destination_port] = bytemuck::cast(self.0.get::<u32>(Self::TCP));
        Tuple {
            source: self.address(Self::SOURCE),
            destination: self.address(Self::DESTINATION),
            source_port,
            destination_port,
        }
    }

    #[inline(always)]
    pub fn has_tuple(self, tuple: Shared<Tuple>) -> bool {
        field!(tuple, Tuple.source).holds(&self.address(Self::SOURCE))
            && field!(tuple, Tuple.destination).holds(&self.address(Self::DESTINATION))
            && tuple.lend().ports() == self.0.get(Self::TCP)
    }

    #[inline(always)]
    pub fn control(self) -> Control {
        Control {
            sequence: u32::from_be(self.0.get(Self::TCP + tcp::SEQUENCE)),
            acknowledged: u32::from_be(self.0.get(Self::TCP + tcp::ACKNOWLEDGED)),
            payload: self.end() - narrow(Self::TCP) - self.header_length(),
            flags: Flags(Flags::ACK),
        }
    }

    /// Whether the frame is addressed to the host as `hop` knows it.
    #[inline(always)]
    pub fn is_for(self, hop: Shared<Hop>) -> bool {
        self.0.mac(ethernet::DESTINATION) == hop.lend().own
    }

    #[inline(always)]
    pub fn is_from(self, hop: Shared<Hop>) -> bool {
        self.0.mac(ethernet::SOURCE) == hop.lend().neighbour
    }

    /// Spends a hop, and makes the segment an answer to those with the tuple `other`.
    #[inline(always)]
    pub fn answer(self, other: Shared<Tuple>) -> Change<N> {
        let mut addresses = Sum::ZERO;
        for (at, new) in [
            (Self::SOURCE, field!(other, Tuple.destination)),
            (Self::DESTINATION, field!(other, Tuple.source)),
        ] {
            for word in 0..Self::WORDS {
                let new = new.lend().0[4 - Self::WORDS + word];
                addresses = addresses.replace(self.0.get::<u32>(at + 4 * word), new);
                self.0.set(at + 4 * word, new);
            }
        }
        let new = other.lend().ports().rotate_left(16);
        let ports = Sum::ZERO.replace(self.0.get::<u32>(Self::TCP), new);
        self.0.set(Self::TCP, new);

        let before: u16 = self.0.get(Self::HOPS & !1);
        let after = before - u16::from_ne_bytes(if Self::HOPS % 2 == 0 { [1, 0] } else { [0, 1] });
        self.0.set(Self::HOPS & !1, after);
        let header = addresses.replace(before, after);
        if N == IPV4 {
            self.0.set(IP + ipv4::CHECKSUM, header.update(self.0.get(IP + ipv4::CHECKSUM)));
        }
        Change { header, addresses, ports }
    }
}

/// What a rewrite has left for the hook to account for.
pub struct Change<const N: usize> {
    header: Sum,
    addresses: Sum,
    ports: Sum,
}

impl<const N: usize> Change<N> {
    #[inline(always)]
    pub fn settle(self, packet: &mut impl Packet) -> Result<(), DropReason> {
        if N == IPV6 {
            packet.update_frame_sum(self.header);
        }
        packet.update_checksum(N - tcp::LEN + tcp::CHECKSUM, self.addresses, self.ports)
    }
}
