//! Which address consumers get without hacluster, and what the status says of it.

use std::{process::Command, time::Duration};

use nix::sys::signal::Signal;
use serde_json::json;
use testbed::{MIB, wait_up_to};

use super::*;
use crate::default_lab;

#[test]
fn the_answer_stays_with_its_unit_until_that_is_gone() {
    let lab = default_lab();
    let (mut juju, leader) = with_two_backends(&lab);
    let (_, follower) = add_follower(&lab, &mut juju, 1);
    assert_eq!(settle(&mut juju, 2), "active: 192.0.2.1 192.0.2.1");
    assert_eq!(status(&juju, "apilb/1"), SERVING.replace("192.0.2.1", "192.0.2.2"));
    lab.client.connect((lab.address(2), 443).into()).assert_echoes(MIB);
    assert_eq!(
        (&leader.status()["peers"], &follower.status()["peers"]),
        (&json!(["192.0.2.2"]), &json!(["192.0.2.1"]))
    );

    juju.model["applications"]["apilb"]["leader"] = "apilb/1".into();
    assert_eq!(settle(&mut juju, 2), "active: 192.0.2.1 192.0.2.1");

    // Juju keeps a unit whose machine has died.
    lab.silence(&lab.balancer);
    juju.hook("apilb/1", "update-status");
    assert_eq!(juju.hook(LEADER, "update-status"), "active: 192.0.2.2 192.0.2.2");
}

/// Two units, of which the follower's address is the answer.
fn answered_by_a_follower(lab: &Lab) -> (Juju, [Agent; 2]) {
    let (mut juju, first) = with_two_backends(lab);
    let (_, second) = add_follower(lab, &mut juju, 1);
    settle(&mut juju, 2);
    juju.model["applications"]["apilb"]["leader"] = "apilb/1".into();
    assert_eq!(settle(&mut juju, 2), "active: 192.0.2.1 192.0.2.1");
    (juju, [first, second])
}

#[test]
fn the_answer_stays_with_a_unit_that_does_not_allow_the_leader() {
    let lab = default_lab();
    let (mut juju, _agents) = answered_by_a_follower(&lab);
    juju.configure("allow", lab.client_address().to_string());
    settle(&mut juju, 2);
    assert_eq!(settle(&mut juju, 2), "active: 192.0.2.1 192.0.2.1");
}

#[test]
fn the_answer_stays_with_a_stopped_agent_while_its_datapath_forwards() {
    let lab = default_lab();
    let (mut juju, [mut agent, _second]) = answered_by_a_follower(&lab);
    agent.process.stop(Signal::SIGTERM);
    assert_eq!(settle(&mut juju, 2), "active: 192.0.2.1 192.0.2.1");
    lab.client.connect(lab.node(443)).assert_echoes(MIB);

    lab.balancer.apilb(&["detach"]).expect_success();
    assert_eq!(settle(&mut juju, 2), "active: 192.0.2.2 192.0.2.2");
}

#[test]
fn the_answer_leaves_an_address_that_its_unit_has_lost() {
    let lab = default_lab();
    let (mut juju, _agents) = answered_by_a_follower(&lab);
    lab.balancer.run("ip address del 192.0.2.1/24 dev eth0");
    lab.balancer.run("ip address add 192.0.2.21/24 dev eth0");
    juju.model["units"][LB]["address"] = "192.0.2.21".into();
    juju.databag(PEERS, LB)["ingress-address"] = "192.0.2.21".into();
    assert_eq!(settle(&mut juju, 2), "active: 192.0.2.2 192.0.2.2");
    let line = status(&juju, LB);
    assert!(line.contains("also 192.0.2.1, until release-address"), "{line}");
}

#[test]
fn an_address_of_a_family_that_no_backend_has_is_not_answered() {
    let lab = default_lab();
    let (mut juju, _agent) = with_two_backends(&lab);
    juju.configure("loadbalancer-ips", "2001:db8::100");
    assert_eq!(negotiate(&mut juju), "active: 192.0.2.1 192.0.2.1");
    let line = status(&juju, LB);
    assert!(
        line.starts_with("blocked: no backend has the address family of 2001:db8::100"),
        "{line}"
    );
}

#[test]
fn a_unit_waits_while_nothing_holds_its_chosen_address() {
    let lab = default_lab();
    let (mut juju, _agent) = with_two_backends(&lab);
    juju.configure("frontend-addresses", "192.0.2.100");
    let line = juju.hook(LB, "config-changed");
    assert!(line.starts_with("waiting: waiting for a unit to hold 192.0.2.100"), "{line}");
    lab.add_vip();
    let serving = SERVING.replace("192.0.2.1", "192.0.2.100");
    await_status(&mut juju, &format!("{serving}; also 192.0.2.1, until release-address"));
}

#[test]
fn a_unit_whose_backends_are_all_drained_says_why_it_waits() {
    let lab = default_lab();
    let (mut juju, _agent) = with_two_backends(&lab);
    for backend in ["192.0.2.11:6443", "192.0.2.12:6443"] {
        juju.action(LB, "drain", &json!({"backend": backend})).unwrap();
    }
    let line = juju.hook(LB, "update-status");
    assert!(line.starts_with("waiting: 2/2 backends up, 2 draining; "), "{line}");
}

#[test]
fn a_colocated_unit_serves_its_answer_when_it_no_longer_leads() {
    let lab = default_lab();
    let [apart] = lab.add_backends();
    let local = lab.serve(&lab.balancer, lab.node(6443));
    let (mut juju, agent) = deploy(&lab, &lab.balancer, 1);
    add_control_plane(&mut juju, [&local, &apart].map(|it| (it.host.clone(), it.address)));
    negotiate(&mut juju);
    let _follower = add_follower(&lab, &mut juju, 1);
    settle(&mut juju, 2);

    juju.model["applications"]["apilb"]["leader"] = "apilb/1".into();
    assert_eq!(settle(&mut juju, 2), "active: 192.0.2.1 192.0.2.1");
    assert!(frontends(&agent).contains(&"192.0.2.1:6443".to_owned()));
    assert_eq!(lab.client.spread(lab.node(6443), 4).len(), 2);
}

#[test]
fn an_address_in_loadbalancer_ips_is_served_beside_the_units_own() {
    let lab = default_lab();
    let (mut juju, _agent) = with_two_backends(&lab);
    juju.configure("loadbalancer-ips", "192.0.2.100");
    assert_eq!(negotiate(&mut juju), "active: 192.0.2.100 192.0.2.100");
    let vip = lab.add_vip();
    let early = lab.client.connect((vip, 443).into());

    // Once a unit has been seen to hold it, it is a VIP, whose connections can move with it.
    juju.hook(LB, "update-status");
    assert_eq!(lab.client.connect((vip, 443).into()).seen_as.ip(), vip);
    assert_eq!(lab.client.connect(lab.node(443)).seen_as.ip(), lab.address(1));
    early.assert_echoes(MIB);
}

#[test]
fn no_address_is_answered_while_the_agent_cannot_start() {
    let lab = default_lab();
    let backends = lab.add_backends::<2>();
    let mut juju = Juju::new(&lab);
    juju.add_unit(LB, &lab.balancer, lab.address(1));
    juju.model["units"][LB]["start_fails"] = true.into();
    juju.hook(LB, "install");
    // As in a container without privilege.
    let (service, mut confined) = (juju.service_command(LB), Command::new("setpriv"));
    let failed =
        lab.balancer.output(confined.arg("--bounding-set=-all").args(service.get_args().skip(1)));
    let error = failed.stderr.lines().find_map(|line| line.strip_prefix("error: ")).unwrap();

    relate_control_plane(&mut juju);
    add_control_plane(&mut juju, backends.iter().map(|it| (it.host.clone(), it.address)));
    assert_eq!(negotiate(&mut juju), "active: waiting waiting");
    let blocked = status(&juju, LB);
    assert!(blocked.starts_with(&format!("blocked: the agent cannot start: {error}")), "{blocked}");

    let _agent = juju.start_service(LB);
    assert_eq!(negotiate(&mut juju), "active: 192.0.2.1 192.0.2.1");
    assert_eq!(status(&juju, LB), SERVING);
}

#[test]
fn a_unit_through_which_clients_fail_is_not_active() {
    let lab = default_lab();
    let backends = lab.add_backends::<2>();
    let (mut juju, agent) = deploy(&lab, &lab.balancer, 1);
    add_control_plane(&mut juju, backends.iter().map(|it| (it.host.clone(), it.address)));
    let vip = lab.add_vip();
    juju.configure("loadbalancer-ips", "192.0.2.100");
    assert_eq!(negotiate(&mut juju), "active: 192.0.2.100 192.0.2.100");

    // A cloud's anti-spoofing, which lets the probes pass.
    let rule = "type filter hook forward priority 0; iifname lb-eth0 ip saddr 192.0.2.100 drop";
    lab.switch().add_rules(&format!("table bridge t {{ chain c {{ {rule}; }}; }}"));
    wait_up_to(Duration::from_mins(1), "the agent has noticed", || {
        let attempt = || {
            std::net::TcpStream::connect_timeout(&(vip, 443).into(), Duration::from_millis(1500))
        };
        lab.client.inside(attempt).unwrap_err();
        agent.status()["services"]
            .as_array()
            .unwrap()
            .iter()
            .any(|service| service["blocked"] == true)
    });
    let blocked = juju.hook(LB, "update-status");
    assert!(blocked.starts_with("blocked: clients get through to no backend"), "{blocked}");
}

#[test]
fn a_unit_with_no_backend_up_answers_and_waits() {
    let lab = default_lab();
    let (mut juju, agent) = deploy(&lab, &lab.balancer, 1);
    add_control_plane(&mut juju, [(lab.client.clone(), (lab.client_address(), 6443).into())]);
    assert_eq!(negotiate(&mut juju), "active: 192.0.2.1 192.0.2.1");
    let waiting = status(&juju, LB);
    assert!(waiting.starts_with("waiting: 0/1 backends up; serving 192.0.2.1:443"), "{waiting}");
    assert_eq!(frontends(&agent).len(), 2);
}
