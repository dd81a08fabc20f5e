//! `guard`: the host's and its pods' straight connections to a backend.

use std::{io::ErrorKind, net::SocketAddr, time::Duration};

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};
use testbed::{Agent, Backend, Carrier, Host, Lab, MIB, Stream, Subnet, TIMEOUT, wait_until};

use crate::any_lab;

on_two_wires!(
    a_lost_backends_clients_are_reset_and_no_others,
    connections_that_are_older_are_picked_up,
    a_pod_with_no_masquerade_is_guarded_too,
    beside_balanced_connections_on_the_same_ports,
);

const UNTOUCHED: Carrier = Carrier::Nothing("no connection is balanced");

fn config(lab: &Lab, backends: &[Backend]) -> String {
    let addresses: Vec<_> = backends.iter().map(|backend| backend.address.to_string()).collect();
    lab.config_of(&format!("{{name: api, guard: true, backends: {addresses:?}}}"))
}

fn start(lab: &Lab, config: &str) -> Agent {
    lab.expect_carrier(UNTOUCHED);
    let agent = lab.start(config);
    agent.await_all_up();
    agent
}

/// The host and both kinds of pod, and the cluster address that kube-proxy turns into `backend`.
fn node(lab: &Lab, backend: SocketAddr, ports: &str) -> ([Host; 3], SocketAddr) {
    let clients = [lab.balancer.clone(), lab.add_pod(2, false), lab.add_pod(3, true)];
    (clients, lab.add_kube_proxy(backend, ports))
}

fn await_guarded(agent: &Agent, counts: &[u64]) {
    wait_until(&format!("{counts:?} are guarded"), || agent.each_backend("guarded") == counts);
}

fn a_lost_backends_clients_are_reset_and_no_others(lab: &Lab) {
    let backends = lab.add_backends::<2>();
    let [lost, other] = backends.each_ref().map(|backend| backend.address);
    let (clients, service) = node(lab, lost, "30000-65535");
    lab.balancer.sysctl("ipv4/conf/all/rp_filter", "1");
    let agent = start(lab, &config(lab, &backends));
    assert_eq!(agent.status()["local_interfaces"], json!([]));
    lab.balancer.apilb(&["ready"]).expect_success();

    let open = |to| clients.each_ref().map(|client| client.connect(to));
    let ([by_service, straight], kept) = ([service, lost].map(open), open(other));
    assert_eq!(straight[0].seen_as, straight[0].socket.local_addr().unwrap());
    for stream in &by_service {
        stream.assert_echoes(MIB);
    }
    await_guarded(&agent, &[6, 3]);
    assert_eq!(agent.each_backend("connections"), [0, 0]);
    assert!(agent.counter("packets/fast_path") > 0);
    let listed =
        lab.balancer.apilb(&["connections", "--json", "--service", "api"]).expect_success();
    let listed: Vec<Value> = serde_json::from_str(&listed).unwrap();
    assert_eq!(listed.iter().filter(|row| row["guarded"] == true).count(), 9);

    let drain = ["drain", &other.to_string(), "--timeout", "10ms", "--wait"];
    lab.balancer.apilb(&drain).expect_success();
    lab.silence(&backends[0].host);
    by_service.iter().chain(&straight).for_each(Stream::await_reset);
    agent.await_resets("silent", 6);
    // kube-proxy still sends them there.
    for client in &clients {
        client.assert_refused(service);
    }

    lab.end_silence(&backends[0].host);
    agent.await_state(lost, "up");
    open(service).iter().chain(&kept).for_each(|stream| stream.assert_echoes(1000));
    assert_eq!(agent.counter("resets/drained"), 0);
    kept.into_iter().for_each(Stream::close);
    await_guarded(&agent, &[0, 0]);
}

fn connections_that_are_older_are_picked_up(lab: &Lab) {
    let backends = lab.add_backends::<2>();
    let (clients, service) = node(lab, backends[0].address, "1024-65535");
    let heard = clients.each_ref().map(|client| client.connect(service));
    let mut agent = start(lab, &config(lab, &backends));
    for stream in &heard {
        stream.assert_echoes(10);
    }
    await_guarded(&agent, &[3, 0]);
    agent.process.stop(Signal::SIGKILL);
    let _agent = start(lab, &config(lab, &backends));

    lab.silence(&backends[0].host);
    heard.iter().for_each(Stream::await_reset);
}

fn a_pod_with_no_masquerade_is_guarded_too(lab: &Lab) {
    let (backends, pod) = (lab.add_backends::<2>(), lab.add_pod(2, false));
    let pods = Subnet::Routed.prefix(lab.family, 0);
    backends[0].host.run(&format!("ip route add {pods} via {}", lab.address(1)));
    let agent = start(lab, &config(lab, &backends));
    let stream = pod.connect(backends[0].address);
    assert_eq!(stream.seen_as, stream.socket.local_addr().unwrap());
    await_guarded(&agent, &[1, 0]);
    lab.silence(&backends[0].host);
    stream.await_reset();
    pod.assert_refused(backends[0].address);
}

#[test]
fn turning_it_on_covers_connections_that_have_a_port_reservation() {
    let lab = any_lab();
    let backends = lab.add_backends::<2>();
    let ([_, pod, _], service) = node(&lab, backends[0].address, "2000-3000");
    let addresses = backends.each_ref().map(|backend| backend.address);
    let agent = start(&lab, &lab.config(lab.loopback(7445), &addresses, ""));
    lab.expect_carrier(Carrier::Tc("a node with only loopback frontends has no XDP"));
    let stream = pod.connect(service);
    agent.reload(&lab.config(lab.loopback(7445), &addresses, "guard: true")).expect_success();
    stream.assert_echoes(10);
    await_guarded(&agent, &[1, 0]);
    lab.silence(&backends[0].host);
    stream.await_reset();
    await_guarded(&agent, &[0, 0]);
}

#[test]
fn every_connect_of_a_crowd_to_a_lost_backend_is_refused() {
    let lab = any_lab();
    let backends = lab.add_backends::<2>();
    let _agent = start(&lab, &config(&lab, &backends));
    let lost = backends[0].address;
    lab.balancer
        .run(&format!("ip neighbour replace {} lladdr 02:00:00:00:00:0b dev eth0", lost.ip()));
    lab.silence(&backends[0].host);
    let connect = |_| {
        let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None).unwrap();
        socket.connect(&lost.into()).unwrap_err();
        socket
    };
    let mut crowd: Vec<_> = lab.balancer.inside(|| (0..300).map(connect).collect());
    wait_until("all are refused", || {
        crowd.retain(|it| {
            it.take_error().unwrap().is_none_or(|it| it.kind() != ErrorKind::ConnectionRefused)
        });
        crowd.is_empty()
    });
}

/// A firewall drops only the probes, so the backend looks lost.
#[test]
fn a_backend_that_clients_reach_is_never_kept_from_them() {
    let lab = any_lab();
    let backends = lab.add_backends::<2>();
    let older = lab.balancer.connect(backends[0].address);
    let agent = start(&lab, &config(&lab, &backends));
    backends[0].host.add_rules(
        "table inet wall { chain input { type filter hook input priority 0; tcp sport 29936-29999 drop; }; }",
    );
    agent.await_state(backends[0].address, "down");
    // As long as a verdict takes.
    std::thread::sleep(Duration::from_secs(2));
    let newer = lab.balancer.connect(backends[0].address);
    for _ in 0..5 {
        older.assert_echoes(10);
        newer.assert_echoes(10);
        std::thread::sleep(Duration::from_millis(300));
    }
    assert_eq!(agent.counter("resets/silent"), 0);
}

/// A masquerade picks ports that balanced connections have, so that some guarded ones get another.
fn beside_balanced_connections_on_the_same_ports(lab: &Lab) {
    let backends = lab.add_backends::<2>();
    let ([_, pod, _], service) = node(lab, backends[0].address, "2000-2063");
    let options = "guard: true, health: {kind: tcp}";
    let config = lab.config(lab.frontend(), &backends.each_ref().map(|it| it.address), options);
    let agent = start(lab, &format!("nat-ports: 2000-2063\n{config}"));
    lab.expect_carrier(Carrier::XdpAndTc("tc tracks the pod's connections"));
    let mut streams = lab.client.connect_many(lab.frontend(), 48);
    streams.retain(|stream| stream.backend == "b1");
    streams.extend(pod.connect_many(service, 24));
    for stream in &streams {
        stream.assert_echoes(1000);
    }
    await_guarded(&agent, &[24, 0]);
    assert_eq!(agent.each_backend("connections")[0], 24);
    lab.silence(&backends[0].host);
    streams.iter().for_each(Stream::await_reset);
}

#[test]
fn a_full_table_refuses_none_and_leaves_room_for_balanced_connections() {
    let lab = any_lab();
    let (host, [backend]) = (&lab.balancer, lab.add_backends());
    let config = lab.config(lab.loopback(7445), &[backend.address], "guard: true");
    let agent = start(&lab, &format!("max-connections: 8\n{config}"));
    lab.expect_carrier(Carrier::Tc("a node with only loopback frontends has no XDP"));
    let service = lab.add_kube_proxy(backend.address, "2000-29000");
    let mut streams = host.connect_many(service, 12);
    await_guarded(&agent, &[6]);
    assert!(agent.warns_of("are not guarded") && agent.counter("packets/unguarded") > 0);
    streams.extend(host.connect_many(lab.loopback(7445), 2));
    host.assert_refused(lab.loopback(7445));
    streams.push(host.connect(backend.address));
    for stream in &streams {
        stream.assert_echoes(1000);
    }
    assert_eq!(host.statistic("TcpExtTCPSynRetrans"), 0);
}

#[test]
fn our_own_lost_link_resets_nobody_and_a_rebooted_backend_resets_its_own() {
    let lab = any_lab();
    let backends = lab.add_backends::<2>();
    let ([_, pod, _], service) = node(&lab, backends[0].address, "1024-65535");
    let agent = start(&lab, &config(&lab, &backends));
    let streams = [pod.connect(service), pod.connect(backends[1].address)];
    lab.silence(&lab.balancer);
    for backend in &backends {
        agent.await_state(backend.address, "down");
    }
    let waited = pod.inside(|| Stream::open(None, service, TIMEOUT / 5));
    assert_ne!(waited.unwrap_err().kind(), ErrorKind::ConnectionRefused);
    lab.end_silence(&lab.balancer);
    agent.assert_none_was_reset(&streams);

    backends[0].forget("");
    streams[0].await_reset();
    agent.await_resets("gone", 1);
    streams[1].assert_echoes(1000);
}

#[test]
fn a_frozen_backends_clients_are_reset() {
    let lab = any_lab();
    let backends = lab.add_backends::<2>();
    let ([_, pod, _], service) = node(&lab, backends[0].address, "1024-65535");
    let agent = start(&lab, &config(&lab, &backends));
    let stream = pod.connect(service);
    backends[0].process.signal(Signal::SIGSTOP);
    testbed::wait_up_to(2 * TIMEOUT, "the client is reset", || stream.is_reset());
    agent.await_resets("hung", 1);
}

/// The node forwards one direction of a pod's connection, and both of another host's.
#[test]
fn what_it_cannot_follow_or_does_not_own_passes_as_it_is() {
    let lab = any_lab();
    let backends = lab.add_backends::<1>();
    let (backend, pod) = (&backends[0], lab.add_pod(2, false));
    let agent = start(&lab, &config(&lab, &backends));
    let pods = Subnet::Routed.prefix(lab.family, 0);
    backend.host.run(&format!("ip route add {pods} via {}", lab.address(10)));
    lab.client.forward();
    lab.client.run(&format!("ip link add detour up type veth peer detour netns {}", pod.namespace));
    pod.run("ip link set detour up");
    lab.client.run(&format!("ip route add {pods} dev detour"));
    pod.connect(backend.address).assert_echoes(MIB);
    assert!(agent.counter("packets/unguarded") > 0);

    let other = lab.add_host("other", Subnet::Near, 20);
    lab.balancer.sysctl("ipv4/conf/all/send_redirects", "0");
    lab.balancer.sysctl("ipv4/conf/eth0/send_redirects", "0");
    for (from, to) in [(&other, backend.address.ip()), (&backend.host, lab.address(20))] {
        from.run(&format!("ip route add {to} via {}", lab.address(1)));
    }
    let routed = other.connect(backend.address);
    routed.assert_echoes(MIB);
    assert_eq!(agent.each_backend("guarded"), [0]);
    assert!(agent.status()["dropped"].as_object().unwrap().values().all(|count| *count == 0));
}

#[test]
fn a_stop_can_take_the_datapath_with_it() {
    let lab = any_lab();
    lab.expect_carrier(UNTOUCHED);
    let backends = lab.add_backends::<1>();
    let file = lab.sandbox.write("apilb.yaml", &config(&lab, &backends));
    let start = || Agent::start(&lab.balancer, &["--config", &file, "--detach-on-stop"]);
    start().process.stop(Signal::SIGKILL);
    let mut agent = start();
    agent.await_log("the adopted datapath");
    let stream = lab.balancer.connect(backends[0].address);
    agent.process.stop(Signal::SIGTERM);
    assert!(!lab.sandbox.path("bpf/lb").exists());
    stream.assert_echoes(MIB);
}
