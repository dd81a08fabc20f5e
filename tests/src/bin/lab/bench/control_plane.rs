//! A control plane's loads on real apiservers, along each path in turn.

use std::{
    process::{self, Command},
    time::Instant,
};

use serde_json::{Value, json};
use testbed::{Cluster, Family, Lab, Output, Wire};

use super::{
    Measure, Options,
    figures::{Findings, interleave, number},
    names::{HAPROXY, NFTABLES, NGINX, NO_BALANCER, TC, TC_DIRECT, XDP, XDP_DIRECT},
    path::{HTTP, Path},
    paths::Paths,
    tools::{Work, byte_rate_and_cost, h2load, rate_and_cost},
    traffic::{compared, times},
};

const PATHS: [&str; 8] = [NO_BALANCER, TC_DIRECT, XDP_DIRECT, TC, XDP, HAPROXY, NGINX, NFTABLES];
/// Those of the loads that take seconds for each turn.
const FEW_PATHS: [&str; 4] = [NO_BALANCER, XDP_DIRECT, XDP, HAPROXY];

const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";
const LISTED_OBJECTS: u32 = 2000;
const OBJECT_BYTES: u16 = 16_000;

const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
const WATCHES: u32 = 1000;
/// An apiserver ends a watch that falls behind by more than its buffer, which holds at least this many.
const EVENTS: u32 = 10;

const STORM_CLIENTS: u32 = 5000;
/// Enough for h2load's sockets in the storm.
const OPEN_FILES: u32 = 16_384;

struct Course<'a> {
    options: &'a Options,
    lab: &'a Lab,
    cluster: &'a Cluster,
    paths: &'a [Path],
}

pub(super) fn run(options: &Options, findings: &mut Findings) {
    let limit = [format!("--pid={}", process::id()), format!("--nofile={OPEN_FILES}:")];
    Output::of(Command::new("prlimit").args(limit)).expect_success();
    let lab = Lab::new(Wire::Xdp, Family::V4);
    // That group is exempt from priority and fairness, which would answer the storm with 429.
    let tokens = format!("{},bench,bench,system:masters\n", h2load::TOKEN);
    let flags = format!("--token-auth-file={}", lab.sandbox.write("tokens.csv", &tokens));
    let cluster = Cluster::start_apart(&lab, &flags);
    let paths = Paths::start(&lab, &PATHS, [0, 1, 2].map(|index| &cluster.hosts[index]), &[HTTP]);
    for path in &paths.all {
        h2load::requests(path, options.seconds);
    }
    let course = Course { options, lab: &lab, cluster: &cluster, paths: &paths.all };
    if options.wants(Measure::Kubernetes) {
        course.requests(findings);
    }
    if options.wants(Measure::List) {
        course.list(findings);
    }
    if options.wants(Measure::Watches) {
        course.watches(findings);
    }
    if options.wants(Measure::Storm) {
        course.storm(findings);
    }
    paths.assert_carried(&lab);
}

impl Course<'_> {
    fn few_paths(&self) -> Vec<&Path> {
        self.paths.iter().filter(|path| FEW_PATHS.contains(&path.name.as_str())).collect()
    }

    /// Creates objects like this one, by way of no balancer.
    fn create(&self, collection: &str, object: &Value, count: u32) {
        let file = self.lab.sandbox.write("object.json", &object.to_string());
        h2load::create(&self.paths[0], collection, &file, count);
    }

    fn requests(&self, findings: &mut Findings) {
        let [rates, costs] = interleave(self.options.rounds_over(2), self.paths, |path| {
            rate_and_cost(|| h2load::requests(path, self.options.seconds))
        });
        findings.tables.extend([
            compared("Requests to an apiserver, offloads off".into(), "requests/s", &rates),
            times("Processor time per request to an apiserver".into(), "µs", &costs),
        ]);
    }

    fn list(&self, findings: &mut Findings) {
        let data = "x".repeat(OBJECT_BYTES.into());
        let object = json!({"metadata": {"generateName": "listed-"}, "data": {"data": data}});
        self.create(CONFIG_MAPS, &object, LISTED_OBJECTS);
        let least = f64::from(LISTED_OBJECTS) * f64::from(OBJECT_BYTES);
        let list = |path: &Path| {
            let work = h2load::list(path, CONFIG_MAPS);
            assert!(work.amount >= least, "the LIST through {path} had {} bytes", work.amount);
            work
        };
        // Each apiserver's cache catches up, and its heap grows.
        for path in self.paths {
            list(path);
        }
        let [rates, costs] = interleave(self.options.rounds_over(2), self.paths, |path| {
            byte_rate_and_cost(|| list(path))
        });
        findings.tables.extend([
            compared(format!("A LIST of {:.0} MB, offloads off", least / 1e6), "MB/s", &rates),
            times("Processor time per byte of that LIST".into(), "ns", &costs),
        ]);
    }

    fn watches(&self, findings: &mut Findings) {
        let endpoint = |number| json!({"addresses": [format!("203.0.113.{number}")]});
        let slice = json!({"metadata": {"generateName": "watched-"}, "addressType": "IPv4",
                           "endpoints": (1..=20).map(endpoint).collect::<Vec<_>>()});
        let [rates, costs] = interleave(self.options.rounds_over(4), &self.few_paths(), |path| {
            let watches = self.cluster.api.watch_from_now(path.frontend(), SLICES, WATCHES, EVENTS);
            let watches = watches
                .unwrap_or_else(|error| panic!("cannot open watches through {path}: {error:#}"));
            let mut open = Vec::new();
            rate_and_cost(|| {
                let start = Instant::now();
                self.create(SLICES, &slice, EVENTS);
                // They close only after the turn, so that their closing costs it nothing.
                open.push(self.cluster.api.await_events(watches).unwrap_or_else(|error| {
                    panic!("a watch through {path} missed an event: {error:#}")
                }));
                Work { amount: (WATCHES * EVENTS).into(), seconds: start.elapsed().as_secs_f64() }
            })
        });
        let title =
            format!("Events fanned out to {} watches, offloads off", number(WATCHES.into()));
        findings.tables.extend([
            compared(title, "events/s", &rates),
            times("Processor time per event that a watch gets".into(), "µs", &costs),
        ]);
    }

    fn storm(&self, findings: &mut Findings) {
        let [seconds, costs] = interleave(self.options.rounds_over(4), &self.few_paths(), |path| {
            let [rate, cost] = rate_and_cost(|| h2load::storm(path, STORM_CLIENTS));
            [f64::from(STORM_CLIENTS) / rate, cost]
        });
        let clients = number(STORM_CLIENTS.into());
        findings.tables.extend([
            times(
                format!("Serving {clients} clients that connect at once, offloads off"),
                "s",
                &seconds,
            ),
            times("Processor time per client of those".into(), "µs", &costs),
        ]);
    }
}
