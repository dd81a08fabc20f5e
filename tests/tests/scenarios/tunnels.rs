//! Clients and backends behind a device that has no Ethernet header, as `WireGuard`, Tailscale and `OpenVPN` make.

use std::net::SocketAddr;

use testbed::{Cable, Carrier, Host, Lab, MIB, Medium, Subnet, wait_until};

on_two_wires!(a_client_is_behind_a_tunnel, a_backend_is_behind_a_tunnel);

/// A host behind a narrow tunnel, with a route to the balancer's link.
fn behind_a_tunnel(lab: &Lab) -> (Host, Cable) {
    let host = lab.add_bare_host("far");
    let tunnel = lab.add_cable(1, &host, Medium::Tunnel);
    tunnel.set_mtu(1400);
    host.run(&format!("ip route add {} dev {}", Subnet::Near.prefix(lab.family, 0), tunnel.name));
    (host, tunnel)
}

fn a_client_is_behind_a_tunnel(lab: &Lab) {
    lab.expect_carrier(Carrier::Tc("a tunnel has only tc"));
    let (client, tunnel) = behind_a_tunnel(lab);
    let ([b1, mut b2], local) = (lab.add_backends(), lab.serve(&lab.balancer, lab.node(6443)));
    let backends = [b1.address, b2.address, local.address].map(|backend| backend.to_string());
    let config = |options: &str| {
        let service =
            format!("{{name: api, frontends: [':443'], backends: {backends:?}, {options}}}");
        format!("interfaces: ['*']\n{}", lab.config_of(&service))
    };
    let agent = lab.start(&config(""));
    agent.await_all_up();
    let own = SocketAddr::new(tunnel.near, 443);
    let streams = [(own, "b1"), (own, "lb"), (lab.node(443), "b1"), (lab.node(443), "lb")]
        .map(|(frontend, backend)| client.connect_to(frontend, backend));
    // What is not ours passes untouched.
    client.connect(local.address).assert_echoes(MIB / 4);

    // The ends agreed on larger segments than the tunnel now takes.
    tunnel.set_mtu(1280);
    lab.balancer.apilb(&["reload"]).expect_success();
    for stream in &streams {
        stream.assert_echoes(MIB / 4);
    }
    lab.silence(&b1.host);
    streams[0].await_reset();

    b2.kill();
    let remaining = config("algorithm: round-robin, health: {kind: none}");
    agent.reload(&remaining.replace(&format!("{:?}, ", backends[0]), "")).expect_success();
    wait_until("a SYN is retried", || {
        assert_eq!(client.connect(own).backend, "lb");
        agent.counter("packets/retried") > 0
    });
    agent.reload(&format!("interfaces: ['*']\n{}", lab.config(own, &[], ""))).expect_success();
    client.assert_refused(own);
}

fn a_backend_is_behind_a_tunnel(lab: &Lab) {
    lab.expect_carrier(Carrier::Deferred("a tunnel has only tc"));
    let (host, tunnel) = behind_a_tunnel(lab);
    let (far, [near]) = (lab.serve(&host, SocketAddr::new(tunnel.far, 6443)), lab.add_backends());
    let agent = lab.start(&lab.config(lab.frontend(), &[far.address, near.address], ""));
    agent.await_all_up();
    let streams = [&lab.client, &lab.balancer].map(|from| from.connect_to(lab.frontend(), "far"));
    for stream in &streams {
        stream.assert_echoes(MIB / 4);
    }
    // The tunnel was not asked for as a way in.
    host.assert_refused(lab.frontend());

    lab.balancer.apilb(&["drain", &far.address.to_string(), "--timeout", "1ms"]).expect_success();
    for stream in &streams {
        stream.await_reset();
    }
}
