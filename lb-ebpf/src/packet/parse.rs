//! Reads a frame. A defect is only noted here, since it matters only if the frame turns out to be ours.

use lb_common::{
    checksum::Sum,
    counters::DropReason,
    layout::Interface,
    net::{Address, Hop, Port, Tuple},
    tcp::{Control, Flags},
};

use super::{
    Packet,
    offsets::{ethernet, ipv4, ipv6, ipv6::extension, tcp},
    window::MAX_OFFSET,
};
use crate::{
    kernel::{self, narrow},
    maps,
    shared::field,
};

/// RFC 8200 expects at most five before TCP.
const MAX_EXTENSION_HEADERS: usize = 5;

/// A TCP segment in a frame.
pub struct Segment {
    /// Its addresses and ports. The ports are [`Port::ANY`] if we cannot reach the TCP header.
    pub tuple: Tuple,
    /// Empty if it has a defect.
    pub control: Control,
    /// Where the TCP header starts.
    pub(super) tcp: u32,
    /// Where the IP packet ends, by its header.
    pub(super) end: u32,
    /// Why we must not forward it, if it is ours.
    pub defect: Option<DropReason>,
}

impl Segment {
    /// Something to [`read`](Self::read) into.
    #[inline(always)]
    pub fn blank() -> Self {
        let [sequence, acknowledged, payload, tcp, end] = kernel::zeros();
        let control = Control { sequence, acknowledged, payload, flags: Flags(0) };
        Self { tuple: bytemuck::cast(kernel::zeros::<9>()), control, tcp, end, defect: None }
    }

    /// `None` for a frame that holds no start of a TCP segment.
    #[inline(always)]
    pub(super) fn read(&mut self, packet: &mut impl Packet) -> Option<()> {
        packet.expose(ethernet::LEN + ipv6::LEN);
        match packet.window::<{ ethernet::LEN }>(0)?.get(ethernet::TYPE) {
            ethernet::IPV4 => self.read_ipv4(packet)?,
            ethernet::IPV6 => self.read_ipv6(packet)?,
            _ => return None,
        }
        packet.expose(self.tcp as usize + tcp::LEN);
        if let Some(ports) = packet.window::<{ tcp::SEQUENCE }>(self.tcp as usize) {
            self.tuple.source_port = ports.get(tcp::SOURCE);
            self.tuple.destination_port = ports.get(tcp::DESTINATION);
            if self.tuple.destination_port == Port::ANY {
                return None;
            }
        }
        if self.defect.is_none() {
            self.defect = self.read_tcp(packet).err();
        }
        Some(())
    }

    #[inline(always)]
    fn read_ipv4(&mut self, packet: &impl Packet) -> Option<()> {
        let ip = packet.window::<{ ipv4::LEN }>(ethernet::LEN)?;
        let (first, fragment): (u8, u16) =
            (ip.get(ipv4::VERSION_AND_LENGTH), ip.get(ipv4::FRAGMENT));
        let header_length = u32::from(first & 0xf) * 4;
        if ip.get::<u8>(ipv4::PROTOCOL) != tcp::PROTOCOL
            || first >> 4 != 4
            || header_length < narrow(ipv4::LEN)
            || fragment & ipv4::FRAGMENT_OFFSET != 0
        {
            return None;
        }
        if fragment & ipv4::MORE_FRAGMENTS != 0 {
            self.defect = Some(DropReason::Fragment);
        }
        self.tuple.source = Address::from_ipv4(ip.get(ipv4::SOURCE));
        self.tuple.destination = Address::from_ipv4(ip.get(ipv4::DESTINATION));
        self.tcp = narrow(ethernet::LEN) + header_length;
        self.set_end(packet, ethernet::LEN, ip.get(ipv4::TOTAL_LENGTH));
        Some(())
    }

    #[inline(always)]
    fn read_ipv6(&mut self, packet: &mut impl Packet) -> Option<()> {
        let ip = packet.window::<{ ipv6::LEN }>(ethernet::LEN)?;
        self.tuple.source = ip.ipv6(ipv6::SOURCE);
        self.tuple.destination = ip.ipv6(ipv6::DESTINATION);
        // In our maps a mapped address means IPv4, so on the wire it must match nothing.
        if ip.get::<u8>(ipv6::VERSION) >> 4 != 6
            || self.tuple.source.is_ipv4()
            || self.tuple.destination.is_ipv4()
        {
            return None;
        }
        self.set_end(packet, ethernet::LEN + ipv6::LEN, ip.get(ipv6::PAYLOAD_LENGTH));

        let mut next: u8 = ip.get(ipv6::NEXT_HEADER);
        self.tcp = narrow(ethernet::LEN + ipv6::LEN);
        for _ in 0..=MAX_EXTENSION_HEADERS {
            match next {
                tcp::PROTOCOL => return Some(()),
                ipv6::HOP_BY_HOP | ipv6::OPTIONS | ipv6::ROUTING | ipv6::FRAGMENT => {}
                _ => return None,
            }
            packet.expose(self.tcp as usize + extension::MIN_LEN);
            let Some(header) = packet.window::<{ extension::MIN_LEN }>(self.tcp as usize) else {
                break;
            };
            if next == ipv6::FRAGMENT {
                if header.get::<u16>(extension::FRAGMENT) & extension::FRAGMENT_OFFSET != 0 {
                    return None;
                }
                self.defect = Some(DropReason::Fragment);
            } else {
                if next == ipv6::ROUTING {
                    self.defect = Some(DropReason::IpOptions);
                }
                self.tcp += u32::from(header.get::<u8>(extension::LENGTH)) * 8;
            }
            self.tcp += narrow(extension::MIN_LEN);
            next = header.get(extension::NEXT_HEADER);
        }
        // The host would follow the chain further, which must not be a way round `allow`.
        self.tcp = narrow(MAX_OFFSET + 1);
        self.defect = Some(DropReason::IpOptions);
        Some(())
    }

    #[inline(always)]
    fn set_end<P: Packet>(&mut self, packet: &P, counted_from: usize, length_field: u16) {
        // The stack writes 0 into segments that it merged beyond 64 KiB.
        self.end = if length_field == 0 && packet.len() > usize::from(u16::MAX) {
            narrow(packet.len())
        } else {
            narrow(counted_from) + u32::from(u16::from_be(length_field))
        };
    }

    /// Checksums are not verified. Translation keeps a wrong one wrong, for the receiver to reject.
    #[inline(always)]
    fn read_tcp(&mut self, packet: &impl Packet) -> Result<(), DropReason> {
        let header =
            packet.window::<{ tcp::LEN }>(self.tcp as usize).ok_or(DropReason::Truncated)?;
        if !packet.is_at_least(self.end as usize) {
            return Err(DropReason::Truncated);
        }
        let header_length = u32::from(header.get::<u8>(tcp::DATA_OFFSET) >> 4) * 4;
        let flags = Flags(header.get(tcp::FLAGS));
        if header_length < narrow(tcp::LEN)
            || self.tcp + header_length > self.end
            || !flags.is_valid()
            || self.tuple.source_port == Port::ANY
        {
            return Err(DropReason::Malformed);
        }
        self.control = Control {
            sequence: u32::from_be(header.get(tcp::SEQUENCE)),
            acknowledged: u32::from_be(header.get(tcp::ACKNOWLEDGED)),
            payload: self.end - self.tcp - header_length,
            flags,
        };
        Ok(())
    }

    /// The length of the TCP header with its options.
    #[inline(always)]
    pub(super) fn header_length(&self) -> usize {
        (self.end - self.tcp - self.control.payload) as usize
    }

    /// Whether IPv4 options or IPv6 extension headers come before the TCP header.
    #[inline(always)]
    pub fn has_ip_options(&self) -> bool {
        self.tcp as usize
            != ethernet::LEN + if self.tuple.source.is_ipv4() { ipv4::LEN } else { ipv6::LEN }
    }

    /// Whether the sender left the checksum to an offload that never ran, as on a veth.
    ///
    /// The field then holds the pseudo-header's sum. So does one finished checksum in 65,536.
    #[inline(always)]
    pub fn checksum_is_unfinished(&self, packet: &impl Packet) -> bool {
        let pseudo_header = Sum::pseudo_header(&self.tuple, self.end - self.tcp).fold();
        let header = packet.window::<{ tcp::LEN }>(self.tcp as usize);
        header.is_some_and(|header| header.get::<u16>(tcp::CHECKSUM) == pseudo_header)
    }
}

/// Whether the frame has the MAC address by which its interface's senders know the host.
#[inline(always)]
pub(super) fn has_our_mac(packet: &impl Packet) -> bool {
    let Some(interface) = maps::interface(packet.interface()) else { return false };
    let frame = packet.window::<{ ethernet::LEN }>(0);
    frame.is_some_and(|frame| {
        frame.mac(ethernet::DESTINATION) == field!(interface, Interface.mac).get()
    })
}

/// The way back to whoever passed us this frame.
#[inline(always)]
pub fn arrival(packet: &impl Packet) -> Result<Hop, DropReason> {
    let frame = packet.window::<{ ethernet::LEN }>(0).ok_or(DropReason::Internal)?;
    Ok(Hop {
        interface: packet.interface(),
        neighbour: frame.mac(ethernet::SOURCE),
        own: frame.mac(ethernet::DESTINATION),
    })
}
