//! Reads segments from a host's link.

use std::{
    io::Read as _,
    net::{SocketAddr, TcpStream},
};

use socket2::{Domain, Socket, Type};
use testbed::{Host, TIMEOUT};

use super::segment::Segment;

/// The IPv4 frames that arrive at a host.
pub(super) struct Capture(Socket);

impl Capture {
    /// Starts on the calling thread's host.
    pub(super) fn start() -> Self {
        let ipv4 = i32::from(etherparse::EtherType::IPV4.0.to_be());
        let socket =
            Socket::new(Domain::PACKET, Type::RAW, Some(ipv4.into())).expect("no packet socket");
        socket.set_read_timeout(Some(TIMEOUT)).expect("cannot set a timeout");
        Self(socket)
    }

    /// The next frame, if it is a TCP segment.
    pub(super) fn read(&self) -> Option<Segment> {
        let mut frame = [0; 256];
        let length = (&self.0).read(&mut frame).expect("the balancer forwards nothing");
        Segment::read(&frame[..length])
    }
}

/// Opens a real connection, and returns it with the SYN-ACK that the client got.
pub(super) fn connect(client: &Host, to: SocketAddr) -> (TcpStream, Segment) {
    client.inside(|| {
        let capture = Capture::start();
        let stream = TcpStream::connect_timeout(&to, TIMEOUT).expect("cannot connect");
        loop {
            if let Some(segment) = capture.read().filter(|it| it.is_syn && it.from == to) {
                return (stream, segment);
            }
        }
    })
}
