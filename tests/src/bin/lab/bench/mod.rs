//! `cargo xtask bench`: apilb's speed and size, beside other ways to a backend, against its targets.

mod balancer;
mod capture;
mod change;
mod chart;
mod control_plane;
mod estimate;
mod figures;
mod forwarding;
pub(crate) mod guest;
mod losses;
mod names;
mod node;
mod packets;
mod path;
mod paths;
mod processor;
mod release;
mod report;
mod rig;
mod rivals;
mod segment;
mod size;
mod start;
mod steering;
mod stopwatch;
mod targets;
mod tools;
mod traffic;
mod workers;

use std::{
    fs,
    net::IpAddr,
    path::PathBuf,
    time::{Duration, Instant},
};

use clap::ValueEnum;
use figures::Findings;
pub(crate) use figures::{median, number};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Measure {
    /// Requests per second on kept-alive connections
    Requests,
    /// New connections per second
    Connections,
    /// One large transfer
    Bulk,
    /// A request's time on one connection
    Latency,
    /// HTTP/2 requests to a real apiserver
    Kubernetes,
    /// A large LIST from a real apiserver
    List,
    /// Events that a real apiserver fans out to 1,000 watches
    Watches,
    /// 5,000 clients that connect to a real apiserver at once
    Storm,
    /// Instructions for each forwarded packet, in a guest with virtio-net
    Instructions,
    /// Small packets on one core
    Forwarding,
    /// The XDP program's time for one packet
    Packets,
    /// The same for an established packet, beside the last release
    Release,
    /// From the agent's start to its first connection, beside the last release
    Start,
    /// From a change of endpoints to its effect
    Change,
    /// Memory and processor time at the defaults
    Footprint,
    /// The same at the limits
    Scale,
    /// The agent's longest pause while it loses hundreds of backends
    Losses,
    /// A node's own traffic: through a loopback frontend, under `guard`, and beside apilb
    Node,
    /// What a worker costs its node, and 200 of them a real apiserver
    Workers,
    /// From a silent backend to the resets on 20 workers
    WorkerResets,
}

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How often each path is measured. The slower measures take a half or a quarter, but 6 for an interval
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u8).range(1..=200))]
    rounds: u8,
    /// How long each load lasts, from 0.1 to 60
    #[arg(long, default_value = "0.2", value_parser = turn_length)]
    seconds: Duration,
    /// Take only these measures
    #[arg(long, value_name = "MEASURE", value_delimiter = ',')]
    only: Vec<Measure>,
    /// Where bench.md, bench.json and bench.svg go
    #[arg(long, value_name = "DIR", default_value = "target/bench")]
    out: PathBuf,
    /// Measure from this machine to real hosts instead: `direct` for no balancer, `apilb, XDP`, `HAProxy` or any name
    #[arg(long, value_name = "NAME=ADDR", value_parser = named_address)]
    path: Vec<(String, IpAddr)>,
    /// The script that boots the guest. `cargo xtask bench` writes it, and passes this
    #[arg(long, value_name = "FILE", hide = true)]
    guest: Option<PathBuf>,
}

fn turn_length(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=60.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number of seconds from 0.1 to 60")
}

fn named_address(text: &str) -> Result<(String, IpAddr), &'static str> {
    let split = text
        .rsplit_once('=')
        .and_then(|(name, address)| Some((name.to_owned(), address.parse().ok()?)));
    split.ok_or("expected a name and an IP address, as in direct=192.0.2.11")
}

impl Options {
    fn wants(&self, measure: Measure) -> bool {
        self.only.is_empty() || self.only.contains(&measure)
    }

    /// The rounds of a slower measure: that part of `--rounds`, but enough for an interval if that is.
    fn rounds_over(&self, divisor: u8) -> u8 {
        (self.rounds / divisor).max(estimate::MIN_ROUNDS).min(self.rounds)
    }
}

/// Measures that share a lab, and what takes those of them that are wanted.
type Stage = (&'static [Measure], fn(&Options, &mut Findings));

const STAGES: [Stage; 14] = [
    (&[Measure::Requests, Measure::Connections, Measure::Bulk, Measure::Latency], traffic::run),
    (&[Measure::Kubernetes, Measure::List, Measure::Watches, Measure::Storm], control_plane::run),
    (&[Measure::Instructions], guest::run),
    (&[Measure::Forwarding], forwarding::run),
    (&[Measure::Packets], packets::run),
    (&[Measure::Release], release::run),
    (&[Measure::Start], start::run),
    (&[Measure::Change], change::run),
    (&[Measure::Footprint], |_, findings| size::footprint(findings)),
    (&[Measure::Scale], |_, findings| size::scale(findings)),
    (&[Measure::Losses], |_, findings| losses::run(findings)),
    (&[Measure::Node], node::run),
    (&[Measure::Workers], |_, findings| workers::cost(findings)),
    (&[Measure::WorkerResets], |_, findings| workers::resets(findings)),
];

pub(crate) fn run(options: &Options) {
    let mut findings = Findings::default();
    let (rounds, seconds) = (options.rounds, options.seconds.as_secs_f64());
    let setting = format!("{}; {rounds} rounds of {seconds} s.", report::machine());
    if !options.path.is_empty() {
        traffic::remote(options, &mut findings);
        save(options, &findings, &setting);
    }
    for (measures, take) in STAGES.into_iter().filter(|_| options.path.is_empty()) {
        let wanted: Vec<_> = measures.iter().filter(|&&measure| options.wants(measure)).collect();
        if !wanted.is_empty() {
            let start = Instant::now();
            take(options, &mut findings);
            eprintln!("{wanted:?} took {} s", start.elapsed().as_secs());
            // A later measure that is void then loses only its own figures.
            save(options, &findings, &setting);
        }
    }
    println!("\n{}", report::markdown(&findings, &setting));
}

fn save(options: &Options, findings: &Findings, setting: &str) {
    let write = |name, text: &str| {
        fs::create_dir_all(&options.out)
            .and_then(|()| fs::write(options.out.join(name), text))
            .unwrap_or_else(|error| panic!("cannot write to {}: {error}", options.out.display()));
    };
    write("bench.md", &report::markdown(findings, setting));
    write("bench.json", &report::json(findings, setting));
    if let Some(chart) = chart::draw(&findings.tables, setting) {
        write("bench.svg", &chart);
    }
}
