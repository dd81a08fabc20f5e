//! Parses a frame for the slow path. A defect is only noted here, since it matters only if the frame turns out to be ours.

use bytemuck::NoUninit;
use lb_common::{
    checksum::Sum,
    counters::DropReason,
    layout::InterfaceInfo,
    net::{Address, Hop, Port, Tuple},
    tcp::{TcpFields, TcpFlags},
};

use super::{
    Frame, Packet,
    offsets::{ethernet, ipv4, ipv6, ipv6::extension, tcp},
    window::MAX_OFFSET,
};
use crate::sys::{self, field, maps, narrow};

/// RFC 8200 expects at most five before TCP.
const MAX_EXTENSION_HEADERS: usize = 5;

/// A TCP segment in a frame.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub(crate) struct Segment {
    pub(super) tuple: Tuple,
    pub(super) fields: TcpFields,
    /// Where the TCP header starts.
    pub(super) tcp: u32,
    /// Where the IP packet ends, by its header.
    pub(super) end: u32,
    /// The port that the frame came to, if it was handed over and has been given the frontend's.
    pub(super) direct_port: Port,
    defect: Defect,
    pub(super) is_report: bool,
}

/// Why a segment must be dropped, if it must.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Defect(Option<DropReason>);

const _: () = assert!(size_of::<Defect>() == 1);
#[expect(unsafe_code, reason = "bytemuck cannot see into an `Option`")]
// SAFETY: its only byte tells the variants apart, and so is always written.
unsafe impl NoUninit for Defect {}

impl Segment {
    /// An empty segment to [`parse`](Self::parse) into.
    #[inline(always)]
    pub(crate) fn blank() -> Self {
        let [seq, ack, payload_len, tcp, end] = sys::zeros();
        let fields = TcpFields::new(seq, ack, payload_len, TcpFlags::empty());
        let tuple = bytemuck::cast(sys::zeros::<9>());
        Self {
            tuple,
            fields,
            tcp,
            end,
            direct_port: Port::ANY,
            defect: Defect(None),
            is_report: false,
        }
    }

    /// The segment's tuple. The ports are [`Port::ANY`] if the TCP header is out of reach.
    #[inline(always)]
    pub(crate) fn tuple(&self) -> &Tuple {
        &self.tuple
    }

    /// The segment's TCP fields, or zeros if it has a [`defect`](Self::defect).
    #[inline(always)]
    pub(crate) fn fields(&self) -> &TcpFields {
        &self.fields
    }

    #[inline(always)]
    pub(crate) fn flags(&self) -> TcpFlags {
        self.fields.flags
    }

    /// The port at which an entry node has handed the segment over, or [`Port::ANY`].
    #[inline(always)]
    pub(crate) fn direct_port(&self) -> Port {
        self.direct_port
    }

    #[inline(always)]
    pub(crate) fn is_handed_over(&self) -> bool {
        self.direct_port != Port::ANY
    }

    /// Whether this is the segment that the frame reports, and not the one that it has.
    #[inline(always)]
    pub(crate) fn is_report(&self) -> bool {
        self.is_report
    }

    /// Why the segment must be dropped, if it is ours.
    #[inline(always)]
    pub(crate) fn defect(&self) -> Option<DropReason> {
        self.defect.0
    }

    /// Parses the frame's headers. `None` for a frame that has no start of a TCP segment.
    #[inline(always)]
    pub(crate) fn parse(&mut self, packet: &mut impl Frame) -> Option<()> {
        packet.pull(ethernet::LEN + ipv6::LEN);
        match packet.ether_type()? {
            ethernet::IPV4 => self.parse_ipv4(packet)?,
            ethernet::IPV6 => self.parse_ipv6(packet)?,
            _ => return None,
        }
        packet.pull(self.tcp as usize + tcp::LEN);
        if let Some(ports) = packet.window::<{ tcp::SEQUENCE }>(self.tcp as usize) {
            self.tuple.source_port = ports.get(tcp::SOURCE);
            self.tuple.destination_port = ports.get(tcp::DESTINATION);
            if self.tuple.destination_port == Port::ANY {
                return None;
            }
        }
        if self.defect.0.is_none() {
            self.defect.0 = self.parse_tcp(packet).err();
        }
        Some(())
    }

    #[inline(always)]
    fn parse_ipv4(&mut self, packet: &impl Frame) -> Option<()> {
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
            self.defect.0 = Some(DropReason::Fragment);
        }
        self.tuple.source = Address::from_ipv4(ip.get(ipv4::SOURCE));
        self.tuple.destination = Address::from_ipv4(ip.get(ipv4::DESTINATION));
        self.tcp = narrow(ethernet::LEN) + header_length;
        self.set_end(packet, ethernet::LEN, ip.get(ipv4::TOTAL_LENGTH));
        Some(())
    }

    #[inline(always)]
    fn parse_ipv6(&mut self, packet: &mut impl Frame) -> Option<()> {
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
            packet.pull(self.tcp as usize + extension::MIN_LEN);
            let Some(header) = packet.window::<{ extension::MIN_LEN }>(self.tcp as usize) else {
                break;
            };
            if next == ipv6::FRAGMENT {
                if header.get::<u16>(extension::FRAGMENT) & extension::FRAGMENT_OFFSET != 0 {
                    return None;
                }
                self.defect.0 = Some(DropReason::Fragment);
            } else {
                if next == ipv6::ROUTING {
                    self.defect.0 = Some(DropReason::IpOptions);
                }
                self.tcp += u32::from(header.get::<u8>(extension::LENGTH)) * 8;
            }
            self.tcp += narrow(extension::MIN_LEN);
            next = header.get(extension::NEXT_HEADER);
        }
        // The host would follow the chain further, which must not be a way round `allow`.
        self.tcp = narrow(MAX_OFFSET + 1);
        self.defect.0 = Some(DropReason::IpOptions);
        Some(())
    }

    #[inline(always)]
    fn set_end<P: Frame>(&mut self, packet: &P, counted_from: usize, length_field: u16) {
        // The stack writes 0 into segments that it merged beyond 64 KiB.
        self.end = if length_field == 0 && packet.len() > usize::from(u16::MAX) {
            narrow(packet.len())
        } else {
            narrow(counted_from) + u32::from(u16::from_be(length_field))
        };
    }

    /// Parses the TCP header. Checksums are not verified: NAT keeps a wrong one wrong, for the receiver to reject.
    #[inline(always)]
    fn parse_tcp(&mut self, packet: &impl Frame) -> Result<(), DropReason> {
        let header =
            packet.window::<{ tcp::LEN }>(self.tcp as usize).ok_or(DropReason::Truncated)?;
        if !packet.is_at_least(self.end as usize) {
            return Err(DropReason::Truncated);
        }
        let header_length = u32::from(header.get::<u8>(tcp::DATA_OFFSET) >> 4) * 4;
        let flags = TcpFlags::from_bits_retain(header.get(tcp::FLAGS));
        if header_length < narrow(tcp::LEN)
            || self.tcp + header_length > self.end
            || !flags.is_valid()
            || self.tuple.source_port == Port::ANY
        {
            return Err(DropReason::Malformed);
        }
        self.fields = TcpFields::new(
            u32::from_be(header.get(tcp::SEQUENCE)),
            u32::from_be(header.get(tcp::ACK_NUMBER)),
            self.end - self.tcp - header_length,
            flags,
        );
        Ok(())
    }

    /// The length of the TCP header with its options.
    #[inline(always)]
    pub(super) fn header_length(&self) -> usize {
        (self.end - self.tcp - self.fields.payload_len) as usize
    }

    /// Whether IPv4 options or IPv6 extension headers come before the TCP header.
    #[inline(always)]
    pub(crate) fn has_ip_options(&self) -> bool {
        self.tcp as usize
            != ethernet::LEN + if self.tuple.source.is_ipv4() { ipv4::LEN } else { ipv6::LEN }
    }

    /// Whether the sender left the checksum to an offload that never ran, as on a veth (`CHECKSUM_PARTIAL`).
    ///
    /// The field then holds the pseudo-header's sum. So does one finished checksum in 65,536.
    #[inline(always)]
    pub(crate) fn has_partial_checksum(&self, packet: &impl Packet) -> bool {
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
        frame.mac(ethernet::DESTINATION) == field!(interface, InterfaceInfo.mac).get()
    })
}

/// The hop back to the neighbour that the frame came from.
#[inline(always)]
pub(crate) fn return_hop(packet: &impl Packet) -> Result<Hop, DropReason> {
    let frame = packet.window::<{ ethernet::LEN }>(0).ok_or(DropReason::Internal)?;
    Ok(Hop {
        interface: packet.interface(),
        neighbour: frame.mac(ethernet::SOURCE),
        own: frame.mac(ethernet::DESTINATION),
    })
}
