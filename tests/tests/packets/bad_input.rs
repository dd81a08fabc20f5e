//! Frames that are not ours, and frames that are ours but broken.

use std::net::{IpAddr, SocketAddr};

use etherparse::PacketBuilder;
use proptest::{collection::vec, prelude::*};
use testbed::{Family, Wire};

use crate::{
    frame::{ACK, ETHERNET, FIN, Frame, RST, SYN, checksums_hold, mac},
    rig::{Fate, Rig, for_all},
};

at_both_hooks!(
    unrelated_traffic_passes_byte_for_byte,
    no_truncation_reaches_a_backend,
    each_defect_is_dropped_by_name,
    damaged_headers_are_never_mangled,
    link_padding_is_left_alone,
);

#[track_caller]
fn assert_passes(rig: &Rig, bytes: Vec<u8>) {
    assert_eq!(rig.receive(&bytes), Fate::Passed(bytes));
}

fn changed(frame: &Frame, at: usize, values: &[u8]) -> Vec<u8> {
    let mut bytes = frame.bytes();
    bytes[at..at + values.len()].copy_from_slice(values);
    bytes
}

/// Puts 8-byte extension headers of these kinds before the TCP header of an IPv6 frame.
fn behind_headers(frame: &Frame, kinds: &[u8], fragment: [u8; 2]) -> Vec<u8> {
    let mut bytes = Frame { ip_options: kinds.len().try_into().unwrap(), ..frame.clone() }.bytes();
    bytes[ETHERNET + 6] = kinds[0];
    for (index, next) in kinds[1..].iter().chain(&[6]).enumerate() {
        bytes[ETHERNET + 40 + 8 * index..][..4].copy_from_slice(&[
            *next,
            0,
            fragment[0],
            fragment[1],
        ]);
    }
    bytes
}

fn unrelated_traffic_passes_byte_for_byte(wire: Wire, family: Family) {
    let rig = Rig::new(wire, family, "local-clients: false");
    let (syn, flow) = (rig.syn(40_000), rig.connect(&rig.syn(40_001)));
    let elsewhere = SocketAddr::new(rig.lab.address(2), 6443);
    let frames = [
        Frame { to: rig.lab.node(22), ..syn.clone() },
        Frame { to: rig.lab.node(0), ..syn.clone() },
        Frame { to: rig.lab.node(22), ..syn.with(SYN | FIN) },
        Frame { to: elsewhere, ..syn.clone() },
        Frame { to_mac: mac(2), ..syn.clone() },
        Frame { to_mac: [0xff; 6], ..syn.clone() },
        Frame { to_mac: mac(2), ..flow.sent.clone() },
        Frame { from: elsewhere, ..flow.received.answer(ACK) },
        // A connection that is older than apilb.
        syn.with(ACK),
    ];
    for frame in frames {
        assert_passes(&rig, frame.bytes());
        assert_eq!(rig.transmit(&frame, true), frame);
    }

    let link = PacketBuilder::ethernet2(mac(10), mac(1));
    let mut udp = Vec::new();
    match (syn.from.ip(), syn.to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let mapped =
                |ip: std::net::Ipv4Addr, port| SocketAddr::new(ip.to_ipv6_mapped().into(), port);
            assert_passes(&rig, Frame::syn(mapped(from, 40_000), mapped(to, 6443)).bytes());
            assert_passes(&rig, changed(&syn, ETHERNET + 6, &[0, 1]));
            link.ipv4(from.octets(), to.octets(), 64).udp(40_000, 6443).write(&mut udp, &[0; 40])
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            assert_passes(&rig, behind_headers(&syn, &[44], [0, 8]));
            assert_passes(
                &rig,
                behind_headers(&Frame { to: elsewhere, ..syn.clone() }, &[60; 9], [0, 0]),
            );
            link.ipv6(from.octets(), to.octets(), 64).udp(40_000, 6443).write(&mut udp, &[0; 40])
        }
        _ => unreachable!(),
    }
    .unwrap();
    assert_passes(&rig, udp);
    assert_passes(&rig, [&syn.bytes()[..12], &[0x81, 0, 0, 5], &syn.bytes()[12..]].concat());
    for_all(2000, vec(any::<u8>(), 46..200), |noise| {
        assert_passes(&rig, [&syn.bytes()[..ETHERNET], &noise].concat());
    });
    assert_eq!(rig.entries(), 1);
}

fn no_truncation_reaches_a_backend(wire: Wire, family: Family) {
    let rig = Rig::new(wire, family, "");
    let data =
        Frame { payload: vec![7; 40], options: vec![1; 12], ..rig.connect(&rig.syn(40_000)).sent };
    let mut count = 0;
    for frame in [data, rig.syn(40_001)] {
        let bytes = frame.bytes();
        // The kernel hands tc no frame that lacks a whole IP header.
        for length in if wire == Wire::Xdp { ETHERNET } else { frame.tcp_offset() }..bytes.len() {
            let cut = &bytes[..length];
            if length < frame.tcp_offset() {
                assert_eq!(rig.at_xdp(cut), Fate::Passed(cut.to_vec()));
            } else {
                assert_eq!(rig.receive(cut), Fate::Dropped, "at {length} bytes");
                count += 1;
            }
        }
    }
    assert_eq!((rig.agent.counter("dropped/truncated"), rig.entries()), (count, 1));
}

fn each_defect_is_dropped_by_name(wire: Wire, family: Family) {
    let rig = Rig::new(wire, family, "");
    let flow = rig.connect(&rig.syn(40_000));
    for frame in [flow.sent.clone(), flow.received.answer(ACK), rig.syn(40_001)] {
        for flags in [0, FIN, SYN | FIN, SYN | RST] {
            rig.assert_drops(&frame.with(flags).bytes(), "malformed");
        }
        for header_words in [0x00, 0x40, 0xf0] {
            rig.assert_drops(
                &changed(&frame, frame.tcp_offset() + 12, &[header_words]),
                "malformed",
            );
        }
        let length_field = ETHERNET + if family == Family::V4 { 2 } else { 4 };
        rig.assert_drops(&changed(&frame, length_field, &[0, 0]), "malformed");
        rig.assert_drops(&changed(&frame, length_field, &[0, 19]), "malformed");
        rig.assert_drops(&changed(&frame, length_field, &[1, 0]), "truncated");
        if family == Family::V4 {
            rig.assert_drops(&changed(&frame, ETHERNET + 6, &[0x20]), "fragment");
        } else {
            rig.assert_drops(&behind_headers(&frame, &[44], [0, 1]), "fragment");
            rig.assert_drops(&behind_headers(&frame, &[43], [0, 0]), "ip_options");
            rig.assert_drops(&behind_headers(&frame, &[60; 9], [0, 0]), "ip_options");
        }
        rig.assert_drops(&Frame { ttl: 1, ..frame }.bytes(), "hop_limit");
    }
    rig.assert_drops(&rig.syn(0).bytes(), "malformed");
    assert_eq!(rig.entries(), 1, "a dropped SYN left an entry");
    rig.assert_alive(&flow);
}

/// Whatever is forwarded is a whole segment, with the same content and no better checksums.
fn damaged_headers_are_never_mangled(wire: Wire, family: Family) {
    let rig = Rig::new(wire, family, "");
    let frame =
        Frame { payload: vec![7; 64], options: vec![1; 8], ..rig.connect(&rig.syn(40_000)).sent };
    for_all(5000, vec((ETHERNET..frame.tcp_offset() + 28, any::<u8>()), 1..4), |damage| {
        let mut bytes = frame.bytes();
        for (at, value) in damage {
            bytes[at] = value;
        }
        match rig.receive(&bytes) {
            Fate::Dropped => {}
            Fate::Passed(passed) => assert_eq!(passed, bytes),
            Fate::Sent(sent) => {
                let (before, after) = (
                    Frame::read(&bytes).expect("nonsense was forwarded"),
                    Frame::read(&sent).unwrap(),
                );
                let Frame { from, from_mac, .. } = after;
                assert_eq!(
                    after,
                    Frame {
                        from,
                        from_mac,
                        to: rig.backend(),
                        to_mac: mac(11),
                        ttl: before.ttl - 1,
                        ..before
                    }
                );
                assert_eq!(checksums_hold(&sent), checksums_hold(&bytes));
            }
        }
    });
}

fn link_padding_is_left_alone(wire: Wire, family: Family) {
    let rig = Rig::new(wire, family, "");
    let flow = rig.connect(&rig.syn(40_000));
    let padded = |frame: Frame| [frame.bytes(), vec![0xee; 6]].concat();
    assert_eq!(
        rig.receive(&padded(flow.sent.with(FIN | ACK))),
        Fate::Sent(padded(flow.received.with(FIN | ACK)))
    );
    // It closes only if the padding was not counted as data.
    rig.forward(&rig.forward(&flow.received.with(FIN | ACK).answer(FIN | ACK)).answer(ACK));
    assert_eq!(rig.agent.counter("connections"), 0);
}
