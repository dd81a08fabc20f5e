//! `max-connections-per-client`.

use std::{net::SocketAddr, time::Duration};

use nix::sys::signal::Signal;
use testbed::{Agent, Host, Lab, Pair, Stream, Subnet, TIMEOUT, wait_until};

use crate::any_lab;

on_two_wires!(one_client_cannot_fill_the_table);

/// Asserts that the host can open exactly one more connection.
#[track_caller]
fn assert_has_room_for_one(host: &Host, to: SocketAddr) -> Stream {
    let mut last = None;
    wait_until("the client has room", || {
        last = host.inside(|| Stream::open(None, to, TIMEOUT)).ok();
        last.is_some()
    });
    host.assert_refused(to);
    last.unwrap()
}

fn one_client_cannot_fill_the_table(lab: &Lab) {
    let (backends, other) = (lab.add_backends::<2>(), lab.add_host("other", Subnet::Near, 20));
    let agent = lab.balance(&backends, "max-connections-per-client: 3");
    let mut held = lab.client.connect_many(lab.frontend(), 3);
    lab.client.assert_refused(lab.frontend());
    assert_eq!(agent.counter("refused/client_limit"), 1);
    other.connect(lab.frontend()).assert_echoes(100_000);
    held.remove(0).close();
    held.push(assert_has_room_for_one(&lab.client, lab.frontend()));
    held.remove(0).abort();
    assert_has_room_for_one(&lab.client, lab.frontend());
}

#[test]
fn the_counts_outlast_a_restart_a_resize_and_a_rollback() {
    let lab = any_lab();
    let [backend] = lab.add_backends();
    let config = |size, options| {
        format!(
            "max-connections: {size}\n{}",
            lab.config(lab.frontend(), &[backend.address], options)
        )
    };
    let limited = |size| config(size, "max-connections-per-client: 4");
    let await_refusal = || {
        wait_until("the client is refused", || {
            lab.client
                .inside(|| Stream::open(None, lab.frontend(), Duration::from_secs(1)))
                .map(Stream::close)
                .is_err()
        });
    };
    let mut agent = lab.start(&config(100, ""));
    let mut held = lab.client.connect_many(lab.frontend(), 4);
    agent.reload(&limited(100)).expect_success();
    await_refusal();

    agent.process.stop(Signal::SIGKILL);
    held.remove(0).close();
    held.push(assert_has_room_for_one(&lab.client, lab.frontend()));
    let mut agent = lab.start(&limited(1000));
    held.remove(0).close();
    held.push(assert_has_room_for_one(&lab.client, lab.frontend()));

    // The first release keeps no counts.
    agent.process.stop(Signal::SIGTERM);
    let mut released = lab.start_on(&lab.balancer.with_release(), &config(1000, ""));
    held.remove(0).close();
    released.process.stop(Signal::SIGTERM);
    let _agent = lab.start(&limited(1000));
    assert_has_room_for_one(&lab.client, lab.frontend()).assert_echoes(100_000);
}

#[test]
fn the_counts_follow_the_vip() {
    let lab = any_lab();
    let pair = Pair::new(&lab);
    let config = pair
        .config("peer-key-file: peer.key")
        .replace("nat-source:", "max-connections-per-client: 3, nat-source:");
    let agents = pair.hosts.each_ref().map(|host| lab.start_on(host, &config));
    agents.iter().for_each(Agent::await_peer);
    let [first, second, third] = pair.connect();
    agents[1].await_connections(3);
    pair.move_vip(1, &agents);
    lab.client.assert_refused(pair.vip);
    first.close();
    pair.assert_echoes(
        1,
        &agents[1],
        &[second, third, assert_has_room_for_one(&lab.client, pair.vip)],
    );
}
