//! Where direct return cannot work, clients get NAT, and the operator hears why.

use nix::sys::signal::Signal;
use testbed::{Agent, Carrier, Fleet, Lab, MIB, Stream, Subnet};

use super::{drop_from, end_drops, routed};
use crate::any_lab;

/// Asserts that the first backend gets NAT and serves, and that `status` and `doctor` give the reason.
#[track_caller]
fn assert_nat(lab: &Lab, fleet: &Fleet, entry: &Agent, reason: &str) -> Stream {
    entry.await_nat(0, reason);
    assert!(entry.warns_of(reason));
    assert!(lab.balancer.apilb(&["doctor"]).stdout.contains(reason));
    let stream = lab.client.connect_to(fleet.vip, "lb2");
    assert_eq!(stream.seen_as.ip(), lab.address(1));
    stream.assert_echoes(MIB);
    stream
}

#[test]
fn a_backend_without_apilb_or_with_the_release_or_with_another_config() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::SomeXdp("the backend's node takes over late"));
    let fleet = Fleet::new(&lab, 1, Subnet::Near);
    let alone = lab.config(fleet.vip, &[fleet.backends[0].address], "forwarding: direct");
    let entry = lab.start(&alone);
    assert_nat(&lab, &fleet, &entry, "needs `peers` and `peer-key-file`");
    let config = fleet.config("forwarding: direct");
    entry.reload(&config.replacen("192.0.2.2", "192.0.2.7", 1)).expect_success();
    assert_nat(&lab, &fleet, &entry, "its host must run apilb");
    entry.reload(&config).expect_success();

    let mut node = lab.start_on(&fleet.hosts[1].with_release(), &fleet.config(""));
    assert_nat(&lab, &fleet, &entry, "runs an older apilb");
    entry.await_peer();
    assert_eq!(node.counter("replication/refused"), 0);
    node.process.stop(Signal::SIGTERM);
    node = lab.start_on(&fleet.hosts[1], &fleet.config(""));
    let translated = assert_nat(&lab, &fleet, &entry, "does not list it under");
    node.process.stop(Signal::SIGTERM);
    let _node = fleet.start(1, "");
    entry.await_backend(0, "forwarding", "direct");
    entry.assert_none_was_reset(&[translated, fleet.connect_to("lb2")]);
}

#[test]
fn anti_spoofing_at_either_node_or_a_closed_firewall() {
    let lab = any_lab();
    let fleet = Fleet::new(&lab, 1, Subnet::Near);
    let [entry, _node] = fleet.start_all("");
    for (node, matches, reason) in [
        (0, "IP saddr != { 192.0.2.1, 192.0.2.100 }", "with a client's address"),
        (1, "IP saddr != 192.0.2.2", "sends from 192.0.2.100"),
        (0, "tcp dport 61000-61999", "must pass TCP ports 61000-61999"),
    ] {
        drop_from(&lab, &fleet.hosts[node], matches);
        // Before the tests have noticed, too.
        lab.client.connect(fleet.vip).assert_echoes(1000);
        assert_nat(&lab, &fleet, &entry, reason);
        end_drops(&lab);
        lab.balancer.apilb(&["reload"]).expect_success();
        entry.await_backend(0, "forwarding", "direct");
    }
}

#[test]
fn a_routers_strict_reverse_path_filter() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::SomeXdp("only the tests reach the backend's node"));
    let (fleet, router) = routed(&lab);
    router.sysctl("ipv4/conf/all/rp_filter", "1");
    let agents = [0, 1].map(|node| fleet.start(node, ""));
    agents[0].await_all_up();
    assert_nat(&lab, &fleet, &agents[0], "strict reverse-path filter");
    assert_eq!(agents[0].counter("packets/direct"), 0);
}

#[test]
fn a_strict_reverse_path_filter_on_the_backends_host() {
    let lab = any_lab();
    let fleet = Fleet::new(&lab, 1, Subnet::Near);
    let [entry, _node] = fleet.start_all("");
    let host = &fleet.hosts[1];
    host.run("ip link add other up type veth peer name end");
    host.run("ip link set end up");
    host.run(&format!("ip route add {} dev other", lab.client_address()));
    host.sysctl("ipv4/conf/all/rp_filter", "1");
    let streams = lab.client.connect_many(fleet.vip, 3);
    assert_nat(&lab, &fleet, &entry, "clients' handshakes fail");
    entry.assert_none_was_reset(&streams);

    host.run("ip link delete other");
    lab.balancer.apilb(&["reload"]).expect_success();
    entry.await_backend(0, "forwarding", "direct");
    fleet.connect_to("lb2");
}

#[test]
fn a_client_that_the_backend_cannot_reach_gets_nat_alone() {
    let lab = any_lab();
    let (fleet, hidden) =
        (Fleet::new(&lab, 1, Subnet::Near), lab.add_host("other", Subnet::Near, 9));
    let [entry, _node] = fleet.start_all("");
    drop_from(&lab, &fleet.hosts[1], &format!("IP daddr {}", lab.address(9)));
    let first = hidden.connect(fleet.vip);
    let repeated = hidden.statistic("TcpExtTCPSynRetrans");
    let streams = [first, hidden.connect(fleet.vip), fleet.connect_to("lb2")];
    assert_eq!(hidden.statistic("TcpExtTCPSynRetrans"), repeated, "the client is remembered");
    assert_eq!(entry.counter("packets/direct_fallbacks"), 1);
    entry.assert_none_was_reset(&streams);
    end_drops(&lab);
}

#[test]
fn a_node_that_is_detached_has_its_clients_reset() {
    let lab = any_lab();
    let fleet = Fleet::new(&lab, 1, Subnet::Near);
    let [entry, mut node] = fleet.start_all("");
    let direct = fleet.connect_to("lb2");
    node.process.stop(Signal::SIGTERM);
    fleet.hosts[1].apilb(&["detach"]).expect_success();
    let early = lab.client.connect(fleet.vip);
    direct.await_reset();
    assert_nat(&lab, &fleet, &entry, "has no datapath on port");
    early.assert_echoes(1000);

    // Its clients' failed handshakes are not held against it.
    let _node = fleet.start(1, "");
    entry.await_backend(0, "forwarding", "direct");
    assert!(!entry.process.log().contains("must pass TCP ports"));
}
