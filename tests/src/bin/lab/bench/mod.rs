//! `cargo xtask bench`: apilb's speed and size, beside other ways to a backend, against its targets.

mod change;
mod chart;
mod figures;
mod forwarding;
mod losses;
mod packets;
mod paths;
mod release;
mod report;
mod rig;
mod segment;
mod size;
mod stopwatch;
mod tools;
mod traffic;

use std::{fs, net::IpAddr, path::PathBuf};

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
    /// Small packets on one core
    Forwarding,
    /// The XDP program's time for one packet
    Packets,
    /// The same for an established packet, beside the last release
    Release,
    /// From a change of endpoints to its effect
    Change,
    /// Memory and processor time at the defaults
    Footprint,
    /// The same at the limits
    Scale,
    /// The agent's longest pause while it loses hundreds of backends
    Losses,
}

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How often each path is measured
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..=50))]
    rounds: u8,
    /// How long each load lasts
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=60))]
    seconds: u8,
    /// Take only these measures
    #[arg(long, value_name = "MEASURE", value_delimiter = ',')]
    only: Vec<Measure>,
    /// Where bench.md, bench.json and bench.svg go
    #[arg(long, value_name = "DIR", default_value = "target/bench")]
    out: PathBuf,
    /// Measure from this machine to real hosts instead: `direct`, `apilb, XDP`, `HAProxy` or any name
    #[arg(long, value_name = "NAME=ADDR", value_parser = named_address)]
    path: Vec<(String, IpAddr)>,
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
}

fn in_labs(options: &Options, findings: &mut Findings) {
    use Measure::{Bulk, Connections, Latency, Requests};
    if [Requests, Connections, Bulk, Latency].into_iter().any(|measure| options.wants(measure)) {
        traffic::run(options, findings);
    }
    for &measure in Measure::value_variants().iter().filter(|&&measure| options.wants(measure)) {
        match measure {
            Requests | Connections | Bulk | Latency => {}
            Measure::Kubernetes => traffic::kubernetes(options, findings),
            Measure::Forwarding => forwarding::run(options, findings),
            Measure::Packets => packets::run(options, findings),
            Measure::Release => release::run(options, findings),
            Measure::Change => change::run(options, findings),
            Measure::Footprint => size::footprint(findings),
            Measure::Scale => size::scale(findings),
            Measure::Losses => losses::run(findings),
        }
    }
}

pub(crate) fn run(options: &Options) {
    let mut findings = Findings::default();
    if options.path.is_empty() {
        in_labs(options, &mut findings);
    } else {
        traffic::remote(options, &mut findings);
    }
    let setting = format!("{}; {} rounds.", report::machine(), options.rounds);
    let markdown = report::markdown(&findings, &setting);
    println!("\n{markdown}");
    let write = |name, text: &str| {
        fs::create_dir_all(&options.out)
            .and_then(|()| fs::write(options.out.join(name), text))
            .unwrap_or_else(|error| panic!("cannot write to {}: {error}", options.out.display()));
    };
    write("bench.md", &markdown);
    write("bench.json", &report::json(&findings, &setting));
    if let Some(chart) = chart::draw(&findings.tables, &setting) {
        write("bench.svg", &chart);
    }
}
