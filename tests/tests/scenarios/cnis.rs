//! Calico, Cilium and kube-proxy on the same node, by stand-ins that follow their source.

use std::{
    os::fd::{AsFd as _, BorrowedFd},
    process::Command,
};

use aya::maps::{Array, IterableMap as _};
use serde_json::json;
use testbed::{Carrier, Family, MIB, Pair, Program, Subnet, Wire, wait_until};

use crate::{foreign::Foreign, lab_on};

#[test]
fn calicos_ebpf_dataplane_drops_none_of_our_packets() {
    let lab = &lab_on(Wire::TcOffloaded, Family::V4);
    let flows = Array::<_, [u8; 1 << 16]>::create(1, 0).unwrap();
    for direction in ["ingress", "egress"] {
        let load =
            |_: BorrowedFd| Program::like_calico(flows.map().fd().as_fd(), direction == "egress");
        Foreign::of(lab, direction, load).attach_first(direction);
    }
    let ([b1, b2], local) = (lab.add_backends(), lab.serve(&lab.balancer, lab.node(6443)));
    let agent = lab.start(&lab.config(lab.node(443), &[b1.address, b2.address, local.address], ""));
    agent.await_all_up();
    let streams = ["b1", "b2", "lb"].map(|name| lab.client.connect_to(lab.node(443), name));
    for stream in &streams {
        stream.assert_echoes(MIB / 4);
    }
    // The agent's own segments pass egress too.
    lab.silence(&b1.host);
    streams[0].await_reset();
}

#[test]
fn cilium_sees_none_of_its_flags_set_by_us() {
    let lab = &lab_on(Wire::TcOffloaded, Family::V4);
    let theirs = ["ingress", "egress"].map(|direction| {
        let program = Foreign::of(lab, direction, Program::like_cilium);
        program.attach_first(direction);
        program
    });
    let ([mut remote], local) = (lab.add_backends(), lab.serve(&lab.balancer, lab.node(6443)));
    let options = "algorithm: round-robin, health: {kind: none}";
    let agent = lab.start(&lab.config(lab.node(443), &[remote.address, local.address], options));
    lab.client.connect_to(lab.node(443), "b1").assert_echoes(1000);
    // A SYN that is retried has our mark when it goes on to the local backend.
    remote.kill();
    wait_until("a SYN is retried", || {
        assert_eq!(lab.client.connect(lab.node(443)).backend, "lb");
        agent.counter("packets/retried") > 0
    });
    assert_eq!(theirs.each_ref().map(Foreign::packets), [0, 0]);
}

/// Felix removes each XDP program that is not its own, and stalls its updates while that fails.
#[test]
fn xdp_makes_way_for_felix() {
    let lab = &lab_on(Wire::TcOffloaded, Family::V4);
    let host = &lab.balancer;
    // Unlike a veth, a tap gets native XDP by default.
    host.run("ip tuntap add nic0 mode tap");
    host.run(&format!("ip address add {} dev nic0", Subnet::Far.prefix(lab.family, 1)));
    let [backend] = lab.add_backends();
    let config = lab.config(lab.frontend(), &[backend.address], "");
    let agent = lab.start(&format!("interfaces: [eth0, nic0]\n{config}"));
    let nic = || agent.status()["interfaces"][1].clone();
    let felix_resyncs = || {
        let removal = ["link", "set", "dev", "nic0", "xdpdrv", "off"];
        host.output(Command::new("ip").args(removal)).code == Some(0)
    };
    assert!(nic()["datapath"] == "xdp" && !felix_resyncs());
    let stream = lab.client.connect(lab.frontend());

    host.run("ip link add cali12345678901 type veth");
    wait_until("Felix gets on", felix_resyncs);
    wait_until("the status says why", || nic()["note"].to_string().contains("Calico"));
    // Felix outlives the last pod.
    host.run("ip link delete cali12345678901");
    host.apilb(&["reload"]).expect_success();
    assert!(nic()["datapath"] == "tc" && felix_resyncs());
    stream.assert_echoes(MIB);
    lab.expect_carrier(Carrier::Tc("eth0 is a veth"));
}

/// In IPVS mode, kube-proxy gives every node each Service's external address, which may be the VIP.
#[test]
fn a_vip_on_kube_ipvs0_makes_no_node_its_holder() {
    let lab = &lab_on(Wire::TcOffloaded, Family::V4);
    let pair = Pair::new(lab);
    for host in &pair.hosts {
        host.run("ip link add kube-ipvs0 type bridge");
        host.run(&format!("ip address add {} dev kube-ipvs0", pair.vip.ip()));
        // Its `strictARP`.
        host.sysctl("ipv4/conf/all/arp_ignore", "1");
        host.sysctl("ipv4/conf/all/arp_announce", "2");
    }
    let agents = pair.start_both();
    pair.announce(0, &[&lab.client, &pair.backends[2].host]);
    let service = |node: usize| agents[node].status()["services"][0].clone();
    assert_eq!(service(0)["held_frontends"], service(1)["standby_frontends"]);
    assert_eq!(service(1)["held_frontends"], json!([]));
    assert_eq!(agents[1].status()["interfaces"].as_array().unwrap().len(), 1);
    pair.hosts[1].connect(pair.vip).assert_echoes(1000);

    let stream = lab.client.connect_to(pair.vip, "b1");
    wait_until("the standby has it", || agents[1].each_backend("connections")[2] > 0);
    pair.move_vip(1, &agents);
    stream.assert_echoes(MIB);
}
