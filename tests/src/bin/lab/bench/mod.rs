//! `cargo xtask bench`: apilb's speed and size, beside other ways to a backend, against its targets.

mod chart;
mod figures;
mod packets;
mod report;
mod requests;
mod rig;
mod segment;

use std::{fs, path::PathBuf};

use clap::ValueEnum;
use figures::Findings;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Measure {
    /// The XDP program's time for one packet
    Packets,
    /// Requests per second on kept-alive connections
    Requests,
}

#[derive(clap::Args)]
pub struct Options {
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
}

pub fn run(options: &Options) {
    let mut findings = Findings::default();
    let measures = if options.only.is_empty() { Measure::value_variants() } else { &options.only };
    for measure in measures {
        match measure {
            Measure::Packets => packets::run(options, &mut findings),
            Measure::Requests => requests::run(options),
        }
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
