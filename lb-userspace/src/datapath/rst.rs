//! Tells the ends of a connection that it is over.
//!
//! The table knows what each end acknowledged last, which is the number that its RST must carry.
//! If the end has moved on, its next segment draws a RST from the datapath. A replica has no such
//! number, so its ends get a SYN-ACK, which any socket answers with a challenge ACK.

use std::{
    net::{IpAddr, SocketAddr},
    os::fd::AsRawFd as _,
    time::Duration,
};

use etherparse::{EtherType, Ethernet2Header, PacketBuilder};
use lb_common::{
    layout::ConntrackEntry,
    net::{Hop, Mac},
    tcp::{Side, StateFlags},
};
use nix::sys::socket::{LinkAddr, MsgFlags, SockaddrLike as _, sendto};
use socket2::{Domain, Protocol, Socket, Type};

const HOP_LIMIT: u8 = 64;

/// One RST.
pub(crate) struct Reset {
    to: IpAddr,
    packet: Vec<u8>,
    /// `None` leaves the way to the host's routes.
    hop: Option<Hop>,
}

impl Reset {
    /// The RSTs for one end of a connection. A client's go the way of its replies, if `hop_epoch` still holds.
    pub(crate) fn of(connection: &ConntrackEntry, side: Side, hop_epoch: u32) -> Vec<Self> {
        let tuple = connection.tuples[side as usize];
        let (from, to) =
            (SocketAddr::from(tuple.receiver()), SocketAddr::from(tuple.reversed().receiver()));
        let is_known = side == Side::Client
            && connection.hop_epoch == hop_epoch
            && connection.client_hop.neighbour != Mac::UNKNOWN;
        // The second number is right if the end's last acknowledgement was lost.
        let mut numbers = vec![
            connection.seq[side as usize].last_ack,
            connection.seq[side.opposite() as usize].next_seq,
        ];
        numbers.dedup();
        let hop = is_known.then_some(connection.client_hop);
        numbers
            .into_iter()
            .map(|number| Self {
                to: to.ip(),
                packet: packet(from, to, number, connection.state.contains(StateFlags::REPLICA)),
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

/// Raw sockets. Sending may wait for a NIC, so a worker owns them.
pub(crate) struct Sender {
    frames: Socket,
    ipv4: Socket,
    /// `None` on a host without IPv6.
    ipv6: Option<Socket>,
}

impl Sender {
    pub(crate) fn open() -> std::io::Result<Self> {
        let routed = |domain| {
            let socket = Socket::new(domain, Type::RAW, Some(Protocol::from(libc::IPPROTO_RAW)))?;
            socket.set_nonblocking(true).map(|()| socket)
        };
        let frames = Socket::new(Domain::PACKET, Type::RAW, None)?;
        // Long enough for a NIC to drain its queue.
        frames.set_write_timeout(Some(Duration::from_millis(1)))?;
        Ok(Self { frames, ipv4: routed(Domain::IPV4)?, ipv6: routed(Domain::IPV6).ok() })
    }

    /// A RST that cannot be sent is as good as lost on the way.
    pub(crate) fn send(&self, resets: &[Reset]) {
        for Reset { to, packet, hop } in resets {
            if let Some(hop) = hop
                && let Some(link) = link_address(hop.interface)
            {
                let header = Ethernet2Header {
                    source: bytemuck::cast(hop.own),
                    destination: bytemuck::cast(hop.neighbour),
                    ether_type: if to.is_ipv4() { EtherType::IPV4 } else { EtherType::IPV6 },
                };
                let frame = [&header.to_bytes(), &packet[..]].concat();
                let _ = sendto(self.frames.as_raw_fd(), &frame, &link, MsgFlags::empty());
            } else if let Some(socket) =
                if to.is_ipv4() { Some(&self.ipv4) } else { self.ipv6.as_ref() }
            {
                let _ = socket.send_to(packet, &SocketAddr::new(*to, 0).into());
            }
        }
    }
}

/// The address of an interface for a packet socket. Listing the interfaces would take the RTNL lock.
#[expect(unsafe_code, reason = "nix has no other way to make one")]
fn link_address(interface: u32) -> Option<LinkAddr> {
    // SAFETY: it has only numbers.
    let mut address: libc::sockaddr_ll = unsafe { std::mem::zeroed() };
    (address.sll_family, address.sll_ifindex) =
        (libc::AF_PACKET.try_into().ok()?, interface.cast_signed());
    // SAFETY: the pointer is to a whole `sockaddr_ll`.
    unsafe {
        LinkAddr::from_raw((&raw const address).cast(), size_of_val(&address).try_into().ok())
    }
}
