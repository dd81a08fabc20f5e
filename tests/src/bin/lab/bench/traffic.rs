//! Real TCP from a client to a server, along each path in turn.

use std::{process::Command, thread::sleep, time::Duration};

use testbed::{Family, Host, Lab, Process, Wire, wait_until};

use super::{
    Measure, Options,
    figures::{Findings, Series, Table, interleave, named},
    names::{
        BARE_TC, BARE_TC_DIRECT, BARE_XDP, BARE_XDP_DIRECT, HAPROXY, NFTABLES, NGINX, NO_BALANCER,
        TC, TC_DIRECT, XDP, XDP_DIRECT,
    },
    path::{HTTP, IPERF, Path},
    paths::{Paths, SERVERS},
    targets::{self, Offloads},
    tools::{byte_rate_and_cost, iperf3::Transfers, rate_and_cost, wrk},
};
use crate::peers::Peer;

const OFFLOADS_OFF: [&str; 12] = [
    NO_BALANCER,
    TC_DIRECT,
    BARE_TC_DIRECT,
    XDP_DIRECT,
    BARE_XDP_DIRECT,
    TC,
    BARE_TC,
    XDP,
    BARE_XDP,
    HAPROXY,
    NGINX,
    NFTABLES,
];
/// XDP defers every packet then. One such path shows what that costs.
const OFFLOADS_ON: [&str; 7] = [NO_BALANCER, TC_DIRECT, TC, XDP, HAPROXY, NGINX, NFTABLES];

/// The paths of one setting, and how to measure them.
struct Course<'a> {
    paths: &'a [Path],
    offloads: Offloads,
    rounds: u8,
    /// Waits until iperf3's server listens again, as it does after each transfer.
    await_iperf3: &'a dyn Fn(),
}

/// The same measures, from this machine to real hosts.
pub(super) fn remote(options: &Options, findings: &mut Findings) {
    let path = |(name, address): &(String, _)| Path {
        name: name.clone(),
        client: None,
        address: *address,
    };
    let course = Course {
        paths: &options.path.iter().map(path).collect::<Vec<_>>(),
        offloads: Offloads::Unknown,
        rounds: options.rounds,
        await_iperf3: &|| sleep(Duration::from_millis(200)),
    };
    course.measure(options, findings);
}

pub(super) fn run(options: &Options, findings: &mut Findings) {
    for (wire, offloads, names, rounds) in [
        (Wire::Xdp, Offloads::Off, &OFFLOADS_OFF[..], options.rounds),
        (Wire::XdpOffloaded, Offloads::On, &OFFLOADS_ON[..], options.rounds_over(2)),
    ] {
        let lab = Lab::new(wire, Family::V4);
        let servers = SERVERS.map(|number| web_server(&lab, number));
        let iperf3 = servers
            .each_ref()
            .map(|host| host.spawn(Command::new("iperf3").args(["--server", "--forceflush"])));
        let paths = Paths::start(&lab, names, servers.each_ref(), &[HTTP, IPERF]);
        let await_iperf3 = &|| wait_until("iperf3 listens", || iperf3.iter().all(is_listening));
        Course { paths: &paths.all, offloads, rounds, await_iperf3 }.measure(options, findings);
        paths.assert_carried(&lab);
    }
}

pub(super) fn is_listening(iperf3: &Process) -> bool {
    iperf3.log().lines().nth_back(1).is_some_and(|line| line.starts_with("Server listening"))
}

/// Adds a host with an nginx that answers each request with two bytes.
pub(super) fn web_server(lab: &Lab, number: u8) -> Host {
    let directory = lab.sandbox.path("").display().to_string();
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {directory}{kind};"));
    let config = format!(
        "events {{}}
         http {{
           access_log off; keepalive_requests 1000000000; {}
           server {{ listen {HTTP}; return 200 'ok'; }}
         }}",
        temporary.join(" ")
    );
    Peer::nginx(lab, &format!("server{number}"), number, &config).host
}

/// A table with each row's ratios to no balancer and to the best proxy.
pub(super) fn compared(title: String, unit: &'static str, rows: &[Series]) -> Table {
    Table::new(title, unit, rows.to_vec())
        .against([named(rows, NO_BALANCER), targets::best_proxy(rows)].into_iter().flatten())
}

/// A table of times, with each row's ratio to no balancer.
pub(super) fn times(title: String, unit: &'static str, rows: &[Series]) -> Table {
    Table::new(title, unit, rows.to_vec()).against(named(rows, NO_BALANCER))
}

impl Course<'_> {
    fn measure(&self, options: &Options, findings: &mut Findings) {
        let (turn, offloads) = (options.seconds, self.offloads);
        for path in self.paths {
            wrk::requests(path, turn);
        }
        if options.wants(Measure::Requests) {
            let [rates, costs] = self.take(|path| rate_and_cost(|| wrk::requests(path, turn)));
            self.record_rates(findings, "Requests, kept alive", "requests/s", &rates);
            self.record_costs(findings, "request", "µs", &costs);
            targets::requests(findings, offloads, &rates);
        }
        if options.wants(Measure::Connections) {
            let [rates, costs] = self.take(|path| rate_and_cost(|| wrk::connections(path, turn)));
            self.record_rates(findings, "New connections", "connections/s", &rates);
            self.record_costs(findings, "connection", "µs", &costs);
            targets::connections(findings, offloads, &rates);
        }
        if options.wants(Measure::Bulk) {
            let mut transfers = Transfers::default();
            let mut transfer = |path: &Path| {
                (self.await_iperf3)();
                byte_rate_and_cost(|| transfers.run(path, turn))
            };
            // The first transfer only finds the size of the next.
            for path in self.paths {
                transfer(path);
            }
            let [rates, costs] = self.take(transfer);
            self.record_rates(findings, "Bulk", "MB/s", &rates);
            self.record_costs(findings, "byte", "ns", &costs);
            targets::bulk(findings, offloads, &rates);
        }
        if options.wants(Measure::Latency) {
            let [medians, tails] = self.take(|path| wrk::latency(path, turn));
            let median = times(format!("Median latency{offloads}"), "µs", &medians);
            findings.tables.push(median.charted(offloads != Offloads::On));
            findings.tables.push(times(format!("99th percentile{offloads}"), "µs", &tails));
            targets::latency(findings, offloads, &medians);
        }
    }

    fn take(&self, measure: impl FnMut(&Path) -> [f64; 2]) -> [Vec<Series>; 2] {
        interleave(self.rounds, self.paths, measure)
    }

    fn record_rates(
        &self,
        findings: &mut Findings,
        what: &str,
        unit: &'static str,
        rows: &[Series],
    ) {
        let table = compared(format!("{what}{}", self.offloads), unit, rows);
        findings.tables.push(table.charted(self.offloads != Offloads::On));
    }

    fn record_costs(
        &self,
        findings: &mut Findings,
        each: &str,
        unit: &'static str,
        rows: &[Series],
    ) {
        // Among real hosts, this machine's time is only the client's.
        if self.offloads != Offloads::Unknown {
            let title = format!("Processor time per {each}{}", self.offloads);
            findings.tables.push(times(title, unit, rows));
        }
    }
}
