//! Opens the probes' connections, from ports by which another apilb knows not to balance them.

use std::{
    hash::{BuildHasher as _, RandomState},
    io::{self, ErrorKind},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Arc, Mutex, MutexGuard},
};

use tokio::net::{TcpSocket, TcpStream};

use crate::{config::PortRange, worker};

/// Shared by all probes.
#[derive(Clone, Default)]
pub(super) struct Dialer(Arc<Mutex<Option<PortRange>>>);

impl Dialer {
    fn ports(&self) -> MutexGuard<'_, Option<PortRange>> {
        worker::lock(&self.0)
    }

    /// `None` leaves the choice to the kernel.
    pub(super) fn set_ports(&self, ports: Option<PortRange>) {
        *self.ports() = ports;
    }

    /// Starts at a random port, since the backend may remember the last one.
    pub(super) async fn connect(&self, to: SocketAddr) -> io::Result<TcpStream> {
        let (ports, [high, low, ..]) =
            (*self.ports(), RandomState::new().hash_one(()).to_be_bytes());
        let turn = u16::from_be_bytes([high, low]);
        let in_turn = ports.into_iter().flat_map(|ports| {
            (0..ports.count())
                .map(move |step| ports.first + turn.wrapping_add(step) % ports.count())
        });
        for port in in_turn {
            match connect_from(port, to).await {
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::AddrInUse | ErrorKind::AddrNotAvailable
                    ) => {}
                result => return result,
            }
        }
        connect_from(0, to).await
    }
}

async fn connect_from(port: u16, to: SocketAddr) -> io::Result<TcpStream> {
    let (socket, any): (_, IpAddr) = if to.is_ipv4() {
        (TcpSocket::new_v4()?, Ipv4Addr::UNSPECIFIED.into())
    } else {
        (TcpSocket::new_v6()?, Ipv6Addr::UNSPECIFIED.into())
    };
    // One port serves any number of backends.
    socket.set_reuseaddr(true)?;
    socket.set_nodelay(true)?;
    socket.bind(SocketAddr::new(any, port))?;
    socket.connect(to).await
}
