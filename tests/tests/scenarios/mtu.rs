//! Paths whose MTUs differ. An echo is large in both directions.

use std::{
    io::{self, Write as _},
    net::{SocketAddr, TcpStream},
};

use testbed::{Agent, Carrier, Host, Lab, MIB, Subnet, TIMEOUT, stretched, wait_until};

on_two_wires!(
    a_narrow_link_towards_the_backend,
    a_narrow_link_towards_the_client,
    one_of_our_interfaces_is_narrow,
    one_of_our_interfaces_narrows_later,
    jumbo_frames,
);

/// The ends' own links stay wide, so only ICMP can tell them.
fn narrow_route(lab: &Lab, router: &Host, far_host: u8) {
    router.run(&format!(
        "ip route add {} dev eth1 mtu lock 1300",
        Subnet::Far.address(lab.family, far_host)
    ));
}

fn far_backend(lab: &Lab) -> testbed::Backend {
    lab.serve(
        &lab.add_host("far", Subnet::Far, 14),
        SocketAddr::new(Subnet::Far.address(lab.family, 14), 6443),
    )
}

fn a_narrow_link_towards_the_backend(lab: &Lab) {
    lab.expect_carrier(Carrier::XdpAndTc("two clients are local"));
    let backend = far_backend(lab);
    narrow_route(lab, &lab.add_router(&[&backend.host]), 14);
    let (agent, pod) = (lab.balance(&[backend], ""), lab.add_pod(2, false));
    wait_until("the pod is served", || agent.status()["local_interfaces"][1] == "pod2");
    for client in [&lab.client, &lab.balancer, &pod] {
        let relayed = agent.counter("packets/icmp");
        client.connect(lab.frontend()).assert_echoes(MIB);
        assert!(agent.counter("packets/icmp") > relayed, "{}", client.name);
    }
}

fn a_narrow_link_towards_the_client(lab: &Lab) {
    lab.expect_carrier(Carrier::XdpAndTc("one backend is local"));
    let client = lab.add_host("away", Subnet::Far, 15);
    narrow_route(lab, &lab.add_router(&[&client]), 15);
    let ([remote], local) = (lab.add_backends(), lab.serve(&lab.balancer, lab.node(6443)));
    let agent = lab.start(&lab.config(lab.node(443), &[remote.address, local.address], ""));
    agent.await_all_up();
    for backend in ["b1", "lb"] {
        let relayed = agent.counter("packets/icmp");
        client.connect_to(lab.node(443), backend).assert_echoes(MIB);
        assert!(agent.counter("packets/icmp") > relayed, "{backend}");
    }
}

fn through_two_interfaces(lab: &Lab) -> Agent {
    lab.add_second_interface();
    lab.balance(&[far_backend(lab)], "")
}

/// A reload reads the host's network too.
fn set_mtu(lab: &Lab, interface: &str, mtu: u32) {
    lab.balancer.run(&format!("ip link set {interface} mtu {mtu}"));
    lab.balancer.apilb(&["reload"]).expect_success();
}

fn one_of_our_interfaces_is_narrow(lab: &Lab) {
    let agent = through_two_interfaces(lab);
    for interface in ["eth0", "eth1"] {
        set_mtu(lab, interface, 1300);
        lab.client.connect(lab.frontend()).assert_echoes(MIB);
        set_mtu(lab, interface, 1500);
    }
    assert_eq!(agent.counter("dropped/too_big"), 0, "the handshake settles it");
}

fn one_of_our_interfaces_narrows_later(lab: &Lab) {
    let agent = through_two_interfaces(lab);
    let mut socket = lab.client.inside(|| TcpStream::connect(lab.frontend())).unwrap();
    socket.set_read_timeout(Some(stretched(TIMEOUT))).unwrap();
    socket.set_write_timeout(Some(stretched(TIMEOUT))).unwrap();
    set_mtu(lab, "eth1", 1300);
    // The answer is short, since a long one would be lost before it reached us.
    write!(socket, "GET / HTTP/1.0\r\nPadding: {}\r\n\r\n", "x".repeat(MIB)).unwrap();
    assert!(io::read_to_string(socket).unwrap().ends_with("far\n"));
    assert!(agent.counter("dropped/too_big") > 0);
}

fn jumbo_frames(lab: &Lab) {
    lab.expect_carrier(Carrier::XdpAndTc("one backend is local"));
    let ([remote], local) = (lab.add_backends(), lab.serve(&lab.balancer, lab.node(6443)));
    for host in [&lab.client, &lab.balancer, &remote.host] {
        host.run("ip link set eth0 mtu 9000");
        lab.at_switch(host, "mtu 9000");
    }
    let agent = lab.start(&lab.config(lab.node(443), &[remote.address, local.address], ""));
    agent.await_all_up();
    for backend in ["lb", "b1"] {
        let stream = lab.client.connect_to(lab.node(443), backend);
        stream.assert_echoes(4 * MIB);
        assert!(socket2::SockRef::from(&stream.socket).tcp_mss().unwrap() > 8000);
    }
    lab.assert_hook_carried(&agent);
}
