//! Where the packets go.

use std::{io::Read as _, net::SocketAddr};

use socket2::{Domain, SockRef, Socket, Type};
use testbed::{Fleet, Lab, MIB, Stream, Subnet, TIMEOUT, stretched, wait_until};

use super::{drop_from, end_drops, routed};

on_every_wire!(the_backend_sees_the_client_and_answers_it_directly);
on_two_wires!(a_router_and_narrow_links_cost_nothing_but_their_own_mtu);

fn the_backend_sees_the_client_and_answers_it_directly(lab: &Lab) {
    let fleet = Fleet::new(lab, 1, Subnet::Near);
    let agents @ [entry, node] = &fleet.start_all("");
    let stream = fleet.connect_to("lb2");
    // The kernel might give it the other's port, and the backend's node would then track it too.
    let other_port = SocketAddr::new(lab.client_address(), 30_000);
    let plain = lab.client.connect_from(other_port, fleet.backends[0].address);
    lab.assert_fast_path_carries(entry, || stream.assert_echoes(4 * MIB));
    plain.assert_echoes(4 * MIB);
    let mss = |stream: &Stream| SockRef::from(&stream.socket).tcp_mss().unwrap();
    assert_eq!(mss(&stream), mss(&plain));

    // A delayed ACK may pass while the counters are read. Replies would leave a lasting difference.
    wait_until("the counters show that no reply has passed the entry node", || {
        let [xdp, tc, direct] = entry.packets(["xdp", "tc", "direct"]);
        direct == xdp + tc
    });
    let [fast, local] = node.packets(["fast_path", "local"]);
    assert!(4 * fast > 3 * local, "{fast} of {local}");
    let listed = lab.balancer.apilb(&["connections", "--nat", &stream.seen_as.to_string()]);
    assert!(listed.expect_success().contains(&format!(" direct  {}", fleet.backends[0].address)));

    stream.close();
    fleet.connect_to("lb2").abort();
    for agent in agents {
        agent.await_connections(0);
        let status = agent.status();
        assert_eq!(status["warnings"], serde_json::json!([]));
        assert!(!agent.process.log().contains("gets NAT"), "a sound start has a warning");
        assert!(status["resets"].as_object().unwrap().values().all(|count| count == 0), "{status}");
    }
}

fn a_router_and_narrow_links_cost_nothing_but_their_own_mtu(lab: &Lab) {
    let (fleet, router) = routed(lab);
    router.run(&format!("ip route add {} dev eth1 mtu lock 1420", fleet.backends[0].address.ip()));
    router.run(&format!("ip route add {} dev eth0 mtu lock 1300", lab.client_address()));
    let [entry, node] = fleet.start_all("");
    let stream = fleet.connect_to("lb2");
    stream.assert_echoes(MIB);
    // The entry node has told the client of the one link, and passed the router's word of the other on.
    assert!(entry.counter("dropped/too_big") > 0);
    assert!(entry.counter("packets/icmp") > 0 && node.counter("packets/icmp") > 0);
    assert!(lab.client.run(&format!("ip route get {}", fleet.vip.ip())).contains("mtu 1420"));
    stream.close();
    entry.await_connections(0);
}

#[test]
fn a_client_sends_no_more_than_the_entry_node_takes() {
    let lab = crate::any_lab();
    let fleet = Fleet::new(&lab, 1, Subnet::Near);
    lab.balancer.run("ip link set eth0 mtu 1400");
    let _agents = fleet.start_all::<2>("");
    fleet.connect_to("lb2").assert_echoes(MIB);
}

#[test]
fn a_handshake_needs_no_report_in_time() {
    let lab = crate::any_lab();
    let fleet = Fleet::new(&lab, 1, Subnet::Near);
    let [entry, _node] = fleet.start_all("");
    // Byte 76 of the segment that carries a report has the reported flags.
    drop_from(&lab, &fleet.hosts[1], "tcp sport 61000-61999 @th,608,8 0x12");
    let stream = fleet.connect_to("lb2");
    end_drops(&lab);
    entry.await_connections(1);
    assert_eq!(entry.counter("dropped/out_of_state"), 0);
    stream.assert_echoes(MIB);
    stream.close();
    entry.await_connections(0);
}

#[test]
fn a_client_keeps_a_port_that_the_backend_has_in_time_wait() {
    let lab = crate::any_lab();
    let mut fleet = Fleet::new(&lab, 1, Subnet::Near);
    fleet.backends[0].kill();
    let listener = fleet.hosts[1].listen(fleet.backends[0].address);
    let [entry, _node] = fleet.start_all("health: {kind: none}");
    let from = SocketAddr::new(lab.client_address(), 40_000);
    for _ in 0..2 {
        let connect = || {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
            socket.bind(&from.into())?;
            socket.connect_timeout(&fleet.vip.into(), stretched(TIMEOUT)).map(|()| socket)
        };
        let mut client = lab.client.inside(connect).unwrap();
        // The server closes first.
        assert_eq!(listener.accept().unwrap().1, from);
        client.read_to_end(&mut Vec::new()).unwrap();
        drop(client);
        entry.await_connections(0);
        wait_until("the client's port is free", || lab.client.run("ss -Htan").is_empty());
        assert!(fleet.hosts[1].run("ss -Htn state time-wait").contains(&from.to_string()));
    }
}
