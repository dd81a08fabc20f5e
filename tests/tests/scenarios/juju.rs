//! The charm, with stand-in hook tools and the real `loadbalancer-interface` library as its consumer.

use std::{fs, net::SocketAddr};

use nix::sys::signal::Signal;
use serde_json::json;
use testbed::{Agent, Cluster, Host, Juju, Lab, MIB, Subnet, wait_until};

use crate::{default_lab, shares};

const LB: &str = "apilb/0";
const LEADER: &str = "control-plane/0";
/// The internal and the external relation.
const BOTH: [u32; 2] = [7, 8];
const CHANGED: &str = "lb-consumers-relation-changed";

/// Installs apilb on the host with this number, and relates it to a control plane with no unit yet.
fn deploy(lab: &Lab, host: &Host, number: u8) -> (Juju, Agent) {
    let mut juju = Juju::new(lab);
    juju.add_unit(LB, host, lab.address(number));
    juju.hook(LB, "install");
    let agent = juju.start_service(LB);
    assert_eq!(juju.hook(LB, "start"), "waiting: waiting for a relation that supplies endpoints");
    juju.relate(7, ["apilb:lb-consumers", "control-plane:loadbalancer-internal"]);
    juju.relate(8, ["apilb:lb-consumers", "control-plane:loadbalancer-external"]);
    juju.join(LB, &BOTH);
    (juju, agent)
}

/// Lets the two sides exchange versions, requests and responses, and returns what the consumer sees.
fn negotiate(juju: &mut Juju) -> String {
    for _ in 0..2 {
        juju.hook(LEADER, "update-status");
        juju.hook(LB, CHANGED);
    }
    juju.hook(LEADER, "update-status")
}

/// Adds a control-plane unit for each backend's address, as a member of both relations.
fn add_control_plane(juju: &mut Juju, members: impl IntoIterator<Item = (Host, SocketAddr)>) {
    for (number, (host, address)) in members.into_iter().enumerate() {
        juju.add_unit(&format!("control-plane/{number}"), &host, address.ip());
        juju.join(&format!("control-plane/{number}"), &BOTH);
    }
}

fn frontends(agent: &Agent) -> Vec<String> {
    let services = agent.status()["services"].as_array().unwrap().clone();
    services
        .iter()
        .flat_map(|service| service["frontends"].as_array().unwrap())
        .map(|frontend| frontend.as_str().unwrap().to_owned())
        .collect()
}

/// On a busy machine a real apiserver may miss a probe, and the status stands until the next hook.
#[track_caller]
fn await_status(juju: &mut Juju, status: &str) {
    wait_until(&format!("the status is {status:?}"), || juju.hook(LB, "update-status") == status);
}

#[test]
fn on_a_control_plane_machine() {
    let lab = default_lab();
    let cluster = Cluster::start(&lab);
    let (mut juju, agent) = deploy(&lab, &lab.balancer, 1);
    add_control_plane(&mut juju, cluster.hosts.iter().cloned().zip(cluster.addresses()));
    juju.leave("control-plane/2", &BOTH);
    assert_eq!(juju.hook(LEADER, "update-status"), "active: waiting waiting");
    assert_eq!(negotiate(&mut juju), "active: 192.0.2.1 192.0.2.1");
    await_status(
        &mut juju,
        "active: 2/2 backends up; readiness unknown without a certificate that they accept",
    );
    assert_eq!(juju.model["units"][LB]["ports"], json!([]));

    cluster.kubectl(lab.node(6443), "create configmap first");
    let watches = [6443, 443].map(|port| {
        lab.client.spawn(&mut cluster.kubectl_command(lab.node(port), "get configmaps --watch"))
    });
    wait_until("both watches have listed", || {
        watches.iter().all(|watch| watch.log().contains("first"))
    });

    let read = |name: &str| fs::read_to_string(format!("{}/{name}", lab.pki())).unwrap();
    juju.relate(9, ["apilb:certificates", "easyrsa:client"]);
    juju.hook(LB, "certificates-relation-created");
    assert_eq!(juju.databag(9, LB)["client_cert_requests"], r#"{"apilb": {"sans": []}}"#);
    let issued = json!({"apilb": {"cert": read("admin.crt"), "key": read("admin.key")}});
    *juju.databag(9, "easyrsa/0") =
        json!({"ca": read("ca.crt"), "apilb_0.processed_client_requests": issued.to_string()});
    juju.join("control-plane/2", &BOTH);
    await_status(&mut juju, "active: 3/3 backends up");
    let newcomer = || {
        agent.backends().iter().any(|backend| {
            backend["address"] == "192.0.2.13:6443" && backend["connections_total"] != 0
        })
    };
    wait_until("the new unit gets connections", || {
        cluster.kubectl(lab.node(443), "get configmaps").contains("first") && newcomer()
    });

    // The unit on apilb's own machine leaves while its apiserver still listens.
    juju.leave(LEADER, &BOTH);
    await_status(
        &mut juju,
        "active: 2/2 backends up; port 6443 of 192.0.2.1 is also used by a local server",
    );
    cluster.kubectl(lab.node(6443), "create configmap second");
    wait_until("both watches saw it", || {
        watches.iter().all(|watch| watch.log().contains("second"))
    });
    assert_eq!(
        juju.model["units"][LB]["systemctl"].as_array().unwrap().len(),
        4,
        "only install and start touch systemd"
    );
}

#[test]
fn on_a_worker_with_an_ingress() {
    let lab = default_lab();
    let cluster = Cluster::start(&lab);
    let worker = lab.add_host("worker", Subnet::Near, 11);
    let ingress = lab.serve(&worker, (lab.address(11), 443).into());
    let (mut juju, _agent) = deploy(&lab, &worker, 11);
    juju.add_unit("worker/0", &worker, lab.address(11));
    add_control_plane(&mut juju, cluster.hosts.iter().cloned().zip(cluster.addresses()));

    assert_eq!(negotiate(&mut juju), "active: 192.0.2.11 provider_error");
    let status = juju.hook(LB, "update-status");
    assert!(
        status.starts_with("active")
            && status.contains("port 443 of 192.0.2.11 is used by a local server; a VIP"),
        "{status}"
    );
    cluster.kubectl((lab.address(11), 6443).into(), "create configmap first");
    assert_eq!(lab.client.connect(ingress.address).backend, "worker");

    juju.configure("ha-cluster-vip", "192.0.2.100");
    juju.add_unit("hacluster/0", &worker, lab.address(11));
    juju.relate(9, ["apilb:ha", "hacluster:ha"]);
    juju.join("hacluster/0", &[9]);
    assert_eq!(negotiate(&mut juju), "active: 192.0.2.100 192.0.2.100");
    assert!(juju.databag(9, LB)["json_resource_params"].as_str().unwrap().contains("192.0.2.100"));
    // What Pacemaker then does.
    worker.run("ip address add 192.0.2.100/32 dev eth0");

    juju.leave("control-plane/1", &BOTH);
    await_status(
        &mut juju,
        "active: 2/2 backends up; readiness unknown without a certificate that they accept",
    );
    for port in [443, 6443] {
        assert!(
            cluster.kubectl((lab.address(100), port).into(), "get configmaps").contains("first")
        );
    }
    juju.join("control-plane/1", &BOTH);
    wait_until("the unit is back", || juju.hook(LB, CHANGED).contains("3/3 backends up"));
    assert_eq!(lab.client.connect(ingress.address).backend, "worker");
}

/// A negotiated deployment on a machine of its own, with two built-in backends.
fn with_two_backends(lab: &Lab) -> (Juju, Agent) {
    let backends = lab.add_backends::<2>();
    let (mut juju, agent) = deploy(lab, &lab.balancer, 1);
    add_control_plane(&mut juju, backends.map(|backend| (backend.host, backend.address)));
    assert_eq!(negotiate(&mut juju), "active: 192.0.2.1 192.0.2.1");
    (juju, agent)
}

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
fn ports_are_given_up_to_other_units_and_host_ports() {
    let lab = default_lab();
    let (mut juju, agent) = with_two_backends(&lab);
    let opened = |juju: &mut Juju| {
        juju.hook(LB, "update-status");
        juju.model["units"][LB]["ports"].clone()
    };
    juju.add_unit("hacluster/0", &lab.balancer, lab.address(1));
    assert_eq!(opened(&mut juju), json!(["443/tcp", "6443/tcp"]));
    juju.add_unit("worker/0", &lab.balancer, lab.address(1));
    assert_eq!(opened(&mut juju), json!([]));
    juju.model["units"]["worker/0"]["ports"] = json!(["443/tcp"]);
    juju.configure("open-ports", "always");
    assert_eq!(opened(&mut juju), json!(["6443/tcp"]));
    juju.configure("open-ports", "never");
    assert_eq!(opened(&mut juju), json!([]));

    let rule = "table ip pods { chain in { type nat hook prerouting priority -100; tcp dport 443 dnat to 198.51.100.5; }; }";
    lab.balancer.add_rules(rule);
    assert!(juju.hook(LB, "update-status").contains("used by a hostPort rule; a VIP"));
    assert_eq!(frontends(&agent), ["192.0.2.1:6443"]);
    lab.balancer.run("nft delete table ip pods");
    assert_eq!(juju.hook(LB, "update-status"), "active: 2/2 backends up");
    assert_eq!(frontends(&agent).len(), 2);
}

#[test]
fn a_follower_serves_and_answers_only_once_it_leads() {
    let lab = default_lab();
    let (mut juju, leader) = with_two_backends(&lab);
    juju.add_unit("apilb/1", &lab.add_host("lb2", Subnet::Near, 2), lab.address(2));
    juju.relate(1, ["apilb:peers", "apilb:peers"]);
    juju.join(LB, &[1]);
    juju.join("apilb/1", &[1, 7, 8]);
    juju.hook("apilb/1", "install");
    let follower = juju.start_service("apilb/1");

    assert_eq!(juju.hook("apilb/1", "start"), "active: 2/2 backends up");
    lab.client.connect((lab.address(2), 443).into()).assert_echoes(MIB);
    assert_eq!(negotiate(&mut juju), "active: 192.0.2.1 192.0.2.1");
    assert_eq!(
        (&leader.status()["peers"], &follower.status()["peers"]),
        (&json!(["192.0.2.2"]), &json!(["192.0.2.1"]))
    );

    juju.model["applications"]["apilb"]["leader"] = "apilb/1".into();
    juju.hook("apilb/1", "leader-elected");
    assert_eq!(negotiate(&mut juju), "active: 192.0.2.2 192.0.2.2");
}

#[test]
fn units_share_a_key_and_replicate_while_hacluster_floats_a_vip() {
    let lab = default_lab();
    let (mut juju, leader) = with_two_backends(&lab);
    let second = lab.add_host("lb2", Subnet::Near, 2);
    juju.add_unit("apilb/1", &second, lab.address(2));
    juju.relate(1, ["apilb:peers", "apilb:peers"]);
    juju.join(LB, &[1]);
    juju.join("apilb/1", &[1, 7, 8]);
    juju.hook("apilb/1", "install");
    let follower = juju.start_service("apilb/1");
    juju.hook(LB, "peers-relation-joined");
    assert!(leader.status()["replication"].is_null());

    juju.relate(9, ["apilb:ha", "hacluster:ha"]);
    juju.configure("ha-cluster-vip", "192.0.2.100");
    for (number, host) in [&lab.balancer, &second].into_iter().enumerate() {
        juju.add_unit(
            &format!("hacluster/{number}"),
            host,
            lab.address(1 + u8::try_from(number).unwrap()),
        );
        juju.join(&format!("hacluster/{number}"), &[9]);
        juju.join(&format!("apilb/{number}"), &[9]);
    }
    let vip = lab.add_vip();
    juju.hook(LB, "config-changed");
    juju.hook("apilb/1", "peers-relation-changed");
    let stream = lab.client.connect((vip, 443).into());
    assert_eq!(stream.seen_as.ip(), vip);
    follower.await_connections(1);
    let key = juju.databag(1, "apilb")["peer-key"].as_str().unwrap().to_owned();
    assert_eq!(juju.hook(LB, "update-status"), "active: 2/2 backends up");
    assert!(juju.databag(1, "apilb")["peer-key"] == key && !leader.process.log().contains(&key));

    juju.configure("ha-cluster-vip", "");
    juju.hook(LB, "config-changed");
    assert!(leader.status()["replication"].is_null());
}

#[test]
fn the_old_relations_work_alone_and_a_private_key_goes_nowhere() {
    let lab = default_lab();
    let _backends = lab.add_backends::<2>();
    let (mut juju, agent) = deploy(&lab, &lab.balancer, 1);
    juju.relate(2, ["apilb:apiserver", "master:kube-api-endpoint"]);
    juju.relate(3, ["apilb:website", "worker:kube-api-endpoint"]);
    *juju.databag(2, "master/0") = json!({"hostname": "192.0.2.11", "port": "6443"});
    *juju.databag(2, "master/1") = json!({"private-address": "192.0.2.12", "port": "6443"});
    juju.configure("port", 8443);
    assert_eq!(juju.hook(LB, "apiserver-relation-changed"), "active: 2/2 backends up");
    assert_eq!(
        *juju.databag(3, LB),
        json!({"hostname": "192.0.2.1", "private-address": "192.0.2.1", "port": "8443"})
    );
    assert_eq!(lab.client.spread(lab.node(8443), 4), shares([("b1", 2), ("b2", 2)]));

    let request = |name, port, extra| {
        format!(
            r#"{{"id": "1", "name": "{name}", "protocol": "https", "port_mapping": {{"{port}": 6443}}, "tls_key": "SECRET"{extra}}}"#
        )
    };
    *juju.databag(7, "control-plane") = json!({
        "version": "1",
        "request_plain": request("plain", 1, ""),
        "request_ending": request("ending", 2, r#", "tls_termination": true"#),
        "request_broken": request("broken", 3, r#", "backends": "SECRET""#),
        "request_text": json!(request("text", 4, "")).to_string(),
    });
    let output = juju.try_hook(LB, CHANGED, &[]);
    assert_eq!(frontends(&agent), ["192.0.2.1:1", "192.0.2.1:8443"]);
    let stored = fs::read_to_string(lab.sandbox.path("lb-state/applied.json")).unwrap();
    let written = [
        output.stderr,
        stored,
        agent.process.log(),
        juju.model["units"].to_string(),
        juju.databag(7, "apilb").to_string(),
    ];
    assert!(
        written[0].contains("request_broken") && !written.concat().contains("SECRET"),
        "{written:?}"
    );
}

#[test]
fn a_dying_unit_a_second_unit_and_a_forced_out_relation_change_nothing() {
    let lab = default_lab();
    let (mut juju, agent) = with_two_backends(&lab);

    juju.model["relations"]["8"]["forced_out"] = true.into();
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
fn a_certificate_that_the_apiservers_reject_is_no_worse_than_none() {
    let lab = default_lab();
    let (mut juju, _agent) = with_two_backends(&lab);
    for backend in ["b1", "b2"] {
        lab.sandbox.write(&format!("{backend}.readyz"), "401");
    }
    let read = |name: &str| fs::read_to_string(format!("{}/{name}", lab.pki())).unwrap();
    juju.relate(9, ["apilb:certificates", "easyrsa:client"]);
    *juju.databag(9, "easyrsa/0") =
        json!({"client.cert": read("admin.crt"), "client.key": read("admin.key")});
    await_status(
        &mut juju,
        "active: 2/2 backends up; readiness unknown without a certificate that they accept",
    );
}
