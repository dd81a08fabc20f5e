//! The host changes under the agent.

use testbed::{Carrier, MIB, wait_until};

use crate::{any_lab, pins};

#[test]
fn removed_programs_are_put_back() {
    let lab = any_lab();
    let agent = lab.balance(&lab.add_backends::<1>(), "");
    pins::remove_programs(&lab);
    agent.await_log("a program was removed from eth0");
    wait_until("XDP is back", || lab.balancer.run("ip link show eth0").contains("xdp"));
    lab.client.connect(lab.frontend()).assert_echoes(4 * MIB);
    lab.assert_hook_carried(&agent);
}

#[test]
fn a_connection_outlives_a_flap_and_a_new_interface() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::SomeXdp("each change of the link empties the neighbour table"));
    let backends = lab.add_backends::<1>();
    let agent = lab.balance(&backends, "");
    let watch = lab.client.connect(lab.frontend());

    lab.balancer.run("ip link set eth0 down");
    agent.await_state(backends[0].address, "down");
    lab.balancer.run("ip link set eth0 up");
    agent.await_all_up();
    watch.assert_echoes(MIB);

    lab.balancer.run("ip link delete eth0");
    wait_until("the interface is missed", || lab.balancer.apilb(&["status"]).code == Some(1));
    lab.replace_interface();
    wait_until("it is attached again", || lab.balancer.apilb(&["status"]).code == Some(0));
    agent.await_all_up();
    watch.assert_echoes(MIB);
    let before = agent.counter("packets/xdp");
    wait_until("XDP carries it on the new interface", || {
        watch.assert_echoes(1000);
        agent.counter("packets/xdp") > before
    });
}
