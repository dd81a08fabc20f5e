//! Feeds frames to a real agent's XDP program through `BPF_PROG_TEST_RUN`. Nothing is sent.

use std::{cell::Cell, net::SocketAddr, ops::Range, time::Duration};

use nix::net::if_::if_nametoindex;
use testbed::{Agent, Family, Lab, Program, Subnet, XDP_TX};

use super::segment::{Segment, client};

const BALANCER: u8 = 1;

/// A service on the balancer's address with a backend on each of these ports of host 11.
pub(super) fn service(family: Family, port: u16, backends: Range<u16>) -> String {
    let backend = |port| SocketAddr::new(Subnet::Near.address(family, 11), port).to_string();
    let backends: Vec<_> = backends.map(backend).collect();
    format!(
        "{{name: s{port}, frontends: [\"{}\"], backends: {backends:?}, health: {{kind: none}}}}",
        frontend(family, port)
    )
}

fn frontend(family: Family, port: u16) -> SocketAddr {
    SocketAddr::new(Subnet::Near.address(family, BALANCER), port)
}

/// Makes host 11 known to the balancer, though it does not exist.
pub(super) fn invent_backends(lab: &Lab) {
    for family in [Family::V4, Family::V6] {
        let address = Subnet::Near.address(family, 11);
        lab.balancer.run(&format!("ip neighbour add {address} lladdr 02:00:00:00:00:0b dev eth0"));
    }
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
        let number = self.clients.replace(self.clients.get() + 1);
        Segment::syn(client(family, number), frontend(family, port), BALANCER)
    }

    /// What XDP sends for this segment.
    pub(super) fn forward(&self, segment: &Segment) -> Segment {
        let (action, bytes, time) = self.program.time(&segment.bytes(), self.interface, 1);
        assert!(action == XDP_TX, "XDP returned {action} for {segment:?}");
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
