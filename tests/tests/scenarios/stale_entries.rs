//! Entries and clients that would outlive their connection.

use std::{io::Write as _, time::Duration};

use nix::sys::signal::Signal;
use socket2::{Domain, Socket, Type};
use testbed::{Carrier, Lab, MIB, Pair, Stream, Subnet, wait_until, wait_up_to};

use crate::{any_lab, pins};

on_two_wires!(
    a_local_backend_that_is_bound_to_a_device_is_not_taken_for_gone,
    a_vanished_client_ends_with_the_backends_socket,
    the_old_holders_own_clients_are_reset
);

/// Two scans of the table, and the time that a connection must have been quiet.
const SURVEY_TIMEOUT: Duration = Duration::from_secs(40);

fn a_vanished_client_ends_with_the_backends_socket(lab: &Lab) {
    lab.expect_carrier(Carrier::XdpAndTc("one backend is local"));
    let [remote] = lab.add_backends();
    let backends = [lab.serve(&lab.balancer, lab.frontend()), remote];
    let agent = lab.balance(&backends, "");
    let laptop = lab.add_host("laptop", Subnet::Near, 20);
    let [staying, vanishing] = [&lab.client, &laptop]
        .map(|host| ["lb", "b1"].map(|name| host.connect_to(lab.frontend(), name)));
    agent.await_connections(4);
    laptop.add_rules(
        "table inet t { chain c { type filter hook input priority 0; meta l4proto tcp drop; }; }",
    );
    for (backend, stream) in backends.iter().zip(&vanishing) {
        backend.host.sysctl("ipv4/tcp_retries2", "2");
        (&stream.socket).write_all(b"its echo is never acknowledged").unwrap();
    }
    lab.silence(&laptop);
    // So that the connections that stay are asked about too.
    for backend in &backends {
        lab.balancer.apilb(&["drain", &backend.address.to_string()]).expect_success();
    }
    wait_up_to(SURVEY_TIMEOUT, "both have ended", || agent.counter("resets/gone") == 2);
    agent.await_connections(2);
    for stream in &staying {
        stream.assert_echoes(MIB);
    }
}

#[test]
fn unacknowledged_data_is_reason_enough_to_ask() {
    let lab = any_lab();
    let backends = lab.add_backends::<1>();
    let agent = lab.balance(&backends, "");
    let stream = lab.client.connect(lab.frontend());
    lab.client.add_rules(
        "table inet t { chain c { type filter hook input priority 0; meta l4proto tcp drop; }; }",
    );
    backends[0].host.sysctl("ipv4/tcp_retries2", "2");
    (&stream.socket).write_all(b"its echo is never acknowledged").unwrap();
    lab.silence(&lab.client);
    wait_up_to(SURVEY_TIMEOUT, "it has ended", || agent.counter("connections") == 0);
}

#[test]
fn a_host_that_is_back_at_once_with_no_sockets_loses_its_clients() {
    let lab = any_lab();
    let backends = lab.add_backends::<2>();
    let agent = lab.balance(&backends, "health: {reset-after: 1m}");
    let (lost, kept): (Vec<_>, Vec<_>) = lab
        .client
        .connect_many(lab.frontend(), 40)
        .into_iter()
        .partition(|stream| stream.backend == "b1");
    lab.silence(&backends[0].host);
    backends[0].forget("");
    lab.end_silence(&backends[0].host);
    lost.iter().for_each(Stream::await_reset);
    agent.await_resets("gone", lost.len() as u64);
    for stream in &kept {
        stream.assert_echoes(1000);
    }
}

#[test]
fn a_standby_that_was_away_brings_back_no_ended_connection() {
    let lab = any_lab();
    let pair = Pair::new(&lab);
    let [holder, mut standby] = pair.start_both();
    let (ended, kept) = (lab.client.connect_many(pair.vip, 30), pair.connect());
    standby.await_connections(33);
    standby.process.stop(Signal::SIGTERM);
    ended.into_iter().for_each(Stream::abort);
    wait_up_to(SURVEY_TIMEOUT, "the holder has forgotten them", || {
        pins::indexed(&lab).len() == 2 * kept.len()
    });

    let standby = pair.start(1);
    holder.await_peer();
    assert_eq!((holder.counter("connections"), holder.counter("resets/gone")), (3, 0));
    wait_up_to(SURVEY_TIMEOUT, "the standby has forgotten them", || {
        standby.counter("connections") == 3
    });
    pair.assert_echoes(0, &holder, &kept);
}

#[test]
fn a_new_holder_asks_about_the_connections_that_it_takes_over() {
    let lab = any_lab();
    let pair = Pair::new(&lab);
    let agents = pair.start_both();
    let mut held = lab.client.connect_many(pair.vip, 6);
    agents[1].await_connections(6);
    let lost = held.remove(held.iter().position(|stream| stream.backend == "b1").unwrap());
    pair.backends[2].forget(&format!("dport = :{}", lost.seen_as.port()));
    pair.move_vip(1, &agents);
    wait_up_to(SURVEY_TIMEOUT, "its client is reset", || lost.is_reset());
    agents[1].await_connections(5);
    pair.assert_echoes(1, &agents[1], &held);
}

#[test]
fn a_standby_without_room_warns_and_fetches_the_rest_when_it_has() {
    let lab = any_lab();
    let pair = Pair::new(&lab);
    let config = |limit| pair.config(&format!("peer-key-file: peer.key\nmax-connections: {limit}"));
    let agents = [pair.start(0), lab.start_on(&pair.hosts[1], &config(5))];
    agents[1].await_peer();
    let mut held = lab.client.connect_many(pair.vip, 9);
    wait_until("it warns", || agents[1].warns_of("found no room"));

    held.drain(..4).for_each(Stream::close);
    wait_until("it has the others", || {
        !agents[1].warns_of("found no room") && agents[1].counter("connections") == 5
    });
    held.extend(lab.client.connect_many(pair.vip, 3));
    wait_until("it warns again", || agents[1].warns_of("found no room"));
    lab.sandbox.write("lb2.yaml", &config(100));
    pair.hosts[1].apilb(&["reload"]).expect_success();
    wait_up_to(SURVEY_TIMEOUT, "it has them all", || agents[1].counter("connections") == 8);
    pair.move_vip(1, &agents);
    pair.assert_echoes(1, &agents[1], &held);
}

fn the_old_holders_own_clients_are_reset(lab: &Lab) {
    let pair = Pair::new(lab);
    let agents = pair.start_both();
    let from_vip = || lab.balancer.connect_from((pair.vip.ip(), 0).into(), pair.vip);
    let (own, outside) = ([(); 3].map(|()| from_vip()), pair.connect());
    let from_node = lab.balancer.connect_from(lab.node(0), pair.vip);
    pair.move_vip(1, &agents);
    own.iter().for_each(Stream::await_reset);
    agents[0].await_resets("address_left", 3);
    from_node.assert_echoes(MIB);
    pair.assert_echoes(1, &agents[1], &outside);
}

#[test]
fn the_nodes_own_address_may_be_away_for_a_moment() {
    let lab = crate::default_lab();
    lab.expect_carrier(Carrier::Nothing("only the host's own clients connect"));
    let backends = lab.add_backends::<1>();
    let agent = lab.balance(&backends, "");
    lab.add_vip();
    let own = lab.balancer.connect(lab.frontend());
    // A DHCP client takes the routes away first. The agent may also see that order where there was none.
    lab.balancer.run("ip route del 192.0.2.0/24 dev eth0");
    agent.await_log("the host has no route to it");
    std::thread::sleep(Duration::from_millis(400));
    lab.balancer.run("ip address del 192.0.2.1/24 dev eth0");
    std::thread::sleep(Duration::from_millis(400));
    lab.balancer.run("ip address add 192.0.2.1/24 dev eth0");
    own.assert_echoes(MIB);
    assert_eq!(agent.counter("resets/address_left"), 0);
}

fn a_local_backend_that_is_bound_to_a_device_is_not_taken_for_gone(lab: &Lab) {
    lab.expect_carrier(Carrier::Deferred("the backend is local"));
    let listener = lab.balancer.inside(|| {
        let socket = Socket::new(Domain::for_address(lab.node(0)), Type::STREAM, None).unwrap();
        socket.bind_device(Some(b"eth0")).unwrap();
        socket.bind(&lab.node(7000).into()).unwrap();
        socket.listen(128).unwrap();
        socket
    });
    let config = lab.config(lab.frontend(), &[lab.node(7000)], "health: {kind: tcp}");
    let mut agent = lab.start(&config);
    agent.await_all_up();
    let client = lab.client.inside(|| std::net::TcpStream::connect(lab.frontend())).unwrap();
    agent.await_connections(1);

    // A new agent asks each backend whether it still has its sockets.
    agent.process.stop(Signal::SIGTERM);
    let agent = lab.start(&config);
    std::thread::sleep(Duration::from_secs(1));
    assert_eq!((agent.counter("resets/gone"), agent.counter("connections")), (0, 1));
    assert!(client.take_error().unwrap().is_none());
    drop(listener);
}
