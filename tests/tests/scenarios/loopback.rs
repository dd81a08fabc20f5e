//! Frontends on 127.0.0.1 and `::1`, for the host's own processes.

use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use testbed::{Agent, Backend, Carrier, Lab, MIB, Stream, Subnet, wait_until};

use crate::{any_lab, local_clients, shares};

on_two_wires!(
    the_host_is_balanced_with_little_attached,
    its_clients_are_retried_reset_and_drained,
    prefer_local_holds_while_the_local_backend_serves,
    a_narrow_link_further_along,
);

const PORT: u16 = 7445;
const NO_XDP: Carrier = Carrier::Tc("a node with only loopback frontends has no XDP");

fn start(lab: &Lab, backends: &[Backend], options: &str) -> Agent {
    lab.expect_carrier(NO_XDP);
    let addresses: Vec<_> = backends.iter().map(|backend| backend.address).collect();
    let agent = lab.start(&lab.config(lab.loopback(PORT), &addresses, options));
    agent.await_all_up();
    agent
}

fn the_host_is_balanced_with_little_attached(lab: &Lab) {
    let (host, frontend, backends) = (&lab.balancer, lab.loopback(PORT), lab.add_backends::<2>());
    let pod = lab.add_pod(2, true);
    lab.add_second_interface();
    host.sysctl("ipv4/conf/all/rp_filter", "1");
    // The kubelet's own rule for 127.0.0.0/8, and kube-proxy's for invalid packets.
    host.add_rules(
        "table inet kubelet { chain input { type filter hook input priority 0
            ip daddr 127.0.0.0/8 ip saddr != 127.0.0.0/8 ct state != established,related counter drop
            meta l4proto tcp ct state invalid counter drop
        }; }",
    );
    let sysctls = || host.run("sysctl --all --pattern ^net.ipv[46].(conf|ip_)");
    let before = sysctls();
    let mut agent = start(lab, &backends, "");

    let status = agent.status();
    let attached = ["local_interfaces", "transit_interfaces"].map(|list| &status[list]);
    assert_eq!(attached, [&json!(["lo"]), &json!([])]);
    assert_eq!(status["interfaces"].as_array().unwrap().len(), 1);
    assert!(!host.run("ip link show").contains("xdp"));
    assert_eq!(status["warnings"], json!([]));
    host.apilb(&["ready"]).expect_success();

    assert_eq!(host.spread(frontend, 6), shares([("b1", 3), ("b2", 3)]));
    agent.await_connections(0);
    let stream = host.connect(frontend);
    assert_eq!(stream.socket.peer_addr().unwrap(), frontend);
    assert_eq!(stream.seen_as.ip(), lab.node(0).ip());
    let slow = agent.counter("packets/looped");
    for _ in 0..200 {
        stream.assert_echoes(100);
    }
    let [fast, looped] = agent.packets(["fast_path", "looped"]);
    assert!(fast > 300 && looped - slow < 100, "{fast} fast, {} looped", looped - slow);
    let listed = host.apilb(&["connections", "--json"]).expect_success();
    let listed: Value = serde_json::from_str(&listed).unwrap();
    assert_eq!(listed[0]["frontend"], frontend.to_string());

    pod.assert_refused(frontend);
    let _own = lab.serve(&pod, frontend);
    assert_eq!(pod.connect(frontend).backend, "pod2");

    agent.process.stop(Signal::SIGKILL);
    stream.assert_echoes(4 * MIB);
    host.connect(frontend).assert_echoes(MIB);
    assert_eq!(sysctls(), before);
    assert_eq!(host.run("nft list ruleset").matches("packets 0 ").count(), 2);
}

fn its_clients_are_retried_reset_and_drained(lab: &Lab) {
    let (host, frontend, mut backends) =
        (&lab.balancer, lab.loopback(PORT), lab.add_backends::<4>());
    let agent = start(lab, &backends, "algorithm: round-robin");
    let [silenced, drained, kept] = ["b1", "b2", "b4"].map(|name| host.connect_to(frontend, name));
    lab.silence(&backends[0].host);
    silenced.await_reset();
    agent.await_resets("silent", 1);
    let drain = ["drain", &backends[1].address.to_string(), "--timeout", "10ms", "--wait"];
    host.apilb(&drain).expect_success();
    drained.await_reset();

    let left = [backends[2].address, backends[3].address];
    agent.reload(&lab.config(frontend, &left, "health: {kind: none}")).expect_success();
    backends[2].kill();
    wait_until("a SYN is retried", || {
        assert_eq!(host.connect(frontend).backend, "b4");
        agent.counter("packets/retried") > 0
    });
    kept.assert_echoes(MIB);
}

fn prefer_local_holds_while_the_local_backend_serves(lab: &Lab) {
    lab.expect_carrier(Carrier::Deferred("most clients are local"));
    let ([remote], mut local) = (lab.add_backends(), lab.serve(&lab.balancer, lab.node(6443)));
    let (loopback, open) = (lab.loopback(PORT), lab.node(443));
    let agent = lab.start(&lab.config_of(&format!(
        "{{name: api, frontends: ['{loopback}', '{open}'], backends: ['{}', '{}'], prefer-local: true}}",
        local.address, remote.address
    )));
    agent.await_all_up();
    assert_eq!(lab.balancer.spread(loopback, 4), shares([("lb", 4)]));
    lab.balancer.connect(loopback).assert_echoes(MIB);
    for client in local_clients::clients(lab, &agent) {
        assert_eq!(client.spread(open, 4), shares([("lb", 4)]));
    }
    agent.await_connections(0);
    assert_eq!(lab.client.spread(open, 4), shares([("lb", 2), ("b1", 2)]));

    local.answer_probes_with(500);
    agent.await_state(local.address, "unready");
    assert_eq!(lab.balancer.spread(loopback, 4), shares([("b1", 4)]));
    local.answer_probes_with(200);
    agent.await_all_up();
    agent.process.signal(Signal::SIGSTOP);
    local.kill();
    assert_eq!(lab.balancer.spread(loopback, 4), shares([("b1", 4)]));
}

/// The host takes the loopback interface's MTU for the path's.
fn a_narrow_link_further_along(lab: &Lab) {
    let far = lab.add_host("far", Subnet::Far, 11);
    let router = lab.add_router(&[&far]);
    router.run("ip link set eth1 mtu 1300");
    // Its own route keeps its replies small, while its MSS says that it takes more.
    let near = Subnet::Near.prefix(lab.family, 0);
    let gateway = Subnet::Far.address(lab.family, 254);
    far.run(&format!("ip route replace {near} via {gateway} mtu 1300 advmss 1440"));
    let backends = [lab.serve(&far, (Subnet::Far.address(lab.family, 11), 6443).into())];
    let agent = start(lab, &backends, "");
    lab.balancer.connect(lab.loopback(PORT)).assert_echoes(MIB);
    assert!(agent.counter("packets/icmp") > 0);
}

/// A neighbour or a pod can route 127.0.0.1 to the node, as in CVE-2020-8558.
#[test]
fn nobody_else_reaches_it_by_sending_to_that_address() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::Nothing("nobody is served"));
    let ([backend], frontend) = (lab.add_backends(), lab.loopback(PORT));
    let agent = lab.start(&lab.config_of(&format!(
        "{{name: api, frontends: ['{frontend}', ':{PORT}'], backends: ['{}']}}",
        backend.address
    )));
    let [_, pod, _] = local_clients::clients(&lab, &agent);
    let gateways = [lab.node(0).ip(), Subnet::Routed.address(lab.family, 1)];
    for (other, gateway) in [&lab.client, &pod].into_iter().zip(gateways) {
        other.run("ip address delete 127.0.0.1/8 dev lo");
        other.sysctl("ipv4/conf/all/route_localnet", "1");
        other.run(&format!("ip route add 127.0.0.1 via {gateway}"));
        let arrived = lab.balancer.statistic("IpInReceives");
        let attempt = other.inside(|| Stream::open(None, frontend, Duration::from_millis(300)));
        assert_eq!(attempt.unwrap_err().kind(), std::io::ErrorKind::TimedOut);
        assert!(lab.balancer.statistic("IpInReceives") > arrived);
    }
    assert_eq!(agent.counter("packets/policy_asked"), 0);
}

#[test]
fn a_local_backends_port_is_refused_and_another_servers_is_taken_over() {
    let lab = any_lab();
    lab.expect_carrier(NO_XDP);
    let ([remote], local) = (lab.add_backends(), lab.serve(&lab.balancer, lab.node(6443)));
    let (host, frontend) = (&lab.balancer, lab.loopback(6443));
    let both = lab.config(frontend, &[remote.address, local.address], "");
    let file = lab.sandbox.write("both.yaml", &both);
    host.apilb(&["run", "--config", &file]).expect_error("must reach only itself");
    assert!(host.apilb(&["doctor", "--config", &file]).stdout.contains("must reach only itself"));

    // To apilb the local server is now a proxy that it replaces.
    let proxied = host.connect(frontend);
    let agent = lab.start(&lab.config(frontend, &[remote.address], ""));
    assert_eq!((&*proxied.backend, &*host.connect(frontend).backend), ("lb", "b1"));
    proxied.assert_echoes(MIB);
    let report = host.apilb(&["doctor"]).stdout;
    assert!(report.contains("takes its new connections from a local server"), "{report}");

    agent.reload(&both).expect_error("another port, such as 7445");
    assert_eq!(host.connect(frontend).backend, "b1");
}

#[test]
fn a_backend_that_turns_out_to_be_local_gets_its_port_back() {
    let lab = any_lab();
    lab.expect_carrier(NO_XDP);
    let ([remote], _local) = (lab.add_backends(), lab.serve(&lab.balancer, lab.node(6443)));
    let (frontend, later) = (lab.loopback(6443), (lab.address(100), 6443).into());
    let agent = lab.start(&lab.config(frontend, &[remote.address, later], ""));
    assert_eq!(lab.balancer.connect(frontend).backend, "b1");
    lab.add_vip();
    wait_until("the agent warns", || agent.warns_of("so it is left out"));
    assert_eq!(lab.balancer.connect(frontend).backend, "lb");
    lab.balancer.apilb(&["ready"]).expect_error("has no frontend on this host");
}

/// Only the last NAT ports are open, from which the probes come.
#[test]
fn a_firewall_that_stops_its_clients_and_not_the_probes_is_reported() {
    let lab = any_lab();
    let backends = lab.add_backends::<1>();
    let agent = start(&lab, &backends, "");
    backends[0].host.add_rules(
        "table inet wall { chain input { type filter hook input priority 0; tcp sport < 29936 drop; }; }",
    );
    wait_until("the agent has noticed", || {
        let timeout = Duration::from_millis(600);
        assert!(lab.balancer.inside(|| Stream::open(None, lab.loopback(PORT), timeout)).is_err());
        agent.backends()[0]["client_path"] == "blocked"
    });
    lab.balancer.apilb(&["ready"]).expect_error("clients get through to no backend");

    backends[0].host.run("nft delete table inet wall");
    lab.balancer.connect(lab.loopback(PORT));
    agent.await_backend(0, "client_path", "open");
}
