//! The config changes while `apilb vip` runs.

use std::{net::SocketAddr, thread};

use nix::sys::signal::Signal;
use serde_json::json;
use testbed::{Carrier, Family, Lab, wait_until};

use super::{LONG_STOP, Node, Site};

/// One service on `:6443`, whose backend is b1.
fn services(lab: &Lab) -> String {
    lab.config_of("{name: api, frontends: [':6443'], backends: ['192.0.2.11:6443']}")
}

/// A node with [`services`] that holds the VIP 192.0.2.100.
fn start_alone(lab: &Lab) -> Node {
    let ([backend], host) = (lab.add_backends(), lab.balancer.clone());
    let agent = lab.start(&format!("{}vip: 192.0.2.100", services(lab)));
    let file = lab.sandbox.path("apilb.yaml").display().to_string();
    let vip = host.spawn(&mut host.apilb_command(&["vip", "--config", &file]));
    wait_until("it holds the VIP", || agent.status()["vip"]["held"] == true);
    Node { host, agent, vip, backend }
}

#[test]
fn it_follows_the_agents_reloads() {
    let lab = crate::default_lab();
    lab.expect_carrier(Carrier::Nothing("nobody connects"));
    let (_backend, host, services) = (lab.add_backends::<1>(), &lab.balancer, services(&lab));
    let (agent, file) =
        (lab.start(&services), lab.sandbox.path("apilb.yaml").display().to_string());
    host.apilb(&["vip", "--config", &file]).expect_error("has no `vip`");
    host.apilb(&["vip", "--config", &file, "--if-unset", "exit"]).expect_success();

    // As another keepalived has it, from which the node is about to go over.
    host.run("ip address add 192.0.2.102/24 dev eth0");
    agent.reload(&format!("{services}vip: 192.0.2.102")).expect_success();
    agent.reload(&services).expect_success();

    let mut vip =
        host.spawn(&mut host.apilb_command(&["vip", "--config", &file, "--if-unset", "wait"]));
    let reload = |line: &str, held: [bool; 2]| {
        agent.reload(&format!("{services}{line}")).expect_success();
        wait_until(&format!("it has {held:?}"), || {
            [100, 101].map(|it| host.has_address(lab.address(it))) == held
        });
    };
    reload("vip: 192.0.2.100", [true, false]);
    reload("vip: [192.0.2.100, 192.0.2.101]", [true, true]);
    assert!(!vip.log().contains("removing VIPs"));
    reload("", [false, false]);
    assert_eq!(vip.stop(Signal::SIGTERM), Some(0));
}

#[test]
fn a_reload_with_a_vip_that_does_not_fit_the_host_is_refused() {
    let lab = crate::default_lab();
    let (node, old) = (start_alone(&lab), SocketAddr::new(lab.address(100), 6443));
    let config = lab.config("203.0.113.1:6443".parse().unwrap(), &[node.backend.address], "");
    node.agent.reload(&format!("{config}vip: 203.0.113.1")).expect_error("interface: NAME");
    lab.client.connect(old).assert_echoes(1000);
}

#[test]
fn an_address_that_an_agent_starts_with_is_taken_once_it_fits_the_host() {
    let lab = crate::default_lab();
    lab.expect_carrier(Carrier::Nothing("nobody connects"));
    let mut node = start_alone(&lab);
    node.agent.process.stop(Signal::SIGTERM);
    node.agent = lab.start(&format!("{}vip: [192.0.2.100, 203.0.113.1]", services(&lab)));
    node.await_log("keeping the running config: no Ethernet interface");
    assert!(node.agent.warns_of("lacks its address 203.0.113.1"));
    assert!(node.host.apilb(&["doctor"]).stdout.contains("interface: NAME"));
    // The address holds up no other change.
    node.host.apilb(&["reload"]).expect_success();

    node.host.run("ip address add 203.0.113.2/24 dev eth0");
    wait_until("it has both", || node.agent.status()["warnings"] == json!([]));
    assert!(node.host.has_address([203, 0, 113, 1].into()));
    assert!(!node.vip.log().contains("removing VIPs"));
}

#[test]
fn a_node_with_no_frontend_on_the_vip_gives_it_up() {
    let lab = crate::default_lab();
    lab.expect_carrier(Carrier::Nothing("nobody connects"));
    let node = start_alone(&lab);
    let config = lab.config(lab.frontend(), &[node.backend.address], "");
    node.agent.reload(&format!("{config}vip: 192.0.2.100")).expect_success();
    wait_until("it has given the VIP up", || !node.host.has_address(lab.address(100)));
    node.await_log("may not hold the VIP: no service has a frontend on it");
}

#[test]
fn a_change_of_the_config_node_by_node_makes_no_second_holder() {
    let lab = crate::default_lab();
    lab.expect_carrier(Carrier::Nothing("nobody connects"));
    let site = Site::init(&lab, 2, &[Family::V4]);
    let [holder, mut standby] = site.start::<2>();
    site.edit(|text| text.replace("[192.0.2.100]", "[192.0.2.100, 192.0.2.99]"));
    holder.host.apilb(&["reload"]).expect_success();
    wait_until("the holder has the new address", || holder.host.has_address(lab.address(99)));
    thread::sleep(LONG_STOP);
    assert!(!standby.vip.log().contains("MASTER STATE"));

    // The holder no longer tells the other node that it lives.
    site.edit(|text| {
        text.replace("peers: [192.0.2.1, 192.0.2.2]", "peers: [192.0.2.1, 192.0.2.3]")
    });
    standby.host.apilb(&["reload"]).expect_success();
    assert_eq!(standby.vip.wait(), Some(1));
    let cause = "`peers` has no address of this host";
    assert!(standby.vip.log().contains(cause));
    standby.host.apilb(&["vip", "--config", &site.config]).expect_error(cause);
    assert!(holder.host.has_address(site.address));
}
