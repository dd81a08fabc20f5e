//! JSON fields, metrics and HTTP routes, from a node on which every one of them has a value.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener},
};

use serde_json::Value;
use testbed::{Agent, Family, Host, Lab, Subnet, Verdict, Wire, wait_until};

use super::{Facts, assert_kept};
use crate::foreign::Foreign;

const WEB: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 9643));

#[test]
fn every_field_metric_and_route_stays() {
    let [released, current] = [true, false].map(|is_release| {
        let lab = crate::lab_on(Wire::TcOffloaded, Family::V4);
        let node = if is_release { lab.balancer.with_release() } else { lab.balancer.clone() };
        observe(&lab, &node)
    });
    for fact in &released {
        // A field that is only ever null, or a list that is only ever empty, would hide its type.
        if let Some(field) = fact.strip_suffix(" is null") {
            let is_typed =
                |other: &String| other != fact && other.starts_with(&format!("{field} is"));
            assert!(released.iter().any(is_typed), "the set-up gives {field} no value");
        } else if let Some(list) = fact.strip_suffix(" is a list") {
            let has_item = |other: &String| other.starts_with(&format!("{list}[]"));
            assert!(released.iter().any(has_item), "the set-up leaves {list} empty");
        }
    }
    let samples = [
        "status: .services[].removed_backends[].connections is an integer",
        "connections: [].idle_seconds is a number",
        "doctor: .findings[].fix is a string",
        "connection log: .event is a string",
        "log: .backend is a string",
        "metric: apilb_packets_total counter",
        r#"metric: apilb_dropped_packets_total has reason="standby""#,
        "route: HEAD /readyz answers 200",
    ];
    assert_kept(&released, &current, &samples);
}

/// Runs a node with something of everything, and gathers what it shows.
fn observe(lab: &Lab, node: &Host) -> Facts {
    let _backends = lab.add_backends::<2>();
    Foreign::load(lab, "cni", Verdict::PassesOn).attach_first("ingress");
    // A bridge has no native XDP, on which the status has a note.
    node.run("ip link add br0 up type bridge");
    lab.sandbox.write("peer.key", "a key for the testbed alone");
    // The peer 192.0.2.2 runs, 192.0.2.3 does not, and the host lacks the address 192.0.2.100.
    let shared = "peers: [192.0.2.1, 192.0.2.2, 192.0.2.3]\npeer-key-file: peer.key";
    let vip = "{name: vip, frontends: ['192.0.2.100:6443'], backends: ['192.0.2.11:6443'], nat-source: frontend}";
    let config = |services: &str| {
        format!(
            "{shared}\ninterfaces: [eth0, br0]\nmetrics: {WEB}\nconnection-log: connections.log\nservices: [{vip}, {services}]"
        )
    };
    let api =
        |backend| format!("{{name: api, frontends: ['192.0.2.1:6443'], backends: ['{backend}']}}");
    let peer = lab.add_host("lb2", Subnet::Near, 2).with_binary(node.binary());
    let _peer = lab.start_on(&peer, &format!("{shared}\nservices: [{vip}]"));

    let peer_port = node.inside(|| TcpListener::bind("0.0.0.0:9644")).unwrap();
    let file = lab.sandbox.write("apilb.yaml", &config(&api("192.0.2.11:6443")));
    let agent = Agent::start(node, &["--config", &file, "--log-format", "json"]);
    wait_until("the taken port is noticed", || {
        agent.status()["replication"]["problem"].is_string()
    });
    let mut facts = shape("status: ", &agent.status());
    drop(peer_port);
    agent.await_peer();
    agent.await_all_up();
    wait_until("the absent peer is noticed", || {
        agent.status()["replication"]["peers"][1]["problem"].is_string()
    });
    wait_until("it is ready", || node.apilb(&["ready"]).code == Some(0));

    lab.client.connect(lab.frontend()).close();
    let _open = lab.client.connect(lab.frontend());
    agent.reload(&config(&api("192.0.2.12:6443"))).expect_success();
    agent.await_all_up();
    facts.extend(shape("status: ", &agent.status()));

    let pins = lab.sandbox.path("bpf/lb").display().to_string();
    for command in [&["connections", "--all"][..], &["doctor", "--pin-dir", &pins]] {
        let printed = node.apilb(&[command, &["--json"]].concat()).stdout;
        facts.extend(shape(&format!("{}: ", command[0]), &serde_json::from_str(&printed).unwrap()));
    }
    let connection_log = || fs::read_to_string(lab.sandbox.path("connections.log")).unwrap();
    wait_until("two starts and an end are logged", || connection_log().matches('\n').count() == 3);
    let log = agent.await_log("192.0.2.12:6443 is up");
    for (name, lines) in [("connection log: ", connection_log()), ("log: ", log)] {
        let whole = lines.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        facts.extend(whole.flat_map(|line| shape(name, &serde_json::from_str(line).unwrap())));
    }
    facts.extend(routes(node));
    facts.extend(metrics(&node.http(WEB, "GET", "/metrics")));
    facts
}

/// The path and type of `value`, and of everything in it.
fn shape(path: &str, value: &Value) -> Facts {
    let (kind, mut facts) = match value {
        Value::Null => ("null", Facts::new()),
        Value::Bool(_) => ("a boolean", Facts::new()),
        Value::Number(number) if number.is_f64() => ("a number", Facts::new()),
        Value::Number(_) => ("an integer", Facts::new()),
        Value::String(_) => ("a string", Facts::new()),
        Value::Array(items) => {
            ("a list", items.iter().flat_map(|item| shape(&format!("{path}[]"), item)).collect())
        }
        Value::Object(fields) => {
            let each =
                fields.iter().flat_map(|(key, field)| shape(&format!("{path}.{key}"), field));
            ("an object", each.collect())
        }
    };
    facts.insert(format!("{path} is {kind}"));
    facts
}

/// The answer to each route. The page for an unknown one lists them.
fn routes(node: &Host) -> Facts {
    let unknown = node.http(WEB, "GET", "/unknown");
    let body = unknown.split_once("\r\n\r\n").unwrap().1;
    let paths = body.split([' ', ',', '\n']).filter(|word| word.starts_with('/'));
    let mut facts = Facts::new();
    for path in paths.chain(["/unknown"]) {
        for method in ["GET", "HEAD", "POST"] {
            let response = node.http(WEB, method, path);
            let kind = response.lines().find(|line| line.starts_with("content-type:"));
            facts.insert(format!("route: {method} {path} answers {}", &response[9..12]));
            facts.extend(kind.map(|kind| format!("route: {method} {path} has {kind}")));
        }
    }
    facts
}

/// Each metric's type, the names of its labels, and their values but for the version.
fn metrics(page: &str) -> Facts {
    let mut facts = Vec::new();
    for line in page.lines() {
        if let Some(name_and_type) = line.strip_prefix("# TYPE ") {
            facts.push(name_and_type.to_owned());
        } else if line.starts_with("apilb_") {
            let (name, rest) = line.split_once(['{', ' ']).unwrap();
            let labels =
                rest.rsplit_once('}').into_iter().flat_map(|(labels, _)| labels.split(','));
            let names: Vec<_> =
                labels.clone().filter_map(|label| label.split('=').next()).collect();
            facts.push(format!("{name} has the labels {names:?}"));
            let lasting = labels.filter(|label| !label.starts_with("version="));
            facts.extend(lasting.map(|label| format!("{name} has {label}")));
        }
    }
    facts.iter().map(|fact| format!("metric: {fact}")).collect()
}
