//! Feeds frames to a real agent's XDP program through `BPF_PROG_TEST_RUN`. Nothing is sent.

use std::{
    cell::Cell,
    net::{IpAddr, SocketAddr},
    ops::Range,
    time::Duration,
};

use nix::net::if_::if_nametoindex;
use testbed::{Agent, Family, Lab, Program, Subnet, XDP_REDIRECT, XDP_TX};

use super::segment::{Segment, client};

/// The number of the lab's balancer.
pub(super) const BALANCER: u8 = 1;

/// A service on the balancer's address with a backend on each of these ports of host 11.
pub(super) fn service(family: Family, port: u16, backends: Range<u16>) -> String {
    service_on(Subnet::Near.address(family, 11), port, backends)
}

/// The same with the backends on any host.
pub(super) fn service_on(host: IpAddr, port: u16, backends: Range<u16>) -> String {
    let family = if host.is_ipv4() { Family::V4 } else { Family::V6 };
    let backend = |port| SocketAddr::new(host, port).to_string();
    let backends: Vec<_> = backends.map(backend).collect();
    format!(
        "{{name: s{port}, frontends: [\"{}\"], backends: {backends:?}, health: {{kind: none}}}}",
        frontend(family, port)
    )
}

pub(super) fn frontend(family: Family, port: u16) -> SocketAddr {
    SocketAddr::new(Subnet::Near.address(family, BALANCER), port)
}

/// Makes host 11 known to the balancer, though it does not exist.
pub(super) fn invent_backends(lab: &Lab) {
    for family in [Family::V4, Family::V6] {
        let address = Subnet::Near.address(family, 11);
        lab.balancer.run(&format!("ip neighbour add {address} lladdr 02:00:00:00:00:0b dev eth0"));
    }
}

/// Likewise a host behind the balancer's second interface, and returns its address.
pub(super) fn invent_far_backend(lab: &Lab) -> IpAddr {
    let address = Subnet::Far.address(Family::V4, 11);
    lab.balancer.run(&format!("ip neighbour add {address} lladdr 02:00:00:00:01:0b dev eth1"));
    address
}

pub(super) struct Rig {
    pub program: Program,
    pub interface: u32,
    clients: Cell<u32>,
    spent: Cell<Duration>,
}

impl Rig {
    /// Must be made and used inside the balancer's host, where a test run finds the interface.
    pub(super) fn new(agent: &Agent) -> Self {
        Self {
            program: Program::by_id(agent.counter("programs/apilb_xdp")),
            interface: if_nametoindex("eth0").expect("the balancer has no eth0"),
            clients: Cell::default(),
            spent: Cell::default(),
        }
    }

    /// A SYN to this port of the balancer, from a client that has sent none before.
    pub(super) fn syn(&self, family: Family, port: u16) -> Segment {
        self.syn_to(frontend(family, port), BALANCER)
    }

    /// The same to any frontend, on the host with this number.
    pub(super) fn syn_to(&self, frontend: SocketAddr, host: u8) -> Segment {
        let family = if frontend.is_ipv4() { Family::V4 } else { Family::V6 };
        let number = self.clients.replace(self.clients.get() + 1);
        Segment::syn(client(family, number), frontend, host)
    }

    /// The interface that a segment comes in on. The lab's MAC addresses have the subnet in their fifth byte.
    pub(super) fn interface_for(&self, segment: &Segment) -> u32 {
        if segment.to_mac[4] == Subnet::Near as u8 {
            return self.interface;
        }
        if_nametoindex("eth1").expect("the balancer has no eth1")
    }

    /// What XDP sends for this segment.
    pub(super) fn forward(&self, segment: &Segment) -> Segment {
        let interface = self.interface_for(segment);
        let (action, bytes, time) = self.program.time(&segment.bytes(), interface, 1);
        assert!(matches!(action, XDP_TX | XDP_REDIRECT), "XDP returned {action} for {segment:?}");
        self.spent.set(self.spent.get() + time);
        Segment::read(&bytes).expect("XDP sent no TCP segment")
    }

    /// Opens a connection. See [`Segment::connect`].
    pub(super) fn connect(&self, family: Family, port: u16) -> [Segment; 2] {
        self.syn(family, port).connect(|segment| self.forward(segment))
    }

    /// Opens `count` connections, and returns an ACK from each end of each, in a fixed random order.
    /// In the order of their opening, the processor would prefetch the table's entries.
    pub(super) fn established_frames(&self, family: Family, port: u16, count: u32) -> Vec<Vec<u8>> {
        let mut acks: Vec<_> = (0..count).flat_map(|_| self.connect(family, port)).collect();
        fastrand::Rng::with_seed(6443).shuffle(&mut acks);
        acks.iter().map(Segment::bytes).collect()
    }

    /// The time that the program has taken for all of [`forward`](Self::forward).
    pub(super) fn spent(&self) -> Duration {
        self.spent.get()
    }
}
