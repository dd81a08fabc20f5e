//! What an operator can see of the balancer.

use std::fs;

use serde_json::Value;
use testbed::{Agent, Lab, Stream, wait_until};

/// The value of `metrics` that [`get`] expects.
pub(crate) const METRICS: &str = "127.0.0.1:9643";

/// Returns the status code and the body.
pub(crate) fn get(lab: &Lab, path: &str) -> (u16, String) {
    let response = lab.balancer.http(METRICS.parse().unwrap(), "GET", path);
    let (head, body) = response.split_once("\r\n\r\n").expect("the agent sent no answer");
    (head[9..12].parse().unwrap(), body.to_owned())
}

/// The value of a metric that has no labels.
#[track_caller]
pub(crate) fn metric(lab: &Lab, name: &str) -> u64 {
    let (code, page) = get(lab, "/metrics");
    let value =
        page.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok());
    assert_eq!(code, 200, "{page}");
    value.unwrap_or_else(|| panic!("/metrics has no {name}"))
}

/// A list of strings in the status.
#[track_caller]
pub(crate) fn strings(status: &Value, field: &str) -> Vec<String> {
    serde_json::from_value(status[field].clone())
        .unwrap_or_else(|_| panic!("the status has no list `{field}`"))
}

/// Whether an entry of that list contains `text`.
#[track_caller]
pub(crate) fn mentions(status: &Value, field: &str, text: &str) -> bool {
    strings(status, field).iter().any(|entry| entry.contains(text))
}

/// Asserts that a remote client's connection to a remote backend works, and goes through XDP.
#[track_caller]
pub(crate) fn assert_xdp_carries(agent: &Agent, stream: &Stream) {
    let before = agent.counter("packets/xdp");
    stream.assert_echoes(20_000);
    wait_until("XDP has counted the echo", || agent.counter("packets/xdp") >= before + 20);
}

/// Waits until no pin of a migration is left.
#[track_caller]
pub(crate) fn await_settled_pins(lab: &Lab) {
    wait_until("no `apilb_next_*` or `apilb_switch*` pin is left", || {
        let pins = fs::read_dir(lab.sandbox.path("bpf/lb")).unwrap().flatten();
        let mut names = pins.map(|pin| pin.file_name().to_string_lossy().into_owned());
        !names.any(|name| name.starts_with("apilb_next_") || name.starts_with("apilb_switch"))
    });
}
