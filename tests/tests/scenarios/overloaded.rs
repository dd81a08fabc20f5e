//! A backend that is slow keeps its clients, who would only overload the next.

use std::{thread::sleep, time::Duration};

use nix::sys::signal::Signal;
use testbed::{Lab, Pair, wait_until};

use crate::any_lab;

on_two_wires!(a_full_accept_queue_is_no_silence);

fn a_full_accept_queue_is_no_silence(lab: &Lab) {
    let backends = lab.add_backends::<2>();
    let agent = lab.balance(&backends, "");
    let held = lab.client.connect_many(lab.frontend(), 10);
    let storm = backends[0].pause_in_a_storm(&lab.client);
    agent.await_backend(0, "in_pool", false);
    sleep(Duration::from_secs(2));
    drop(storm);
    backends[0].process.signal(Signal::SIGCONT);
    agent.assert_none_was_reset(&held);
}

#[test]
fn one_that_stays_frozen_in_a_storm_is_hung() {
    let lab = any_lab();
    let backends = lab.add_backends::<2>();
    let agent = lab.balance(&backends, "");
    let held = ["b1", "b2"].map(|name| lab.client.connect_to(lab.frontend(), name));
    held[1].assert_echoes(100_000);
    let _storm = backends[0].pause_in_a_storm(&lab.client);
    testbed::wait_up_to(Duration::from_secs(40), "it is hung", || {
        agent.counter("resets/hung") == 1
    });
    held[0].await_reset();
    agent.await_log("answered no probe and sent no payload");
}

#[test]
fn a_late_answer_or_any_payload_is_a_sign_of_life() {
    let lab = any_lab();
    let backends = lab.add_backends::<3>();
    let agent = lab.balance(&backends, "");
    let held = ["b1", "b2"].map(|name| lab.client.connect_to(lab.frontend(), name));
    backends[0].answer_probes_late(500, Duration::from_secs(6));
    backends[1].answer_probes_late(200, Duration::from_mins(1));
    for _ in 0..14 {
        held[1].assert_echoes(10);
        sleep(Duration::from_secs(1));
    }
    for backend in &backends {
        backend.answer_probes_with(200);
    }
    agent.assert_none_was_reset(&held);
    let times = &agent.backends()[0]["probe_times"];
    assert!(times["buckets"][9].as_u64() > times["buckets"][8].as_u64(), "{times}");
}

#[test]
fn a_replica_behind_a_stateful_firewall_is_asked_with_its_real_numbers() {
    let lab = any_lab();
    let pair = Pair::new(&lab);
    let apart = &pair.backends[2];
    apart.host.add_rules(
        "table inet fw { chain in { type filter hook input priority 0; ct state invalid drop; }; }",
    );
    let agents = pair.start_both();
    let held = [(); 4].map(|()| lab.client.connect_to(pair.vip, "b1"));
    wait_until("the standby has them", || agents[1].each_backend("connections")[2] == 4);
    pair.move_vip(1, &agents);

    let storm = apart.pause_in_a_storm(&lab.client);
    agents[1].await_backend(2, "in_pool", false);
    sleep(Duration::from_secs(2));
    drop(storm);
    apart.process.signal(Signal::SIGCONT);
    assert_eq!(agents[1].counter("resets/silent"), 0);
    pair.assert_echoes(1, &agents[1], &held);
}
