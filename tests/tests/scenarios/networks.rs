//! Networks that change, and packets that are out of the ordinary.

use std::{
    io::{Read as _, Write as _},
    net::SocketAddr,
    os::fd::AsRawFd as _,
};

use testbed::{Carrier, Family, Lab, MIB, Stream, Subnet, TIMEOUT, stretched, wait_until};

use crate::shares;

on_two_wires!(
    a_vip_comes_and_goes,
    a_gateways_mac_address_changes,
    the_address_is_on_a_bridge,
    segments_have_ip_options,
    ports_are_reused_against_time_wait,
    an_unreachable_backend_is_passed_over_at_once,
    nat_addresses_multiply_the_ports,
);

fn a_vip_comes_and_goes(lab: &Lab) {
    let [backend] = lab.add_backends();
    let (exact, any) =
        (SocketAddr::new(lab.address(100), 6443), SocketAddr::new(lab.address(100), 443));
    let agent = lab.start(&lab.config_of(&format!(
        "{{name: api, frontends: ['{exact}', ':443'], backends: ['{}']}}",
        backend.address
    )));
    let has_vip =
        || agent.status()["services"][0]["frontends"].to_string().contains(&any.to_string());
    let on_node = lab.client.connect(lab.node(443));
    for _ in 0..2 {
        let vip = lab.add_vip();
        wait_until("the VIP is a frontend", has_vip);
        for frontend in [exact, any] {
            lab.client.connect(frontend).assert_echoes(MIB);
        }
        lab.balancer.run(&format!("ip address del {vip} dev eth0"));
        wait_until("the VIP is gone", || !has_vip());
        on_node.assert_echoes(MIB);
    }
}

fn a_gateways_mac_address_changes(lab: &Lab) {
    let (server, client) =
        (lab.add_host("far", Subnet::Far, 14), lab.add_host("away", Subnet::Far, 15));
    let router = lab.add_router(&[&server, &client]);
    let backend = lab.serve(&server, SocketAddr::new(Subnet::Far.address(lab.family, 14), 6443));
    let _agent = lab.balance(&[backend], "");
    let streams = [&lab.client, &client].map(|client| client.connect(lab.frontend()));
    router.sysctl("ipv4/conf/eth0/arp_notify", "1");
    router.sysctl("ipv6/conf/eth0/ndisc_notify", "1");
    router.run("ip link set eth0 address 02:00:00:00:09:09");
    for stream in streams {
        stream.assert_echoes(MIB);
    }
}

fn the_address_is_on_a_bridge(lab: &Lab) {
    lab.expect_carrier(Carrier::Tc("a bridge has no native XDP"));
    let host = &lab.balancer;
    host.run("ip link add br0 up address 02:00:00:00:08:01 type bridge mcast_snooping 0");
    host.run("ip address flush dev eth0");
    host.run("ip link set eth0 master br0");
    host.run(&format!("ip address add {} dev br0", Subnet::Near.prefix(lab.family, 1)));
    let ([remote], local) = (lab.add_backends(), lab.serve(host, lab.node(6443)));
    let agent = lab.start(
        &lab.config(lab.node(443), &[remote.address, local.address], "")
            .replace("datapath: xdp", ""),
    );
    agent.await_all_up();
    assert_eq!(agent.status()["interfaces"].as_array().unwrap().len(), 1);
    assert_eq!(agent.status()["interfaces"][0]["name"], "br0");
    for client in [&lab.client, host] {
        for backend in ["b1", "lb"] {
            client.connect_to(lab.node(443), backend).assert_echoes(MIB);
        }
    }
}

#[expect(unsafe_code, reason = "no crate wraps these options")]
fn set_option(stream: &Stream, level: i32, name: i32, value: &[u8]) {
    let length = value.len().try_into().unwrap();
    // SAFETY: the value has the length that is given with it.
    let status = unsafe {
        libc::setsockopt(stream.socket.as_raw_fd(), level, name, value.as_ptr().cast(), length)
    };
    assert_eq!(status, 0, "{}", std::io::Error::last_os_error());
}

fn segments_have_ip_options(lab: &Lab) {
    lab.expect_carrier(Carrier::XdpAndTc("one backend is local"));
    let ([remote], local) = (lab.add_backends(), lab.serve(&lab.balancer, lab.node(6443)));
    let agent = lab.start(&lab.config(lab.node(443), &[remote.address, local.address], ""));
    agent.await_all_up();
    for backend in ["b1", "lb"] {
        let stream = lab.client.connect_to(lab.node(443), backend);
        if lab.family == Family::V4 {
            set_option(&stream, libc::IPPROTO_IP, libc::IP_OPTIONS, &[1; 8]);
        } else {
            for header in [libc::IPV6_HOPOPTS, libc::IPV6_DSTOPTS] {
                set_option(&stream, libc::IPPROTO_IPV6, header, &[0, 0, 1, 4, 0, 0, 0, 0]);
            }
        }
        stream.assert_echoes(MIB);
    }
}

/// Only IPv4 routers fragment, and TCP over IPv6 never does. `packets::bad_input` has both families.
#[test]
fn fragments_are_dropped_and_counted() {
    let lab = crate::any_lab();
    let client = lab.add_host("away", Subnet::Far, 15);
    let (router, backends) = (lab.add_router(&[&client]), lab.add_backends::<1>());
    let agent = lab.balance(&backends, "");
    let stream = client.connect(lab.frontend());
    set_option(
        &stream,
        libc::IPPROTO_IP,
        libc::IP_MTU_DISCOVER,
        &libc::IP_PMTUDISC_DONT.to_ne_bytes(),
    );
    router.run("ip route add 192.0.2.1 dev eth0 mtu lock 600");
    stream.io().write_all(&[7; 1000]).unwrap();
    wait_until("a fragment is counted", || agent.counter("dropped/fragment") > 0);
    assert_eq!(backends[0].host.statistic("IpReasmReqds"), 0);

    router.run("ip route del 192.0.2.1");
    let mut echo = [0; 1000];
    stream.io().read_exact(&mut echo).unwrap();
    assert_eq!(echo, [7; 1000]);
}

/// The backend closes first, and the next client's sequence numbers and timestamps are unrelated.
fn ports_are_reused_against_time_wait(lab: &Lab) {
    lab.expect_carrier(Carrier::XdpAndTc("tc retries the SYNs that meet TIME_WAIT"));
    let (other, [backend]) = (lab.add_host("other", Subnet::Near, 9), lab.add_backends());
    let config = lab.config(lab.frontend(), &[backend.address], "health: {kind: none}");
    let agent = lab.start(&format!("nat-ports: 2000-2015\n{config}"));
    for client in [&lab.client, &other].into_iter().cycle().take(6) {
        client.inside(|| {
            for _ in 0..16 {
                let mut socket =
                    std::net::TcpStream::connect_timeout(&lab.frontend(), stretched(TIMEOUT))
                        .unwrap();
                socket.set_read_timeout(Some(stretched(TIMEOUT))).unwrap();
                socket.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
                assert!(std::io::read_to_string(socket).unwrap().ends_with("b1\n"));
            }
        });
    }
    assert!(backend.host.run("ss -Htn state time-wait").lines().count() > 0);
    assert!(agent.counter("packets/retried") > 0, "no port was in TIME_WAIT");
}

fn an_unreachable_backend_is_passed_over_at_once(lab: &Lab) {
    lab.expect_carrier(Carrier::Deferred(
        "no probe resolves the neighbours before its few packets",
    ));
    let (router, [near]) = (lab.add_router(&[]), lab.add_backends());
    let far = SocketAddr::new(Subnet::Far.address(lab.family, 14), 6443);
    router.run(&format!("ip route add unreachable {}", far.ip()));
    let agent = lab.start(&lab.config(
        lab.frontend(),
        &[near.address, far],
        "algorithm: round-robin, health: {kind: none}",
    ));
    assert_eq!(lab.client.spread(lab.frontend(), 2), shares([("b1", 2)]));
    assert_eq!(
        (agent.counter("packets/retried"), lab.client.statistic("TcpExtTCPSynRetrans")),
        (1, 0)
    );
}

fn nat_addresses_multiply_the_ports(lab: &Lab) {
    let [backend] = lab.add_backends();
    // One that the host has, and two that are routed to it.
    let pool = [
        lab.add_vip(),
        Subnet::Routed.address(lab.family, 1),
        Subnet::Routed.address(lab.family, 2),
    ];
    backend.host.run(&format!(
        "ip route add {} via {}",
        Subnet::Routed.prefix(lab.family, 0),
        lab.frontend().ip()
    ));
    let config = format!(
        "nat-ports: 2000-2009\n{}",
        lab.config(lab.frontend(), &[backend.address], "health: {kind: none}")
    );
    let agent = lab
        .start(&format!("nat-addresses: {:?}\n{config}", pool.map(|address| address.to_string())));
    let streams = [(); 30].map(|()| lab.client.connect(lab.frontend()));
    lab.client.assert_refused(lab.frontend());
    for address in pool {
        assert_eq!(streams.iter().filter(|stream| stream.seen_as.ip() == address).count(), 10);
    }

    agent.reload(&config).expect_success();
    assert_eq!(lab.client.connect(lab.frontend()).seen_as.ip(), lab.frontend().ip());
    for stream in streams {
        stream.assert_echoes(MIB / 16);
    }
}
