//! Which segments take the fast path, by its counters.

use testbed::{Family, Wire};

use crate::{
    frame::{ACK, FIN, Frame, mac},
    rig::{Flow, Rig},
};

at_both_hooks!(
    established_data_takes_the_fast_path,
    only_the_first_segment_of_each_direction_misses_the_flow_cache,
    a_segment_that_the_fast_path_declines_is_no_miss,
);

/// An agent with one connection, whose handshake has just ended.
fn established(wire: Wire, family: Family) -> (Rig, Flow) {
    let rig = Rig::new(wire, family, "");
    // A look-up that finds nothing names the client of the first slot, who therefore never misses.
    rig.connect(&rig.syn(39_999));
    let flow = rig.connect(&rig.syn(40_000));
    (rig, flow)
}

/// The packets that took the fast path, and those that missed the flow cache.
fn hits_and_misses(rig: &Rig) -> [u64; 2] {
    rig.agent.packets(["fast_path", "flow_cache_misses"])
}

fn established_data_takes_the_fast_path(wire: Wire, family: Family) {
    let (rig, flow) = established(wire, family);
    rig.assert_alive(&flow);
    let hook = if wire == Wire::Xdp { "packets/xdp" } else { "packets/tc" };
    let (at_hook, deferred) = (rig.agent.counter(hook), rig.agent.counter("packets/deferred"));

    for length in 1..=50 {
        let data = |frame: &Frame| Frame { payload: vec![7; length], ..frame.clone() };
        assert_eq!(rig.forward(&data(&flow.sent)), data(&flow.received));
        let reply = rig.forward(&data(&flow.received.answer(ACK)));
        assert_eq!(reply, Frame { ttl: 63, ..data(&flow.sent.answer(ACK)) });
    }
    // The SNAT port is random, and XDP leaves one checksum in 65,536 to tc.
    let deferred = rig.agent.counter("packets/deferred") - deferred;
    assert_eq!(rig.agent.counter("packets/fast_path"), 100);
    assert_eq!(rig.agent.counter(hook) - at_hook + deferred, 100, "the hook counts them too");
}

fn only_the_first_segment_of_each_direction_misses_the_flow_cache(wire: Wire, family: Family) {
    let (rig, flow) = established(wire, family);
    assert_eq!(hits_and_misses(&rig), [0, 0], "a handshake is neither");
    let reply = flow.received.answer(ACK);
    let steps = [(&flow.sent, [0, 1]), (&flow.sent, [1, 1]), (&reply, [1, 2]), (&reply, [2, 2])];
    for (frame, expected) in steps {
        rig.forward(frame);
        assert_eq!(hits_and_misses(&rig), expected);
    }
}

fn a_segment_that_the_fast_path_declines_is_no_miss(wire: Wire, family: Family) {
    let (rig, flow) = established(wire, family);
    rig.assert_drops(&Frame { ttl: 1, ..flow.sent.clone() }.bytes(), "hop_limit");
    assert_eq!(hits_and_misses(&rig), [0, 0], "a dropped segment filled the cache");
    rig.assert_alive(&flow);

    rig.forward(&Frame { ip_options: 1, ..flow.sent.clone() });
    rig.forward(&Frame { from_mac: mac(77), ..flow.sent.clone() });
    rig.forward(&flow.sent.with(FIN | ACK));
    rig.forward(&flow.received.answer(ACK));
    assert_eq!(hits_and_misses(&rig), [0, 2]);
}
