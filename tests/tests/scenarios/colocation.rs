//! A backend, or another server, on the balancer's own host.

use std::net::SocketAddr;

use testbed::{Carrier, Lab, MIB};

use crate::shares;

on_every_wire!(
    on_the_local_backends_own_address_and_port,
    a_mapped_port_under_a_strict_firewall,
    a_vip_leaves_the_same_port_of_the_node_alone,
    one_client_port_for_several_ways_to_one_backend,
);

fn on_the_local_backends_own_address_and_port(lab: &Lab) {
    lab.expect_carrier(Carrier::XdpAndTc("one backend is local"));
    let ([b1, b2], local) = (lab.add_backends(), lab.serve(&lab.balancer, lab.frontend()));
    let older = lab.client.connect(lab.frontend());
    let agent = lab.balance(&[local, b1, b2], "");

    assert_eq!(lab.client.spread(lab.frontend(), 30), shares([("lb", 10), ("b1", 10), ("b2", 10)]));
    agent.await_connections(0);
    let streams = [(); 3].map(|()| lab.client.connect(lab.frontend()));
    for stream in &streams {
        stream.assert_echoes(MIB);
        assert_eq!(stream.seen_as == stream.socket.local_addr().unwrap(), stream.backend == "lb");
    }
    older.assert_echoes(MIB);
    assert_eq!(agent.each_backend("connections"), [1, 1, 1]);
    assert_eq!(lab.balancer.connect(SocketAddr::from(([127, 0, 0, 1], 6443))).backend, "lb");
    lab.assert_hook_carried(&agent);
}

/// kube-proxy drops what conntrack finds invalid, so netfilter must see both directions or neither.
fn a_mapped_port_under_a_strict_firewall(lab: &Lab) {
    lab.expect_carrier(Carrier::XdpAndTc("one backend is local"));
    let chain = |hook| {
        format!(
            "chain {hook} {{ type filter hook {hook} priority 0; meta l4proto tcp ct state invalid counter drop; }}"
        )
    };
    lab.balancer.add_rules(&format!(
        "table inet strict {{\n{}\n{}\n}}\n",
        chain("input"),
        chain("output")
    ));
    let ([remote], local) = (lab.add_backends(), lab.serve(&lab.balancer, lab.node(6443)));
    let agent = lab.start(&lab.config(lab.node(443), &[local.address, remote.address], ""));
    agent.await_all_up();

    let streams = [(); 2].map(|()| lab.client.connect(lab.node(443)));
    let to_local = streams.iter().find(|stream| stream.backend == "lb").unwrap();
    assert_eq!(to_local.seen_as, to_local.socket.local_addr().unwrap());
    for stream in streams {
        if stream.backend == "lb" {
            stream.assert_echoes(2 * MIB);
        } else {
            lab.assert_hook_carries(&agent, || stream.assert_echoes(2 * MIB));
        }
        stream.close();
    }
    lab.client.connect(local.address).assert_echoes(MIB);
    agent.await_connections(0);
    assert_eq!(agent.each_backend("connections_total"), [1, 1]);
    assert_eq!(lab.balancer.run("nft list ruleset").matches("packets 0 ").count(), 2);
}

fn a_vip_leaves_the_same_port_of_the_node_alone(lab: &Lab) {
    let (frontend, [backend]) = (SocketAddr::new(lab.add_vip(), 443), lab.add_backends());
    let ingress = lab.serve(&lab.balancer, lab.node(443));
    let agent = lab.start(&lab.config(frontend, &[backend.address], ""));

    let direct = lab.client.connect(ingress.address);
    direct.assert_echoes(MIB);
    assert_eq!((&*direct.backend, direct.seen_as), ("lb", direct.socket.local_addr().unwrap()));
    assert!(agent.status()["packets"].as_object().unwrap().values().all(|count| count == 0));

    let balanced = lab.client.connect(frontend);
    balanced.assert_echoes(MIB);
    assert_eq!(balanced.backend, "b1");
}

/// To the backend all of these would be one connection, if each kept its client's port.
fn one_client_port_for_several_ways_to_one_backend(lab: &Lab) {
    lab.expect_carrier(Carrier::Deferred("the only backend is local"));
    let local = lab.serve(&lab.balancer, lab.node(6443));
    let (mapped, other) = (lab.node(443), lab.node(8443));
    let service = format!(
        "{{name: api, frontends: ['{mapped}', '{other}'], backends: ['{}']}}",
        local.address
    );
    let _agent = lab.start(&lab.config_of(&service));

    for (port, order) in
        [(40_000, [mapped, other, local.address]), (40_001, [local.address, mapped, other])]
    {
        let streams = order
            .map(|to| lab.client.connect_from(SocketAddr::new(lab.client_address(), port), to));
        for stream in &streams {
            stream.assert_echoes(MIB / 4);
            assert_eq!(stream.seen_as.ip(), lab.client_address());
        }
    }
}
