//! Who is reset when a backend is lost, and who must not be.

use std::{io::Write as _, thread::sleep, time::Duration};

use nix::sys::signal::Signal;
use testbed::{Carrier, Lab, MIB, Stream, wait_until};

use crate::{any_lab, shares};

on_every_wire!(a_silent_backends_clients_are_reset);

fn one_each(lab: &Lab, names: &[&str]) -> Vec<Stream> {
    names.iter().map(|name| lab.client.connect_to(lab.frontend(), name)).collect()
}

fn a_silent_backends_clients_are_reset(lab: &Lab) {
    let backends = lab.add_backends::<2>();
    let agent = lab.balance(&backends, "algorithm: round-robin");
    let held = one_each(lab, &["b1", "b1", "b2"]);
    held[0].assert_echoes(MIB);
    lab.silence(&backends[0].host);
    (&held[1].socket).write_all(b"never acknowledged").unwrap();
    held[0].await_reset();
    held[1].await_reset();
    agent.await_log("is silent; connections reset");
    held[2].assert_echoes(1000);
    agent.await_connections(1);

    lab.end_silence(&backends[0].host);
    agent.await_all_up();
    assert_eq!(lab.client.spread(lab.frontend(), 4), shares([("b1", 2), ("b2", 2)]));
}

#[test]
fn the_reset_passes_a_strict_firewall_at_the_client() {
    let lab = any_lab();
    let rules =
        "table inet t { chain c { type filter hook input priority 0; ct state invalid drop; }; }";
    lab.client.add_rules(rules);
    let backends = lab.add_backends::<2>();
    let _agent = lab.balance(&backends, "");
    let watch = lab.client.connect_to(lab.frontend(), "b1");
    lab.silence(&backends[0].host);
    watch.await_reset();
}

#[test]
fn a_removed_backend_is_still_watched() {
    let lab = any_lab();
    let backends = lab.add_backends::<2>();
    let agent = lab.balance(&backends, "");
    let watch = lab.client.connect_to(lab.frontend(), "b1");
    agent.reload(&lab.config(lab.frontend(), &[backends[1].address], "")).expect_success();
    watch.assert_echoes(MIB);
    lab.silence(&backends[0].host);
    watch.await_reset();
}

#[test]
fn frozen_backends_are_reset_late_and_only_if_another_is_up() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::XdpAndTc("one backend is local"));
    let [b1, b2] = lab.add_backends();
    let backends = [lab.serve(&lab.balancer, lab.frontend()), b1, b2];
    let agent = lab.balance(&backends, "");
    let held = one_each(&lab, &["lb", "b1", "b2"]);
    for backend in &backends {
        backend.process.signal(Signal::SIGSTOP);
        agent.await_state(backend.address, "hung");
    }
    sleep(Duration::from_secs(11));
    assert!(held.iter().all(|stream| stream.socket.take_error().unwrap().is_none()));

    backends[2].process.signal(Signal::SIGCONT);
    held[0].await_reset();
    held[1].await_reset();
    held[2].assert_echoes(1000);
    let sockets = format!("ss --tcp --no-header state established dst {}", held[1].seen_as);
    wait_until("the backend is told too", || backends[1].host.run(&sockets).is_empty());
}

#[test]
fn a_fault_of_our_own_resets_nobody() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::XdpAndTc("one backend is local"));
    let [b1, b2] = lab.add_backends();
    let backends = [lab.serve(&lab.balancer, lab.frontend()), b1, b2];
    let agent = lab.balance(&backends, "");
    let held = one_each(&lab, &["lb", "b1", "b2"]);
    for (fault, cure) in [("nomaster", "master Near"), ("down", "up")] {
        for milliseconds in [700, 2000] {
            lab.at_switch(&lab.balancer, fault);
            sleep(Duration::from_millis(milliseconds));
            lab.at_switch(&lab.balancer, cure);
            agent.assert_none_was_reset(&held);
        }
    }
    agent.process.signal(Signal::SIGSTOP);
    sleep(Duration::from_secs(5));
    agent.process.signal(Signal::SIGCONT);
    agent.assert_none_was_reset(&held);
}

/// Drops what the balancer's own stack sends to the backend, which leaves forwarded packets alone.
fn lose_probes(lab: &Lab, condition: &str) {
    let rules = format!(
        "table inet t {{ chain c {{ type filter hook output priority 0; ip daddr {} {condition} counter drop; }}; }}",
        lab.address(11)
    );
    lab.balancer.add_rules(&rules);
}

#[test]
fn a_lost_probe_resets_nobody() {
    let lab = any_lab();
    let backends = lab.add_backends::<2>();
    let agent = lab.balance(&backends, "");
    let held = one_each(&lab, &["b1"]);
    let probe = lab
        .balancer
        .run(&format!("ss --tcp --no-header state established dst {}", backends[0].address));
    let port = probe.split_whitespace().nth(2).unwrap().rsplit(':').next().unwrap();
    lose_probes(&lab, &format!("tcp sport {port}"));
    wait_until("a probe is lost", || !lab.balancer.run("nft list ruleset").contains("packets 0"));
    sleep(Duration::from_secs(2));
    agent.assert_none_was_reset(&held);
}

#[test]
fn a_backend_that_answers_keep_alives_is_not_silent() {
    let lab = any_lab();
    let backends = lab.add_backends::<2>();
    let agent = lab.balance(&backends, "");
    let held = one_each(&lab, &["b1"]);
    lose_probes(&lab, "");
    agent.await_state(backends[0].address, "down");
    sleep(Duration::from_secs(3));
    held[0].assert_echoes(10);

    lab.silence(&backends[0].host);
    held[0].await_reset();
}

#[test]
fn reset_after_never_means_never() {
    let lab = any_lab();
    let backends = lab.add_backends::<2>();
    let agent = lab.balance(&backends, "health: {reset-after: never}");
    let held = one_each(&lab, &["b1"]);
    lab.silence(&backends[0].host);
    agent.await_state(backends[0].address, "down");
    sleep(Duration::from_secs(2));
    lab.end_silence(&backends[0].host);
    agent.assert_none_was_reset(&held);
}
