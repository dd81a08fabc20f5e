//! A TCP segment in an Ethernet frame, as a value.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    EtherType, Ethernet2Header, IpNumber, Ipv4Header, Ipv6Header, NetSlice, SlicedPacket,
    TcpHeader, TransportSlice,
};

pub(crate) const FIN: u8 = 0x01;
pub(crate) const SYN: u8 = 0x02;
pub(crate) const RST: u8 = 0x04;
pub(crate) const ACK: u8 = 0x10;

pub(crate) const ETHERNET: usize = Ethernet2Header::LEN;

/// The MAC address of the lab's host with this number.
pub(crate) const fn mac(number: u8) -> [u8; 6] {
    [2, 0, 0, 0, 0, number]
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Frame {
    pub from_mac: [u8; 6],
    pub to_mac: [u8; 6],
    pub from: SocketAddr,
    pub to: SocketAddr,
    /// The TTL or hop limit.
    pub ttl: u8,
    /// IPv4 options or an IPv6 options header, of nothing but padding, in units of 8 bytes.
    pub ip_options: u8,
    pub flags: u8,
    pub seq: u32,
    pub ack: u32,
    /// A multiple of 4 bytes.
    pub options: Vec<u8>,
    pub payload: Vec<u8>,
}

impl Frame {
    /// A SYN as it reaches the balancer from the lab's client.
    pub(crate) fn syn(from: SocketAddr, to: SocketAddr) -> Self {
        Self {
            from_mac: mac(10),
            to_mac: mac(1),
            from,
            to,
            ttl: 64,
            ip_options: 0,
            flags: SYN,
            seq: 1000,
            ack: 0,
            options: vec![2, 4, 5, 160],
            payload: Vec::new(),
        }
    }

    /// The receiver's answer, which acknowledges this segment.
    pub(crate) fn answer(&self, flags: u8) -> Self {
        let length =
            u32::try_from(self.payload.len()).unwrap() + u32::from(self.flags & (SYN | FIN) != 0);
        Self {
            from_mac: self.to_mac,
            to_mac: self.from_mac,
            flags,
            seq: if flags & SYN == 0 { self.ack } else { 5000 },
            ack: self.seq.wrapping_add(length),
            options: Vec::new(),
            ..Self::syn(self.to, self.from)
        }
    }

    /// The same with other flags.
    pub(crate) fn with(&self, flags: u8) -> Self {
        Self { flags, ..self.clone() }
    }

    /// Where the TCP header starts.
    pub(crate) fn tcp_offset(&self) -> usize {
        ETHERNET + if self.from.is_ipv4() { 20 } else { 40 } + 8 * usize::from(self.ip_options)
    }

    pub(crate) fn bytes(&self) -> Vec<u8> {
        let mut tcp = TcpHeader::new(self.from.port(), self.to.port(), self.seq, 0);
        [tcp.fin, tcp.syn, tcp.rst, tcp.ack] =
            [FIN, SYN, RST, ACK].map(|flag| self.flags & flag != 0);
        tcp.acknowledgment_number = self.ack;
        tcp.set_options_raw(&self.options).unwrap();
        let length = u16::try_from(tcp.header_len() + self.payload.len()).unwrap();
        let mut options = vec![0; 8 * usize::from(self.ip_options)];

        let (ether_type, ip) = match (self.from.ip(), self.to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let mut ip =
                    Ipv4Header::new(0, self.ttl, IpNumber::TCP, from.octets(), to.octets())
                        .unwrap();
                ip.options = options.as_slice().try_into().unwrap();
                ip.set_payload_len(length.into()).unwrap();
                ip.header_checksum = ip.calc_header_checksum();
                tcp.checksum = tcp.calc_checksum_ipv4(&ip, &self.payload).unwrap();
                (EtherType::IPV4, ip.to_bytes().to_vec())
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let ip = Ipv6Header {
                    payload_length: length + 8 * u16::from(self.ip_options),
                    next_header: if options.is_empty() {
                        IpNumber::TCP
                    } else {
                        IpNumber::IPV6_DESTINATION_OPTIONS
                    },
                    hop_limit: self.ttl,
                    source: from.octets(),
                    destination: to.octets(),
                    ..Ipv6Header::default()
                };
                if let [next, more, ..] = &mut options[..] {
                    (*next, *more) = (IpNumber::TCP.0, self.ip_options - 1);
                }
                tcp.checksum = tcp.calc_checksum_ipv6(&ip, &self.payload).unwrap();
                (EtherType::IPV6, [&ip.to_bytes()[..], &options].concat())
            }
            _ => panic!("the addresses differ in family"),
        };
        let ethernet =
            Ethernet2Header { source: self.from_mac, destination: self.to_mac, ether_type };
        [&ethernet.to_bytes()[..], &ip, &tcp.to_bytes(), &self.payload].concat()
    }

    /// Reads a frame without looking at its checksums. `None` unless it is a whole TCP segment.
    pub(crate) fn read(bytes: &[u8]) -> Option<Self> {
        let packet = SlicedPacket::from_ethernet(bytes).ok()?;
        let Some(TransportSlice::Tcp(tcp)) = packet.transport else { return None };
        let (from, to, ttl, ip_options): (IpAddr, IpAddr, _, _) = match packet.net? {
            NetSlice::Ipv4(ip) => {
                let ip = ip.header();
                (
                    ip.source_addr().into(),
                    ip.destination_addr().into(),
                    ip.ttl(),
                    ip.options().len(),
                )
            }
            NetSlice::Ipv6(ip) => {
                let (options, ip) = (ip.extensions().slice().len(), ip.header());
                (ip.source_addr().into(), ip.destination_addr().into(), ip.hop_limit(), options)
            }
            NetSlice::Arp(_) => return None,
        };
        Some(Self {
            to_mac: bytes[..6].try_into().unwrap(),
            from_mac: bytes[6..12].try_into().unwrap(),
            from: SocketAddr::new(from, tcp.source_port()),
            to: SocketAddr::new(to, tcp.destination_port()),
            ttl,
            ip_options: u8::try_from(ip_options / 8).unwrap(),
            flags: tcp.header_slice()[13],
            seq: tcp.sequence_number(),
            ack: tcp.acknowledgment_number(),
            options: tcp.options().to_vec(),
            payload: tcp.payload().to_vec(),
        })
    }

    /// Reads a frame that must be, byte for byte and checksums included, what we would build.
    #[track_caller]
    pub(crate) fn read_exactly(bytes: &[u8]) -> Self {
        let frame = Self::read(bytes).expect("the frame is not a TCP segment");
        assert_eq!(bytes, frame.bytes(), "a checksum or another field is wrong in {frame:?}");
        frame
    }
}

/// Whether a receiver would accept the frame's checksums.
pub(crate) fn checksums_hold(bytes: &[u8]) -> bool {
    let packet = SlicedPacket::from_ethernet(bytes).unwrap();
    let Some(TransportSlice::Tcp(tcp)) = packet.transport else {
        panic!("the frame is not a TCP segment")
    };
    match packet.net.unwrap() {
        NetSlice::Ipv4(ip) => {
            let ip = ip.header().to_header();
            ip.calc_header_checksum() == ip.header_checksum
                && tcp.calc_checksum_ipv4(ip.source, ip.destination) == Ok(tcp.checksum())
        }
        NetSlice::Ipv6(ip) => {
            tcp.calc_checksum_ipv6(ip.header().source(), ip.header().destination())
                == Ok(tcp.checksum())
        }
        NetSlice::Arp(_) => false,
    }
}
