//! wrk against one nginx, directly and through each balancer in turn.

use std::net::SocketAddr;

use testbed::{Family, Host, Lab, Wire};

use crate::peers::Peer;

use super::Options;

const TARGET: f64 = 1.4;

pub fn run(options: &Options) {
    let lab = Lab::new(Wire::Xdp, Family::V4);
    let backend = start_nginx(&lab);
    let proxy = start_haproxy(&lab, backend);
    let agent = lab.start(&lab.config(lab.frontend(), &[backend], "health: {kind: http}"));
    agent.await_all_up();

    let paths = [("direct", backend), ("apilb, native XDP", lab.frontend()), ("HAProxy", proxy)];
    for (_, address) in paths {
        wrk(&lab.client, address, 1);
    }
    let mut rates = [const { Vec::new() }; 3];
    for round in 0..usize::from(options.rounds) {
        // Each round starts with another path, so that none always follows the same one.
        for index in (round..round + paths.len()).map(|turn| turn % paths.len()) {
            let rate = wrk(&lab.client, paths[index].1, options.seconds);
            eprintln!("round {}: {:18} {rate:7.0} requests/s", round + 1, paths[index].0);
            rates[index].push(rate);
        }
    }
    lab.assert_hook_carried(&agent);

    let ratio = |one: usize, other: usize| {
        median(rates[one].iter().zip(&rates[other]).map(|(a, b)| a / b).collect())
    };
    println!(
        "\n| Path | Requests/s (median) | Range | Of direct | Of HAProxy |\n|---|--:|--:|--:|--:|"
    );
    for (index, (name, _)) in paths.iter().enumerate() {
        let extreme = |pick: fn(f64, f64) -> f64| {
            rates[index].iter().copied().reduce(pick).unwrap_or_default()
        };
        let (middle, low, high) =
            (median(rates[index].clone()), extreme(f64::min), extreme(f64::max));
        println!(
            "| {name} | {middle:.0} | {low:.0} to {high:.0} | {:.2} | {:.2} |",
            ratio(index, 0),
            ratio(index, 2)
        );
    }
    println!(
        "\nXDP forwarded {} packets, and tc {}.",
        agent.counter("packets/xdp"),
        agent.counter("packets/tc")
    );
    let verdict = if ratio(1, 2) >= TARGET { "met" } else { "MISSED" };
    println!(
        "Target, {TARGET} times HAProxy's requests per second: {verdict} with {:.2}.",
        ratio(1, 2)
    );
}

fn start_nginx(lab: &Lab) -> SocketAddr {
    let directory = lab.sandbox.path("").display().to_string();
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {directory}{kind};"));
    let config = format!(
        "events {{}}
         http {{
           access_log off; keepalive_requests 1000000000; {}
           server {{ listen 6443; return 200 'ok'; }}
         }}",
        temporary.join(" ")
    );
    Peer::nginx(lab, "nginx", 11, &config).address
}

fn start_haproxy(lab: &Lab, backend: SocketAddr) -> SocketAddr {
    let config = format!(
        "listen api
           mode tcp
           bind :6443
           option splice-auto
           timeout connect 5s
           timeout client 1m
           timeout server 1m
           server backend {backend} check\n"
    );
    Peer::haproxy(lab, "proxy", 2, &config).address
}

/// Requests per second over 64 kept-alive connections. A single failure voids the run.
fn wrk(client: &Host, address: SocketAddr, seconds: u8) -> f64 {
    let report = client
        .run(&format!("wrk --threads 1 --connections 64 --duration {seconds}s http://{address}/"));
    assert!(
        !report.contains("Socket errors") && !report.contains("Non-2xx"),
        "requests to {address} failed:\n{report}"
    );
    let rate =
        report.lines().find_map(|line| line.strip_prefix("Requests/sec:")?.trim().parse().ok());
    rate.unwrap_or_else(|| panic!("wrk reported no rate:\n{report}"))
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    f64::midpoint(values[(values.len() - 1) / 2], values[values.len() / 2])
}
