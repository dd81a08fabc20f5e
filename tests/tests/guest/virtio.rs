//! Native XDP in a real driver, with default settings, as on a cloud's virtual machine.

use std::{
    process::Command,
    sync::{Mutex, PoisonError},
};

use serde_json::Value;
use testbed::{Family, Host, Lab, Output, Subnet, Wire, wait_until};

use crate::{assert_balances, configure, interface};

/// The guest's two NICs. Outside, their taps share a bridge.
const ENDS: [&str; 2] = ["02:00:00:00:ff:00", "02:00:00:00:ff:01"];
/// Held by the test that has them.
static CABLE: Mutex<()> = Mutex::new(());

/// Moves a NIC to a host. The kernel hands it back a moment after that host has gone.
fn take(mac: &str, host: &Host, new_name: &str) {
    let ip = |arguments: &[&str]| Output::of(Command::new("ip").args(arguments)).expect_success();
    let find = || {
        let links: Vec<Value> = serde_json::from_str(&ip(&["-json", "link"])).unwrap();
        links.into_iter().find(|link| link["address"] == mac)
    };
    wait_until("there is the virtio NIC of `cargo xtask test --kernel`", || find().is_some());
    let link = find().unwrap();
    let name = link["ifname"].as_str().unwrap();
    ip(&["link", "set", name, "netns", &host.namespace, "name", new_name]);
}

fn native_xdp_carries_the_traffic(family: Family) {
    let _cable = CABLE.lock().unwrap_or_else(PoisonError::into_inner);
    let lab = Lab::new(Wire::TcOffloaded, family);
    lab.balancer.run("ip link delete eth0");
    take(ENDS[0], &lab.balancer, "eth0");
    take(ENDS[1], lab.switch(), "uplink");
    lab.switch().run("ip link set uplink up master Near");
    configure(&lab.balancer, "eth0", Subnet::Near, 1);
    assert!(lab.balancer.run("ethtool --driver eth0").contains("virtio_net"));

    let agent = lab.balance(&lab.add_backends::<2>(), "");
    assert_eq!(interface(&agent, "eth0")["datapath"], "xdp");
    assert_balances(&lab.client, lab.frontend());
    let (xdp, tc) = (agent.counter("packets/xdp"), agent.counter("packets/tc"));
    // Four mebibytes are some 2,900 full frames.
    assert!(xdp > 2800 && xdp > 10 * tc, "xdp {xdp}, tc {tc}");
    let fast = agent.counter("packets/fast_path");
    assert!(4 * fast > 3 * xdp, "fast_path {fast} of xdp {xdp}");

    // A backend on the host itself: XDP chooses it, and tc translates.
    let local = lab.serve(&lab.balancer, lab.node(7443));
    agent.reload(&lab.config(lab.frontend(), &[local.address], "")).expect_success();
    agent.await_all_up();
    lab.client.connect(lab.frontend()).assert_echoes(testbed::MIB);
}

#[test]
fn native_xdp_carries_ipv4() {
    native_xdp_carries_the_traffic(Family::V4);
}

#[test]
fn native_xdp_carries_ipv6() {
    native_xdp_carries_the_traffic(Family::V6);
}
