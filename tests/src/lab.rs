//! The standard network: a client and a balancer on one link, and whatever a scenario adds.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Arc, OnceLock},
    thread,
};

use crate::{
    Agent, Backend, Family, Host, Sandbox, Subnet, Wire, network::Switch, pki, turn::Turn,
};

/// The script that makes certificates and runs etcd and apiservers.
pub(crate) const CONTROL_PLANE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/control-plane");

const BALANCER: u8 = 1;
const CLIENT: u8 = 10;
const VIP: u8 = 100;
const ROUTER: u8 = 254;

/// A network with one address family under test. Every host has addresses of both.
pub struct Lab {
    /// The family of the addresses that this lab hands out.
    pub family: Family,
    /// How its hosts are wired.
    pub wire: Wire,
    /// Number 10.
    pub client: Host,
    /// Number 1, with IP forwarding off.
    pub balancer: Host,
    /// Its files.
    pub sandbox: Arc<Sandbox>,
    switch: Switch,
    pki: OnceLock<()>,
    _turn: Turn,
}

impl Lab {
    /// Builds the client and the balancer.
    pub fn new(wire: Wire, family: Family) -> Self {
        Self::build(wire, family, Turn::shared())
    }

    /// The same for a heavy test: it waits until this process has no other lab, and keeps it so.
    pub fn alone(wire: Wire, family: Family) -> Self {
        Self::build(wire, family, Turn::alone())
    }

    fn build(wire: Wire, family: Family, turn: Turn) -> Self {
        let sandbox = Arc::new(Sandbox::new());
        let switch = Switch::new(&sandbox, wire);
        let (client, balancer) = (Host::new(&sandbox, "client"), Host::new(&sandbox, "lb"));
        switch.plug(&client, "eth0", Subnet::Near, CLIENT);
        switch.plug(&balancer, "eth0", Subnet::Near, BALANCER);
        Self { family, wire, client, balancer, sandbox, switch, pki: OnceLock::new(), _turn: turn }
    }

    /// The address on the balancer's link that ends in `number`.
    pub fn address(&self, number: u8) -> IpAddr {
        Subnet::Near.address(self.family, number)
    }

    /// The client's address.
    pub fn client_address(&self) -> IpAddr {
        self.address(CLIENT)
    }

    /// A port on the balancer's own address.
    pub fn node(&self, port: u16) -> SocketAddr {
        SocketAddr::new(self.address(BALANCER), port)
    }

    /// The balancer's own address and port 6443.
    pub fn frontend(&self) -> SocketAddr {
        self.node(6443)
    }

    /// A port on any host's loopback address.
    pub fn loopback(&self, port: u16) -> SocketAddr {
        match self.family {
            Family::V4 => (Ipv4Addr::LOCALHOST, port).into(),
            Family::V6 => (Ipv6Addr::LOCALHOST, port).into(),
        }
    }

    /// Gives the balancer a second address, as keepalived would.
    pub fn add_vip(&self) -> IpAddr {
        // Deprecated, so that IPv6 does not choose it as the source of the host's own connections.
        self.balancer
            .run(&format!("ip address add {} dev eth0 preferred_lft 0", self.address(VIP)));
        self.address(VIP)
    }

    /// The host with the bridges, `Near` and `Far`. Their ports are named `HOST-INTERFACE`.
    pub fn switch(&self) -> &Host {
        &self.switch.host
    }

    /// Adds a host.
    pub fn add_host(&self, name: &str, subnet: Subnet, number: u8) -> Host {
        let host = Host::new(&self.sandbox, name);
        self.switch.plug(&host, "eth0", subnet, number);
        host
    }

    /// Adds a host that is on no link.
    pub fn add_bare_host(&self, name: &str) -> Host {
        Host::new(&self.sandbox, name)
    }

    /// Gives the balancer a new `eth0`, after a scenario has deleted it.
    pub fn replace_interface(&self) {
        self.switch.plug(&self.balancer, "eth0", Subnet::Near, BALANCER);
    }

    /// Has the switch lose all frames to and from the host's `eth0`, which keeps its carrier.
    pub fn silence(&self, host: &Host) {
        self.at_switch(host, "nomaster");
    }

    /// Undoes [`silence`](Self::silence) for a host on the balancer's link.
    pub fn end_silence(&self, host: &Host) {
        self.at_switch(host, "master Near");
    }

    /// Changes the switch port of the host's `eth0`, as `ip link set` does.
    pub fn at_switch(&self, host: &Host, change: &str) {
        self.switch.host.run(&format!("ip link set {}-eth0 {change}", host.name));
    }

    /// Gives the balancer `eth1`, on the far subnet.
    pub fn add_second_interface(&self) {
        self.switch.plug(&self.balancer, "eth1", Subnet::Far, BALANCER);
    }

    /// Adds a router between the balancer and these hosts of the far subnet.
    pub fn add_router(&self, far: &[&Host]) -> Host {
        let router = self.plug_router("router", ROUTER);
        let route = |host: &Host, to: Subnet, via: Subnet| {
            host.run(&format!(
                "ip route add {} via {}",
                to.prefix(self.family, 0),
                via.address(self.family, ROUTER)
            ));
        };
        route(&self.balancer, Subnet::Far, Subnet::Near);
        for host in far {
            route(host, Subnet::Near, Subnet::Far);
        }
        router
    }

    /// Adds a router with this number on both subnets, and gives nobody a route through it.
    pub fn add_numbered_router(&self, number: u8) -> Host {
        self.plug_router(&format!("r{number}"), number)
    }

    fn plug_router(&self, name: &str, number: u8) -> Host {
        let router = self.add_host(name, Subnet::Near, number);
        self.switch.plug(&router, "eth1", Subnet::Far, number);
        router.forward();
        router
    }

    /// Adds hosts `b1`, `b2`, ... with the numbers 11, 12, ... and a backend on port 6443 of each.
    pub fn add_backends<const N: usize>(&self) -> [Backend; N] {
        let mut numbers = 11..;
        [(); N].map(|()| {
            let number = numbers.next().expect("there are few backends");
            let host = self.add_host(&format!("b{}", number - 10), Subnet::Near, number);
            self.serve(&host, SocketAddr::new(self.address(number), 6443))
        })
    }

    /// Starts a backend on `host`, which listens on the port of `address` on all addresses.
    pub fn serve(&self, host: &Host, address: SocketAddr) -> Backend {
        self.pki();
        Backend::start(host, address)
    }

    /// The directory with a CA, a server certificate for the lab's addresses, and a kubeconfig.
    pub fn pki(&self) -> String {
        let directory = self.sandbox.path("pki");
        self.pki.get_or_init(|| {
            let numbers = [BALANCER, 2, 3, VIP, 11, 12, 13];
            let mut addresses = numbers.map(|number| self.address(number)).to_vec();
            addresses.push(self.loopback(0).ip());
            pki::write(&directory, &addresses);
        });
        directory.display().to_string()
    }

    /// A config with one service, `api`. `options` are more of its keys, as in a YAML flow mapping.
    pub fn config(&self, frontend: SocketAddr, backends: &[SocketAddr], options: &str) -> String {
        let backends: Vec<_> = backends.iter().map(ToString::to_string).collect();
        self.config_of(&format!(
            "{{name: api, frontends: [\"{frontend}\"], backends: {backends:?}, {options}}}"
        ))
    }

    /// A config with these services, as in a YAML flow sequence.
    pub fn config_of(&self, services: &str) -> String {
        format!("datapath: {}\nservices: [{services}]\n", self.wire.datapath())
    }

    /// Starts an agent with this config on the balancer.
    pub fn start(&self, config: &str) -> Agent {
        Agent::start(&self.balancer, &["--config", &self.sandbox.write("apilb.yaml", config)])
    }

    /// Starts an agent on another host. For native XDP, the host's name must start with `lb`.
    pub fn start_on(&self, host: &Host, config: &str) -> Agent {
        Agent::start(
            host,
            &["--config", &self.sandbox.write(&format!("{}.yaml", host.name), config)],
        )
    }

    /// Starts an agent that balances [`frontend`](Self::frontend) over `backends`, once they are up.
    pub fn balance(&self, backends: &[Backend], options: &str) -> Agent {
        let addresses: Vec<_> = backends.iter().map(|backend| backend.address).collect();
        let agent = self.start(&self.config(self.frontend(), &addresses, options));
        agent.await_all_up();
        agent
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if !thread::panicking() {
            self.sandbox.path_check.assert_holds(self.wire);
        }
    }
}
