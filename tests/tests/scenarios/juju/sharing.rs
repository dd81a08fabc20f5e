//! A unit on a machine that another charm uses too.

use std::fs;

use serde_json::json;
use testbed::{Cluster, Hacluster, Juju, MIB, Subnet, wait_until};

use super::*;
use crate::default_lab;

#[test]
fn on_a_control_plane_machine() {
    let lab = default_lab();
    let cluster = Cluster::start(&lab);
    let (mut juju, agent) = deploy(&lab, &lab.balancer, 1);
    add_control_plane(&mut juju, cluster.hosts.iter().cloned().zip(cluster.addresses()));
    juju.leave("control-plane/2", &BOTH);
    assert_eq!(juju.hook(LEADER, "update-status"), "active: waiting waiting");
    assert_eq!(negotiate(&mut juju), "active: 192.0.2.1 192.0.2.1");
    await_status(&mut juju, &format!("{SERVING}; {UNKNOWN}"));
    assert_eq!(
        juju.model["units"][LB]["ports"],
        json!(["443/tcp"]),
        "the admin's kubeconfig names it"
    );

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
    await_status(&mut juju, &SERVING.replace("2/2", "3/3"));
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
        &format!("{SERVING}; port 6443 of 192.0.2.1 is also used by a local server"),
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
    Hacluster::relate(&mut juju, HA).add_beside(&mut juju, LB);
    juju.hook(LB, "ha-relation-joined");
    assert!(juju.databag(HA, LB)["json_resource_params"].as_str().unwrap().contains("192.0.2.100"));
    // What hacluster then does with `cluster_count=1`.
    juju.databag(HA, "hacluster/0")["clustered"] = "yes".into();
    worker.run("ip address add 192.0.2.100/32 dev eth0");
    assert_eq!(negotiate(&mut juju), "active: 192.0.2.100 192.0.2.100");

    juju.leave("control-plane/1", &BOTH);
    let serving = SERVING.replace("192.0.2.1", "192.0.2.100");
    await_status(
        &mut juju,
        &format!("{serving}; also 192.0.2.11, until release-address; {UNKNOWN}"),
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

#[test]
fn each_port_is_opened_unless_a_neighbour_needs_it() {
    let lab = default_lab();
    let (mut juju, _agent) = with_two_backends(&lab);
    let opened = |juju: &mut Juju| {
        juju.hook(LB, "update-status");
        juju.model["units"][LB]["ports"].clone()
    };
    juju.add_unit("hacluster/0", &lab.balancer, lab.address(1));
    assert_eq!(opened(&mut juju), json!(["443/tcp", "6443/tcp"]));
    juju.add_unit("worker/0", &lab.balancer, lab.address(1));
    assert_eq!(opened(&mut juju), json!(["6443/tcp"]));
    juju.add_unit("k8s/0", &lab.balancer, lab.address(1));
    assert_eq!(opened(&mut juju), json!([]));
    juju.model["units"]["worker/0"]["ports"] = json!(["443/tcp"]);
    juju.configure("open-ports", "always");
    assert_eq!(opened(&mut juju), json!(["6443/tcp"]));
    juju.configure("open-ports", "never");
    assert_eq!(opened(&mut juju), json!([]));
}

#[test]
fn a_granted_port_is_kept_when_an_ingress_turns_up_on_it() {
    let lab = default_lab();
    let (mut juju, _agent) = with_two_backends(&lab);
    let watch = lab.client.connect(lab.node(443));
    let rule = "table ip pods { chain in { type nat hook prerouting priority -100; tcp dport 443 dnat to 198.51.100.5; }; }";
    lab.balancer.add_rules(rule);
    assert_eq!(negotiate(&mut juju), "active: 192.0.2.1 192.0.2.1");
    assert_eq!(
        status(&juju, LB),
        format!("{SERVING}; port 443 of 192.0.2.1 is also used by a hostPort rule")
    );
    watch.assert_echoes(MIB);
    lab.client.connect(lab.node(443)).assert_echoes(MIB);
    lab.balancer.run("nft delete table ip pods");
    assert_eq!(juju.hook(LB, "update-status"), SERVING);
}
