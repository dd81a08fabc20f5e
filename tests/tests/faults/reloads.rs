//! A reload that was refused stays visible, since the next start would fail on the same file.

use nix::sys::signal::Signal;
use serde_json::Value;
use testbed::{Agent, Lab, wait_until};

use crate::{
    plumbing::{
        commands::{await_success, begin_apply},
        observe::{METRICS, assert_xdp_carries, mentions, metric},
    },
    xdp_lab,
};

const METRIC: &str = "apilb_config_last_reload_successful";

#[track_caller]
fn await_refused(lab: &Lab, agent: &Agent, cause: &str) {
    wait_until(&format!("`refused_reload` names {cause}"), || {
        agent.status()["refused_reload"]["error"]
            .as_str()
            .is_some_and(|error| error.contains(cause))
    });
    let status = agent.status();
    humantime::parse_rfc3339(status["refused_reload"]["since"].as_str().unwrap()).unwrap();
    assert!(mentions(&status, "warnings", cause), "{}", status["warnings"]);
    assert_eq!(metric(lab, METRIC), 0);
}

#[track_caller]
fn await_accepted(lab: &Lab, agent: &Agent) {
    wait_until("`refused_reload` is null", || {
        agent.status().get("refused_reload") == Some(&Value::Null)
    });
    assert!(!mentions(&agent.status(), "warnings", "reload"));
    assert_eq!(metric(lab, METRIC), 1);
}

#[test]
fn a_refused_reload_shows_until_one_succeeds() {
    let lab = xdp_lab();
    let [backend] = lab.add_backends();
    let config =
        format!("{}metrics: {METRICS}\n", lab.config(lab.frontend(), &[backend.address], ""));
    let agent = lab.start(&config);
    let stream = lab.client.connect(lab.frontend());
    await_accepted(&lab, &agent);

    lab.sandbox.write("apilb.yaml", &format!("{config}max-connections: plenty\n"));
    agent.process.signal(Signal::SIGHUP);
    await_refused(&lab, &agent, "plenty");
    await_success(begin_apply(&lab, &backend.address.to_string()));
    await_refused(&lab, &agent, "plenty");
    agent.reload(&config).expect_success();
    await_accepted(&lab, &agent);

    // This file is valid, and only the kernel refuses it: a bridge has no native XDP.
    lab.balancer.run("ip link add br0 type bridge");
    agent.reload(&format!("{config}interfaces: [eth0, br0]\n")).expect_error("br0");
    await_refused(&lab, &agent, "br0");
    lab.sandbox.write("apilb.yaml", &config);
    agent.process.signal(Signal::SIGHUP);
    await_accepted(&lab, &agent);
    assert_xdp_carries(&agent, &stream);
}
