//! A silent backend's clients are reset soon, whenever some host shows that our own way is sound.

use std::{net::SocketAddr, thread::sleep, time::Duration};

use testbed::{Agent, Carrier, Family, Host, Lab, Stream, Subnet, Wire};

use crate::{any_lab, lab_on};

on_two_wires!(the_gateway_is_a_witness, an_idle_client_is_a_witness);

const PINGS: &str = "icmp type echo-request drop; icmpv6 type echo-request drop;";

fn ignore_pings(host: &Host) {
    host.add_rules(&format!(
        "table inet t {{ chain c {{ type filter hook input priority 0; {PINGS} }}; }}"
    ));
}

/// Asserts that the stream is reset on a witness's word, and not after the wait for want of one.
#[track_caller]
fn assert_reset_soon(agent: &Agent, stream: &Stream) {
    stream.await_reset();
    agent.await_log("a host on the same way answered");
}

/// As on a colocated pair, whose only clients are the nodes' own.
fn the_gateway_is_a_witness(lab: &Lab) {
    lab.expect_carrier(Carrier::Deferred("the client is local"));
    let (_router, [remote]) = (lab.add_router(&[]), lab.add_backends());
    let backends = [lab.serve(&lab.balancer, lab.node(7443)), remote];
    let agent = lab.balance(&backends, "");
    let watch = lab.balancer.connect_to(lab.frontend(), "b1");
    lab.silence(&backends[1].host);
    assert_reset_soon(&agent, &watch);
}

fn an_idle_client_is_a_witness(lab: &Lab) {
    let mut backends = lab.add_backends::<2>();
    let agent = lab.balance(&backends, "");
    ignore_pings(&lab.client);
    lab.silence(&backends[1].host);
    backends[1].kill();
    agent.await_state(backends[1].address, "down");
    let watch = lab.client.connect(lab.frontend());
    watch.assert_echoes(100_000);
    lab.silence(&backends[0].host);
    assert_reset_soon(&agent, &watch);
}

#[test]
fn one_backend_is_witness_enough_for_very_many() {
    let lab = any_lab();
    let [staying, lost] = lab.add_backends();
    lost.host.add_rules("table inet t { chain c { type nat hook prerouting priority -100; tcp dport 7000-7099 redirect to :6443; }; }");
    let many = (7000..7100).map(|port| SocketAddr::new(lost.address.ip(), port));
    let addresses: Vec<_> = many.chain([staying.address]).collect();
    let agent = lab.start(&lab.config(
        lab.frontend(),
        &addresses,
        "health: {kind: http, interval: 1s, timeout: 2s}",
    ));
    agent.await_all_up();
    ignore_pings(&lab.client);
    let held = lab.client.connect_many(lab.frontend(), addresses.len());
    lab.silence(&lost.host);
    for stream in &held {
        if stream.backend == "b2" {
            assert_reset_soon(&agent, stream);
        } else {
            stream.assert_echoes(1000);
        }
    }
    agent.await_resets("silent", 100);
}

#[test]
fn far_backends_are_judged_by_their_own_round_trip() {
    let lab = lab_on(Wire::Xdp, Family::V4);
    lab.expect_carrier(Carrier::SomeXdp("a neighbour takes a round trip to resolve"));
    let backends = lab.add_backends::<2>();
    let [cable, _other] =
        backends.each_ref().map(|backend| lab.delay(&backend.host, Duration::from_millis(150)));
    let agent = lab.balance(&backends, "health: {timeout: 2s, reset-after: 2s}");
    let held = ["b1", "b2"].map(|name| lab.client.connect_to(lab.frontend(), name));
    sleep(Duration::from_secs(3));
    agent.assert_none_was_reset(&held);
    assert_eq!(agent.each_backend("unanswered_syns"), [0, 0]);

    drop(cable);
    assert_reset_soon(&agent, &held[0]);
    held[1].assert_echoes(1000);
}

#[test]
fn a_router_may_be_away_for_a_while_and_no_longer() {
    let lab = any_lab();
    let hosts = [11, 12].map(|number| lab.add_host(&format!("b{number}"), Subnet::Far, number));
    let router = lab.add_router(&[&hosts[0], &hosts[1]]);
    let serve = |index: usize, number| {
        lab.serve(&hosts[index], (Subnet::Far.address(lab.family, number), 6443).into())
    };
    let backends = [serve(0, 11), serve(1, 12)];
    let agent = lab.balance(&backends, "");
    let held = lab.client.connect_many(lab.frontend(), 2);

    // Its near side still answers, as does the client.
    let far_side = |change| lab.switch().run(&format!("ip link set {}-eth1 {change}", router.name));
    far_side("nomaster");
    sleep(Duration::from_secs(3));
    far_side("master Far");
    agent.assert_none_was_reset(&held);

    far_side("nomaster");
    testbed::wait_up_to(Duration::from_secs(40), "both are reset", || {
        agent.counter("resets/silent") == 2
    });
    held.iter().for_each(Stream::await_reset);
    agent.await_log("no host behind its router answered");
}

#[test]
fn a_link_that_only_receives_resets_nobody() {
    let lab = any_lab();
    let (_router, backends) = (lab.add_router(&[]), lab.add_backends::<2>());
    let agent = lab.balance(&backends, "");
    let held = lab.client.connect_many(lab.frontend(), 4);
    lab.switch().add_rules("table bridge t { chain c { type filter hook forward priority 0; iifname lb-eth0 drop; }; }");
    // It keeps repeating its byte, and so is heard.
    let echo = || held[0].assert_echoes(1);
    std::thread::scope(|scope| {
        scope.spawn(echo);
        sleep(Duration::from_secs(3));
        lab.switch().run("nft delete table bridge t");
    });
    agent.assert_none_was_reset(&held);
}

/// The kernel holds packets while ARP looks for their host, and then sends them all.
#[test]
fn pings_that_have_waited_for_our_link_prove_nothing() {
    let lab = any_lab();
    let (router, backends) = (lab.add_router(&[]), lab.add_backends::<2>());
    let agent = lab.balance(&backends, "");
    let held = lab.client.connect_many(lab.frontend(), 4);
    lab.balancer.sysctl("ipv4/neigh/eth0/mcast_solicit", "100");
    lab.balancer.run("ip neighbour flush to 192.0.2.254");
    lab.silence(&lab.balancer);
    for backend in &backends {
        lab.silence(&backend.host);
    }
    sleep(Duration::from_secs(2));

    // The router is found before the backends.
    lab.end_silence(&lab.balancer);
    lab.balancer.run("ip neighbour replace 192.0.2.254 lladdr 02:00:00:00:00:fe dev eth0");
    sleep(Duration::from_millis(300));
    for backend in &backends {
        lab.end_silence(&backend.host);
    }
    assert!(router.statistic("IcmpInEchos") > 3, "no pings had waited");
    agent.assert_none_was_reset(&held);
}

#[test]
fn with_no_witness_only_the_clients_that_can_go_elsewhere_are_reset() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::XdpAndTc("a client and a backend are local"));
    let [remote] = lab.add_backends();
    let backends = [lab.serve(&lab.balancer, lab.node(7443)), remote];
    let agent = lab.balance(&backends, "");
    let [own, outside] =
        [&lab.balancer, &lab.client].map(|host| host.connect_to(lab.frontend(), "b1"));
    lab.silence(&lab.balancer);
    testbed::wait_up_to(Duration::from_secs(40), "one is reset", || {
        agent.counter("resets/silent") == 1
    });
    own.await_reset();
    lab.end_silence(&lab.balancer);
    agent.await_all_up();
    outside.assert_echoes(1000);
}
