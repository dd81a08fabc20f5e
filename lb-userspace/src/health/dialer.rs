//! Opens the probes' connections, from an address and a port by which another apilb knows not to
//! balance them.

use std::{
    collections::BTreeMap,
    io::{self, ErrorKind},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Arc, Mutex},
    time::Duration,
};

use lb_common::layout::PROBE_PRIORITY;
use socket2::{Domain, Socket, Type};
use tokio::net::TcpStream;

use crate::{config::PortRange, worker::lock};

/// Shared by all probes.
#[derive(Clone, Default)]
pub(crate) struct Dialer(Arc<Mutex<Origins>>);

#[derive(Default)]
struct Origins {
    /// `None` leaves the choice to the kernel.
    ports: Option<PortRange>,
    /// The source for each remote address.
    sources: BTreeMap<IpAddr, IpAddr>,
}

impl Dialer {
    pub(crate) fn set_origins(&self, ports: Option<PortRange>, sources: BTreeMap<IpAddr, IpAddr>) {
        *lock(&self.0) = Origins { ports, sources };
    }

    /// Sends a SYN, from the probes' address unless another is given, and does not wait.
    pub(crate) fn begin(&self, from: Option<IpAddr>, to: SocketAddr) -> io::Result<Socket> {
        let (ports, source) = {
            let origins = lock(&self.0);
            (origins.ports, from.or(origins.sources.get(&to.ip()).copied()))
        };
        let any =
            if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let begin = |port| begin_from(SocketAddr::new(source.unwrap_or(any), port), to);
        let Some(ports) = ports else { return begin(0) };
        // It starts at a random port, since the backend may remember the last one.
        let first = fastrand::u16(..ports.count());
        let mut outcome = Err(ErrorKind::AddrInUse.into());
        for step in 0..ports.count() {
            outcome = begin(ports.first + (first + step) % ports.count());
            if !outcome.as_ref().is_err_and(is_taken) {
                break;
            }
        }
        outcome
    }

    pub(super) async fn connect(&self, to: SocketAddr) -> io::Result<TcpStream> {
        let stream = TcpStream::from_std(self.begin(None, to)?.into())?;
        stream.writable().await?;
        stream.take_error()?.map_or(Ok(stream), Err)
    }
}

fn is_taken(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::AddrInUse | ErrorKind::AddrNotAvailable)
}

fn begin_from(from: SocketAddr, to: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(to), Type::STREAM.nonblocking(), None)?;
    // One port serves any number of backends.
    socket.set_reuse_address(true)?;
    socket.set_tcp_nodelay(true)?;
    // In TIME_WAIT, the few ports would run out.
    socket.set_linger(Some(Duration::ZERO))?;
    // `guard` must not take it for a client's. Only `doctor` may lack the privilege, and does no harm.
    let _ = socket.set_priority(PROBE_PRIORITY);
    socket.bind(&from.into())?;
    match socket.connect(&to.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}
