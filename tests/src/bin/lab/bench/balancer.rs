//! apilb on a path, in one mode and at one hook, with the proof that it forwarded that way.

use std::net::{IpAddr, SocketAddr};

use serde_json::Value;
use testbed::{Agent, Host, Lab, Subnet, Wire, wait_until};

use super::path::Hook;

/// A host's VIP has the host's number plus this.
const VIP_OFFSET: u8 = 100;

pub(super) struct Balancer {
    pub host: Host,
    pub agent: Agent,
    /// The address of its frontends.
    pub address: IpAddr,
    hook: Hook,
    /// With direct return, the agent on the server's host.
    server_agent: Option<Agent>,
}

/// A service for each port, which leads to the same port of `server`.
pub(super) fn services(frontend: IpAddr, server: IpAddr, ports: &[u16], options: &str) -> String {
    let service = |&port: &u16| {
        let [frontend, backend] = [frontend, server].map(|address| SocketAddr::new(address, port));
        // A probe would end iperf3's turn, and no other path has any.
        format!(
            "{{name: s{port}, frontends: ['{frontend}'], backends: ['{backend}'], health: {{kind: none}}, {options}}}"
        )
    };
    format!("services: [{}]", ports.iter().map(service).collect::<Vec<_>>().join(", "))
}

impl Balancer {
    /// Adds the host with this number, which forwards `ports` of its own address to `server`.
    pub(super) fn nat(lab: &Lab, number: u8, hook: Hook, server: IpAddr, ports: &[u16]) -> Self {
        let host = lab.add_host(&hook.host_name(number), Subnet::Near, number);
        let address = lab.address(number);
        let config = format!("datapath: {}\n{}", hook.key(), services(address, server, ports, ""));
        Self { agent: lab.start_on(&host, &config), host, address, hook, server_agent: None }
    }

    /// The same with a VIP and direct return, for which it starts an agent on the server's host too.
    pub(super) fn direct(
        lab: &Lab,
        number: u8,
        hook: Hook,
        (server_host, server): (&Host, IpAddr),
        ports: &[u16],
    ) -> Self {
        let host = lab.add_host(&hook.host_name(number), Subnet::Near, number);
        let address = lab.address(number + VIP_OFFSET);
        host.run(&format!("ip address add {address} dev eth0"));
        let key = lab.sandbox.write("peer.key", "a key for the benchmark alone");
        let config = |hook: Hook| {
            format!(
                "datapath: {}\npeers: ['{}', '{server}']\npeer-key-file: {key}\n{}",
                hook.key(),
                lab.address(number),
                services(address, server, ports, "forwarding: direct")
            )
        };
        let server_agent = Some(lab.start_on(server_host, &config(Hook::Tc)));
        let this =
            Self { agent: lab.start_on(&host, &config(hook)), host, address, hook, server_agent };
        wait_until("the agents have tested direct return", || this.returns_directly());
        this
    }

    fn returns_directly(&self) -> bool {
        self.agent.backends().iter().all(|backend| backend["forwarding"] == "direct")
    }

    /// Voids the run unless the counters show the hook and the mode that the path is named for.
    pub(super) fn assert_carried(&self, lab: &Lab) {
        let packets = &self.agent.status()["packets"];
        let [xdp, tc, deferred, direct] = ["xdp", "tc", "deferred", "direct"]
            .map(|path| packets.get(path).and_then(Value::as_u64).unwrap_or_default());
        let is_hook_right = match self.hook {
            Hook::Xdp if lab.wire == Wire::XdpOffloaded => deferred > 0 && tc > 0,
            // A few go through tc while a neighbour is resolved.
            Hook::Xdp => xdp > 10 * tc,
            Hook::Tc => tc > 0 && xdp + deferred == 0,
        };
        let is_mode_right = match self.server_agent {
            Some(_) => self.returns_directly() && 10 * direct > 9 * (xdp + tc),
            None => direct == 0,
        };
        assert!(
            is_hook_right && is_mode_right,
            "{} took the wrong path: {packets}",
            self.host.name
        );
    }
}
