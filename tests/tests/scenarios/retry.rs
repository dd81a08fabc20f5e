//! A connect succeeds although its first backend is gone. No probe helps here.

use std::{collections::BTreeSet, thread};

use nix::sys::signal::Signal;
use testbed::{Carrier, Lab};

use crate::{any_lab, shares};

on_every_wire!(a_refused_syn_goes_elsewhere_unseen, a_retransmitted_syn_goes_elsewhere);

/// Each pair of a remote and a local backend is tried, in both roles.
fn a_refused_syn_goes_elsewhere_unseen(lab: &Lab) {
    lab.expect_carrier(Carrier::XdpAndTc("one backend is local"));
    let [b1, b2] = lab.add_backends();
    let mut backends = [lab.serve(&lab.balancer, lab.node(7443)), b1, b2];
    let agent = lab.balance(&backends, "algorithm: round-robin, health: {kind: none}");
    for survivor in 0..backends.len() {
        let others = || (0..3).filter(|&index| index != survivor);
        others().for_each(|index| backends[index].kill());
        let (before, name) = (agent.counter("packets/retried"), &*backends[survivor].host.name);
        testbed::wait_until("a SYN is retried", || {
            assert_eq!(lab.client.spread(lab.frontend(), 6), shares([(name, 6)]));
            agent.counter("packets/retried") > before
        });
        others().for_each(|index| backends[index].restart());
        // Until then they are penalized, and a refusal with nowhere else to go reaches the client.
        testbed::wait_until("all serve again", || lab.client.spread(lab.frontend(), 3).len() == 3);
    }
    assert_eq!(lab.client.statistic("TcpExtTCPSynRetrans"), 0);

    backends.iter_mut().for_each(testbed::Backend::kill);
    lab.client.assert_refused(lab.frontend());
}

fn a_retransmitted_syn_goes_elsewhere(lab: &Lab) {
    let backends = lab.add_backends::<2>();
    let mut agent = lab.balance(&backends, "algorithm: maglev");
    agent.process.stop(Signal::SIGKILL);
    lab.silence(&backends[0].host);
    let reached: BTreeSet<_> = thread::scope(|scope| {
        let clients = [(); 24].map(|()| scope.spawn(|| lab.client.connect(lab.frontend()).backend));
        clients.into_iter().map(|client| client.join().unwrap()).collect()
    });
    assert_eq!(reached, ["b2".to_owned()].into());
    assert!(lab.client.statistic("TcpExtTCPSynRetrans") > 0);
}

#[test]
fn a_retried_connection_keeps_its_tcp_options() {
    let lab = any_lab();
    let mut backends = lab.add_backends::<2>();
    let agent = lab.balance(&backends, "algorithm: round-robin, health: {kind: none}");
    backends[0].kill();
    let streams = [(); 2].map(|()| lab.client.connect(lab.frontend()));
    assert!(agent.counter("packets/retried") > 0);
    let sockets = lab.client.run("ss --tcp --info --options state established");
    assert_eq!(sockets.matches("ts sack").count(), 2, "{sockets}");
    assert_eq!(sockets.matches("wscale").count(), 2, "{sockets}");
    for stream in streams {
        stream.assert_echoes(testbed::MIB);
    }
}
