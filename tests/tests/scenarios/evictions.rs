//! The resets that an operator asks for: `drain --timeout`, `evict-after` and `rebalance`.

use std::{fs, thread::sleep, time::Duration};

use nix::sys::signal::Signal;
use testbed::{Lab, Stream, wait_until};

use crate::{any_lab, shares};

fn stored_version(lab: &Lab) -> serde_json::Value {
    let file = fs::read(lab.sandbox.path("lb-state/applied.json")).unwrap();
    serde_json::from_slice::<serde_json::Value>(&file).unwrap()["version"].clone()
}

#[test]
fn a_drains_timeout_outlasts_the_agent_and_resets_what_is_left_in_steps() {
    let lab = any_lab();
    let backends = lab.add_backends::<2>();
    let mut agent = lab.balance(&backends, "");
    let (drained, kept): (Vec<_>, Vec<_>) = lab
        .client
        .connect_many(lab.frontend(), 80)
        .into_iter()
        .partition(|stream| stream.backend == "b1");
    let command = |arguments: &[&str]| {
        lab.balancer.apilb(&[&arguments[..1], &["192.0.2.11:6443"], &arguments[1..]].concat())
    };
    assert_eq!(command(&["drain", "--timeout", "30"]).code, Some(2));
    command(&["drain", "--timeout", "1h"]).expect_success();
    assert_eq!(stored_version(&lab), 2);
    command(&["undrain"]).expect_success();
    assert_eq!(stored_version(&lab), 1);
    agent.assert_none_was_reset(&drained);

    command(&["drain", "--timeout", "3s"]).expect_success();
    agent.process.stop(Signal::SIGKILL);
    let agent = lab.balance(&backends, "");
    assert!(command(&["drain", "--wait"]).expect_success().ends_with("0 connections left\n"));
    drained.iter().for_each(Stream::await_reset);
    for stream in &kept {
        stream.assert_echoes(1000);
    }
    agent.await_log("is drained; connections reset: 12; the drain's timeout ended at");
    wait_until("the backend is told too", || {
        backends[0].host.run("ss -Htn state established dport lt :29936").is_empty()
    });
    wait_until("the first release can read the file", || stored_version(&lab) == 1);
}

#[test]
fn a_backend_that_stays_unready_is_evicted_only_while_another_is_up() {
    let lab = any_lab();
    let backends = lab.add_backends::<2>();
    let agent = lab.balance(&backends, "health: {evict-after: 2s}");
    let held = ["b1", "b2"].map(|name| lab.client.connect_to(lab.frontend(), name));
    for backend in &backends {
        backend.answer_probes_with(500);
    }
    for backend in &backends {
        agent.await_state(backend.address, "unready");
    }
    sleep(Duration::from_secs(3));
    for stream in &held {
        stream.assert_echoes(10_000);
    }

    // An apiserver that has restarted without etcd denies every probe, and so counts as up.
    backends[1].answer_probes_with(403);
    agent.await_state(backends[1].address, "up");
    sleep(Duration::from_secs(3));
    held[0].assert_echoes(10_000);

    backends[1].answer_probes_with(200);
    held[0].await_reset();
    agent.await_resets("evicted", 1);
    agent.await_log("/readyz answers 500");
    held[1].assert_echoes(1000);
}

#[test]
fn rebalance_resets_the_fewest_that_even_the_backends_out() {
    let lab = any_lab();
    let backends = lab.add_backends::<3>();
    let agent = lab.balance(&backends, "slow-start: never");
    let set = |status, state| {
        backends[1..].iter().for_each(|backend| backend.answer_probes_with(status));
        backends[1..].iter().for_each(|backend| agent.await_state(backend.address, state));
    };
    let rebalance = |arguments: &[&str]| lab.balancer.apilb(&[&["rebalance"], arguments].concat());
    set(500, "unready");
    let held = lab.client.connect_many(lab.frontend(), 30);
    assert!(rebalance(&[]).expect_success().contains("nothing to even out"));
    set(200, "up");
    rebalance(&["--service", "other"]).expect_error("there is no service `other`");
    assert!(rebalance(&["--dry-run"]).expect_success().contains("192.0.2.11:6443: 20 of 30"));
    agent.assert_none_was_reset(&held);

    assert!(rebalance(&["--over", "1s"]).expect_success().ends_with("reset 20 connections\n"));
    let mut broken = 0;
    wait_until("20 clients have noticed", || {
        broken += held.iter().filter(|stream| stream.is_reset()).count();
        broken == 20
    });
    agent.await_log_exactly("connections reset: 4;", 5);
    assert_eq!(lab.client.spread(lab.frontend(), 20), shares([("b2", 10), ("b3", 10)]));

    agent
        .reload(&lab.config(lab.frontend(), &[backends[0].address], "sticky: true"))
        .expect_success();
    rebalance(&["--service", "api"]).expect_error("sticky");
}
