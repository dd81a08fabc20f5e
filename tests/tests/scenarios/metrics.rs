//! The HTTP endpoints, and the rules and the dashboard that we ship for them.

use std::{
    fs::{self, File},
    process::Command,
};

use serde_json::json;
use testbed::{Carrier, DEPLOY, Lab, Output, wait_until};

use crate::any_lab;

const ADDRESS: &str = "127.0.0.1:9643";

fn get(lab: &Lab, path: &str) -> (u16, String) {
    let response = lab.balancer.http(ADDRESS.parse().unwrap(), "GET", path);
    (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.to_owned())
}

fn promtool(arguments: &[&str]) -> Command {
    let mut command = Command::new("promtool");
    command.args(arguments);
    command
}

#[test]
fn promtool_accepts_the_metrics_and_our_files_use_no_others() {
    let lab = any_lab();
    let [backend] = lab.add_backends();
    lab.sandbox.write("peer.key", "a key for the testbed alone");
    let config = lab
        .config(lab.frontend(), &[backend.address], "")
        .replace("name: api", r#"name: 'a"}\n é'"#);
    let _agent = lab.start(&format!(
        "{config}metrics: {ADDRESS}\nvip: 192.0.2.100\npeers: [192.0.2.2]\npeer-key-file: peer.key\n"
    ));
    let _stream = lab.client.connect(lab.frontend());

    let (code, metrics) = get(&lab, "/metrics");
    assert_eq!(code, 200);
    let line = format!(
        r#"apilb_backend_connections{{backend="{}",service="a\"}}\\n é",source="config"}} 1"#,
        backend.address
    );
    assert!(metrics.lines().any(|found| found == line), "{line} in {metrics}");
    let file = File::open(lab.sandbox.write("metrics", &metrics)).unwrap();
    Output::of(promtool(&["check", "metrics"]).stdin(file)).expect_success();

    let (rules, dashboard) =
        (format!("{DEPLOY}/monitoring/alerts.yaml"), format!("{DEPLOY}/monitoring/dashboard.json"));
    for file in [&rules, &dashboard] {
        let text = fs::read_to_string(file).unwrap();
        let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
        let used: Vec<_> = words.filter(|word| word.starts_with("apilb_")).collect();
        assert!(used.len() > 5, "{file}");
        for name in used {
            let name = name.trim_end_matches("_bucket");
            assert!(metrics.contains(&format!("# TYPE {name} ")), "{file} uses {name}");
        }
    }
    let dashboard: serde_json::Value =
        serde_json::from_slice(&fs::read(dashboard).unwrap()).unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries: Vec<_> = targets
        .map(|target| json!({"record": "query", "expr": target["expr"].as_str().unwrap().replace("$__rate_interval", "1m")}))
        .collect();
    let queries = lab
        .sandbox
        .write("queries.yaml", &json!({"groups": [{"name": "all", "rules": queries}]}).to_string());
    Output::of(&mut promtool(&["check", "rules", "--lint=none", &rules, &queries]))
        .expect_success();
}

#[test]
fn the_vips_alerts_go_by_what_all_nodes_know() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("test.yaml");
    // For each of two nodes: whether it holds the VIP, and how many holders it knows of.
    let cases = [
        ([[1, 1], [0, 0]], None),
        ([[0, 1], [0, 1]], None),
        ([[0, 0], [0, 0]], Some("ApilbVipUnheld")),
        ([[1, 1], [1, 1]], Some("ApilbVipSplit")),
        ([[0, 2], [0, 1]], Some("ApilbVipSplit")),
    ];
    let tests = cases.map(|(nodes, alert)| {
        let series = nodes.iter().zip(1..).flat_map(|(values, node)| {
            ["held", "holders"].into_iter().zip(values).map(move |(name, value)| {
                let series = format!("apilb_vip_{name}{{vip='a', instance='{node}'}}");
                json!({"series": series, "values": format!("{value}+0x5")})
            })
        });
        let firing =
            alert.map(|name| json!({"labels": format!("{{alertname='{name}'}}"), "value": 1}));
        json!({"interval": "1m", "input_series": series.collect::<Vec<_>>(), "promql_expr_test": [{
            "expr": "count by (alertname) (ALERTS{alertstate='firing', vip='a'})",
            "eval_time": "3m",
            "exp_samples": firing.as_slice(),
        }]})
    });
    let rules = format!("{DEPLOY}/monitoring/alerts.yaml");
    fs::write(&file, json!({"rule_files": [rules], "tests": tests}).to_string()).unwrap();
    Output::of(promtool(&["test", "rules"]).arg(file)).expect_success();
}

#[test]
fn readyz_follows_the_backends_and_a_reload_moves_the_port() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::Nothing("nobody connects"));
    let [mut backend] = lab.add_backends();
    let config = lab.config(lab.frontend(), &[backend.address], "");
    let agent = lab.start(&config);
    agent.reload(&format!("{config}metrics: {ADDRESS}\n")).expect_success();
    assert_eq!(["/livez", "/readyz", "/other"].map(|path| get(&lab, path).0), [200, 200, 404]);

    agent
        .reload(&format!("{config}metrics: 192.0.2.1:6443\ninterfaces: [gone]\n"))
        .expect_error("gone");
    agent
        .reload(&format!("{config}metrics: 192.0.2.99:9643\n"))
        .expect_error("cannot serve metrics on 192.0.2.99:9643");
    backend.kill();
    wait_until("it is not ready", || {
        get(&lab, "/readyz") == (503, "no service has a usable backend\n".to_owned())
    });
    assert_eq!(get(&lab, "/livez").0, 200);

    agent.reload(&config).expect_success();
    assert_eq!(lab.balancer.run("ss -Hltn"), "");
}
