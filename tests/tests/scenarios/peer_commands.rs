//! `--peers`: one command for every node.

use nix::sys::signal::Signal;
use serde_json::Value;
use testbed::{Carrier, Pair, Stream};

use crate::any_lab;

#[test]
fn a_standby_drains_and_shows_every_node() {
    let lab = any_lab();
    let pair = Pair::new(&lab);
    let (agents, backend) = (pair.start_both(), pair.backends[2].address.to_string());
    let held = pair.connect();
    pair.assert_echoes(0, &agents[0], &held);
    let standby = |arguments: &[&str]| pair.hosts[1].apilb(arguments).expect_success();

    pair.hosts[1].apilb(&["rebalance"]).expect_error("another node holds its VIP");
    let alone = pair.hosts[1].apilb(&["drain", &backend, "--timeout", "1h"]);
    assert!(alone.stderr.contains("add --peers"), "{}", alone.stderr);
    assert!(standby(&["drain", &backend]).contains("an earlier --timeout"));

    let output = standby(&["drain", &backend, "--peers", "--timeout", "0s", "--wait"]);
    assert!(output.contains("192.0.2.1: ") && output.ends_with("0 connections left\n"), "{output}");
    held.iter().filter(|stream| stream.backend == "b1").for_each(Stream::await_reset);
    let table = standby(&["status", "--peers"]);
    let rows: Vec<_> =
        table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for row in [
        "NODE this node 192.0.2.1",
        "frontend 192.0.2.100:6443 standby holds the address",
        "api 192.0.2.11:6443 up, draining (0) up, draining (0)",
    ] {
        assert!(rows.iter().any(|found| found == row), "{row} in {table}");
    }

    standby(&["undrain", &backend, "--peers"]);
    let all: Value = serde_json::from_str(&standby(&["status", "--peers", "--json"])).unwrap();
    assert_eq!(all["nodes"][1]["peer"], "192.0.2.1");
    for node in [0, 1] {
        assert_eq!(all["nodes"][node]["status"]["services"][0]["backends"][2]["draining"], false);
    }
}

#[test]
fn a_peer_that_cannot_do_it_is_named() {
    let lab = any_lab();
    let pair = Pair::new(&lab);
    lab.expect_carrier(Carrier::Nothing("nobody connects"));
    let (agent, backend) = (pair.start(0), pair.backends[2].address.to_string());
    let drain = || lab.balancer.apilb(&["drain", &backend, "--peers"]);
    drain().expect_error("peer 192.0.2.2: ");
    assert_eq!(agent.backends()[2]["draining"], true);

    let mut older =
        lab.start_on(&pair.hosts[1].with_release(), &pair.config("peer-key-file: peer.key"));
    drain().expect_error("peer 192.0.2.2: it runs an older apilb, which is unable");
    let shown = lab.balancer.apilb(&["status", "--peers"]);
    assert!(
        shown.code == Some(1) && shown.stdout.contains("192.0.2.2: it runs an older apilb"),
        "{}",
        shown.stdout
    );
    older.process.stop(Signal::SIGTERM);

    lab.sandbox.write("other.key", "another key than its peer has");
    let stranger = lab.start_on(&pair.hosts[1], &pair.config("peer-key-file: other.key"));
    drain().expect_error("another key");
    assert_eq!(stranger.backends()[2]["draining"], false);

    lab.sandbox.write("lb.yaml", &pair.config(""));
    lab.balancer.apilb(&["reload"]).expect_success();
    lab.balancer.apilb(&["undrain", &backend, "--peers"]).expect_error("no key");
    assert_eq!(agent.backends()[2]["draining"], true);
}
