//! Nodes with direct return. The first has the VIP, and each of the others a backend.

use std::net::SocketAddr;

use crate::{Agent, Backend, Carrier, Host, Lab, Stream, Subnet, wait_until};

/// An entry node, and nodes with backends.
pub struct Fleet<'a> {
    lab: &'a Lab,
    /// `lb`, `lb2` and so on.
    pub hosts: Vec<Host>,
    /// Those of the service, on the hosts from `lb2` on.
    pub backends: Vec<Backend>,
    /// The frontend.
    pub vip: SocketAddr,
    peers: Vec<String>,
}

impl<'a> Fleet<'a> {
    /// Puts this many nodes with backends on `subnet`. No agent runs yet.
    pub fn new(lab: &'a Lab, count: u8, subnet: Subnet) -> Self {
        let node = |number| {
            let host = lab.add_host(&format!("lb{number}"), subnet, number);
            lab.serve(&host, SocketAddr::new(subnet.address(lab.family, number), 6443))
        };
        let backends: Vec<_> = (2..2 + count).map(node).collect();
        let others = backends.iter().map(|backend| backend.host.clone());
        let peers = backends.iter().map(|backend| backend.address.ip()).chain([lab.address(1)]);
        lab.expect_carrier(Carrier::XdpAndTc("the backends are local to their nodes"));
        lab.sandbox.write("peer.key", "a key for the testbed alone");
        Self {
            lab,
            hosts: [lab.balancer.clone()].into_iter().chain(others).collect(),
            vip: SocketAddr::new(lab.add_vip(), 6443),
            peers: peers.map(|peer| peer.to_string()).collect(),
            backends,
        }
    }

    /// The config of all nodes. `options` are more of the service's keys.
    pub fn config(&self, options: &str) -> String {
        let backends: Vec<_> = self.backends.iter().map(|backend| backend.address).collect();
        let services = self.lab.config(self.vip, &backends, options);
        format!("peers: {:?}\npeer-key-file: peer.key\n{services}", self.peers)
    }

    /// Starts a node's agent, with direct return and these further keys of the service.
    pub fn start(&self, node: usize, options: &str) -> Agent {
        self.lab
            .start_on(&self.hosts[node], &self.config(&format!("forwarding: direct, {options}")))
    }

    /// Starts the first `N` nodes' agents, and waits until each has direct return to all their backends.
    pub fn start_all<const N: usize>(&self, options: &str) -> [Agent; N] {
        let agents = std::array::from_fn(|node| self.start(node, options));
        for agent in &agents {
            agent.await_all_up();
            (0..N - 1).for_each(|backend| agent.await_backend(backend, "forwarding", "direct"));
        }
        agents
    }

    /// Connects from the lab's client to the backend on this host, and asserts that it sees that client.
    #[track_caller]
    pub fn connect_to(&self, host: &str) -> Stream {
        let stream = self.lab.client.connect_to(self.vip, host);
        assert!(stream.is_seen_as_itself(), "{stream:?}");
        stream
    }
}

impl Agent {
    /// Waits until the backend with this index gets NAT, for a reason that has this text.
    #[track_caller]
    pub fn await_nat(&self, index: usize, reason: &str) {
        wait_until(&format!("backend {index} gets NAT, since {reason:?}"), || {
            let backend = &self.backends()[index];
            backend["forwarding"] == "nat"
                && backend["forwarding_reason"].to_string().contains(reason)
        });
    }
}

impl Stream {
    /// Whether the backend sees the client's own address and port.
    pub fn is_seen_as_itself(&self) -> bool {
        self.socket.local_addr().is_ok_and(|own| own == self.seen_as)
    }
}
