//! The parts of `cargo xtask` that need root, and the built-in backend.

mod bench;
mod demo;
mod failover;
mod peers;
mod serve;

use std::{panic, path::PathBuf, process::ExitCode};

use clap::Parser;

#[derive(Parser)]
enum Task {
    /// Show apilb at work
    Demo(demo::Options),
    /// Measure apilb beside no balancer, and beside others
    Bench(bench::Options),
    /// Measure what clients notice of failures, beside other balancers
    Failover(failover::Options),
    /// Be the balancers in the benchmark's guest
    Guest,
    /// Be a backend
    Serve { name: String, port: u16, sandbox: PathBuf },
}

fn main() -> ExitCode {
    let task = Task::parse();
    // The testbed fails by panicking, and unwinding removes the lab.
    panic::set_hook(Box::new(|panic| {
        eprintln!("error: {}", panic.payload_as_str().unwrap_or("unknown"));
    }));
    let outcome = panic::catch_unwind(|| match task {
        Task::Demo(options) => demo::run(&options),
        Task::Bench(options) => bench::run(&options),
        Task::Failover(options) => failover::run(&options),
        Task::Guest => bench::guest::inside::run(),
        Task::Serve { name, port, sandbox } => serve::run(&name, port, &sandbox),
    });
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
