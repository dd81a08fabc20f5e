//! Hooks that meet a failing tool, a lost relation, or the end of their unit.

use nix::sys::signal::Signal;
use serde_json::json;
use testbed::{Hacluster, MIB};

use super::*;
use crate::{default_lab, shares};

#[test]
fn nothing_is_lost_to_a_failed_read_a_bad_option_or_an_upgrade() {
    let lab = default_lab();
    let (mut juju, mut agent) = with_two_backends(&lab);
    let watch = lab.client.connect(lab.node(443));
    let answered = juju.model["relations"].clone();

    for tool in ["relation-ids", "relation-list", "relation-get", "config-get", "network-get"] {
        juju.model["broken_tool"] = tool.into();
        juju.try_hook(LB, CHANGED, &[]).expect_error("connection is shut down");
    }
    juju.model["broken_tool"] = "opened-ports".into();
    juju.hook(LB, CHANGED);
    juju.configure("allow", "192.0.2.0/33");
    assert!(juju.hook(LB, "config-changed").starts_with("blocked: invalid option allow"));
    assert_eq!((frontends(&agent).len(), &juju.model["relations"]), (2, &answered));

    juju.configure("allow", "192.0.2.0/24");
    agent.process.stop(Signal::SIGTERM);
    juju.leave("control-plane/1", &BOTH);
    assert!(juju.hook(LB, "upgrade-charm").starts_with("blocked: the agent is not running"));
    let mut agent = juju.start_service(LB);
    assert_eq!(
        lab.client.spread(lab.node(443), 4),
        shares([("b1", 4)]),
        "the hook's services waited for the agent"
    );
    watch.assert_echoes(MIB);

    juju.try_hook(LB, "lb-consumers-relation-broken", &[("JUJU_RELATION_ID", "lb-consumers:8")])
        .expect_success();
    assert_eq!(frontends(&agent), ["192.0.2.1:6443"]);
    juju.model["relations"]["7"]["vanished"] = true.into();
    juju.hook(LB, "update-status");
    assert_eq!(frontends(&agent), ["192.0.2.1:443"]);

    juju.hook(LB, "stop");
    agent.process.stop(Signal::SIGTERM);
    watch.assert_echoes(MIB);
    juju.hook(LB, "remove");
    lab.client.assert_refused(lab.node(443));
    assert!(!juju.root(LB).join("usr/local/bin/apilb").exists());
}

#[test]
fn a_dying_unit_a_second_unit_and_a_forced_out_relation_change_nothing() {
    let lab = default_lab();
    let (mut juju, agent) = with_two_backends(&lab);

    juju.model["relations"]["8"]["forced_out"] = "permission denied".into();
    juju.leave("control-plane/1", &[7]);
    juju.hook(LB, CHANGED);
    assert_eq!(lab.client.spread(lab.node(6443), 2), shares([("b1", 2)]));
    assert_eq!(lab.client.spread(lab.node(443), 2), shares([("b1", 1), ("b2", 1)]));

    juju.add_unit("apilb-two/0", &lab.balancer, lab.address(1));
    for hook in ["install", "start", "remove"] {
        assert_eq!(juju.hook("apilb-two/0", hook), "blocked: apilb/0 already runs on this machine");
    }

    // Juju has a dying unit watch everyone else depart, while it may still lead and hold the VIP.
    juju.leave(LEADER, &[7]);
    juju.try_hook(LB, "lb-consumers-relation-departed", &[("JUJU_DEPARTING_UNIT", LB)])
        .expect_success();
    juju.try_hook(LB, "lb-consumers-relation-broken", &[("JUJU_RELATION_ID", "lb-consumers:7")])
        .expect_success();
    assert_eq!((frontends(&agent).len(), agent.backends().len()), (2, 3));
}

#[test]
fn no_hook_fails_for_a_relation_that_was_removed_by_force() {
    let lab = default_lab();
    let (mut juju, agent) = with_two_backends(&lab);
    let endpoints = ["apiserver", "website", "loadbalancer", "certificates", "cos-agent"];
    for (id, endpoint) in (20..).zip(endpoints) {
        juju.relate(id, [&format!("apilb:{endpoint}"), "other:end"]);
    }
    juju.relate(PEERS, ["apilb:peers", "apilb:peers"]);
    Hacluster::relate(&mut juju, HA);
    for error in ["permission denied", "relation 8 not found"] {
        for id in (20..25).chain([PEERS, HA, 8]) {
            juju.model["relations"][id.to_string()]["forced_out"] = error.into();
        }
        // In this one, `network-get` fails too.
        juju.try_hook(LB, CHANGED, &[("JUJU_RELATION_ID", "lb-consumers:8")]).expect_success();
        let note = "relation 8 cannot be read, and is served until forget-relation";
        assert_eq!(status(&juju, LB), format!("{SERVING}; {note}"));
    }
    lab.client.connect(lab.node(443)).assert_echoes(MIB);

    juju.model["relations"]["7"]["without_settings"] = json!(["control-plane/1"]);
    juju.hook(LB, CHANGED);
    assert_eq!(lab.client.spread(lab.node(6443), 2), shares([("b1", 2)]));

    let mut forget = |id| juju.action(LB, "forget-relation", &json!({"id": id}));
    assert!(forget(7).unwrap_err().contains("relation 7 can be read"));
    assert!(forget(99).unwrap_err().contains("serves nothing for relation 99"));
    assert_eq!(forget(8).unwrap(), "relation 8 is no longer served here");
    assert_eq!(juju.hook(LB, "update-status"), "active: 1/1 backends up; serving 192.0.2.1:6443");
    assert_eq!(frontends(&agent), ["192.0.2.1:6443"]);
}

#[test]
fn a_hook_that_can_neither_ask_for_the_units_addresses_nor_recall_them_changes_nothing() {
    let lab = default_lab();
    let (mut juju, agent) = with_two_backends(&lab);
    let before = frontends(&agent);
    std::fs::write(lab.balancer.state_dir().join("juju.json"), "{").unwrap();
    juju.relate(20, ["apilb:website", "other:end"]);
    juju.model["relations"]["20"]["forced_out"] = "permission denied".into();
    juju.try_hook(LB, "website-relation-departed", &[("JUJU_RELATION_ID", "website:20")])
        .expect_success();
    assert_eq!(frontends(&agent), before);
    assert_eq!(juju.hook(LEADER, "update-status"), "active: 192.0.2.1 192.0.2.1");
}

#[test]
fn the_charm_runs_the_packages_unit() {
    let lab = default_lab();
    let (juju, _agent) = deploy(&lab, &lab.balancer, 1);
    let settings = |unit: &str| -> Vec<String> {
        let is_command =
            |line: &&str| line.starts_with("ExecStart=") || line.starts_with("ExecReload=");
        unit.lines().filter(|line| !is_command(line)).map(str::to_owned).collect()
    };
    let packaged = settings(include_str!("../../../../deploy/apilb.service"));
    assert!(packaged.contains(&"NoNewPrivileges=yes".to_owned()));
    assert_eq!(settings(&juju.unit_file(LB)), packaged);
}

#[test]
fn a_refresh_from_the_release_keeps_the_answer_and_the_connections() {
    let lab = default_lab();
    let _backends = lab.add_backends::<2>();
    let mut juju = Juju::new(&lab);
    juju.add_unit(LB, &lab.balancer, lab.address(1));
    juju.put_binary(LB, &testbed::released_binary());
    juju.hook(LB, "install");
    let mut released = Agent::start(&lab.balancer.with_release(), &[]);
    relate_control_plane(&mut juju);
    let members = [11, 12].map(|number| (lab.client.clone(), (lab.address(number), 6443).into()));
    add_control_plane(&mut juju, members);
    assert_eq!(negotiate(&mut juju), "active: 192.0.2.1 192.0.2.1");
    let watch = lab.client.connect(lab.node(443));

    juju.put_binary(LB, &testbed::sibling("apilb"));
    juju.hook(LB, "upgrade-charm");
    released.process.stop(Signal::SIGTERM);
    let _agent = juju.start_service(LB);
    assert_eq!(negotiate(&mut juju), "active: 192.0.2.1 192.0.2.1");
    assert_eq!(status(&juju, LB), SERVING);
    watch.assert_echoes(MIB);
}
