//! How entries and SNAT ports are taken, kept and given back.

use std::{collections::HashSet, net::SocketAddr, thread};

use lb_common::layout::MAX_HANDSHAKES;
use nix::sys::signal::Signal;
use testbed::{Family, Wire, wait_until};

use crate::{
    frame::{ACK, Frame, RST, SYN},
    rig::Rig,
};

at_both_hooks!(
    only_the_right_ack_establishes,
    a_full_table_refuses_until_a_connection_ends,
    ports_are_unique_and_reused_last,
    a_port_of_the_hosts_own_connection_is_skipped,
    blind_segments_end_nothing,
    entries_time_out_by_their_state,
    a_syn_on_a_forgotten_connection_is_judged_anew,
    a_challenge_ack_becomes_the_clients_syn_again,
);

fn only_the_right_ack_establishes(wire: Wire, family: Family) {
    let rig = Rig::new(wire, family, "");
    let syn = rig.syn(40_000);
    let forwarded = rig.forward(&syn);
    assert_eq!(rig.forward(&syn), forwarded, "a repeated SYN goes the same way");
    rig.assert_drops(&syn.with(ACK).bytes(), "out_of_state");
    let ack = rig.forward(&forwarded.answer(SYN | ACK)).answer(ACK);
    rig.assert_drops(&Frame { ack: ack.ack + 1, ..ack.clone() }.bytes(), "out_of_state");
    assert_eq!(rig.agent.counter("connections"), 0);
    rig.forward(&ack);
    assert_eq!(rig.agent.counter("connections"), 1);

    let refused = rig.forward(&rig.syn(40_001)).answer(RST | ACK);
    assert_eq!((rig.forward(&refused).to.port(), rig.entries()), (40_001, 1));
}

fn a_full_table_refuses_until_a_connection_ends(wire: Wire, family: Family) {
    let rig = Rig::new(wire, family, "max-connections: 3");
    let late_ack = rig.forward(&rig.forward(&rig.syn(50_000)).answer(SYN | ACK)).answer(ACK);
    let flows = [40_000, 40_001, 40_002].map(|port| rig.connect(&rig.syn(port)));
    rig.assert_refuses(&rig.syn(40_003), "table_full");
    rig.assert_refuses(&late_ack, "table_full");
    for flow in &flows {
        rig.assert_alive(flow);
    }
    rig.close(&flows[0]);
    rig.connect(&rig.syn(40_003));
    rig.forward(&flows[1].sent.with(RST));
    rig.connect(&rig.syn(40_001));
    assert_eq!(rig.agent.counter("connections"), 3);
}

fn ports_are_unique_and_reused_last(wire: Wire, family: Family) {
    let rig = Rig::new(wire, family, "nat-ports: 2000-2007");
    let short = |port| {
        let flow = rig.connect(&rig.syn(port));
        rig.close(&flow);
        flow.received.from.port()
    };
    let ports: Vec<_> = (30_000..30_016).map(short).collect();
    assert_eq!(ports[..8], ports[8..]);

    let flows: Vec<_> = (40_000..40_008).map(|port| rig.connect(&rig.syn(port))).collect();
    let taken: HashSet<_> = flows.iter().map(|flow| flow.received.from.port()).collect();
    assert_eq!(taken, (2000..2008).collect());
    rig.assert_refuses(&rig.syn(50_000), "no_port");
    rig.agent.await_log("a backend has no free NAT port");
    rig.close(&flows[5]);
    assert_eq!(rig.connect(&rig.syn(50_000)).received.from, flows[5].received.from);
}

fn a_port_of_the_hosts_own_connection_is_skipped(wire: Wire, family: Family) {
    let rig = Rig::new(wire, family, "nat-ports: 2000-2001");
    let [backend] = rig.lab.add_backends();
    let _own = rig.lab.balancer.connect_from(rig.lab.node(2000), backend.address);
    assert_eq!(rig.connect(&rig.syn(40_000)).received.from.port(), 2001);
    rig.assert_refuses(&rig.syn(40_001), "no_port");
}

fn blind_segments_end_nothing(wire: Wire, family: Family) {
    let rig = Rig::new(wire, family, "nat-ports: 2000-2000");
    let flow = rig.connect(&rig.syn(40_000));
    for flags in [ACK, RST, RST | ACK, SYN] {
        rig.forward(&Frame { seq: 0x7000_0000, ack: 9, ..flow.sent.with(flags) });
    }
    rig.age(&flow.sent, 60);
    rig.assert_refuses(&rig.syn(40_001), "no_port");
    rig.assert_alive(&flow);

    // Even a RST that is valid is undone by the traffic after it.
    rig.forward(&flow.sent.with(RST));
    assert_eq!(rig.agent.counter("connections"), 0);
    rig.assert_alive(&flow);
    assert_eq!(rig.agent.counter("connections"), 1);
}

fn entries_time_out_by_their_state(wire: Wire, family: Family) {
    let rig = Rig::new(wire, family, "");
    let [watch, forgotten, closed] =
        [40_000, 40_001, 40_002].map(|port| rig.connect(&rig.syn(port)));
    rig.close(&closed);
    rig.forward(&rig.syn(40_003));
    rig.age(&watch.sent, 23 * 3600);
    rig.age(&forgotten.sent, 24 * 3600 + 1);
    rig.age(&closed.sent, 11);
    rig.age(&rig.syn(40_003), 31);
    wait_until("three entries have expired", || rig.entries() == 1);
    rig.assert_alive(&watch);
    assert_eq!(rig.agent.counter("connections"), 1);
}

/// The client vanished without a word, and now uses the same port again.
fn a_syn_on_a_forgotten_connection_is_judged_anew(wire: Wire, family: Family) {
    let rig = Rig::new(wire, family, "");
    let again = |port| Frame { seq: 0x7000_0000, ..rig.syn(port) };
    let flows = [40_000, 40_001].map(|port| rig.connect(&rig.syn(port)));
    rig.forward(&rig.forward(&again(40_000)).answer(RST | ACK));
    assert_eq!(
        rig.agent.counter("connections"),
        1,
        "the backend's refusal did not end the old one"
    );

    let options = "allow: [], health: {kind: none}";
    rig.agent
        .reload(&rig.lab.config(rig.lab.frontend(), &[rig.backend()], options))
        .expect_success();
    rig.assert_drops(&again(40_001).bytes(), "not_allowed");
    rig.assert_alive(&flows[1]);
}

fn a_challenge_ack_becomes_the_clients_syn_again(wire: Wire, family: Family) {
    let rig = Rig::new(wire, family, "");
    for words in 0..=10 {
        let syn = Frame {
            options: (1..=4 * words).collect(),
            ttl: 17,
            ..rig.syn(40_000 + u16::from(words))
        };
        let first = rig.forward(&syn);
        let challenge_ack = Frame { ack: 77, payload: vec![7; words.into()], ..first.answer(ACK) };
        assert_eq!(rig.replace(&challenge_ack), syn);
        assert_ne!(rig.connect(&syn).received.from, first.from, "the port is the same");
    }
}

#[test]
fn a_syn_flood_evicts_only_handshakes() {
    let rig = Rig::new(Wire::Xdp, Family::V4, "max-connections: 64");
    let mut flows = Vec::new();
    for number in 1..=60_000 {
        let from = SocketAddr::new(rig.lab.address(200), number);
        // Once they come fast enough, only a SYN that is repeated gets past the challenge.
        let syn = Frame::syn(from, rig.lab.frontend());
        assert!((0..2).any(|_| rig.forward(&syn).flags == SYN));
        if number % 1000 == 0 {
            flows.push(rig.connect(&rig.syn(number)));
        }
    }
    for flow in &flows {
        rig.assert_alive(flow);
    }
    assert!(rig.entries() <= MAX_HANDSHAKES as usize + flows.len());
}

#[test]
fn a_long_run_of_taken_ports_refuses_nobody() {
    let rig = Rig::new(Wire::Xdp, Family::V4, "nat-ports: 2000-5999");
    for port in 10_000..13_000 {
        rig.connect(&rig.syn(port));
    }
    for port in 20_000..26_000 {
        rig.close(&rig.connect(&rig.syn(port)));
    }
    assert_eq!(rig.agent.counter("connections"), 3000);
}

/// More connections than the table has slots or the backend has ports, from two CPUs at once.
#[test]
fn with_no_agent_the_table_reclaims_entries_and_keeps_its_counts() {
    let mut rig = Rig::new(Wire::Xdp, Family::V4, "max-connections: 8");
    let [watch, forgotten] = [1, 2].map(|port| rig.connect(&rig.syn(port)));
    rig.agent.process.stop(Signal::SIGKILL);
    rig.age(&forgotten.sent, 24 * 3600 + 1);
    thread::scope(|scope| {
        for ports in [10_000..30_000, 30_000..50_000] {
            scope.spawn(|| {
                for port in ports {
                    let flow = rig.connect(&rig.syn(port));
                    if port % 2 == 0 {
                        rig.close(&flow);
                    } else {
                        drop(rig.forward(&flow.sent.with(RST)));
                    }
                }
            });
        }
    });
    rig.assert_alive(&watch);
    assert_eq!(rig.deliver(&forgotten.sent), forgotten.sent, "the idle entry is still there");

    let agent = rig.lab.start(&rig.lab.config_of(&format!(
        "{{name: remote, frontends: ['{}'], backends: ['{}'], health: {{kind: none}}}}",
        rig.lab.frontend(),
        rig.backend()
    )));
    assert_eq!(
        (agent.counter("connections"), agent.each_backend("connections_total")[0]),
        (1, 40_002)
    );
}
