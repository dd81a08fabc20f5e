//! What a valid segment becomes.

use std::net::{IpAddr, SocketAddr};

use etherparse::checksum::Sum16BitWords;
use proptest::{collection::vec, prelude::*};
use testbed::{Family, Wire};

use crate::{
    frame::{ACK, FIN, Frame, RST, SYN, checksums_hold, mac},
    rig::{Fate, Rig, for_all},
};

at_both_hooks!(
    full_nat_changes_only_what_it_must,
    a_local_backend_sees_the_client,
    every_checksum_value_comes_out_right,
    a_wrong_checksum_stays_wrong,
    replies_follow_the_clients_last_hop,
    a_refusal_is_a_well_formed_reset,
);

/// A client's SYN with everything but its destination drawn at random. No frame leaves the program.
fn any_syn(family: Family, to: SocketAddr) -> impl Strategy<Value = Frame> {
    let options = (0..=10_usize).prop_flat_map(|words| vec(any::<u8>(), 4 * words));
    (any::<[u8; 16]>(), 1..=u16::MAX, any::<u32>(), 2..=u8::MAX, 0..=4_u8, options).prop_map(
        move |(address, port, seq, ttl, ip_options, options)| {
            let address = match family {
                Family::V4 => IpAddr::from([address[0], address[1], address[2], address[3]]),
                Family::V6 => IpAddr::from(address),
            };
            Frame {
                ttl,
                ip_options,
                seq,
                options,
                ..Frame::syn(SocketAddr::new(address, port), to)
            }
        },
    )
}

fn any_payload() -> impl Strategy<Value = Vec<u8>> {
    vec(any::<u8>(), 0..1400)
}

fn full_nat_changes_only_what_it_must(wire: Wire, family: Family) {
    let rig = Rig::new(wire, family, "nat-ports: 20000-20999");
    for_all(500, (any_syn(family, rig.lab.frontend()), any_payload()), |(syn, payload)| {
        let nat = rig.forward(&syn).from;
        assert!(
            nat.ip() == rig.lab.frontend().ip() && (20_000..21_000).contains(&nat.port()),
            "{nat}"
        );
        let check = |frame: Frame, from, to, to_mac| {
            let expected =
                Frame { from, to, from_mac: mac(1), to_mac, ttl: frame.ttl - 1, ..frame.clone() };
            assert_eq!(rig.forward(&frame), expected);
            expected
        };
        let to_backend = |frame| check(frame, nat, rig.backend(), mac(11));
        let to_client = |frame| check(frame, syn.to, syn.from, mac(10));

        let syn_ack = to_client(to_backend(syn.clone()).answer(SYN | ACK));
        let request = to_backend(Frame { payload: payload.clone(), ..syn_ack.answer(ACK) });
        let response =
            to_client(Frame { payload, ip_options: syn.ip_options, ..request.answer(FIN | ACK) });
        to_client(to_backend(response.answer(FIN | ACK)).answer(ACK));
    });
    rig.lab.assert_hook_carried(&rig.agent);
    assert_eq!(
        (rig.agent.counter("connections"), rig.agent.each_backend("connections_total")[0]),
        (0, 500)
    );
}

fn a_local_backend_sees_the_client(wire: Wire, family: Family) {
    let rig = Rig::new(wire, family, "");
    for_all(300, (any_syn(family, rig.lab.node(443)), any_payload()), |(syn, payload)| {
        let delivered = rig.deliver(&syn);
        assert_eq!(delivered, Frame { to: rig.lab.node(7443), ..syn.clone() });
        let reply = Frame { payload, ..delivered.answer(SYN | ACK) };
        // Behind a hostPort, it is a pod that replies.
        for from_host in [true, false] {
            assert_eq!(rig.transmit(&reply, from_host), Frame { from: syn.to, ..reply.clone() });
        }
        let forged = Frame { to_mac: mac(1), ..reply };
        assert_eq!(rig.deliver(&forged), forged);
    });
}

/// That includes 0, and the one value that XDP takes for an unfinished checksum.
fn every_checksum_value_comes_out_right(wire: Wire, family: Family) {
    let rig = Rig::new(wire, family, "");
    let flow = rig.connect(&rig.syn(40_000));
    for word in 0..=u16::MAX {
        let payload = word.to_be_bytes().to_vec();
        let sent = Frame { payload: payload.clone(), ..flow.sent.clone() };
        assert_eq!(
            rig.receive(&sent.bytes()),
            Fate::Sent(Frame { payload, ..flow.received.clone() }.bytes())
        );
    }
    assert_eq!(rig.agent.counter("packets/deferred") > 0, wire == Wire::Xdp);
}

fn a_wrong_checksum_stays_wrong(wire: Wire, family: Family) {
    let rig = Rig::new(wire, family, "");
    let frame = Frame { payload: vec![7; 100], ..rig.connect(&rig.syn(40_000)).sent };
    let (tcp_checksum, ipv4_checksum) = (frame.tcp_offset() + 16, 24);
    let places = [
        Some(tcp_checksum),
        Some(frame.tcp_offset() + 50),
        (family == Family::V4).then_some(ipv4_checksum),
    ];
    for at in places.into_iter().flatten() {
        let mut bytes = frame.bytes();
        bytes[at] ^= 0x10;
        let Fate::Sent(bytes) = rig.receive(&bytes) else { panic!("it was not forwarded") };
        assert!(!checksums_hold(&bytes), "the damage at {at} was covered up");
    }
}

fn replies_follow_the_clients_last_hop(wire: Wire, family: Family) {
    let rig = Rig::new(wire, family, "");
    let flow = rig.connect(&rig.syn(40_000));
    rig.forward(&Frame { from_mac: mac(77), ..flow.sent });
    assert_eq!(rig.forward(&flow.received.answer(ACK)).to_mac, mac(77));
}

fn a_refusal_is_a_well_formed_reset(wire: Wire, family: Family) {
    let rig = Rig::new(wire, family, "");
    let stray = Frame {
        to: rig.routed_frontend(),
        ack: 77,
        payload: vec![1; 900],
        ..rig.syn(40_000).with(ACK)
    };
    rig.assert_refuses(&stray, "no_connection");
    rig.assert_drops(&stray.with(RST).bytes(), "out_of_state");

    rig.agent.reload(&rig.lab.config(rig.lab.frontend(), &[], "")).expect_success();
    for_all(200, (any_syn(family, rig.lab.frontend()), any_payload()), |(syn, payload)| {
        let syn = Frame { payload, ip_options: 0, ..syn };
        assert_eq!(rig.replace(&syn), syn.answer(RST | ACK));
    });
    assert_eq!((rig.agent.counter("refused/no_backend"), rig.entries()), (200, 0));
}

#[test]
fn xdp_leaves_an_unfinished_checksum_to_tc() {
    for family in [Family::V4, Family::V6] {
        let rig = Rig::new(Wire::Xdp, family, "");
        let syn = rig.syn(40_000);
        let (mut bytes, tcp) = (syn.bytes(), syn.tcp_offset());
        let addresses = &bytes[tcp - if family == Family::V4 { 8 } else { 32 }..tcp];
        let length = u8::try_from(bytes.len() - tcp).unwrap();
        let pseudo_header = !Sum16BitWords::new()
            .add_slice(addresses)
            .add_4bytes([0, 6, 0, length])
            .ones_complement();
        bytes[tcp + 16..tcp + 18].copy_from_slice(&pseudo_header.to_ne_bytes());

        assert_eq!(rig.at_xdp(&bytes), Fate::Passed(bytes));
        assert_eq!((rig.agent.counter("packets/deferred"), rig.entries()), (1, 0));
    }
}
