//! Which interfaces take clients, and what is said of the others.

use std::{fs, net::SocketAddr};

use serde_json::json;
use testbed::{Carrier, Lab, MIB, Subnet, Verdict, wait_until};

use crate::{
    default_lab,
    foreign::{Foreign, has_tcx},
};

#[test]
fn a_bare_port_reaches_a_second_network_only_through_a_pattern() {
    let lab = default_lab();
    lab.add_second_interface();
    let (client, [backend]) = (lab.add_host("away", Subnet::Far, 15), lab.add_backends());
    let pod = lab.add_pod(3, true);
    // What kube-proxy keeps on a device that is down are the services' addresses, and not ours.
    let service = Subnet::Far.address(lab.family, 200);
    lab.balancer.run("ip link add kube-ipvs0 type bridge");
    lab.balancer.run(&format!("ip address add {service} dev kube-ipvs0"));
    let second = SocketAddr::new(Subnet::Far.address(lab.family, 1), 443);
    let config = lab.config(second, &[backend.address], "").replace(&second.to_string(), ":443");

    let agent = lab.start(&config);
    client.assert_refused(second);
    let warnings = agent.status()["warnings"].clone();
    let is_it = |warning: &serde_json::Value| warning.to_string().contains("not served on eth1");
    assert!(matches!(&warnings.as_array().unwrap()[..], [only] if is_it(only)), "{warnings}");

    agent.reload(&format!("interfaces: ['*', 'wg*']\n{config}")).expect_success();
    client.connect(second).assert_echoes(MIB);
    let bridge = SocketAddr::new(Subnet::Routed.address(lab.family, 1), 443);
    wait_until("the pod is served", || agent.status()["local_interfaces"] == json!(["lo", "pod3"]));
    pod.connect(bridge).assert_echoes(MIB);
    let status = agent.status();
    assert_eq!(status["warnings"], json!(["`wg*` in `interfaces` matches no interface yet"]));
    assert!(!status["services"][0]["frontends"].to_string().contains(&service.to_string()));

    agent.reload(&format!("interfaces: ['eht*']\n{config}")).expect_error("matches no interface");
    agent.reload(&format!("interfaces: [*]\n{config}")).expect_error("in quotes");
    client.connect(second).assert_echoes(1000);
}

/// Leaves no room for our program at tc ingress. Returns what undoes that.
fn block_tc<'a>(lab: &'a Lab, interface: &'static str) -> impl FnOnce() + 'a {
    /// The most programs that TCX takes at one hook.
    const ROOM: usize = 63;

    let has_tcx = has_tcx(&lab.balancer);
    if has_tcx {
        for number in 0..ROOM {
            let program = Foreign::load(lab, &format!("p{number}"), Verdict::PassesOn);
            program.on(interface).attach_first("ingress");
        }
    } else {
        lab.balancer.run(&format!("tc qdisc add dev {interface} ingress"));
    }
    move || {
        if has_tcx {
            fs::remove_file(lab.sandbox.path("bpf/p0_ingress")).unwrap();
        } else {
            lab.balancer.run(&format!("tc qdisc del dev {interface} ingress"));
        }
    }
}

#[test]
fn an_interface_that_takes_no_program_blocks_nothing_else() {
    let lab = default_lab();
    lab.expect_carrier(Carrier::Tc("these are veths"));
    lab.add_second_interface();
    let (host, [near]) = (lab.add_host("away", Subnet::Far, 15), lab.add_backends());
    let far = lab.serve(&host, SocketAddr::new(Subnet::Far.address(lab.family, 15), 6443));
    let unblock = block_tc(&lab, "eth1");
    let config = |port| lab.config(lab.node(port), &[near.address, far.address], "");

    let agent = lab.start(&config(443));
    assert!(agent.warns_of("cannot attach to tc on eth1"));
    agent.reload(&format!("local-clients: false\n{}", config(444))).expect_success();
    lab.add_cable(1, &host, testbed::Medium::Ethernet);
    agent.reload(&config(445)).expect_success();
    assert_eq!(lab.client.spread(lab.node(445), 4), crate::shares([("b1", 4)]));

    let there = SocketAddr::new(Subnet::Far.address(lab.family, 1), 443);
    agent.reload(&lab.config(there, &[near.address], "")).expect_success();
    lab.balancer.apilb(&["ready"]).expect_error("not attached to the interface of");
    unblock();
    wait_until("it is ready", || lab.balancer.apilb(&["ready"]).code == Some(0));
    host.connect(there).assert_echoes(MIB);
    assert_eq!(agent.status()["warnings"], json!([]));
}
