//! Raw sockets for the agent's own segments.

use std::{
    io::{self, IoSlice},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::AsRawFd as _,
    time::Duration,
};

use anyhow::{Context as _, Result};
use etherparse::{EtherType, Ethernet2Header};
use lb_common::{
    layout::{AGENT_PRIORITY, INBOUND_PRIORITY},
    net::Hop,
};
use nix::sys::socket::{
    ControlMessage, LinkAddr, MsgFlags, SockaddrLike as _, SockaddrStorage, sendmsg, sendto,
};
use socket2::{Domain, Protocol, Socket, Type};

use super::segments::{Segment, Way};

/// Sending may wait for a NIC, so the loop has none.
pub(crate) struct Sender {
    frames: Socket,
    inbound: Socket,
    ipv4: Socket,
    /// `None` on a host without IPv6.
    ipv6: Option<Socket>,
}

impl Sender {
    pub(crate) fn open() -> Result<Self> {
        let routed = |domain| {
            let socket = Socket::new(domain, Type::RAW, Some(Protocol::from(libc::IPPROTO_RAW)))?;
            socket.set_priority(AGENT_PRIORITY)?;
            socket.set_nonblocking(true).map(|()| socket)
        };
        let framed = |priority| {
            let socket = Socket::new(Domain::PACKET, Type::RAW, None)?;
            socket.set_priority(priority)?;
            // Long enough for a NIC to drain its queue.
            socket.set_write_timeout(Some(Duration::from_millis(1))).map(|()| socket)
        };
        let open = || {
            io::Result::Ok(Self {
                frames: framed(AGENT_PRIORITY)?,
                inbound: framed(INBOUND_PRIORITY)?,
                ipv4: routed(Domain::IPV4)?,
                ipv6: routed(Domain::IPV6).ok(),
            })
        };
        open().context("cannot open raw sockets, which needs CAP_NET_RAW")
    }

    /// A segment that cannot be sent is as good as lost on the way.
    pub(crate) fn send(&self, segment: &Segment) {
        let _ = self.try_send(segment);
    }

    pub(crate) fn try_send(&self, segment: &Segment) -> io::Result<()> {
        let Segment { from, to, way, .. } = *segment;
        match way {
            Way::Link(hop) => send_frame(&self.frames, segment, hop),
            // Both MAC addresses are the host's. Should the frame leave, no switch learns a wrong one.
            Way::Inbound(hop) => {
                send_frame(&self.inbound, segment, Hop { own: hop.neighbour, ..hop })
            }
            Way::Routed(last) => {
                // A rule may choose by the source, but for IPv6 the kernel takes only its own as one.
                let routed =
                    self.route(segment, Some(from), to).or_else(|_| self.route(segment, None, to));
                // Only the datapath knows whether replies follow the route or keep to that hop.
                last.and_then(|hop| send_frame(&self.frames, segment, hop).ok()).map_or(routed, Ok)
            }
            Way::Loopback if to.is_ipv4() => self.route(segment, None, Ipv4Addr::LOCALHOST.into()),
            Way::Loopback => self.route(segment, None, Ipv6Addr::LOCALHOST.into()),
        }
    }

    /// Sends the packet as it is, by the route from `from` to `to`.
    fn route(&self, segment: &Segment, from: Option<IpAddr>, to: IpAddr) -> io::Result<()> {
        let socket = if to.is_ipv4() { Some(&self.ipv4) } else { self.ipv6.as_ref() };
        let socket = socket.ok_or(io::ErrorKind::Unsupported)?.as_raw_fd();
        let (short, long);
        let source = match from {
            Some(IpAddr::V4(from)) => {
                let address = libc::in_addr { s_addr: u32::from_ne_bytes(from.octets()) };
                short =
                    libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: address, ipi_addr: address };
                Some(ControlMessage::Ipv4PacketInfo(&short))
            }
            Some(IpAddr::V6(from)) => {
                let ipi6_addr = libc::in6_addr { s6_addr: from.octets() };
                long = libc::in6_pktinfo { ipi6_addr, ipi6_ifindex: 0 };
                Some(ControlMessage::Ipv6PacketInfo(&long))
            }
            None => None,
        };
        let (packet, to) =
            ([IoSlice::new(&segment.packet)], SockaddrStorage::from(SocketAddr::new(to, 0)));
        sendmsg(socket, &packet, source.as_slice(), MsgFlags::empty(), Some(&to))?;
        Ok(())
    }
}

fn send_frame(socket: &Socket, Segment { to, packet, .. }: &Segment, hop: Hop) -> io::Result<()> {
    let header = Ethernet2Header {
        source: bytemuck::cast(hop.own),
        destination: bytemuck::cast(hop.neighbour),
        ether_type: if to.is_ipv4() { EtherType::IPV4 } else { EtherType::IPV6 },
    };
    let frame = [&header.to_bytes(), &packet[..]].concat();
    let link = link_address(hop.interface).ok_or(io::ErrorKind::InvalidInput)?;
    sendto(socket.as_raw_fd(), &frame, &link, MsgFlags::empty())?;
    Ok(())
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
