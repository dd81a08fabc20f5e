//! What probes find, and what follows from it.

use nix::sys::signal::Signal;

use testbed::Carrier;

use crate::{any_lab, shares};

#[test]
fn https_probes_tell_unready_hung_and_down_apart() {
    let lab = any_lab();
    let mut backends = lab.add_backends::<3>();
    let agent = lab.balance(&backends, "algorithm: round-robin");
    let held = [(); 3].map(|()| lab.client.connect(lab.frontend()));

    backends[0].answer_probes_with(500);
    backends[1].process.signal(Signal::SIGSTOP);
    agent.await_state(backends[0].address, "unready");
    agent.await_state(backends[1].address, "hung");
    assert_eq!(lab.client.spread(lab.frontend(), 6), shares([("b3", 6)]));

    backends[0].answer_probes_with(200);
    backends[1].process.signal(Signal::SIGCONT);
    agent.await_all_up();
    for stream in held {
        stream.assert_echoes(1000);
    }

    backends[0].kill();
    backends[1].host.run("ip link set eth0 down");
    agent.await_state(backends[0].address, "down");
    agent.await_state(backends[1].address, "down");
    assert_eq!(lab.client.spread(lab.frontend(), 6), shares([("b3", 6)]));
    agent.await_log("192.0.2.11:6443 is down: connection refused");
}

#[test]
fn with_none_up_the_unready_serve_and_with_all_down_we_refuse() {
    let lab = any_lab();
    let mut backends = lab.add_backends::<2>();
    let agent = lab.balance(&backends, "");
    backends[0].answer_probes_with(500);
    backends[1].kill();
    agent.await_state(backends[0].address, "unready");
    agent.await_state(backends[1].address, "down");
    assert_eq!(lab.client.spread(lab.frontend(), 4), shares([("b1", 4)]));

    backends[0].kill();
    agent.await_state(backends[0].address, "down");
    lab.client.assert_refused(lab.frontend());
    assert_eq!(agent.counter("refused/no_backend"), 1);

    backends[1].restart();
    agent.await_state(backends[1].address, "up");
    assert_eq!(lab.client.spread(lab.frontend(), 4), shares([("b2", 4)]));
}

#[test]
fn tcp_probes_look_only_at_the_handshake() {
    let lab = crate::lab_on(testbed::Wire::Xdp, testbed::Family::V6);
    let mut backends = lab.add_backends::<2>();
    backends[0].answer_probes_with(500);
    let agent = lab.balance(&backends, "health: {kind: tcp}");
    backends[1].kill();
    agent.await_state(backends[1].address, "down");
    assert_eq!(lab.client.spread(lab.frontend(), 4), shares([("b1", 4)]));
}

#[test]
fn probes_may_use_another_port_path_and_plain_http() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::Nothing("there are only probes"));
    let backends = lab.add_backends::<1>();
    let mut sidecar = lab.serve(&backends[0].host, (backends[0].address.ip(), 8080).into());
    sidecar.answer_probes_with(500);
    let agent = lab.balance(&backends, "health: {kind: http, port: 8080, path: /livez}");
    sidecar.kill();
    agent.await_state(backends[0].address, "down");
}

#[test]
fn a_denial_means_alive_only_without_credentials() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::Nothing("there are only probes"));
    let backends = lab.add_backends::<1>();
    backends[0].answer_probes_with(401);
    let agent = lab.balance(&backends, "");
    agent.await_log("probes are denied");

    lab.sandbox.write("token", "secret\n");
    let config = lab.config(
        lab.frontend(),
        &[backends[0].address],
        "health: {ca: pki/ca.crt, token-file: token}",
    );
    agent.reload(&config).expect_success();
    agent.await_state(backends[0].address, "unready");
    agent.reload(&config.replace("file: token", "file: gone")).expect_error("gone: No such file");
    assert!(!agent.await_log("gone: No such file").contains("secret"));
    agent.await_log_exactly("probes are denied", 1);
}

#[test]
fn a_ca_is_enforced() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::Nothing("there are only probes"));
    let [backend] = lab.add_backends();
    let agent =
        lab.start(&lab.config(lab.frontend(), &[backend.address], "health: {ca: pki/admin.crt}"));
    agent.await_state(backend.address, "hung");
    agent.await_log("TLS failed: invalid peer certificate");
}

#[test]
fn a_closed_probe_connection_brings_the_next_probe_forward() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::Nothing("there are only probes"));
    let mut backends = lab.add_backends::<1>();
    let agent = lab.balance(&backends, "health: {interval: 1h, fall: 1, timeout: 5s}");
    backends[0].kill();
    agent.await_state(backends[0].address, "down");
}

#[test]
fn a_returning_backend_starts_slowly_and_is_then_refilled() {
    let lab = any_lab();
    let backends = lab.add_backends::<2>();
    let agent = lab.balance(&backends, "slow-start: 1h");
    backends[0].answer_probes_with(500);
    agent.await_state(backends[0].address, "unready");
    let _held = [(); 20].map(|()| lab.client.connect(lab.frontend()));
    backends[0].answer_probes_with(200);
    agent.await_all_up();
    assert_eq!(lab.client.spread(lab.frontend(), 13), shares([("b1", 3), ("b2", 10)]));

    let addresses = backends.each_ref().map(|backend| backend.address);
    agent.reload(&lab.config(lab.frontend(), &addresses, "slow-start: 3s")).expect_success();
    testbed::wait_until("it has its full weight", || {
        lab.client.spread(lab.frontend(), 20) == shares([("b1", 20)])
    });
}

#[test]
fn with_all_unready_a_frozen_backend_gets_nothing() {
    let lab = any_lab();
    let backends = lab.add_backends::<2>();
    let agent = lab.balance(&backends, "algorithm: round-robin");
    for backend in &backends {
        backend.answer_probes_with(500);
    }
    for backend in &backends {
        agent.await_state(backend.address, "unready");
    }
    backends[0].process.signal(Signal::SIGSTOP);
    agent.await_state(backends[0].address, "hung");
    assert_eq!(lab.client.spread(lab.frontend(), 4), shares([("b2", 4)]));
}

#[test]
fn a_returning_backend_that_denies_probes_is_held_back_for_a_while() {
    let lab = any_lab();
    let mut backends = lab.add_backends::<2>();
    let agent = lab.balance(&backends, "algorithm: round-robin");
    backends[0].kill();
    agent.await_state(backends[0].address, "down");
    backends[0].answer_probes_with(403);
    backends[0].restart();
    agent.await_log("is unready: it denies the probe, as an apiserver does while it starts");
    agent.await_all_up();
    assert_eq!(lab.client.spread(lab.frontend(), 4), shares([("b1", 2), ("b2", 2)]));
}

#[test]
fn a_backup_serves_only_while_no_other_is_up() {
    let lab = any_lab();
    let backends = lab.add_backends::<2>();
    let config = lab.config(lab.frontend(), &[backends[0].address], "");
    let agent = lab.start(
        &config.replace("backends: [", "backends: [{address: 192.0.2.12:6443, backup: true}, "),
    );
    agent.await_all_up();
    assert_eq!(lab.client.spread(lab.frontend(), 4), shares([("b1", 4)]));
    backends[0].answer_probes_with(500);
    agent.await_state(backends[0].address, "unready");
    let on_backup = lab.client.connect(lab.frontend());
    assert_eq!(on_backup.backend, "b2");
    backends[0].answer_probes_with(200);
    agent.await_all_up();
    assert_eq!(lab.client.spread(lab.frontend(), 4), shares([("b1", 4)]));
    on_backup.assert_echoes(1000);
}

/// Each probe takes a new port, and the kernel prefers a source that the other node does not know.
#[test]
fn a_probe_is_never_balanced_by_a_colocated_node() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::Nothing("there are only probes"));
    let second = lab.add_host("lb2", testbed::Subnet::Near, 2);
    let mut backends = [
        lab.serve(&lab.balancer, lab.frontend()),
        lab.serve(&second, (lab.address(2), 6443).into()),
    ];
    lab.balancer.sysctl("ipv4/tcp_timestamps", "0");
    lab.balancer.run("ip address add 192.0.2.77/24 dev eth0");
    lab.balancer.run("ip route add 192.0.2.2 dev eth0 src 192.0.2.77");
    let addresses = backends.each_ref().map(|backend| backend.address);
    let config =
        |own: usize| lab.config(addresses[own], &addresses, "health: {kind: tcp, interval: 10ms}");
    let (agent, _other) = (lab.start(&config(0)), lab.start_on(&second, &config(1)));
    testbed::wait_until("the probes have gone round their ports", || {
        agent.backends()[1]["probe_times"]["count"].as_u64() > Some(200)
    });
    backends[1].kill();
    agent.await_state(addresses[1], "down");
}
