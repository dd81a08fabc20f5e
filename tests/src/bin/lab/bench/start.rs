//! How soon a fresh agent with default settings forwards, beside the last release's.

use std::{
    fmt, fs,
    thread::sleep,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use testbed::{Deadline, Family, Host, Lab, Stream, TIMEOUT, Wire, released_binary};

use super::{
    Options,
    estimate::Bound::AtMost,
    figures::{Findings, Table, interleave},
};

const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// A SYN that is lost while the programs attach would otherwise cost a second.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(20);

struct Build(&'static str, Host);

impl fmt::Display for Build {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.0)
    }
}

/// The release, built like this binary. Without optimisation, it reads its eBPF object far more slowly.
fn with_release(host: &Host) -> Host {
    if cfg!(debug_assertions) {
        return host.with_release();
    }
    let binary = released_binary().with_file_name("apilb-optimised");
    assert!(binary.is_file(), "{} is not built; `cargo xtask bench` builds it", binary.display());
    host.with_binary(binary)
}

pub(super) fn run(options: &Options, findings: &mut Findings) {
    let lab = Lab::new(Wire::TcOffloaded, Family::V4);
    let backends = lab.add_backends::<3>().map(|backend| backend.address);
    let config = lab.sandbox.write("apilb.yaml", &lab.config(lab.frontend(), &backends, ""));
    let builds = [
        Build("the release", with_release(&lab.balancer)),
        Build("this build", lab.balancer.clone()),
    ];
    // The first start reads the binary from the disk.
    for build in &builds {
        time_start(&lab, &build.1, &config);
    }
    let [rows] = interleave(options.rounds_over(2), &builds, |build| {
        [time_start(&lab, &build.1, &config).as_secs_f64() * 1e3]
    });
    findings.target(
        "From start to forwarding, of the release's",
        AtMost(0.5),
        rows[1].over(&rows[0]),
    );
    let table = Table::new("From start to forwarding", "ms", rows.clone());
    findings.tables.push(table.against([&rows[0]]));
}

/// From `apilb run` to a client's first answer from a backend. It leaves no program, pin or state.
fn time_start(lab: &Lab, host: &Host, config: &str) -> Duration {
    let frontend = lab.frontend();
    lab.client.assert_refused(frontend);
    let start = Instant::now();
    let mut agent = host.spawn(&mut host.apilb_command(&["run", "--config", config]));
    let time = lab.client.inside(|| {
        let deadline = Deadline::after(TIMEOUT);
        while Stream::open(None, frontend, CONNECT_TIMEOUT).is_err() {
            agent.assert_running();
            assert!(!deadline.has_passed(), "the agent forwards nothing:\n{}", agent.log());
            sleep(POLL_INTERVAL);
        }
        start.elapsed()
    });
    agent.stop(Signal::SIGTERM);
    host.apilb(&["detach"]).expect_success();
    fs::remove_dir_all(host.state_dir()).expect("cannot remove the state directory");
    time
}
