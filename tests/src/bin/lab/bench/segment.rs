//! The small TCP segments that the benchmark makes up.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    NetSlice, PacketBuilder, SlicedPacket, TcpHeader, TransportSlice, checksum::Sum16BitWords,
};
use testbed::{Family, Subnet};

/// Two NOPs and a timestamp, as on nearly every segment from Linux.
const OPTIONS: [u8; 12] = [1, 1, 8, 10, 0, 0, 0, 1, 0, 0, 0, 1];
const TCP_LENGTH: u8 = 32;

/// The MAC address of the lab's host with this number.
pub(super) const fn mac(number: u8) -> [u8; 6] {
    [2, 0, 0, 0, 0, number]
}

/// The invented clients share this many addresses.
pub(super) const CLIENT_ADDRESSES: u32 = 250;

/// One of 15 million clients behind a router, none of which exists.
pub(super) fn client(family: Family, number: u32) -> SocketAddr {
    let host = u8::try_from(1 + number % CLIENT_ADDRESSES).expect("it is below 251");
    let port = u16::try_from(1024 + number / CLIENT_ADDRESSES).expect("too many clients");
    SocketAddr::new(Subnet::Routed.address(family, host), port)
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Segment {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub from_mac: [u8; 6],
    pub to_mac: [u8; 6],
    pub is_syn: bool,
    pub is_reset: bool,
    pub sequence: u32,
    pub acknowledged: Option<u32>,
}

impl Segment {
    /// A SYN that the lab's client host hands to the host with the number `next_hop`.
    pub(super) fn syn(from: SocketAddr, to: SocketAddr, next_hop: u8) -> Self {
        let (from_mac, to_mac) = (mac(10), mac(next_hop));
        Self {
            from,
            to,
            from_mac,
            to_mac,
            is_syn: true,
            is_reset: false,
            sequence: 1000,
            acknowledged: None,
        }
    }

    /// The receiver's answer: a SYN-ACK to a SYN, and else an ACK.
    pub(super) fn answer(&self) -> Self {
        Self {
            from: self.to,
            to: self.from,
            from_mac: self.to_mac,
            to_mac: self.from_mac,
            is_syn: self.acknowledged.is_none(),
            is_reset: false,
            sequence: self.acknowledged.unwrap_or(5000),
            acknowledged: Some(self.sequence + u32::from(self.is_syn)),
        }
    }

    /// One checksum in 65,536 looks unfinished by chance, and XDP would leave that segment to tc.
    /// Another window avoids it, so that the counters must match exactly.
    pub(super) fn bytes(&self) -> Vec<u8> {
        let bytes = self.with_window(u16::MAX);
        let (before, tcp) = bytes.split_at(bytes.len() - usize::from(TCP_LENGTH));
        let addresses = &before[before.len() - if self.from.is_ipv4() { 8 } else { 32 }..];
        let pseudo_header =
            Sum16BitWords::new().add_slice(addresses).add_4bytes([0, 6, 0, TCP_LENGTH]);
        let looks_unfinished = tcp[16..18] == (!pseudo_header.ones_complement()).to_ne_bytes();
        if looks_unfinished { self.with_window(u16::MAX - 1) } else { bytes }
    }

    fn with_window(&self, window: u16) -> Vec<u8> {
        let ethernet = PacketBuilder::ethernet2(self.from_mac, self.to_mac);
        let ip = match (self.from.ip(), self.to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), 64),
            (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), 64),
            _ => unreachable!("the addresses differ in family"),
        };
        let mut tcp = TcpHeader::new(self.from.port(), self.to.port(), self.sequence, window);
        (tcp.syn, tcp.rst, tcp.ack) = (self.is_syn, self.is_reset, self.acknowledged.is_some());
        tcp.acknowledgment_number = self.acknowledged.unwrap_or_default();
        tcp.set_options_raw(&OPTIONS).expect("the options fit");
        let frame = ip.tcp_header(tcp);
        let mut bytes = Vec::with_capacity(frame.size(0));
        frame.write(&mut bytes, &[]).expect("cannot build a frame");
        bytes
    }

    /// `None` unless the frame is a TCP segment.
    pub(super) fn read(bytes: &[u8]) -> Option<Self> {
        let packet = SlicedPacket::from_ethernet(bytes).ok()?;
        let Some(TransportSlice::Tcp(tcp)) = packet.transport else { return None };
        let (from, to): (IpAddr, IpAddr) = match packet.net? {
            NetSlice::Ipv4(ip) => {
                (ip.header().source_addr().into(), ip.header().destination_addr().into())
            }
            NetSlice::Ipv6(ip) => {
                (ip.header().source_addr().into(), ip.header().destination_addr().into())
            }
            NetSlice::Arp(_) => return None,
        };
        Some(Self {
            from: SocketAddr::new(from, tcp.source_port()),
            to: SocketAddr::new(to, tcp.destination_port()),
            to_mac: bytes[..6].try_into().ok()?,
            from_mac: bytes[6..12].try_into().ok()?,
            is_syn: tcp.syn(),
            is_reset: tcp.rst(),
            sequence: tcp.sequence_number(),
            acknowledged: tcp.ack().then(|| tcp.acknowledgment_number()),
        })
    }

    /// Takes this SYN through its handshake. `forward` says what a balancer makes of a segment.
    /// Returns an ACK from the client and one from the backend, as the balancer would get them.
    pub(super) fn connect(self, mut forward: impl FnMut(&Self) -> Self) -> [Self; 2] {
        let mut step = |segment: &Self| {
            let forwarded = forward(segment);
            assert!(!forwarded.is_reset, "the connection from {} was refused", self.from);
            forwarded.answer()
        };
        let syn_ack = step(&self);
        let ack = step(&syn_ack);
        [ack, step(&ack)]
    }
}
