//! The load generators, and what they report. A single failed request voids the run.

use super::paths::{IPERF, Path};

/// An apiserver ends an anonymous HTTP/2 connection after one request.
pub(super) const TOKEN: &str = "bench";

/// The word after `label`, at the start of a line.
fn after<'a>(report: &'a str, label: &str) -> &'a str {
    let found =
        report.lines().find_map(|line| line.trim().strip_prefix(label)?.split_whitespace().next());
    found.unwrap_or_else(|| panic!("there is no {label:?} in:\n{report}"))
}

fn number(text: &str) -> f64 {
    text.parse().unwrap_or_else(|_| panic!("{text:?} is no number"))
}

fn wrk(path: &Path, seconds: u8, options: &[&str]) -> String {
    let fixed = [
        "--threads",
        "1",
        "--duration",
        &format!("{seconds}s"),
        "--timeout",
        "10s",
        &path.url("http"),
    ];
    let report = path.run("wrk", &[options, &fixed].concat());
    assert!(
        !report.contains("Socket errors") && !report.contains("Non-2xx"),
        "requests through {path} failed:\n{report}"
    );
    report
}

/// A second, over 64 kept-alive connections.
pub(super) fn requests(path: &Path, seconds: u8) -> f64 {
    number(after(&wrk(path, seconds, &["--connections", "64"]), "Requests/sec:"))
}

/// A second, 64 at a time, with one request on each.
pub(super) fn connections(path: &Path, seconds: u8) -> f64 {
    number(after(
        &wrk(path, seconds, &["--connections", "64", "--header", "Connection: close"]),
        "Requests/sec:",
    ))
}

/// The median and the 99th percentile on one connection, in microseconds.
pub(super) fn latency(path: &Path, seconds: u8) -> [f64; 2] {
    let report = wrk(path, seconds, &["--connections", "1", "--latency"]);
    ["50%", "99%"].map(|label| {
        let time = after(&report, label);
        let units = [("us", 1.0), ("ms", 1e3), ("s", 1e6)];
        let read = |(unit, factor)| Some(number(time.strip_suffix(unit)?) * factor);
        units.into_iter().find_map(read).expect("wrk has a new unit")
    })
}

/// Megabytes a second that arrive from the server, on one connection.
pub(super) fn bulk(path: &Path, seconds: u8) -> f64 {
    let (address, port, seconds) =
        (path.address.to_string(), IPERF.to_string(), seconds.to_string());
    // The server listens anew after each turn.
    std::thread::sleep(std::time::Duration::from_millis(200));
    let report = path.run(
        "iperf3",
        &["--client", &address, "--port", &port, "--time", &seconds, "--reverse", "--json"],
    );
    let parsed: serde_json::Value = serde_json::from_str(&report).expect("iperf3 wrote no JSON");
    let bits = parsed["end"]["sum_received"]["bits_per_second"].as_f64();
    bits.unwrap_or_else(|| panic!("the transfer through {path} failed:\n{report}")) / 8e6
}

/// Requests a second to an apiserver, over 16 HTTP/2 connections.
pub(super) fn api_requests(path: &Path, seconds: u8) -> f64 {
    let url = format!("{}/version", path.url("https"));
    let report = path.run(
        "h2load",
        &[
            "--header",
            &format!("Authorization: Bearer {TOKEN}"),
            "--clients",
            "16",
            "--duration",
            &seconds.to_string(),
            &url,
        ],
    );
    assert!(
        report.contains(" 0 failed, 0 errored") && report.contains(" 0 4xx, 0 5xx"),
        "requests through {path} failed:\n{report}"
    );
    let rate = report.lines().find_map(|line| {
        line.strip_prefix("finished in ")?.split(", ").nth(1)?.strip_suffix(" req/s")
    });
    number(rate.unwrap_or_else(|| panic!("h2load reported no rate:\n{report}")))
}
