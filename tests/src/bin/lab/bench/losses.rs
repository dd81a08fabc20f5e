//! How long the agent's loop pauses when hundreds of backends fall silent under a full table.
//!
//! The backends are ports of two hosts, and really answer probes. The clients are made up.

use std::{
    net::SocketAddr,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use serde_json::Value;
use testbed::{Agent, Backend, Family, Lab, Wire};

use super::{
    estimate::Bound::AtMost,
    figures::{Findings, number},
    rig::Rig,
};

const CONNECTIONS: u32 = 1_000_000;
/// Each service is on one of these ports of the balancer. It may have at most 256 backends.
const SERVICES: [u16; 2] = [6443, 6444];
/// Of each service. Those that stay are the witnesses that the balancer's own link works.
const STAYING: u16 = 106;
const LOST: u16 = 150;
const FIRST_PORT: u16 = 7000;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const RESET_TIMEOUT: Duration = Duration::from_mins(5);
/// Each RST is repeated within this time, which is work for the agent too.
const AFTERMATH: Duration = Duration::from_secs(3);

fn config(lab: &Lab, [staying, lost]: &[Backend; 2]) -> String {
    let service = |port: u16| {
        let first = FIRST_PORT + (port - SERVICES[0]) * LOST;
        let ports_of = |backend: &Backend, count| {
            let address = backend.address.ip();
            (first..first + count).map(move |port| SocketAddr::new(address, port).to_string())
        };
        let backends: Vec<_> = ports_of(staying, STAYING).chain(ports_of(lost, LOST)).collect();
        format!(
            "{{name: s{port}, frontends: [\"{}\"], backends: {backends:?}, algorithm: round-robin, health: {{kind: http}}}}",
            lab.node(port)
        )
    };
    format!("max-connections: {CONNECTIONS}\n{}", lab.config_of(&SERVICES.map(service).join(", ")))
}

/// Has the backend's server answer on every port from [`FIRST_PORT`] on.
fn widen(backend: &Backend) {
    backend.host.add_rules(&format!(
        "table ip ports {{ chain in {{ type nat hook prerouting priority -100; tcp dport >= {FIRST_PORT} redirect to :{}; }}; }}",
        backend.address.port()
    ));
}

/// The backend has no socket for a made-up client, and would say so to the agent's keep-alives.
fn hide_missing_sockets(backend: &Backend) {
    backend.host.add_rules(
        "table ip rsts { chain out { type filter hook output priority 0; tcp flags rst drop; }; }",
    );
}

/// The connections of all the backends on one host.
fn connections_to(agent: &Agent, backend: &Backend) -> u32 {
    let host = format!("{}:", backend.address.ip());
    let is_there =
        |found: &Value| found["address"].as_str().is_some_and(|address| address.starts_with(&host));
    let counts = agent
        .backends()
        .into_iter()
        .filter(is_there)
        .filter_map(|found| found["connections"].as_u64());
    counts.sum::<u64>().try_into().expect("there are more connections than were opened")
}

/// In milliseconds.
fn longest_pause(agent: &Agent) -> f64 {
    let seconds = agent.status()["longest_pause_seconds"].as_f64();
    seconds.expect("the status has no longest_pause_seconds") * 1e3
}

/// Runs `apilb ready` again and again until `is_over`. Returns its longest time in milliseconds,
/// and how often it failed.
fn watch_ready(lab: &Lab, mut is_over: impl FnMut() -> bool) -> (f64, u32) {
    let (mut longest, mut failures, deadline) = (Duration::ZERO, 0, Instant::now() + RESET_TIMEOUT);
    while !is_over() {
        let start = Instant::now();
        assert!(start < deadline, "gave up waiting until the lost backends' connections are reset");
        failures += u32::from(lab.balancer.apilb(&["ready"]).code != Some(0));
        longest = longest.max(start.elapsed());
        sleep(POLL_INTERVAL);
    }
    (longest.as_secs_f64() * 1e3, failures)
}

pub(super) fn run(findings: &mut Findings) {
    let lab = Lab::new(Wire::Xdp, Family::V4);
    let backends = lab.add_backends();
    backends.iter().for_each(widen);
    backends.iter().for_each(hide_missing_sockets);
    let agent = lab.start(&config(&lab, &backends));
    agent.await_all_up();
    eprintln!("  opening {CONNECTIONS} connections");
    lab.balancer.inside(|| {
        let rig = Rig::new(&agent);
        for (_, port) in (0..CONNECTIONS).zip(SERVICES.into_iter().cycle()) {
            rig.connect(Family::V4, port);
        }
    });
    agent.await_connections(CONNECTIONS.into());
    let [staying, lost] = &backends;
    let [kept, doomed] = [staying, lost].map(|backend| connections_to(&agent, backend));
    let pause_before = longest_pause(&agent);

    lab.silence(&lost.host);
    let start = Instant::now();
    let ((ready, failures), all_reset) = thread::scope(|scope| {
        let resets = scope.spawn(|| {
            while connections_to(&agent, lost) > 0 && start.elapsed() < RESET_TIMEOUT {
                sleep(POLL_INTERVAL);
            }
            let all_reset = start.elapsed();
            sleep(AFTERMATH);
            all_reset
        });
        (watch_ready(&lab, || resets.is_finished()), resets.join().expect("cannot read the status"))
    });
    assert!(connections_to(&agent, staying) == kept, "connections of healthy backends were reset");

    let count = |each: u16| usize::from(each) * SERVICES.len();
    findings.notes.push(format!(
        "With {} connections, {} of {} backends fall silent at once. Their {} connections are all reset after {} s. The longest `apilb ready` takes {} ms, and {failures} fail. Before the loss, the loop's longest pause was {} ms.",
        number(CONNECTIONS.into()),
        count(LOST),
        count(LOST + STAYING),
        number(doomed.into()),
        number(all_reset.as_secs_f64()),
        number(ready),
        number(pause_before),
    ));
    findings.target(
        "The loop's longest pause while it loses those backends, ms",
        AtMost(50.0),
        longest_pause(&agent),
    );
}
