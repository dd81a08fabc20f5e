//! ICMP echoes, by which a host shows that the way to it and back is sound.

use std::{
    collections::VecDeque,
    io::{self, Read as _},
    net::{IpAddr, SocketAddr, SocketAddrV6},
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use etherparse::{
    IcmpEchoHeader, Icmpv4Header, Icmpv4Type, Icmpv6Header, Icmpv6Type, Ipv4HeaderSlice,
};
use socket2::{Domain, Protocol, Socket, Type};

/// How long an answer is awaited.
const TIMEOUT: Duration = Duration::from_secs(2);
/// Upper bound on the messages that one call reads. The sockets also get the host's other ICMP.
const READ_AT_ONCE: usize = 1024;

/// Sends echoes, each with a label that it gives back for the answer. It never waits.
pub(crate) struct Pinger<L> {
    ipv4: Socket,
    /// `None` on a host without IPv6.
    ipv6: Option<Socket>,
    /// Each one's identifier and sequence number are random, so that no stranger can answer it.
    pending: VecDeque<(IcmpEchoHeader, L, Instant)>,
}

impl<L: Copy> Pinger<L> {
    pub(crate) fn open() -> Result<Self> {
        let open = |domain, protocol| Socket::new(domain, Type::RAW.nonblocking(), Some(protocol));
        let ipv4 = open(Domain::IPV4, Protocol::ICMPV4)
            .context("cannot open a raw socket, which needs CAP_NET_RAW")?;
        Ok(Self { ipv4, ipv6: open(Domain::IPV6, Protocol::ICMPV6).ok(), pending: VecDeque::new() })
    }

    /// An echo that cannot be sent is as good as lost on the way.
    pub(crate) fn send(&mut self, to: IpAddr, interface: u32, label: L) {
        let now = Instant::now();
        self.pending.retain(|&(.., sent)| now - sent < TIMEOUT);
        if self.pending.is_empty() {
            // A socket that is full of strangers' messages would drop the answer.
            self.answers().for_each(drop);
        }
        let echo = IcmpEchoHeader { id: fastrand::u16(..), seq: fastrand::u16(..) };
        self.pending.push_back((echo, label, now));
        let _: io::Result<_> = match (to, &self.ipv6) {
            (IpAddr::V4(_), _) => {
                let message =
                    Icmpv4Header::with_checksum(Icmpv4Type::EchoRequest(echo), &[]).to_bytes();
                self.ipv4.send_to(&message, &SocketAddr::new(to, 0).into())
            }
            // The kernel fills in the checksum.
            (IpAddr::V6(to), Some(socket)) => {
                let message = Icmpv6Header::new(Icmpv6Type::EchoRequest(echo)).to_bytes();
                socket.send_to(&message, &SocketAddrV6::new(to, 0, 0, interface).into())
            }
            (IpAddr::V6(_), None) => Ok(0),
        };
    }

    /// The label of each echo that has been answered, and when it was sent.
    pub(crate) fn answers(&mut self) -> impl Iterator<Item = (L, Instant)> + use<L> {
        let of_ipv4 = |packet: &[u8]| {
            let header = Ipv4HeaderSlice::from_slice(packet).ok()?;
            let message = Icmpv4Header::from_slice(&packet[header.slice().len()..]).ok()?.0;
            if let Icmpv4Type::EchoReply(echo) = message.icmp_type { Some(echo) } else { None }
        };
        let of_ipv6 = |packet: &[u8]| {
            let message = Icmpv6Header::from_slice(packet).ok()?.0;
            if let Icmpv6Type::EchoReply(echo) = message.icmp_type { Some(echo) } else { None }
        };
        let mut replies = read(&self.ipv4, of_ipv4);
        replies.extend(self.ipv6.iter().flat_map(|socket| read(socket, of_ipv6)));
        let answered = self.pending.iter().filter(|(echo, ..)| replies.contains(echo));
        answered.map(|&(_, label, sent)| (label, sent)).collect::<Vec<_>>().into_iter()
    }
}

fn read(
    mut socket: &Socket,
    parse: impl Fn(&[u8]) -> Option<IcmpEchoHeader>,
) -> Vec<IcmpEchoHeader> {
    let mut buffer = [0; 128];
    let next = || socket.read(&mut buffer).ok().map(|length| parse(&buffer[..length]));
    std::iter::from_fn(next).take(READ_AT_ONCE).flatten().collect()
}
