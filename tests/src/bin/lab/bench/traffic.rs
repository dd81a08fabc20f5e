//! Real TCP from a client to one server, along each path in turn.

use std::process::Command;

use testbed::{Cluster, Family, Lab, Wire};

use super::{
    Measure, Options,
    figures::{
        Bound::{AtLeast, AtMost},
        Findings, Series, Table, interleave,
    },
    paths::{DETOUR, DIRECT, HAPROXY, HTTP, NGINX, Path, Paths, SERVER, TC, XDP},
    tools,
};
use crate::peers::Peer;

/// The same measures, from this machine to real hosts.
pub(super) fn remote(options: &Options, findings: &mut Findings) {
    let path = |(name, address): &(String, _)| Path {
        name: name.clone(),
        client: None,
        address: *address,
    };
    measure(options, &options.path.iter().map(path).collect::<Vec<_>>(), None, findings);
}

pub(super) fn run(options: &Options, findings: &mut Findings) {
    for (wire, offloads) in [(Wire::Xdp, false), (Wire::XdpOffloaded, true)] {
        let lab = Lab::new(wire, Family::V4);
        let server = start_server(&lab);
        let paths = Paths::start(&lab, &server.host);
        measure(options, &paths.all, Some(offloads), findings);
        paths.assert_hooks_carried(&lab);
    }
}

pub(super) fn kubernetes(options: &Options, findings: &mut Findings) {
    let lab = Lab::new(Wire::Xdp, Family::V4);
    let tokens = lab.sandbox.write("tokens.csv", &format!("{},bench,bench\n", tools::TOKEN));
    let cluster = Cluster::start_apart(&lab, &format!("--token-auth-file={tokens}"));
    let paths = Paths::start(&lab, &cluster.hosts[0]);
    let [rows] =
        interleave(options.rounds, &paths.all, |path| [tools::api_requests(path, options.seconds)]);
    paths.assert_hooks_carried(&lab);
    findings.tables.push(compared("Requests to an apiserver, offloads off", "requests/s", &rows));
}

fn start_server(lab: &Lab) -> Peer {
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
    let server = Peer::nginx(lab, "server", SERVER, &config);
    server.host.spawn(Command::new("iperf3").arg("--server"));
    server
}

fn named<'a>(rows: &'a [Series], name: &str) -> Option<&'a Series> {
    rows.iter().find(|row| row.name == name)
}

/// The proxy with the higher median.
fn best_proxy(rows: &[Series]) -> Option<&Series> {
    [HAPROXY, NGINX]
        .into_iter()
        .filter_map(|name| named(rows, name))
        .max_by(|one, other| one.median().total_cmp(&other.median()))
}

fn compared(title: &str, unit: &'static str, rows: &[Series]) -> Table {
    Table::new(title, unit, rows.to_vec())
        .against([named(rows, DIRECT), best_proxy(rows)].into_iter().flatten())
}

/// `offloads` is unknown on real hosts. Only bulk has a target for when they are on.
fn measure(options: &Options, paths: &[Path], offloads: Option<bool>, findings: &mut Findings) {
    let (setting, is_on) = (
        offloads.map_or("", |on| if on { ", offloads on" } else { ", offloads off" }),
        offloads == Some(true),
    );
    let take = |tool: fn(&Path, u8) -> f64| {
        let [rows] = interleave(options.rounds, paths, |path| [tool(path, options.seconds)]);
        rows
    };
    let mut record =
        |title: &str, unit, rows: &[Series], goals: &[(&str, &str, Option<&Series>, f64)]| {
            let table = compared(&format!("{title}{setting}"), unit, rows);
            findings.tables.push(table.charted(!is_on));
            for &(ours, against, baseline, least) in goals {
                if let Some((ours, baseline)) = named(rows, ours).zip(baseline) {
                    findings.target(
                        format!("{title}{setting}: {ours}, of {against}", ours = ours.name),
                        AtLeast(least),
                        ours.over(baseline),
                    );
                }
            }
        };
    for path in paths {
        tools::requests(path, 1);
    }
    if options.wants(Measure::Requests) {
        let rows = take(tools::requests);
        let goals = [
            (XDP, DIRECT, named(&rows, DIRECT), 0.93),
            (XDP, "the best proxy", best_proxy(&rows), 1.5),
        ];
        record("Requests, kept alive", "requests/s", &rows, if is_on { &[] } else { &goals });
    }
    if options.wants(Measure::Connections) {
        let rows = take(tools::connections);
        let goals = [(XDP, "the best proxy", best_proxy(&rows), 1.2)];
        record("New connections", "connections/s", &rows, if is_on { &[] } else { &goals });
    }
    if options.wants(Measure::Bulk) {
        let rows = take(tools::bulk);
        record(
            "Bulk",
            "MB/s",
            &rows,
            &[(if is_on { TC } else { XDP }, "the best proxy", best_proxy(&rows), 1.0)],
        );
    }
    if options.wants(Measure::Latency) {
        let [medians, tails] =
            interleave(options.rounds, paths, |path| tools::latency(path, options.seconds));
        let added = |name| Some(named(&medians, name)?.less(named(&medians, DIRECT)?));
        if let Some((ours, theirs)) = added(XDP).zip(added(HAPROXY)).filter(|_| !is_on) {
            findings.target(
                format!("Added median latency{setting}: {XDP}, of HAProxy's"),
                AtMost(0.2),
                ours.over(&theirs),
            );
            findings.notes.extend(added(DETOUR).map(|detour| {
                format!("The detour alone adds {:.2} of HAProxy's latency.", detour.over(&theirs))
            }));
        }
        let table = |title, rows: &[Series]| {
            Table::new(format!("{title}{setting}"), "µs", rows.to_vec())
                .against(named(rows, DIRECT))
        };
        let median = table("Median latency", &medians);
        findings.tables.extend([median.charted(!is_on), table("99th percentile", &tails)]);
    }
}
