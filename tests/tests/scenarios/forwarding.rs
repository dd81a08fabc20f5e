//! Getting there and back, with IP forwarding off.

use std::net::SocketAddr;

use aya::maps::{Array, Map, MapData};
use lb_common::layout::GlobalSettings;
use testbed::{Carrier, Lab, MIB, Subnet, wait_until};

use crate::shares;

on_every_wire!(
    backends_on_the_same_link,
    a_backend_and_a_client_behind_a_router,
    a_backend_on_another_interface,
    a_frontend_that_is_routed_to_the_host,
    neighbours_may_be_unknown_or_change,
);

fn backends_on_the_same_link(lab: &Lab) {
    let agent = lab.balance(&lab.add_backends::<3>(), "");
    assert_eq!(lab.client.spread(lab.frontend(), 30), shares([("b1", 10), ("b2", 10), ("b3", 10)]));
    let stream = lab.client.connect(lab.frontend());
    assert_eq!(stream.seen_as.ip(), lab.frontend().ip());
    lab.assert_fast_path_carries(&agent, || stream.assert_echoes(4 * MIB));

    lab.assert_hook_carried(&agent);
    let hook = if lab.wire.datapath() == "xdp" { "xdp" } else { "tc" };
    assert_eq!(agent.status()["interfaces"][0]["datapath"], hook);
    assert_eq!(lab.balancer.run("ss -Hltn"), "", "apilb listens on no port");
}

fn a_backend_and_a_client_behind_a_router(lab: &Lab) {
    let (server, client) =
        (lab.add_host("far", Subnet::Far, 14), lab.add_host("away", Subnet::Far, 15));
    lab.add_router(&[&server, &client]);
    let backend = lab.serve(&server, SocketAddr::new(Subnet::Far.address(lab.family, 14), 6443));
    let agent = lab.balance(&[backend], "");
    for client in [&lab.client, &client] {
        let stream = client.connect(lab.frontend());
        lab.assert_fast_path_carries(&agent, || stream.assert_echoes(4 * MIB));
    }
}

fn a_backend_on_another_interface(lab: &Lab) {
    lab.add_second_interface();
    let far = |number| Subnet::Far.address(lab.family, number);
    let backend = lab.serve(&lab.add_host("far", Subnet::Far, 14), SocketAddr::new(far(14), 6443));
    let agent = lab.balance(&[backend], "");
    let stream = lab.client.connect(lab.frontend());
    assert_eq!(stream.seen_as.ip(), far(1));
    lab.assert_fast_path_carries(&agent, || stream.assert_echoes(4 * MIB));
}

fn a_frontend_that_is_routed_to_the_host(lab: &Lab) {
    let frontend = SocketAddr::new(Subnet::Routed.address(lab.family, 100), 443);
    lab.client.run(&format!("ip route add {} via {}", frontend.ip(), lab.frontend().ip()));
    let ([remote], local) = (lab.add_backends(), lab.serve(&lab.balancer, lab.node(6443)));
    let agent = lab.start(&lab.config(frontend, &[remote.address, local.address], ""));
    agent.await_all_up();
    let streams = [(); 2].map(|()| lab.client.connect(frontend));
    assert_ne!(streams[0].backend, streams[1].backend);
    lab.expect_carrier(Carrier::XdpAndTc("one backend is local"));
    for stream in streams {
        if stream.backend == "lb" {
            stream.assert_echoes(MIB);
        } else {
            lab.assert_fast_path_carries(&agent, || stream.assert_echoes(4 * MIB));
        }
    }
}

fn neighbours_may_be_unknown_or_change(lab: &Lab) {
    lab.expect_carrier(Carrier::SomeXdp(
        "tc carries the packets until the agent has the neighbour",
    ));
    let backends = lab.add_backends::<1>();
    // With no probes, the first SYN is what makes the host look for the backend.
    let agent = lab.balance(&backends, "health: {kind: none}");
    assert!(!lab.balancer.run("ip neighbour show").contains(&backends[0].address.ip().to_string()));
    let stream = lab.client.connect(lab.frontend());
    let counters = lab.client.run("nstat -asz TcpExtTCPSynRetrans");
    assert_eq!(counters.split_whitespace().nth(2), Some("0"), "the first SYN was lost");
    stream.assert_echoes(MIB);

    backends[0].host.sysctl("ipv4/conf/eth0/arp_notify", "1");
    backends[0].host.sysctl("ipv6/conf/eth0/ndisc_notify", "1");
    backends[0].host.run("ip link set eth0 address 02:00:00:00:09:09");
    stream.assert_echoes(MIB);
    assert!(agent.counter("packets/tc") > 0);
    wait_until("the fast path has the new address", || {
        let before = agent.counter("packets/fast_path");
        stream.assert_echoes(1);
        agent.counter("packets/fast_path") >= before + 2
    });
    lab.assert_fast_path_carries(&agent, || stream.assert_echoes(4 * MIB));
}

/// The agent hears of every pod that starts, and must not doubt its clients' next hops for that.
#[test]
fn only_a_change_of_next_hops_sends_replies_through_the_routing_table() {
    let lab = crate::any_lab();
    let agent = lab.balance(&lab.add_backends::<1>(), "");
    let epoch = || {
        let pin = MapData::from_pin(lab.sandbox.path("bpf/lb/apilb_SETTINGS")).unwrap();
        let settings: Array<_, GlobalSettings> =
            Map::from_map_data(pin).unwrap().try_into().unwrap();
        settings.get(&0, 0).unwrap().hop_epoch
    };
    let (stream, before) = (lab.client.connect(lab.frontend()), epoch());
    lab.balancer.run("ip link add pod up type veth");
    lab.balancer.run("ip route add 203.0.113.7 dev pod");
    // A reload reads the host's network too.
    lab.balancer.apilb(&["reload"]).expect_success();
    assert_eq!(epoch(), before);

    lab.balancer.run("ip route add 198.51.100.0/24 via 192.0.2.254");
    wait_until("the new route is noticed", || epoch() != before);
    stream.assert_echoes(MIB);
    lab.assert_hook_carried(&agent);
}
