//! The other balancers, each set up as its own documentation advises.

use std::net::{IpAddr, SocketAddr};

use testbed::Host;

use super::path::{HTTP, IPERF};
use crate::peers::nginx_stream_module;

pub(super) fn haproxy(ports: &[(u16, IpAddr)]) -> String {
    let listen = |&(port, to): &(u16, IpAddr)| {
        format!("listen p{port}\n bind :{port}\n server one {to}:{port}\n")
    };
    "defaults
       mode tcp
       option splice-auto
       option tcp-smart-connect
       timeout connect 30s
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
    forward_on_one_link(host);
    host.add_rules(&format!(
        "table ip nat {{
           chain in {{ type nat hook prerouting priority -100; tcp dport {{ {HTTP}, {IPERF} }} dnat to {to}; }}
           chain out {{ type nat hook postrouting priority 100; ct status dnat masquerade; }}
         }}"
    ));
}

/// IPVS does only the DNAT. As under kube-proxy, netfilter does the SNAT that brings the replies back.
pub(super) fn ipvs(host: &Host, frontend: SocketAddr, backend: SocketAddr) {
    forward_on_one_link(host);
    host.run(&format!("ipvsadm --add-service --tcp-service {frontend} --scheduler rr"));
    host.run(&format!(
        "ipvsadm --add-server --tcp-service {frontend} --real-server {backend} --masquerading"
    ));
    host.sysctl("ipv4/vs/conntrack", "1");
    host.add_rules(&format!(
        "table ip nat {{ chain out {{ type nat hook postrouting priority 100; tcp dport {} masquerade; }}; }}",
        backend.port()
    ));
}

fn forward_on_one_link(host: &Host) {
    host.forward();
    for interface in ["all", "eth0"] {
        host.sysctl(&format!("ipv4/conf/{interface}/send_redirects"), "0");
    }
}
