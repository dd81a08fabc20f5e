//! `juju refresh` from kubeapi-load-balancer, whose nginx is serving.

use std::{fs, process::Command};

use serde_json::{Value, json};
use testbed::{Cluster, Hacluster, Process};

use super::*;
use crate::default_lab;

const SITE: &str = "etc/nginx/sites-enabled/apilb";

/// Starts nginx with a site like the old charm's, for the unit that this host is to have.
fn start_nginx(lab: &Lab, juju: &mut Juju, unit: &str, host: &Host) -> Process {
    let (root, pki) = (juju.root(unit), lab.pki());
    let template = include_str!("../../../../lb-userspace/tests/fixtures/nginx-charm.conf")
        .replace(
            "ssl_certificate /srv/server.crt;",
            &format!(
                "ssl_certificate {pki}/apiserver.crt; ssl_certificate_key {pki}/apiserver.key;"
            ),
        );
    let internal =
        template.replace("_443", "_6443").replace(" 443 ", " 6443 ").replace(":443 ", ":6443 ");
    fs::create_dir_all(root.join(SITE).parent().unwrap()).unwrap();
    fs::write(root.join(SITE), template + &internal).unwrap();

    let root = root.display();
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {root};"));
    let config = format!(
        "daemon off; user root; pid {root}/nginx.pid; events {{}} http {{ access_log off; {} include {root}/{SITE}; }}",
        temporary.concat()
    );
    let config = lab.sandbox.write(&format!("{}-nginx.conf", host.name), &config);
    let mut nginx = host.spawn(Command::new("nginx").args(["-e", "stderr", "-c", &config]));
    wait_until("nginx listens", || {
        nginx.assert_running();
        host.run("ss -Hltn sport = :6443").contains("6443")
    });
    juju.model["units"][unit]["nginx"] = nginx.id().into();
    nginx
}

/// Has the control plane ask, and answers as the old charm does.
fn answer_as_old_charm(juju: &mut Juju, address: &str) {
    for relation in BOTH {
        *juju.databag(relation, "apilb") = json!({"version": "1"});
    }
    juju.hook(LEADER, "update-status");
    for relation in BOTH {
        let requests = juju.databag(relation, "control-plane").as_object().unwrap().clone();
        for (key, request) in requests.iter().filter(|(key, _)| key.starts_with("request_")) {
            let request: Value = request.as_str().unwrap().parse().unwrap();
            let response = json!({"address": address, "error": null, "error_fields": {}, "error_message": null, "received_hash": request["sent_hash"]});
            juju.databag(relation, "apilb")[key.replace("request_", "response_")] =
                response.to_string().into();
        }
    }
    assert_eq!(juju.hook(LEADER, "update-status"), format!("active: {address} {address}"));
}

fn refresh(juju: &mut Juju, unit: &str) -> Agent {
    juju.hook(unit, "upgrade-charm");
    let agent = juju.start_service(unit);
    juju.hook(unit, "config-changed");
    agent
}

#[test]
fn nginx_serves_until_the_apiservers_have_its_names() {
    let lab = default_lab();
    let cluster = Cluster::start_apart(&lab, "--anonymous-auth=false");
    let mut juju = Juju::new(&lab);
    juju.add_unit(LB, &lab.balancer, lab.address(1));
    let mut nginx = start_nginx(&lab, &mut juju, LB, &lab.balancer);
    relate_control_plane(&mut juju);
    add_control_plane(&mut juju, cluster.hosts.iter().cloned().zip(cluster.addresses()));
    answer_as_old_charm(&mut juju, "192.0.2.1");
    // nginx ends TLS, so the apiservers never see a client's certificate.
    let assert_nginx_serves = || {
        let mut kubectl = cluster.kubectl_command(lab.node(443), "get --raw /version");
        lab.client.output(&mut kubectl).expect_error("must be logged in");
    };
    assert_nginx_serves();

    juju.configure("extra_sans", "192.0.2.100 api.example 203.0.113.7");
    let agent = refresh(&mut juju, LB);
    assert_eq!(
        status(&juju, LB),
        "blocked: nginx still serves: add 203.0.113.7, api.example to the control plane's extra_sans"
    );
    assert_eq!(juju.hook(LEADER, "update-status"), "active: 192.0.2.1 192.0.2.1");
    assert!(frontends(&agent).is_empty());
    assert_nginx_serves();

    juju.configure("extra_sans", "192.0.2.100");
    await_status(&mut juju, &format!("{}; {UNKNOWN}", SERVING.replace("2/2", "3/3")));
    nginx.wait();
    assert!(!juju.root(LB).join(SITE).exists());
    assert_eq!(juju.hook(LEADER, "update-status"), "active: 192.0.2.1 192.0.2.1");
    cluster.kubectl(lab.node(443), "create configmap first");
    assert!(cluster.kubectl(lab.node(6443), "get configmaps").contains("first"));
}

#[test]
fn the_vip_stays_and_pacemaker_keeps_nginx_until_every_unit_serves() {
    let lab = default_lab();
    let backends = lab.add_backends::<2>();
    let mut juju = Juju::new(&lab);
    relate_control_plane(&mut juju);
    add_control_plane(&mut juju, backends.iter().map(|it| (it.host.clone(), it.address)));
    let mut hacluster = Hacluster::relate(&mut juju, HA);
    let vip = "res_kubeapi-load-balancer_e3989ae_vip";
    let old_databag = json!({
        "corosync_mcastport": "4440",
        "json_resources": json!({vip: "ocf:heartbeat:IPaddr2", "res_nginx_nginx": "systemd:nginx"}).to_string(),
        "json_resource_params": json!({vip: "params ip=\"192.0.2.100\" op monitor interval=\"10s\"", "res_nginx_nginx": "op monitor interval=\"5s\""}).to_string(),
        "json_clones": json!({"cl_res_nginx_nginx": "res_nginx_nginx"}).to_string(),
        "json_systemd_services": json!(["nginx"]).to_string(),
    });
    let units = [LB, "apilb/1", "apilb/2"];
    let mut servers = [1, 2, 3].map(|number| {
        let unit = units[usize::from(number) - 1];
        let host = if number == 1 {
            lab.balancer.clone()
        } else {
            lab.add_host(&format!("lb{number}"), Subnet::Near, number)
        };
        juju.add_unit(unit, &host, lab.address(number));
        juju.join(unit, &BOTH);
        hacluster.add_beside(&mut juju, unit);
        *juju.databag(HA, unit) = old_databag.clone();
        start_nginx(&lab, &mut juju, unit, &host)
    });
    hacluster.apply(&mut juju);
    hacluster.schedule(&mut juju);
    juju.configure("ha-cluster-vip", "192.0.2.100");
    answer_as_old_charm(&mut juju, "192.0.2.100");
    let before = (hacluster.resources[vip].clone(), hacluster.holders.clone());

    // The old charm has no peer relation, so a follower's first hooks may run without one.
    let _second = refresh(&mut juju, "apilb/1");
    assert_eq!(
        status(&juju, "apilb/1"),
        "waiting: nginx still serves: waiting for the leader to run this charm"
    );
    let _first = refresh(&mut juju, LB);
    juju.relate(PEERS, ["apilb:peers", "apilb:peers"]);
    units[..2].iter().for_each(|unit| juju.join(unit, &[PEERS]));
    assert_eq!(settle(&mut juju, 2), "active: 192.0.2.100 192.0.2.100");
    let serving = SERVING.replace("192.0.2.1", "192.0.2.100");
    await_status(&mut juju, &format!("{serving}; also 192.0.2.1, until release-address"));
    hacluster.apply(&mut juju);
    assert!(hacluster.resources.contains_key("res_nginx_nginx"));
    servers.iter_mut().for_each(Process::assert_running);
    let watch = lab.client.connect((lab.address(100), 443).into());

    juju.join("apilb/2", &[PEERS]);
    let _third = refresh(&mut juju, "apilb/2");
    assert_eq!(settle(&mut juju, 3), "active: 192.0.2.100 192.0.2.100");
    hacluster.apply(&mut juju);
    hacluster.schedule(&mut juju);
    assert!(hacluster.resources.keys().eq(["res_apilb_readiness", vip]));
    assert_eq!((hacluster.resources[vip].clone(), hacluster.holders), before);
    for nginx in &mut servers {
        nginx.wait();
    }
    watch.assert_echoes(testbed::MIB);
    // nginx listened on every address.
    lab.client.connect((lab.address(2), 443).into()).assert_echoes(testbed::MIB);
}
