//! What NAT promises holds with direct return too.

use std::{thread, time::Duration};

use nix::sys::signal::Signal;
use testbed::{Fleet, Lab, MIB, Subnet, next_layout_binary, wait_until};

use crate::{any_lab, shares};

on_two_wires!(a_refusal_is_retried_and_a_lost_backends_clients_are_reset);

fn a_refusal_is_retried_and_a_lost_backends_clients_are_reset(lab: &Lab) {
    let mut fleet = Fleet::new(lab, 2, Subnet::Near);
    // No probe notices the first loss.
    let [entry, _second, mut third] = fleet.start_all("health: {interval: 60s}, slow-start: never");
    assert_eq!(lab.client.spread(fleet.vip, 10), shares([("lb2", 5), ("lb3", 5)]));
    let killed = fleet.connect_to("lb2");
    killed.assert_echoes(1000);
    fleet.backends[0].kill();
    drop(killed);
    let streams = lab.client.connect_many(fleet.vip, 6);
    assert!(streams.iter().all(|it| it.backend == "lb3" && it.is_seen_as_itself()), "{streams:?}");
    assert!(entry.each_backend("retried_syns")[0] > 0);
    assert_eq!(lab.client.statistic("TcpExtTCPSynRetrans"), 0);
    entry.await_connections(6);

    fleet.backends[0].restart();
    lab.sandbox.write("lb.yaml", &fleet.config("forwarding: direct"));
    lab.balancer.apilb(&["reload"]).expect_success();
    entry.await_all_up();
    wait_until("its refusal is forgotten", || lab.client.connect(fleet.vip).backend == "lb2");
    let spared = fleet.connect_to("lb2");
    lab.power_off(&fleet.hosts[2], &mut [&mut third.process]);
    streams.iter().for_each(testbed::Stream::await_reset);
    spared.assert_echoes(1000);
}

#[test]
fn the_last_backends_refusal_reaches_the_client() {
    let lab = any_lab();
    let mut fleet = Fleet::new(&lab, 1, Subnet::Near);
    let _agents = fleet.start_all::<2>("health: {kind: none}");
    fleet.backends[0].kill();
    lab.client.assert_refused(fleet.vip);
    assert_eq!(lab.client.statistic("TcpExtTCPSynRetrans"), 0);
}

#[test]
fn an_overloaded_backend_keeps_its_idle_clients() {
    let lab = any_lab();
    let fleet = Fleet::new(&lab, 1, Subnet::Near);
    let agents = fleet.start_all::<2>("");
    let streams = [fleet.connect_to("lb2")];
    let storm = fleet.backends[0].pause_in_a_storm(&lab.client);
    thread::sleep(Duration::from_secs(5));
    drop(storm);
    fleet.backends[0].process.signal(Signal::SIGCONT);
    for agent in &agents {
        agent.assert_none_was_reset(&streams);
    }
}

#[test]
fn a_drain_ends_and_a_forgotten_connection_is_found() {
    let lab = any_lab();
    let fleet = Fleet::new(&lab, 1, Subnet::Near);
    let agents @ [entry, _] = &fleet.start_all("");
    let [forgotten, idle] = [(); 2].map(|()| fleet.connect_to("lb2"));
    let backend = &fleet.backends[0];
    backend.forget(&format!("dport = :{}", forgotten.seen_as.port()));
    lab.balancer.apilb(&["drain", &backend.address.to_string()]).expect_success();
    forgotten.await_reset();
    entry.await_connections(1);
    idle.assert_echoes(MIB);

    let drain = ["drain", &backend.address.to_string(), "--timeout", "1s", "--wait"];
    lab.balancer.apilb(&drain).expect_success();
    idle.await_reset();
    for agent in agents {
        agent.await_connections(0);
    }
}

#[test]
fn agents_may_crash_resize_and_upgrade_at_either_end() {
    let lab = any_lab();
    let fleet = Fleet::new(&lab, 1, Subnet::Near);
    let mut agents = fleet.start_all::<2>("");
    let mut streams = vec![fleet.connect_to("lb2")];
    for agent in &mut agents {
        agent.process.stop(Signal::SIGKILL);
    }
    streams.push(fleet.connect_to("lb2"));
    // The entry node keeps direct return though it has not heard from the other.
    let larger = format!("max-connections: 70000\n{}", fleet.config("forwarding: direct"));
    for (host, agent) in fleet.hosts.iter().zip(&mut agents) {
        *agent = lab.start_on(host, &larger);
        streams.push(fleet.connect_to("lb2"));
    }
    // A later release, with another layout of the maps.
    for (host, agent) in fleet.hosts.iter().zip(&mut agents) {
        agent.process.stop(Signal::SIGTERM);
        *agent = lab.start_on(&host.with_binary(next_layout_binary()), &larger);
        streams.push(fleet.connect_to("lb2"));
    }
    for agent in &agents {
        agent.assert_none_was_reset(&streams);
    }
    streams.into_iter().for_each(testbed::Stream::close);
    for agent in &agents {
        agent.await_connections(0);
    }
}

#[test]
fn a_connection_keeps_the_mode_that_it_began_with() {
    let lab = any_lab();
    let fleet = Fleet::new(&lab, 1, Subnet::Near);
    let [entry, _node] = fleet.start_all("");
    let set = |forwarding| {
        for host in &fleet.hosts {
            lab.sandbox.write(&format!("{}.yaml", host.name), &fleet.config(forwarding));
            host.apilb(&["reload"]).expect_success();
        }
    };
    let direct = fleet.connect_to("lb2");
    set("forwarding: nat");
    let translated = lab.client.connect(fleet.vip);
    assert_eq!(translated.seen_as.ip(), lab.address(1));
    // Longer than a closed port stays if it has no connection.
    thread::sleep(Duration::from_secs(11));
    direct.assert_echoes(MIB);
    set("forwarding: direct");
    entry.await_backend(0, "forwarding", "direct");
    entry.assert_none_was_reset(&[direct, translated, fleet.connect_to("lb2")]);
}
