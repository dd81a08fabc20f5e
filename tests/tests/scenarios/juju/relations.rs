//! The relations beside `lb-consumers`.

use std::fs;

use serde_json::json;

use super::*;
use crate::{default_lab, shares};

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
    assert_eq!(
        juju.hook(LB, "apiserver-relation-changed"),
        "active: 2/2 backends up; serving 192.0.2.1:8443"
    );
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
    await_status(&mut juju, &format!("{SERVING}; {UNKNOWN}"));
}
