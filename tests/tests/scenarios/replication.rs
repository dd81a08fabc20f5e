//! Two nodes that replicate connections, with the VIP moved by hand.

use std::{
    io::{Read as _, Write as _},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    thread,
};

use nix::sys::signal::Signal;
use socket2::{Domain, Socket, Type};
use testbed::{Carrier, Host, Lab, MIB, Pair, Stream, Subnet, TIMEOUT, stretched, wait_until};

use crate::any_lab;

on_two_wires!(connections_follow_the_vip_there_and_back);

fn connections_follow_the_vip_there_and_back(lab: &Lab) {
    let pair = Pair::new(lab);
    let (agents, mut streams) = (pair.start_both(), Vec::new());
    for (holder, next) in [(0, 1), (1, 0), (0, 1)] {
        let new = pair.connect();
        for stream in &new {
            // Each node has its half of the ports.
            assert_eq!(
                (stream.seen_as.ip(), usize::from(stream.seen_as.port() >= 15_480)),
                (pair.vip.ip(), holder)
            );
        }
        streams.extend(new);
        // The holder's own client, whose connection must not depend on the VIP.
        let kubelet = pair.hosts[holder].connect_to(pair.vip, "b1");
        assert_ne!(kubelet.seen_as.ip(), pair.vip.ip());
        kubelet.close();
        agents[next].await_connections(streams.len() as u64);
        pair.move_vip(next, &agents);
        pair.assert_echoes(next, &agents[next], &streams);
    }
    assert_eq!(agents[0].status()["warnings"], serde_json::json!([]));
    streams.into_iter().for_each(Stream::close);
    for agent in &agents {
        agent.await_connections(0);
    }
}

#[test]
fn a_node_that_joins_or_restarts_catches_up() {
    let lab = any_lab();
    let pair = Pair::new(&lab);
    let active = pair.start(0);
    let (early, ending) = (pair.connect(), pair.connect());
    let mut standby = pair.start(1);
    wait_until("it is ready", || pair.hosts[1].apilb(&["ready"]).code == Some(0));
    assert_eq!(
        standby.each_backend("connections"),
        [2; 3],
        "it is not ready before it has caught up"
    );

    standby.process.stop(Signal::SIGKILL);
    ending.into_iter().for_each(Stream::close);
    let late = [pair.connect(), pair.connect()];
    let standby = pair.start(1);
    wait_until("it has forgotten those that ended", || {
        standby.each_backend("connections") == [3; 3]
    });
    pair.move_vip(1, &[active, standby]);
    for stream in early.iter().chain(late.as_flattened()) {
        stream.assert_echoes(1000);
    }
}

#[test]
fn a_node_without_the_vip_never_sends_from_it() {
    let lab = any_lab();
    let pair = Pair::new(&lab);
    let agents = pair.start_both();
    let streams = pair.connect();
    agents[1].await_connections(3);

    // The client has the wrong node in its cache.
    pair.announce(1, &[&lab.client]);
    streams[0].io().write_all(b"x").unwrap();
    assert!(
        lab.client
            .inside(|| Stream::open(None, pair.vip, std::time::Duration::from_millis(300)))
            .is_err()
    );
    wait_until("both are dropped", || agents[1].counter("dropped/standby") >= 2);
    assert_eq!(agents[1].packets(["xdp", "tc"]), [0, 0]);

    // The standby alone loses sight of a backend.
    pair.hosts[1].add_rules(&format!(
        "table ip t {{ chain c {{ type filter hook output priority 0; ip daddr {} drop; }}; }}",
        pair.backends[2].address.ip()
    ));
    agents[1].await_state(pair.backends[2].address, "down");
    thread::sleep(std::time::Duration::from_secs(4));
    pair.announce(0, &[&lab.client]);
    streams[0].io().read_exact(&mut [0]).unwrap();
    for stream in streams {
        stream.assert_echoes(1000);
    }
    assert!(!agents[1].process.log().contains("connections reset"));
}

#[test]
fn a_stalled_peer_holds_nothing_up_and_what_it_missed_is_reset() {
    let lab = any_lab();
    let pair = Pair::new(&lab);
    let [mut active, standby] = pair.start_both();
    let known = pair.connect();
    standby.await_connections(3);

    standby.process.signal(Signal::SIGSTOP);
    assert_eq!(lab.client.spread(pair.vip, 600).len(), 3);
    pair.hosts[0].add_rules(
        "table ip t { chain c { type filter hook output priority 0; tcp dport 9644 drop; }; }",
    );
    let missed = lab.client.connect_to(pair.vip, "b1");
    lab.power_off(&pair.hosts[0], &mut [&mut active.process]);
    standby.process.signal(Signal::SIGCONT);
    pair.take_vip(1, &standby);
    (&missed.socket).write_all(b"x").unwrap();
    missed.await_reset();
    for stream in known {
        if stream.backend == "lb" { stream.await_reset() } else { stream.assert_echoes(MIB) }
    }
}

#[test]
fn a_split_brain_heals_with_every_stream_whole() {
    let lab = any_lab();
    let pair = Pair::new(&lab);
    let (agents, other) = (pair.start_both(), lab.add_host("other", Subnet::Near, 9));
    let common = pair.connect();
    agents[1].await_connections(3);
    for host in &pair.hosts {
        host.add_rules(
            "table ip t { chain c { type filter hook input priority 0; tcp dport 9644 drop; }; }",
        );
    }
    pair.take_vip(1, &agents[1]);
    // Each side of the split has a client and a backend. They use the same ports, if they may.
    pair.announce(0, &[&lab.client]);
    pair.announce(1, &[&other]);
    for (host, drained) in [(0, 1), (0, 2), (1, 0)] {
        pair.hosts[host]
            .apilb(&["drain", &pair.backends[drained].address.to_string()])
            .expect_success();
    }
    let apart = [&lab.client, &other].map(|client| [(); 4].map(|()| client.connect(pair.vip)));

    for host in &pair.hosts {
        host.run("nft delete table ip t");
    }
    for agent in &agents {
        agent.await_connections(11);
    }
    pair.drop_vip(1, &agents[1]);
    pair.announce(0, &[&other, &pair.hosts[1], &pair.backends[2].host]);
    for stream in common.iter().chain(apart.as_flattened()) {
        stream.assert_echoes(MIB / 4);
    }
}

/// Sends bytes to a node's peer port, and waits until it hangs up.
fn knock(from: &Host, to: SocketAddr, bytes: &[u8]) {
    let mut socket = from.inside(|| TcpStream::connect(to)).unwrap();
    socket.set_read_timeout(Some(stretched(TIMEOUT))).unwrap();
    // It may hang up at any point.
    let _ = socket.write_all(bytes);
    let _ = socket.read_to_end(&mut Vec::new());
}

#[test]
fn a_wrong_key_garbage_and_a_replay_change_nothing() {
    let lab = any_lab();
    let pair = Pair::new(&lab);
    let (mut active, standby) = (pair.start(0), pair.start(1));
    let (port, relay) =
        (SocketAddr::new(lab.address(2), 9644), SocketAddr::new(lab.address(1), 9000));

    // A relay on the active node records one whole conversation.
    active.process.stop(Signal::SIGTERM);
    let streams = pair.connect();
    pair.hosts[0].add_rules(&format!(
        "table ip t {{ chain c {{ type nat hook output priority 0; tcp sport != 9001 tcp dport 9644 dnat to {relay}; }}; }}"
    ));
    let listener = pair.hosts[0].inside(|| TcpListener::bind(relay)).unwrap();
    let mut active = pair.start(0);
    let (mut near, mut recorded) = (listener.accept().unwrap().0, Vec::new());
    let far = pair.hosts[0].inside(|| Socket::new(Domain::IPV4, Type::STREAM, None)).unwrap();
    far.bind(&SocketAddr::new(relay.ip(), 9001).into())
        .and_then(|()| far.connect(&port.into()))
        .unwrap();
    let far = TcpStream::from(far);
    let (mut back, mut forth) = (far.try_clone().unwrap(), near.try_clone().unwrap());
    thread::spawn(move || std::io::copy(&mut back, &mut forth));
    wait_until("the connections are replicated", || {
        let mut chunk = [0; 4096];
        let length = near.read(&mut chunk).unwrap();
        recorded.extend(&chunk[..length]);
        (&far).write_all(&chunk[..length]).unwrap();
        standby.counter("connections") == 3
    });
    near.shutdown(Shutdown::Both).unwrap();
    far.shutdown(Shutdown::Both).unwrap();
    drop(listener);
    pair.hosts[0].run("nft delete table ip t");
    let client = streams[0].socket.local_addr().unwrap();
    assert!(
        !recorded.windows(6).any(|bytes| bytes == [255, 255, 192, 0, 2, 10]),
        "{client} is in the clear"
    );
    streams.into_iter().for_each(Stream::close);
    standby.await_connections(0);
    active.process.stop(Signal::SIGTERM);
    wait_until("the conversation is over", || {
        standby.status()["replication"]["peers"][0]["receiving"] == false
    });

    let (refused, received) =
        (standby.counter("replication/refused"), standby.counter("replication/received"));
    knock(&pair.hosts[0], port, &recorded);
    knock(&pair.hosts[0], port, &[0x16; 5000]);
    knock(&pair.hosts[0], port, b"");
    knock(&lab.client, port, &recorded);
    wait_until("each is counted", || standby.counter("replication/refused") == refused + 4);

    lab.sandbox.write("other.key", "another key than the peer has");
    let active = lab.start_on(&pair.hosts[0], &pair.config("peer-key-file: other.key"));
    let _streams = pair.connect();
    wait_until("the key is refused", || standby.counter("replication/refused") > refused + 5);
    active.await_log("it has another key");
    assert_eq!(
        (standby.counter("connections"), standby.counter("replication/received")),
        (0, received)
    );
}

#[test]
fn ready_needs_an_agent_and_some_backend() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::Nothing("nobody connects"));
    let ready = |arguments: &[&str]| lab.balancer.apilb(&[&["ready"], arguments].concat());
    ready(&[]).expect_error("no agent is running");
    let ([remote], local) = (lab.add_backends(), lab.serve(&lab.balancer, lab.frontend()));
    let mut backends = [local, remote];
    let agent = lab.balance(&backends, "");
    ready(&["--service", "other"]).expect_error("there is no service `other`");

    backends[0].kill();
    agent.await_state(backends[0].address, "down");
    assert_eq!(ready(&["--service", "api"]).expect_success(), "ready\n");
    backends[1].kill();
    agent.await_state(backends[1].address, "down");
    ready(&[]).expect_error("no service has a usable backend");
    agent.process.signal(Signal::SIGSTOP);
    ready(&[]).expect_error("the agent did not answer");
}
