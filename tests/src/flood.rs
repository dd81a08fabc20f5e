//! Segments for a lab's frontend from addresses that no host has.

use std::{
    net::IpAddr,
    thread,
    time::{Duration, Instant},
};

use etherparse::PacketBuilder;
use fastrand::Rng;
use nix::errno::Errno;
use socket2::Socket;

use crate::{Lab, Subnet, delay::packet_socket};

/// The number of the host that sends them.
const SENDER: u8 = 66;
/// Segments that differ. They are built beforehand, and sent in a circle. A SYN has long been
/// forgotten when it comes again.
const VARIETY: usize = 1 << 18;

/// A segment that belongs to no connection.
#[derive(Clone, Copy, Debug)]
pub enum Stray {
    /// A SYN whose sender will never answer.
    Syn,
    /// A bare ACK.
    Ack,
    /// A RST.
    Rst,
}

/// A host on the balancer's link that writes such frames. Answers come back to it, and end there.
pub struct Flood {
    socket: Socket,
    frames: Vec<Vec<u8>>,
}

impl Flood {
    /// Adds the host, which will send the kinds in `mix` in turn.
    pub fn new(lab: &Lab, mix: &[Stray], seed: u64) -> Self {
        let socket =
            lab.add_host("stranger", Subnet::Near, SENDER).inside(|| packet_socket("eth0", None));
        Self::on(socket, lab, mix, seed)
    }

    /// Another flood from the same host.
    pub fn with_mix(&self, lab: &Lab, mix: &[Stray], seed: u64) -> Self {
        Self::on(self.socket.try_clone().expect("cannot clone a socket"), lab, mix, seed)
    }

    fn on(socket: Socket, lab: &Lab, mix: &[Stray], seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let kinds = mix.iter().cycle().take(VARIETY.next_multiple_of(mix.len()));
        Self { socket, frames: kinds.map(|&kind| frame(lab, kind, &mut random)).collect() }
    }

    /// Has each segment sent twice in a row from now on, as a SYN must be to get past the challenge.
    pub fn stutter(&mut self) {
        self.frames = self.frames.iter().flat_map(|frame| [frame.clone(), frame.clone()]).collect();
    }

    /// Sends `count` segments, `rate` a second or as fast as the machine allows.
    pub fn send(&self, count: u32, rate: u32) {
        let start = Instant::now();
        for (sent, frame) in (0..count).zip(self.frames.iter().cycle()) {
            if sent % 50 == 0 {
                let due = Duration::from_secs(sent.into()) / rate;
                thread::sleep(due.saturating_sub(start.elapsed()));
            }
            match self.socket.send(frame) {
                // A full queue drops it, as on a cable.
                Err(error) if error.raw_os_error() == Some(Errno::ENOBUFS as i32) => {}
                result => drop(result.expect("cannot send a frame")),
            }
        }
    }
}

fn frame(lab: &Lab, kind: Stray, random: &mut Rng) -> Vec<u8> {
    let (from, to) = (Subnet::Routed.address(lab.family, random.u8(1..255)), lab.frontend());
    let ethernet = PacketBuilder::ethernet2([2, 0, 0, 0, 0, SENDER], [2, 0, 0, 0, 0, 1]);
    let ip = match (from, to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), 64),
        _ => unreachable!("a lab hands out one family"),
    };
    let tcp = ip.tcp(random.u16(1024..), to.port(), random.u32(..), u16::MAX);
    let tcp = match kind {
        Stray::Syn => tcp.syn(),
        Stray::Ack => tcp.ack(random.u32(..)),
        Stray::Rst => tcp.rst(),
    };
    let mut bytes = Vec::new();
    tcp.write(&mut bytes, &[]).expect("cannot build a frame");
    bytes
}
