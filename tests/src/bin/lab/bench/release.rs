//! What an established packet costs this build's XDP program, beside the last release's.

use std::fmt;

use testbed::{Agent, Family, Host, Lab, Wire, XDP_TX};

use super::{
    Options,
    estimate::Bound::AtMost,
    figures::{Findings, Series, Table, interleave, median},
    rig::{self, Rig},
    stopwatch::{Ring, Stopwatch},
};

/// The two builds take this many turns each in a round. The machine's speed drifts by more than
/// the target allows within a second, so each turn is short.
const TURNS: u32 = 9;
const PACKETS_PER_TURN: u32 = 50_000;
/// The flow cache may miss a connection's first packet, and one that shares a bucket.
const MIN_FAST_PATH_PERCENT: u64 = 95;

struct Case {
    name: &'static str,
    family: Family,
    port: u16,
    connections: u32,
}

const CASES: [Case; 3] = [
    Case { name: "IPv4", family: Family::V4, port: 6443, connections: 1 },
    Case { name: "IPv6", family: Family::V6, port: 6444, connections: 1 },
    Case { name: "IPv4, 1,000 connections", family: Family::V4, port: 6445, connections: 1000 },
];

impl fmt::Display for Case {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.name)
    }
}

/// One build's agent, with the connections of every case.
struct Build {
    host: Host,
    agent: Agent,
    stopwatch: Stopwatch,
    rings: [(u16, Ring); CASES.len()],
}

impl Build {
    fn start(lab: &Lab, host: Host) -> Self {
        rig::invent_backends(lab);
        let services = CASES.map(|case| rig::service(case.family, case.port, 7000..7003));
        let agent = lab.start_on(&host, &lab.config_of(&services.join(", ")));
        let (stopwatch, rings) = host.inside(|| {
            let rig = Rig::new(&agent);
            let stopwatch = Stopwatch::new(&rig);
            let rings = CASES.map(|Case { family, port, connections, .. }| {
                let frames = rig.established_frames(family, port, connections);
                (port, stopwatch.ring(&rig.program, &frames, XDP_TX))
            });
            (stopwatch, rings)
        });
        Self { host, agent, stopwatch, rings }
    }

    /// Moves the calling thread to this build's host.
    fn take_turn(&self, case: &Case) -> f64 {
        let found = self.rings.iter().find(|(port, _)| *port == case.port);
        self.host.enter();
        self.stopwatch.time(&found.expect("each case has a ring").1, PACKETS_PER_TURN)
    }
}

/// The release's time, this build's, and the median of the turns' ratios.
fn compare(release: &Build, current: &Build, case: &Case) -> [f64; 3] {
    let counters = || {
        let [released, xdp] = [release, current].map(|build| build.agent.counter("packets/xdp"));
        [released, xdp, current.agent.counter("packets/fast_path")]
    };
    let before = counters();
    // One thread takes all the turns, so that both builds run on the same core.
    let turns: Vec<_> = current.host.inside(|| {
        (0..TURNS).map(|_| [release, current].map(|build| build.take_turn(case))).collect()
    });
    let after = counters();
    let [released, xdp, fast] = [0, 1, 2].map(|index| after[index] - before[index]);
    let sent = u64::from(TURNS * PACKETS_PER_TURN);
    assert!([released, xdp] == [sent; 2], "XDP translated {released} and {xdp} of {sent} packets");
    assert!(
        fast * 100 >= sent * MIN_FAST_PATH_PERCENT,
        "{fast} of {sent} packets took the fast path"
    );
    [
        median(turns.iter().map(|[old, _]| *old)),
        median(turns.iter().map(|[_, new]| *new)),
        median(turns.iter().map(|[old, new]| new / old)),
    ]
}

pub(super) fn run(options: &Options, findings: &mut Findings) {
    let [old_lab, new_lab] = [(); 2].map(|()| Lab::new(Wire::Xdp, Family::V4));
    let release = Build::start(&old_lab, old_lab.balancer.with_release());
    let current = Build::start(&new_lab, new_lab.balancer.clone());
    let [old, new, ratios] =
        interleave(options.rounds, &CASES, |case| compare(&release, &current, case));

    let named = |build, series: &Series| Series {
        name: format!("{}, {build}", series.name),
        ..series.clone()
    };
    let pairs = old.iter().zip(&new);
    let rows = pairs.flat_map(|(old, new)| [named("the release", old), named("this build", new)]);
    findings.tables.push(Table::new("An established packet", "ns", rows.collect()));
    for ratio in ratios {
        let what = format!("Established packet, {}, times the release's", ratio.name);
        findings.target(what, AtMost(1.05), ratio.estimate());
    }
}
