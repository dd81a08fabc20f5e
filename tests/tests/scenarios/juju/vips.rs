//! Several units behind a VIP that hacluster floats.

use std::thread;

use nix::sys::signal::Signal;
use serde_json::json;
use testbed::{Hacluster, MIB};

use super::*;
use crate::default_lab;

const VIP: &str = "192.0.2.100";

/// Three units, on whose first Pacemaker has put the VIP.
fn clustered(lab: &Lab) -> (Juju, Hacluster, [Agent; 3]) {
    let (mut juju, leader) = with_two_backends(lab);
    let [(_, second), (_, third)] = [1, 2].map(|number| add_follower(lab, &mut juju, number));
    juju.configure("ha-cluster-vip", VIP);
    let mut hacluster = Hacluster::relate(&mut juju, HA);
    for unit in [LB, "apilb/1", "apilb/2"] {
        hacluster.add_beside(&mut juju, unit);
    }
    settle(&mut juju, 3);
    assert_eq!(float(&mut juju, &mut hacluster), "active: 192.0.2.100 192.0.2.100");
    assert_eq!(hacluster.holders[VIP], LB);
    (juju, hacluster, [leader, second, third])
}

/// Lets hacluster and then the units do their work, and returns what the consumer sees.
fn float(juju: &mut Juju, hacluster: &mut Hacluster) -> String {
    hacluster.apply(juju);
    hacluster.schedule(juju);
    settle(juju, 3)
}

#[test]
fn the_vip_is_answered_only_once_hacluster_floats_it() {
    let lab = default_lab();
    let (mut juju, leader) = with_two_backends(&lab);
    let watch = lab.client.connect(lab.node(443));
    let (_, follower) = add_follower(&lab, &mut juju, 1);
    settle(&mut juju, 2);
    assert!(leader.status()["replication"].is_null());

    juju.configure("ha-cluster-vip", VIP);
    let mut hacluster = Hacluster::relate(&mut juju, HA);
    hacluster.add_beside(&mut juju, LB);
    hacluster.add_beside(&mut juju, "apilb/1");
    settle(&mut juju, 2);
    hacluster.apply(&mut juju);
    assert_eq!(settle(&mut juju, 2), "active: 192.0.2.1 192.0.2.1");
    let waiting = status(&juju, LB);
    assert!(
        waiting.starts_with("waiting: waiting for hacluster to float 192.0.2.100"),
        "{waiting}"
    );
    lab.client.connect(lab.node(443)).assert_echoes(MIB);

    let _third = add_follower(&lab, &mut juju, 2);
    hacluster.add_beside(&mut juju, "apilb/2");
    settle(&mut juju, 3);
    assert_eq!(float(&mut juju, &mut hacluster), "active: 192.0.2.100 192.0.2.100");
    let serving = SERVING.replace("192.0.2.1", VIP);
    await_status(&mut juju, &format!("{serving}; also 192.0.2.1, until release-address"));
    let stream = lab.client.connect((lab.address(100), 443).into());
    assert_eq!(stream.seen_as.ip(), lab.address(100));
    follower.await_connections(1);
    let key = juju.databag(PEERS, "apilb")["peer-key"].as_str().unwrap().to_owned();
    assert!(!leader.process.log().contains(&key));

    // Kubeconfigs still name the earlier answer.
    watch.assert_echoes(MIB);
    lab.client.connect(lab.node(443)).assert_echoes(MIB);
    let released = juju.action(LB, "release-address", &json!({"address": "192.0.2.1"}));
    assert_eq!((released.unwrap(), status(&juju, LB)), ("released 192.0.2.1".to_owned(), serving));
    lab.client.assert_refused(lab.node(443));
    stream.assert_echoes(MIB);
}

#[test]
fn a_new_vip_is_answered_once_it_is_held_and_the_old_one_floats_until_it_is_released() {
    let lab = default_lab();
    let (mut juju, mut hacluster, agents) = clustered(&lab);
    let watch = lab.client.connect((lab.address(100), 443).into());
    let release =
        |juju: &mut Juju, unit| juju.action(unit, "release-address", &json!({"address": VIP}));

    juju.configure("ha-cluster-vip", "192.0.2.101");
    assert_eq!(settle(&mut juju, 3), "active: 192.0.2.100 192.0.2.100");
    assert!(status(&juju, LB).starts_with("waiting: waiting for a unit to hold 192.0.2.101"));
    assert_eq!(release(&mut juju, LB).unwrap_err(), "consumers are still given 192.0.2.100");

    assert_eq!(float(&mut juju, &mut hacluster), "active: 192.0.2.101 192.0.2.101");
    float(&mut juju, &mut hacluster);
    lab.client.connect((lab.address(101), 443).into()).assert_echoes(MIB);
    watch.assert_echoes(MIB);

    assert!(release(&mut juju, "apilb/1").unwrap_err().contains("run this on the leader"));
    release(&mut juju, LB).unwrap();
    float(&mut juju, &mut hacluster);
    assert!(hacluster.holders.keys().eq(["192.0.2.101"]));
    assert_eq!(frontends(&agents[2]), ["192.0.2.101:6443", "192.0.2.101:443"]);
}

#[test]
fn the_vip_outlasts_a_restart_and_leaves_a_unit_that_cannot_serve() {
    let lab = default_lab();
    let (mut juju, mut hacluster, [mut holder, _second, third]) = clustered(&lab);

    holder.process.stop(Signal::SIGTERM);
    let mut service = juju.service_command(LB);
    let mut holder = thread::scope(|scope| {
        let restart = scope.spawn(|| {
            thread::sleep(std::time::Duration::from_secs(2));
            Agent::start_by(&lab.balancer, &mut service)
        });
        hacluster.schedule(&mut juju);
        restart.join().unwrap()
    });
    assert_eq!(hacluster.holders[VIP], LB);

    // A server has the port on the next unit that Pacemaker would choose.
    let rule = "type nat hook prerouting priority -100; ip daddr 192.0.2.100 tcp dport 8443 dnat to 198.51.100.5";
    juju.host("apilb/1").add_rules(&format!("table ip pods {{ chain in {{ {rule}; }}; }}"));
    juju.relate(12, ["apilb:lb-consumers", "dashboard:lb"]);
    let request = json!({"id": "1", "name": "web", "protocol": "tcp", "port_mapping": {"8443": 6443}, "backends": ["192.0.2.11"]});
    *juju.databag(12, "dashboard") = json!({"version": "1", "request_web": request.to_string()});
    settle(&mut juju, 3);
    assert!(juju.databag(12, "apilb")["response_web"].as_str().unwrap().contains(VIP));
    let blocked = status(&juju, "apilb/1");
    assert!(
        blocked.starts_with("blocked: port 8443 of 192.0.2.100 is used by a hostPort rule"),
        "{blocked}"
    );

    let watch = lab.client.connect((lab.address(100), 8443).into());
    third.await_connections(1);
    holder.process.stop(Signal::SIGKILL);
    hacluster.schedule(&mut juju);
    assert_eq!(hacluster.holders[VIP], "apilb/2");
    // What Pacemaker's gratuitous ARP does.
    for host in [juju.host(LEADER), &lab.client] {
        host.run("ip neighbour flush to 192.0.2.100");
    }
    watch.assert_echoes(MIB);
}

#[test]
fn a_unit_waits_while_the_vip_is_on_none() {
    let lab = default_lab();
    let (mut juju, _hacluster, _agents) = clustered(&lab);
    // As when Pacemaker has lost its quorum.
    lab.balancer.run("ip address del 192.0.2.100/32 dev eth0");
    assert_eq!(juju.hook(LEADER, "update-status"), "active: 192.0.2.100 192.0.2.100");
    let line = juju.hook(LB, "update-status");
    assert!(line.starts_with("waiting: waiting for a unit to hold 192.0.2.100"), "{line}");
    assert_eq!(juju.hook(LEADER, "update-status"), "active: 192.0.2.100 192.0.2.100");
}

#[test]
fn a_dead_holder_of_the_vip_holds_up_no_answer() {
    let lab = default_lab();
    let (mut juju, _hacluster, _agents) = clustered(&lab);
    lab.silence(&lab.balancer);
    juju.host("apilb/1").run("ip address add 192.0.2.100/32 dev eth0");
    juju.model["applications"]["apilb"]["leader"] = "apilb/1".into();

    juju.relate(12, ["apilb:lb-consumers", "dashboard:lb"]);
    let request = json!({"id": "1", "name": "web", "protocol": "tcp", "port_mapping": {"8443": 6443}, "backends": ["192.0.2.11"]});
    *juju.databag(12, "dashboard") = json!({"version": "1", "request_web": request.to_string()});
    juju.hook("apilb/1", CHANGED);
    let response = &juju.databag(12, "apilb")["response_web"];
    assert!(response.as_str().is_some_and(|text| text.contains(VIP)), "{response}");
}
