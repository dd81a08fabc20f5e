//! Connections outlive their entry node.

use std::{net::SocketAddr, thread, time::Duration};

use testbed::{Fleet, Host, Lab, MIB, Stream, Subnet, wait_until};

use super::{drop_from, end_drops};
use crate::any_lab;

on_two_wires!(connections_follow_the_vip_to_a_node_with_a_backend_and_on);

fn connections_follow_the_vip_to_a_node_with_a_backend_and_on(lab: &Lab) {
    let fleet = Fleet::new(lab, 2, Subnet::Near);
    let [mut first, mut second, third] = fleet.start_all("nat-source: frontend");
    let vip = fleet.vip.ip();
    let take_vip = |node: usize| {
        fleet.hosts[node].run(&format!("ip address add {vip} dev eth0 preferred_lft 0"));
    };
    let point_client_at = |number: u8| {
        lab.client
            .run(&format!("ip neighbour replace {vip} lladdr 02:00:00:00:00:0{number} dev eth0"));
    };
    let connect = || ["lb2", "lb3"].map(|backend| fleet.connect_to(backend));
    let early = connect();
    second.await_connections(2);

    lab.power_off(&fleet.hosts[0], &mut [&mut first.process]);
    take_vip(1);
    point_client_at(2);
    wait_until("it is active", || second.status()["services"][0]["standby_frontends"][0].is_null());
    let late = connect();
    early.iter().chain(&late).for_each(|stream| stream.assert_echoes(MIB / 4));
    third.await_connections(4);

    // The next holder resets the idle clients of the lost node's own backend, and carries the others.
    lab.power_off(&fleet.hosts[1], &mut [&mut second.process]);
    // The client is slow to learn where the VIP has gone, so the first prompts' answers are lost.
    take_vip(2);
    third.await_log("is silent; connections reset");
    thread::sleep(Duration::from_secs(2));
    point_client_at(3);
    for [lost, kept] in [early, late] {
        lost.await_reset();
        kept.assert_echoes(MIB / 4);
        kept.close();
    }
    third.await_connections(0);
}

/// Two nodes with backends, and a client behind a router that sends the frontend to any one node.
struct ScaleOut<'a> {
    fleet: Fleet<'a>,
    client: Host,
    router: Host,
}

impl<'a> ScaleOut<'a> {
    fn new(lab: &'a Lab) -> Self {
        let mut fleet = Fleet::new(lab, 2, Subnet::Near);
        fleet.vip = SocketAddr::new(Subnet::Routed.address(lab.family, 100), 6443);
        let client = lab.add_host("away", Subnet::Far, 15);
        let router = lab.add_router(&[&client]);
        client.run(&format!("ip route add {} via 198.51.100.254", fleet.vip.ip()));
        for host in &fleet.hosts[1..] {
            host.run("ip route add 198.51.100.0/24 via 192.0.2.254");
        }
        Self { fleet, client, router }
    }

    fn route_to(&self, number: u8) {
        self.router.run(&format!("ip route replace {} via 192.0.2.{number}", self.fleet.vip.ip()));
    }
}

#[test]
fn a_former_entry_node_resets_nothing_when_it_alone_loses_the_backend() {
    let lab = any_lab();
    let site @ ScaleOut { fleet, client, .. } = &ScaleOut::new(&lab);
    let [former, mut second, third] = fleet.start_all("");
    site.route_to(1);
    let streams = [(); 2].map(|()| client.connect_to(fleet.vip, "lb2"));
    third.await_connections(2);
    site.route_to(3);
    drop_from(&lab, &fleet.hosts[0], "IP daddr 192.0.2.2");
    former.await_log("is silent; connections reset: 2");
    third.assert_none_was_reset(&streams);

    // It learns of them again, and of the end of one that does not pass it.
    end_drops(&lab);
    former.await_connections(2);
    site.route_to(1);
    former.await_all_up();
    let [closed, kept] = streams;
    for stream in [&closed, &kept] {
        stream.assert_echoes(1000);
    }
    site.route_to(3);
    thread::sleep(Duration::from_millis(1200));
    closed.close();
    former.await_connections(1);

    lab.power_off(&fleet.hosts[1], &mut [&mut second.process]);
    kept.await_reset();
}

#[test]
fn a_node_that_uses_nat_itself_carries_the_direct_connections_that_move_to_it() {
    let lab = any_lab();
    let site @ ScaleOut { fleet, client, .. } = &ScaleOut::new(&lab);
    let with_nat = lab.start(&fleet.config("forwarding: nat"));
    let agents = [1, 2].map(|node| fleet.start(node, ""));
    agents[1].await_backend(0, "forwarding", "direct");
    agents[1].await_all_up();
    site.route_to(3);
    let stream = client.connect_to(fleet.vip, "lb2");
    assert!(stream.is_seen_as_itself(), "{stream:?}");
    with_nat.await_connections(1);
    site.route_to(1);
    stream.assert_echoes(MIB / 4);
}

#[test]
fn a_router_that_rehashes_resets_nothing() {
    let lab = any_lab();
    let site @ ScaleOut { fleet, client, .. } = &ScaleOut::new(&lab);
    let (agents, mut streams) = (fleet.start_all::<3>("algorithm: round-robin"), Vec::new());
    for number in [1, 2, 3, 1] {
        site.route_to(number);
        streams.extend(client.connect_many(fleet.vip, 2));
        for stream in &streams {
            stream.assert_echoes(MIB / 16);
        }
        for agent in &agents {
            agent.await_connections(streams.len() as u64);
        }
    }
    assert!(streams.iter().all(Stream::is_seen_as_itself), "{streams:?}");

    // A drain on one node resets no connection that enters by another.
    site.route_to(2);
    let newer = client.connect_many(fleet.vip, 2);
    let backend = fleet.backends[0].address.to_string();
    agents[2].await_connections(10);
    fleet.hosts[2].apilb(&["drain", &backend, "--timeout", "1s"]).expect_success();
    agents[2].await_log("is drained");
    agents[1].assert_none_was_reset(&newer);
}
