//! A node's own traffic: through a loopback frontend, under `guard`, and beside apilb.

use std::{net::Ipv4Addr, process::Command};

use testbed::{Agent, Family, Host, Lab, Subnet, Wire, wait_until};

use super::{
    Options,
    balancer::services,
    estimate::Bound::AtLeast,
    figures::{Findings, Series, Table, interleave, named},
    names::{HAPROXY, NO_BALANCER},
    path::{HTTP, IPERF, Path, SERVER},
    rivals,
    targets::Offloads,
    tools::{iperf3::Transfers, wrk},
    traffic::{is_listening, web_server},
};
use crate::peers::Peer;

const LOOPBACK: &str = "apilb, loopback frontend";
/// Steering at `connect` would give such a connection, so this is the most that it could reach.
const GUARDED: &str = "apilb, guard";
const BESIDE: &str = "beside apilb";
const WITHIN_BESIDE: &str = "within the node, beside apilb";
const WITHIN: &str = "within the node";

pub(super) fn run(options: &Options, findings: &mut Findings) {
    for (wire, offloads) in [(Wire::Tc, Offloads::Off), (Wire::TcOffloaded, Offloads::On)] {
        measure(&Lab::new(wire, Family::V4), offloads, options, findings);
    }
}

fn measure(lab: &Lab, offloads: Offloads, options: &Options, findings: &mut Findings) {
    let (server, localhost) = (lab.address(SERVER), Ipv4Addr::LOCALHOST.into());
    let iperf3 =
        web_server(lab, SERVER).spawn(Command::new("iperf3").args(["--server", "--forceflush"]));
    let start =
        |host: &Host, services: &str| lab.start_on(host, &format!("profile: worker\n{services}"));
    let [balanced, guarded] = [21, 22].map(|it| lab.add_host(&format!("n{it}"), Subnet::Near, it));
    let [beside, without] = [23, 24].map(|number| web_server(lab, number));
    let agents = [
        start(&balanced, &services(localhost, server, &[HTTP, IPERF], "")),
        start(&guarded, &services(localhost, server, &[HTTP, IPERF], "guard: true")),
        start(&beside, &services(localhost, server, &[7445], "guard: true")),
    ];
    let proxy =
        Peer::haproxy(lab, "haproxy", 25, &rivals::haproxy(&[(HTTP, server), (IPERF, server)]));
    let paths = [
        Path::new(NO_BALANCER, &lab.client, server),
        Path::new(LOOPBACK, &balanced, localhost),
        Path::new(GUARDED, &guarded, server),
        Path::new(HAPROXY, &proxy.host, localhost),
        Path::new(BESIDE, &beside, server),
    ];
    let (rounds, turn, mut transfers) = (options.rounds, options.seconds, Transfers::default());
    let mut transfer = |path: &Path| {
        wait_until("iperf3 listens", || is_listening(&iperf3));
        [transfers.run(path, turn).rate() / 1e6]
    };
    // The first transfer only finds the size of the next.
    for path in &paths {
        transfer(path);
    }
    let [requests] = interleave(rounds, &paths, |path| [wrk::requests(path, turn).rate()]);
    let [connections] = interleave(rounds, &paths, |path| [wrk::connections(path, turn).rate()]);
    let [bulk] = interleave(rounds, &paths, transfer);
    for (what, unit, rows, least) in [
        ("requests", "requests/s", requests, 0.93),
        ("new connections", "connections/s", connections, 0.85),
        ("bulk", "MB/s", bulk, 0.85),
    ] {
        let title = format!("A node's {what}{offloads}");
        record(findings, &title, unit, &rows, &[(LOOPBACK, least), (BESIDE, 0.98)]);
    }
    if offloads == Offloads::On {
        let paths =
            [Path::new(WITHIN, &without, localhost), Path::new(WITHIN_BESIDE, &beside, localhost)];
        let [rows] = interleave(rounds, &paths, |path| [wrk::requests(path, turn).rate()]);
        record(
            findings,
            "A node's requests to itself",
            "requests/s",
            &rows,
            &[(WITHIN_BESIDE, 0.98)],
        );
    }
    assert_carried(&agents);
}

/// Adds a table and its targets. The first row is what the others are compared with.
fn record(
    findings: &mut Findings,
    title: &str,
    unit: &'static str,
    rows: &[Series],
    targets: &[(&str, f64)],
) {
    for &(name, least) in targets {
        let row = named(rows, name).expect("it was measured");
        findings.target(
            format!("{title}: {name}, of no apilb"),
            AtLeast(least),
            row.over(&rows[0]),
        );
    }
    findings.tables.push(Table::new(title, unit, rows.to_vec()).against(&rows[..1]));
}

/// Voids the run unless each agent has done what its path is named for, and no more.
fn assert_carried(agents: &[Agent; 3]) {
    let did =
        |agent: &Agent| ["tc", "guarded"].map(|it| agent.counter(&format!("packets/{it}")) > 0);
    assert_eq!(agents.each_ref().map(did), [[true, false], [false, true], [false, false]]);
}
