//! The four balancers, and their settings.

use std::net::SocketAddr;

use nix::sys::signal::Signal;
use testbed::{Agent, Cluster, Family, Lab, Subnet};

use super::tap::CLIENT_PORTS;
use crate::peers::{Peer, nginx_stream_module};

/// From "High Availability Considerations" in kubeadm's repository: what bears on TCP mode.
const KUBEADM: &str = "
    balance roundrobin
    option redispatch
    retries 1
    timeout queue 20s
    timeout connect 5s
    timeout client 35s
    timeout server 35s
    timeout check 10s
    option httpchk
    http-check connect ssl
    http-check send meth GET uri /healthz
    http-check expect status 200";

/// As quick as apilb's probes.
const TUNED: &str = "
    balance leastconn
    option redispatch 1
    retries 3
    timeout connect 250ms
    timeout client 24h
    timeout server 24h
    option httpchk
    http-check connect ssl
    http-check send meth GET uri /readyz
    http-check expect status 200
    default-server inter 250ms fall 2 rise 2 on-marked-down shutdown-sessions";

pub(super) struct Balancer {
    pub name: &'static str,
    /// Where clients connect. The apiservers see the same address.
    pub frontend: SocketAddr,
    kind: Kind,
}

enum Kind {
    Apilb { agent: Agent, config: String },
    Proxy(Box<Peer>),
}

pub(super) fn start(lab: &Lab, cluster: &Cluster) -> Vec<Balancer> {
    let config = lab.config(lab.frontend(), &cluster.addresses(), &cluster.health());
    let agent = lab.start(&config);
    agent.await_all_up();
    let proxy = |name, peer: Peer| {
        let ports = format!("{} {}", CLIENT_PORTS.start(), CLIENT_PORTS.end());
        peer.host.sysctl("ipv4/ip_local_port_range", &ports);
        Balancer { name, frontend: peer.address, kind: Kind::Proxy(Box::new(peer)) }
    };
    vec![
        Balancer { name: "apilb", frontend: lab.frontend(), kind: Kind::Apilb { agent, config } },
        proxy("HAProxy, kubeadm", Peer::haproxy(lab, "kubeadm", 2, &haproxy(cluster, KUBEADM))),
        proxy("HAProxy, tuned", Peer::haproxy(lab, "tuned", 3, &haproxy(cluster, TUNED))),
        proxy("nginx stream", Peer::nginx(lab, "nginx", 4, &nginx(cluster))),
    ]
}

/// Its checks go to the apiservers' IPv6 addresses, so that the tap does not take them for clients.
fn haproxy(cluster: &Cluster, settings: &str) -> String {
    let server = |(number, address)| {
        let twin = Subnet::Near.address(Family::V6, number);
        // HAProxy takes the last colon for the start of a port.
        format!("server b{number} {address} check verify none addr {twin}:\n")
    };
    let servers: String = (11..).zip(cluster.addresses()).map(server).collect();
    format!("listen api\nmode tcp\nbind :6443\n{settings}\n{servers}")
}

/// Its defaults. The free nginx has no active checks.
fn nginx(cluster: &Cluster) -> String {
    let servers: Vec<_> = cluster.addresses().iter().map(|one| format!("server {one};")).collect();
    format!(
        "{} events {{ worker_connections 4096; }} worker_rlimit_nofile 4096;
         stream {{ upstream api {{ {} }} server {{ listen 6443; proxy_pass api; }} }}",
        nginx_stream_module(),
        servers.join(" ")
    )
}

impl Balancer {
    pub(super) fn kill(&mut self) {
        match &mut self.kind {
            Kind::Apilb { agent, .. } => drop(agent.process.stop(Signal::SIGKILL)),
            Kind::Proxy(peer) => peer.kill(),
        }
    }

    pub(super) fn restart(&mut self, lab: &Lab) {
        match &mut self.kind {
            Kind::Apilb { agent, config } => *agent = lab.start(config),
            Kind::Proxy(peer) => peer.restart(),
        }
    }

    pub(super) fn assert_xdp_carried(&self, lab: &Lab) {
        if let Kind::Apilb { agent, .. } = &self.kind {
            lab.assert_hook_carried(agent);
        }
    }
}
