//! HTTP/1.1 requests with a tiny answer.

use std::{
    fs,
    process::{Command, Stdio},
    thread::sleep,
    time::Duration,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use testbed::{Deadline, TIMEOUT};

use super::{Work, after, number, seconds};
use crate::bench::path::Path;

/// wrk's thread looks this often whether it is to stop.
const STOP_INTERVAL: Duration = Duration::from_millis(100);

/// wrk's `--duration` is in whole seconds. But SIGINT ends it early, with a report of the time that it ran.
fn run(path: &Path, turn: Duration, options: &[&str]) -> String {
    let mut command = Command::new("wrk");
    command.args(options).args(["--threads", "1", "--timeout", "10s", &path.url("http")]);
    // It ends by itself if we are killed.
    command.args(["--duration", &format!("{}s", turn.as_secs() + 2)]);
    let child = path.on_client(|| command.stdout(Stdio::piped()).spawn());
    let mut child = child.expect("cannot run wrk; `cargo xtask` installs what its tasks need");
    let deadline = Deadline::after(TIMEOUT);
    while !catches_sigint(child.id()) && !deadline.has_passed() {
        assert!(matches!(child.try_wait(), Ok(None)), "wrk cannot connect through {path}");
        sleep(Duration::from_millis(1));
    }
    sleep(turn.saturating_sub(STOP_INTERVAL / 2));
    kill(Pid::from_raw(child.id().cast_signed()), Signal::SIGINT).expect("wrk is gone");
    let output = child.wait_with_output().expect("cannot wait for wrk");
    let report = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(
        output.status.success()
            && !report.contains("Socket errors")
            && !report.contains("Non-2xx")
            && completed(&report) > 0.0,
        "requests through {path} failed:\n{report}"
    );
    report
}

/// wrk sets its handler right after it has started its thread.
fn catches_sigint(pid: u32) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("wrk is gone");
    let caught = u64::from_str_radix(after(&status, "SigCgt:"), 16).expect("it is a mask");
    caught & 1 << (libc::SIGINT - 1) != 0
}

fn completed(report: &str) -> f64 {
    let count = report.lines().find_map(|line| line.trim().split_once(" requests in "));
    count.map_or(0.0, |(count, _)| number(count))
}

fn work(report: &str) -> Work {
    let amount = completed(report);
    Work { amount, seconds: amount / number(after(report, "Requests/sec:")) }
}

/// Over 64 kept-alive connections.
pub(in crate::bench) fn requests(path: &Path, turn: Duration) -> Work {
    work(&run(path, turn, &["--connections", "64"]))
}

/// 64 at a time, with one request on each.
pub(in crate::bench) fn connections(path: &Path, turn: Duration) -> Work {
    work(&run(path, turn, &["--connections", "64", "--header", "Connection: close"]))
}

/// The median and the 99th percentile on one connection, in microseconds.
pub(in crate::bench) fn latency(path: &Path, turn: Duration) -> [f64; 2] {
    let report = run(path, turn, &["--connections", "1", "--latency"]);
    ["50%", "99%"].map(|label| seconds(after(&report, label)) * 1e6)
}
