//! The `cos-agent` relation.

use std::{
    io::{Read as _, Write as _},
    net::{TcpListener, TcpStream},
    process::Command,
};

use nix::sys::signal::Signal;
use serde_json::Value;
use testbed::Output;

use super::*;
use crate::default_lab;

/// Unpacks a dashboard as the collector does.
const UNPACK: &str = "import sys, cosl; print(cosl.LZMABase64.decompress(sys.argv[1]))";

#[test]
fn the_collector_gets_metrics_rules_and_a_dashboard() {
    let lab = default_lab();
    let (mut juju, mut agent) = with_two_backends(&lab);
    let rival = lab.balancer.inside(|| TcpListener::bind("0.0.0.0:9643")).unwrap();
    juju.relate(9, ["apilb:cos-agent", "grafana-agent:cos-agent"]);
    let status = juju.hook(LB, "cos-agent-relation-joined");
    assert_eq!(
        status,
        format!("{SERVING}; no metrics, since 127.0.0.1:9643 is used by a local server")
    );

    drop(rival);
    juju.hook(LB, "update-status");
    assert_eq!(
        juju.model["units"][LB]["systemctl"].as_array().unwrap().last().unwrap(),
        "restart apilb.service"
    );
    agent.process.stop(Signal::SIGTERM);
    let _agent = juju.start_service(LB);
    assert_eq!(juju.hook(LB, "update-status"), SERVING);

    let offer: Value = juju.databag(9, LB)["config"].as_str().unwrap().parse().unwrap();
    let job = &offer["metrics_scrape_jobs"][0];
    let target = job["static_configs"][0]["targets"][0].as_str().unwrap();
    let (mut scrape, mut page) =
        (lab.balancer.inside(|| TcpStream::connect(target)).unwrap(), String::new());
    write!(scrape, "GET {} HTTP/1.0\r\n\r\n", job["metrics_path"].as_str().unwrap()).unwrap();
    scrape.read_to_string(&mut page).unwrap();
    assert!(page.contains("apilb_build_info"), "{page}");

    let rules = &offer["metrics_alert_rules"];
    assert_eq!(rules["groups"][0]["rules"][0]["labels"]["juju_application"], "apilb");
    let file = lab.sandbox.write("rules.json", &rules.to_string());
    Output::of(Command::new("promtool").args(["check", "rules", &file])).expect_success();

    let packed = offer["dashboards"][0].as_str().unwrap();
    let dashboard =
        Output::of(Command::new(&juju.python).args(["-c", UNPACK, packed])).expect_success();
    assert!(!dashboard.contains("$datasource"));
    assert_eq!(
        dashboard.parse::<Value>().unwrap()["panels"][0]["datasource"]["uid"],
        "${prometheusds}"
    );
}
