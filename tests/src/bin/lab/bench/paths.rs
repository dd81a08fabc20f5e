//! The ways from a client to one server, each set up as its own documentation advises.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    os::fd::OwnedFd,
    process::Command,
};

use nix::net::if_::if_nametoindex;
use testbed::{Agent, Host, Lab, Output, Program, Subnet, Wire};

use crate::peers::{Peer, nginx_stream_module};

pub(super) const HTTP: u16 = 6443;
pub(super) const IPERF: u16 = 5201;
/// The number of the server's host.
pub(super) const SERVER: u8 = 11;

pub(super) const DIRECT: &str = "direct";
pub(super) const XDP: &str = "apilb, XDP";
pub(super) const TC: &str = "apilb, tc";
pub(super) const HAPROXY: &str = "HAProxy";
pub(super) const NGINX: &str = "nginx stream";
pub(super) const NFTABLES: &str = "nftables NAT";
pub(super) const DETOUR: &str = "XDP detour alone";

pub(super) struct Path {
    pub name: String,
    /// `None` is this machine.
    pub client: Option<Host>,
    pub address: IpAddr,
}

impl fmt::Display for Path {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.name)
    }
}

impl Path {
    /// Runs a load generator on the client.
    pub(super) fn run(&self, program: &str, arguments: &[&str]) -> String {
        let mut command = Command::new(program);
        command.args(arguments);
        match &self.client {
            Some(host) => host.output(&mut command),
            None => Output::of(&mut command),
        }
        .expect_success()
    }

    pub(super) fn url(&self, scheme: &str) -> String {
        format!("{scheme}://{}", SocketAddr::new(self.address, HTTP))
    }
}

/// All of them in one lab.
pub(super) struct Paths {
    pub all: Vec<Path>,
    agents: [Agent; 2],
    _reflector: Option<OwnedFd>,
}

impl Paths {
    pub(super) fn start(lab: &Lab, server: &Host) -> Self {
        let to = lab.address(SERVER);
        let services = |number| {
            let service = |port| {
                let (frontend, backend) =
                    (SocketAddr::new(lab.address(number), port), SocketAddr::new(to, port));
                // A probe would end iperf3's turn, and no other path has any.
                format!(
                    "{{name: s{port}, frontends: ['{frontend}'], backends: ['{backend}'], health: {{kind: none}}}}"
                )
            };
            format!("services: [{}, {}]", service(HTTP), service(IPERF))
        };
        let agents = [
            lab.start(&format!("datapath: xdp\n{}", services(1))),
            lab.start_on(&lab.add_host("tc", Subnet::Near, 2), &services(2)),
        ];
        Peer::haproxy(lab, "haproxy", 3, &haproxy(&[(HTTP, to), (IPERF, to)]));
        Peer::nginx(lab, "nginx", 4, &nginx(&[(HTTP, to), (IPERF, to)]));
        nftables(&lab.add_host("nft", Subnet::Near, 5), to);

        let path = |name: &str, client: &Host, number| Path {
            name: name.to_owned(),
            client: Some(client.clone()),
            address: lab.address(number),
        };
        let numbers =
            [(DIRECT, SERVER), (XDP, 1), (TC, 2), (HAPROXY, 3), (NGINX, 4), (NFTABLES, 5)];
        let mut all: Vec<_> =
            numbers.iter().map(|&(name, number)| path(name, &lab.client, number)).collect();
        // It would lose unfinished checksums.
        let reflector = (lab.wire == Wire::Xdp).then(|| {
            let (client, link) = detour(lab, server);
            all.insert(1, path(DETOUR, &client, SERVER));
            link
        });
        Self { all, agents, _reflector: reflector }
    }

    /// Voids the run unless each of apilb's paths used the hook that it is named for.
    pub(super) fn assert_hooks_carried(&self, lab: &Lab) {
        lab.assert_hook_carried(&self.agents[0]);
        assert!(
            self.agents[1].counter("packets/tc") > 0 && self.agents[1].counter("packets/xdp") == 0
        );
    }
}

pub(super) fn haproxy(ports: &[(u16, IpAddr)]) -> String {
    let listen = |&(port, to): &(u16, IpAddr)| {
        format!("listen p{port}\n bind :{port}\n server one {to}:{port}\n")
    };
    "defaults
       mode tcp
       option splice-auto
       option tcp-smart-connect
       timeout connect 5s
       timeout client 1m
       timeout server 1m\n"
        .to_owned()
        + &ports.iter().map(listen).collect::<String>()
}

pub(super) fn nginx(ports: &[(u16, IpAddr)]) -> String {
    let server = |&(port, to): &(u16, IpAddr)| {
        format!("server {{ listen {port} reuseport; proxy_pass {to}:{port}; }}")
    };
    format!(
        "{} worker_processes auto; worker_rlimit_nofile 4096; events {{ worker_connections 4096; }}
         stream {{ proxy_buffer_size 64k; proxy_half_close on; {} }}",
        nginx_stream_module(),
        ports.iter().map(server).collect::<String>()
    )
}

pub(super) fn nftables(host: &Host, to: IpAddr) {
    host.forward();
    for interface in ["all", "eth0"] {
        host.sysctl(&format!("ipv4/conf/{interface}/send_redirects"), "0");
    }
    host.add_rules(&format!(
        "table ip nat {{
           chain in {{ type nat hook prerouting priority -100; tcp dport {{ {HTTP}, {IPERF} }} dnat to {to}; }}
           chain out {{ type nat hook postrouting priority 100; ct status dnat masquerade; }}
         }}"
    ));
}

/// A second client, whose packets take apilb's way with nothing done to them: what no balancer can beat here.
fn detour(lab: &Lab, server: &Host) -> (Host, OwnedFd) {
    let (client, reflector) =
        (lab.add_host("client2", Subnet::Near, 9), lab.add_host("lb-bare", Subnet::Near, 7));
    for (host, other) in [(&client, SERVER), (server, 9)] {
        host.run(&format!(
            "ip neighbour replace {} lladdr 02:00:00:00:00:07 dev eth0",
            lab.address(other)
        ));
    }
    (
        client,
        reflector.inside(|| {
            Program::reflector(7).attach(if_nametoindex("eth0").expect("it has no eth0"))
        }),
    )
}
