//! Two nodes that replicate connections, with the VIP moved by hand.

use std::net::SocketAddr;

use crate::{Agent, Backend, Carrier, Host, Lab, MIB, Stream, Subnet, wait_until};

const KEY: &str = "a key for the testbed alone";

/// Two nodes, three backends and a VIP.
pub struct Pair<'a> {
    lab: &'a Lab,
    /// `lb` and `lb2`.
    pub hosts: [Host; 2],
    /// One on each node, and one apart.
    pub backends: [Backend; 3],
    /// The frontend.
    pub vip: SocketAddr,
}

impl<'a> Pair<'a> {
    /// The first node has the VIP. No agent runs yet.
    pub fn new(lab: &'a Lab) -> Self {
        let hosts = [lab.balancer.clone(), lab.add_host("lb2", Subnet::Near, 2)];
        let [apart] = lab.add_backends();
        let serve = |node: usize, number| {
            lab.serve(&hosts[node], SocketAddr::new(lab.address(number), 6443))
        };
        let backends = [serve(0, 1), serve(1, 2), apart];
        lab.expect_carrier(Carrier::XdpAndTc("each node has a local backend"));
        lab.sandbox.write("peer.key", KEY);
        Self { lab, vip: SocketAddr::new(lab.add_vip(), 6443), hosts, backends }
    }

    /// The config of both nodes, with these further settings.
    pub fn config(&self, settings: &str) -> String {
        let backends = self.backends.each_ref().map(|backend| backend.address);
        let peers = [1, 2].map(|number| self.lab.address(number).to_string());
        let services =
            self.lab.config(self.vip, &backends, "nat-source: frontend, algorithm: round-robin");
        format!("peers: {peers:?}\n{settings}\n{services}")
    }

    /// Starts a node's agent, and waits until its backends are up.
    pub fn start(&self, node: usize) -> Agent {
        let agent = self.lab.start_on(&self.hosts[node], &self.config("peer-key-file: peer.key"));
        agent.await_all_up();
        agent
    }

    /// Starts both agents, and waits until they are in step.
    pub fn start_both(&self) -> [Agent; 2] {
        let agents = [0, 1].map(|node| self.start(node));
        for agent in &agents {
            agent.await_peer();
        }
        agents
    }

    /// Takes the VIP from a node.
    pub fn drop_vip(&self, node: usize, agent: &Agent) {
        self.hosts[node].run(&format!("ip address del {} dev eth0", self.vip.ip()));
        wait_until("the node is standby", || is_standby(agent));
    }

    /// Gives a node the VIP, and announces that.
    pub fn take_vip(&self, node: usize, agent: &Agent) {
        self.hosts[node].run(&format!("ip address add {} dev eth0", self.vip.ip()));
        wait_until("the node is active", || !is_standby(agent));
        self.announce(node, &[&self.lab.client, &self.hosts[1 - node], &self.backends[2].host]);
    }

    /// Points the listeners at a node, as its gratuitous ARP would.
    pub fn announce(&self, node: usize, listeners: &[&Host]) {
        for host in listeners {
            host.run(&format!(
                "ip neighbour replace {} lladdr 02:00:00:00:00:0{} dev eth0",
                self.vip.ip(),
                node + 1
            ));
        }
    }

    /// Moves the VIP to a node from the other one.
    pub fn move_vip(&self, to: usize, agents: &[Agent; 2]) {
        self.drop_vip(1 - to, &agents[1 - to]);
        self.take_vip(to, &agents[to]);
    }

    /// Asserts that the streams work through the node with the VIP, and that its hook carries those
    /// whose backend is remote.
    #[track_caller]
    pub fn assert_echoes(&self, holder: usize, agent: &Agent, streams: &[Stream]) {
        let (local, remote): (Vec<_>, Vec<_>) =
            streams.iter().partition(|stream| stream.backend == self.hosts[holder].name);
        let echo = |streams: Vec<&Stream>| {
            for stream in streams {
                stream.assert_echoes(MIB / 4);
            }
        };
        self.lab.assert_hook_carries(agent, || echo(remote));
        echo(local);
    }

    /// Opens a connection to each backend.
    pub fn connect(&self) -> [Stream; 3] {
        [(); 3].map(|()| self.lab.client.connect(self.vip))
    }
}

fn is_standby(agent: &Agent) -> bool {
    agent.status()["services"][0]["standby_frontends"][0].is_string()
}
