//! The actions that run apilb's commands.

use serde_json::{Value, json};

use super::*;
use crate::{default_lab, shares};

#[test]
fn actions_run_their_commands_and_fail_with_their_errors() {
    let lab = default_lab();
    let (mut juju, agent) = with_two_backends(&lab);
    let mut run = |name, parameters: Value| juju.action(LB, name, &parameters);

    let status: Value =
        run("status", json!({"json": true, "peers": false})).unwrap().parse().unwrap();
    assert_eq!(status["services"][0]["source"], "juju");
    assert!(run("doctor", json!({"json": false})).unwrap().contains("names each frontend"));

    let drain =
        json!({"backend": "192.0.2.12:6443", "timeout": "5m", "wait": true, "peers": false});
    assert!(run("drain", drain).unwrap().contains("is draining; what is left after 5m is reset"));
    assert_eq!(lab.client.spread(lab.node(443), 2), shares([("b1", 2)]));
    let _watches = [(); 4].map(|()| lab.client.connect(lab.node(443)));
    run("undrain", json!({"backend": " 192.0.2.12:6443"})).unwrap();
    run("rebalance", json!({"over": "0s", "dry-run": false})).unwrap();
    agent.await_resets("rebalanced", 2);

    let error = run("drain", json!({"backend": "192.0.2.12"})).unwrap_err();
    assert!(error.contains("192.0.2.12") && !error.contains("--help"), "{error}");
    assert!(
        run("drain", json!({"backend": "192.0.2.99:6443"}))
            .unwrap_err()
            .contains("192.0.2.99:6443")
    );
    let error = run("release-address", json!({"address": "192.0.2.1"})).unwrap_err();
    assert_eq!(error, "consumers are still given 192.0.2.1");
}
