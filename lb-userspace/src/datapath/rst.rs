//! Tells the ends of a connection that it is over.
//!
//! The table knows what each end acknowledged last, which is the number that its RST must carry.
//! If the end has moved on, its next segment draws a RST from the datapath. A replica has no such
//! number, so its ends get a SYN-ACK, which any socket answers with a segment.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    os::fd::AsRawFd as _,
    time::Duration,
};

use anyhow::{Context as _, Result};
use etherparse::{EtherType, Ethernet2Header, PacketBuilder};
use lb_common::{
    layout::Connection,
    net::{Hop, Mac},
    tcp::{Side, State},
};
use nix::sys::socket::{LinkAddr, MsgFlags, sendto};
use socket2::{Domain, Protocol, Socket, Type};

/// A RST is not acknowledged, so it is sent again after these pauses in case one is lost.
const PAUSES: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(1)];
const HOP_LIMIT: u8 = 64;

/// One RST.
pub struct Reset {
    to: IpAddr,
    packet: Vec<u8>,
    /// `None` leaves the way to the host's routes.
    hop: Option<Hop>,
}

impl Reset {
    /// The RSTs for one end of a connection. A client's go the way of its replies, if `hop_epoch` still holds.
    pub fn of(connection: &Connection, side: Side, hop_epoch: u32) -> Vec<Self> {
        let tuple = connection.tuples[side as usize];
        let (from, to) =
            (SocketAddr::from(tuple.receiver()), SocketAddr::from(tuple.reversed().receiver()));
        let is_known = side == Side::Client
            && connection.hop_epoch == hop_epoch
            && connection.client_hop.neighbour != Mac::UNKNOWN;
        // The second number is right if the end's last acknowledgement was lost.
        let mut numbers = vec![
            connection.marks[side as usize].acknowledged,
            connection.marks[side.peer() as usize].end,
        ];
        numbers.dedup();
        let hop = is_known.then_some(connection.client_hop);
        numbers
            .into_iter()
            .map(|number| Self {
                to: to.ip(),
                packet: packet(from, to, number, connection.state.has(State::REPLICA)),
                hop,
            })
            .collect()
    }
}

fn packet(from: SocketAddr, to: SocketAddr, sequence: u32, elicit_challenge_ack: bool) -> Vec<u8> {
    let wide = |address: IpAddr| bytemuck::cast(lb_common::net::Address::from(address));
    let ip = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            PacketBuilder::ipv4(from.octets(), to.octets(), HOP_LIMIT)
        }
        (from, to) => PacketBuilder::ipv6(wide(from), wide(to), HOP_LIMIT),
    };
    let mut bytes = Vec::new();
    let tcp = ip.tcp(from.port(), to.port(), sequence, 0);
    if elicit_challenge_ack { tcp.syn().ack(0) } else { tcp.rst() }
        .write(&mut bytes, &[])
        .expect("it has no payload");
    bytes
}

/// Sends them now, and again later.
pub fn send(resets: Vec<Reset>) -> Result<()> {
    let wire = Wire::open().context("cannot open raw sockets, which needs CAP_NET_RAW")?;
    wire.send(&resets);
    tokio::spawn(async move {
        for pause in PAUSES {
            tokio::time::sleep(pause).await;
            wire.send(&resets);
        }
    });
    Ok(())
}

struct Wire {
    frames: Socket,
    links: HashMap<usize, LinkAddr>,
    ipv4: Socket,
    /// `None` on a host without IPv6.
    ipv6: Option<Socket>,
}

impl Wire {
    fn open() -> std::io::Result<Self> {
        let routed = |domain| {
            let socket = Socket::new(domain, Type::RAW, Some(Protocol::from(libc::IPPROTO_RAW)))?;
            socket.set_nonblocking(true).map(|()| socket)
        };
        let frames = Socket::new(Domain::PACKET, Type::RAW, None)?;
        // Long enough for a NIC to drain its queue.
        frames.set_write_timeout(Some(Duration::from_millis(1)))?;
        let links =
            nix::ifaddrs::getifaddrs()?.filter_map(|entry| entry.address?.as_link_addr().copied());
        Ok(Self {
            frames,
            links: links.map(|link| (link.ifindex(), link)).collect(),
            ipv4: routed(Domain::IPV4)?,
            ipv6: routed(Domain::IPV6).ok(),
        })
    }

    /// One that cannot be sent is as good as lost on the way.
    fn send(&self, resets: &[Reset]) {
        for Reset { to, packet, hop } in resets {
            if let Some(hop) = hop
                && let Some(link) = self.links.get(&(hop.interface as usize))
            {
                let header = Ethernet2Header {
                    source: bytemuck::cast(hop.own),
                    destination: bytemuck::cast(hop.neighbour),
                    ether_type: if to.is_ipv4() { EtherType::IPV4 } else { EtherType::IPV6 },
                };
                let frame = [&header.to_bytes(), &packet[..]].concat();
                let _ = sendto(self.frames.as_raw_fd(), &frame, link, MsgFlags::empty());
            } else if let Some(socket) =
                if to.is_ipv4() { Some(&self.ipv4) } else { self.ipv6.as_ref() }
            {
                let _ = socket.send_to(packet, &SocketAddr::new(*to, 0).into());
            }
        }
    }
}
