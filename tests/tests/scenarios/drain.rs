//! Taking a backend out of service.

use nix::sys::signal::Signal;
use testbed::{MIB, wait_until};

use crate::{any_lab, shares};

#[test]
fn a_drained_backend_finishes_its_connections_and_stays_drained() {
    let lab = any_lab();
    let backends = lab.add_backends::<2>();
    let mut agent = lab.balance(&backends, "");
    let mut held: Vec<_> = (0..4).map(|_| lab.client.connect(lab.frontend())).collect();
    held.retain(|stream| stream.backend == "b2");

    lab.balancer.apilb(&["drain", "192.0.2.99:6443"]).expect_error("no service has the backend");
    let mut waiting = lab.balancer.spawn(&mut lab.balancer.apilb_command(&[
        "drain",
        "192.0.2.12:6443",
        "--wait",
    ]));
    for left in ["2 connections left", "1 connection left"] {
        wait_until(left, || waiting.log().contains(left));
        assert_eq!(lab.client.spread(lab.frontend(), 4), shares([("b1", 4)]));
        let stream = held.pop().unwrap();
        stream.assert_echoes(MIB);
        waiting.assert_running();
        stream.close();
    }
    assert_eq!(waiting.wait(), Some(0));

    // As in a reboot, only the state directory is left.
    agent.process.stop(Signal::SIGINT);
    let agent = lab.balance(&backends, "");
    assert_eq!(agent.backends()[1]["draining"], true);
    assert_eq!(lab.client.spread(lab.frontend(), 4), shares([("b1", 4)]));

    lab.balancer.apilb(&["undrain", "192.0.2.12:6443"]).expect_success();
    assert_eq!(lab.client.spread(lab.frontend(), 4), shares([("b1", 2), ("b2", 2)]));
}
