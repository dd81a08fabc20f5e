//! A backend that is slow keeps its clients, who would only overload the next.

use std::{thread::sleep, time::Duration};

use nix::sys::signal::Signal;
use testbed::Lab;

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
