//! Sees new connections arrive at a host, whether or not anything there answers them.

use std::{
    collections::HashMap,
    io::Read as _,
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use etherparse::{EtherType, NetSlice, SlicedPacket, TransportSlice};
use socket2::{Domain, Socket, Type};
use testbed::Host;

/// The ports from which a balancer connects for its clients: apilb's default `nat-ports`, less
/// those of its probes.
pub(super) const CLIENT_PORTS: RangeInclusive<u16> = 1024..=29_935;

pub(super) struct Tap {
    stopped: Arc<AtomicBool>,
    thread: JoinHandle<HashMap<IpAddr, Instant>>,
}

impl Tap {
    pub(super) fn start(host: &Host) -> Self {
        let ipv4 = i32::from(EtherType::IPV4.0.to_be()).into();
        let socket = host.inside(|| Socket::new(Domain::PACKET, Type::DGRAM, Some(ipv4)));
        let socket = socket.expect("cannot open a packet socket");
        socket.set_read_timeout(Some(Duration::from_millis(50))).expect("cannot set a timeout");
        let stopped = Arc::new(AtomicBool::new(false));
        let shared = stopped.clone();
        let thread = thread::spawn(move || {
            // A repeated SYN is no new connection.
            let (mut first_seen, mut packet) = (HashMap::new(), [0; 2048]);
            while !shared.load(Ordering::Relaxed) {
                if let Ok(length) = (&socket).read(&mut packet)
                    && let Some(syn) = client_syn(&packet[..length])
                {
                    first_seen.entry(syn).or_insert_with(Instant::now);
                }
            }
            let mut latest = HashMap::new();
            for ((from, _), time) in first_seen {
                let entry = latest.entry(from.ip()).or_insert(time);
                *entry = time.max(*entry);
            }
            latest
        });
        Self { stopped, thread }
    }

    /// When the last new connection came from each address.
    pub(super) fn finish(self) -> HashMap<IpAddr, Instant> {
        self.stopped.store(true, Ordering::Relaxed);
        self.thread.join().expect("the tap panicked")
    }
}

/// The source and the sequence number of a SYN that a balancer sent for a client.
fn client_syn(packet: &[u8]) -> Option<(SocketAddr, u32)> {
    let packet = SlicedPacket::from_ip(packet).ok()?;
    let (NetSlice::Ipv4(ip), TransportSlice::Tcp(tcp)) = (packet.net?, packet.transport?) else {
        return None;
    };
    let from = SocketAddr::from((ip.header().source(), tcp.source_port()));
    (tcp.syn() && !tcp.ack() && CLIENT_PORTS.contains(&from.port()))
        .then(|| (from, tcp.sequence_number()))
}
