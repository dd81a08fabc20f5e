//! Raw sockets for the agent's own segments.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::AsRawFd as _,
    time::Duration,
};

use anyhow::{Context as _, Result};
use etherparse::{EtherType, Ethernet2Header};
use lb_common::layout::AGENT_PRIORITY;
use nix::sys::socket::{LinkAddr, MsgFlags, SockaddrLike as _, sendto};
use socket2::{Domain, Protocol, Socket, Type};

use super::segments::{Segment, Way};

/// Sending may wait for a NIC, so the loop has none.
pub(crate) struct Sender {
    frames: Socket,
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
        let open = || {
            let frames = Socket::new(Domain::PACKET, Type::RAW, None)?;
            // Long enough for a NIC to drain its queue.
            frames.set_write_timeout(Some(Duration::from_millis(1)))?;
            io::Result::Ok(Self {
                frames,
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

    pub(crate) fn try_send(&self, Segment { to, packet, way }: &Segment) -> io::Result<()> {
        let route_to: IpAddr = match way {
            Way::Link(hop) => {
                let header = Ethernet2Header {
                    source: bytemuck::cast(hop.own),
                    destination: bytemuck::cast(hop.neighbour),
                    ether_type: if to.is_ipv4() { EtherType::IPV4 } else { EtherType::IPV6 },
                };
                let frame = [&header.to_bytes(), &packet[..]].concat();
                let link = link_address(hop.interface).ok_or(io::ErrorKind::InvalidInput)?;
                sendto(self.frames.as_raw_fd(), &frame, &link, MsgFlags::empty())?;
                return Ok(());
            }
            Way::Routed => *to,
            Way::Loopback if to.is_ipv4() => Ipv4Addr::LOCALHOST.into(),
            Way::Loopback => Ipv6Addr::LOCALHOST.into(),
        };
        let socket = if to.is_ipv4() { Some(&self.ipv4) } else { self.ipv6.as_ref() };
        let socket = socket.ok_or(io::ErrorKind::Unsupported)?;
        socket.send_to(packet, &SocketAddr::new(route_to, 0).into()).map(drop)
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
