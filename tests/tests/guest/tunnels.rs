//! The kernel's own tunnels.

use std::net::SocketAddr;

use testbed::{Family, Host, Lab, MIB, Subnet, Wire};

use crate::interface;

/// Makes `wgNUMBER` on `subnet`, between the balancer and the host with `peer_number`.
fn add_wireguard(lab: &Lab, number: u16, (peer, peer_number): (&Host, u8), subnet: Subnet) {
    let ends = [(&lab.balancer, 1), (peer, peer_number)];
    let (name, port) = (format!("wg{number}"), 51820 + number);
    for (host, own) in ends {
        let key = lab.sandbox.write("wg.key", &host.run("wg genkey"));
        host.run(&format!("ip link add {name} type wireguard"));
        host.run(&format!("wg set {name} private-key {key} listen-port {port}"));
        host.run(&format!("ip address add {} dev {name}", subnet.prefix(lab.family, own)));
        host.run(&format!("ip link set {name} up"));
    }
    for [(host, _), (other, other_number)] in [ends, [ends[1], ends[0]]] {
        let key = other.run(&format!("wg show {name} public-key"));
        let endpoint = SocketAddr::new(lab.address(other_number), port);
        host.run(&format!(
            "wg set {name} peer {key} endpoint {endpoint} allowed-ips 0.0.0.0/0,::/0"
        ));
    }
}

/// The balancer has a `WireGuard` tunnel to its client, and another to a backend.
fn wireguard_carries(family: Family) {
    let lab = Lab::new(Wire::TcOffloaded, family);
    let backend = lab.add_host("b1", Subnet::Near, 11);
    add_wireguard(&lab, 0, (&lab.client, 10), Subnet::Far);
    add_wireguard(&lab, 1, (&backend, 11), Subnet::Routed);
    let remote = lab.serve(&backend, SocketAddr::new(Subnet::Routed.address(family, 11), 6443));
    let local = lab.serve(&lab.balancer, lab.node(6443));
    let frontend = SocketAddr::new(Subnet::Far.address(family, 1), 443);
    let config = lab.config(frontend, &[remote.address, local.address], "");
    let agent = lab.start(&format!("interfaces: [eth0, wg*]\n{config}"));
    agent.await_all_up();
    assert_eq!(interface(&agent, "wg0")["datapath"], "tc");
    for client in [&lab.client, &lab.balancer] {
        for backend in ["b1", "lb"] {
            client.connect_to(frontend, backend).assert_echoes(MIB / 8);
        }
    }
}

#[test]
fn wireguard_carries_ipv4() {
    wireguard_carries(Family::V4);
}

#[test]
fn wireguard_carries_ipv6() {
    wireguard_carries(Family::V6);
}

/// Clients' segments and the reports go through the tunnel, and the replies beside it.
#[test]
fn direct_return_hands_over_through_wireguard() {
    let lab = Lab::new(Wire::TcOffloaded, Family::V4);
    let node = lab.add_host("lb2", Subnet::Near, 2);
    add_wireguard(&lab, 0, (&node, 2), Subnet::Routed);
    let peers = [1, 2].map(|number| Subnet::Routed.address(lab.family, number));
    let backend = lab.serve(&node, SocketAddr::new(peers[1], 6443));
    let vip = SocketAddr::new(lab.add_vip(), 6443);
    lab.sandbox.write("peer.key", "a key for the testbed alone");
    let services = lab.config(vip, &[backend.address], "forwarding: direct");
    let config =
        format!("interfaces: [eth0, wg0]\npeers: {peers:?}\npeer-key-file: peer.key\n{services}");
    let agents = [&lab.balancer, &node].map(|host| lab.start_on(host, &config));
    agents[0].await_backend(0, "forwarding", "direct");
    let stream = lab.client.connect(vip);
    assert!(stream.is_seen_as_itself(), "{stream:?}");
    stream.assert_echoes(MIB / 8);
    stream.close();
    for agent in &agents {
        agent.await_connections(0);
    }
}

/// A pod on another node comes in by the uplink, and Calico routes the replies through `tunl0`.
#[test]
fn replies_to_another_nodes_pod_go_through_ipip() {
    let lab = Lab::new(Wire::TcOffloaded, Family::V4);
    let pod = SocketAddr::new(Subnet::Routed.address(lab.family, 10), 0);
    for (host, number) in [(&lab.balancer, 1), (&lab.client, 10)] {
        // This loads the module, which makes `tunl0`.
        host.run("ip link add unused type ipip remote 192.0.2.250");
        host.run("ip link set tunl0 up");
        host.run(&format!(
            "ip address add {} dev tunl0",
            Subnet::Routed.address(lab.family, number)
        ));
    }
    let node = lab.client_address();
    lab.balancer.run(&format!("ip route add {} via {node} dev tunl0 onlink", pod.ip()));
    lab.client.add_rules(
        "table ip t { chain c { type filter hook input priority 0; iifname eth0 tcp sport 443 drop; }; }",
    );
    let ([remote], local) = (lab.add_backends(), lab.serve(&lab.balancer, lab.node(6443)));
    let backends = [remote.address, local.address];
    let agent = lab.start(&lab.config(lab.node(443), &backends, "algorithm: round-robin"));
    agent.await_all_up();
    let streams = [(); 2].map(|()| lab.client.connect_from(pod, lab.node(443)));
    assert_ne!(streams[0].backend, streams[1].backend);
    for stream in streams {
        stream.assert_echoes(MIB / 8);
    }
}
