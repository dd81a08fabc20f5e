//! What one packet costs the XDP program, by `BPF_PROG_TEST_RUN`.

use std::fmt;

use testbed::{Agent, Family, Lab, Wire, XDP_PASS, XDP_TX};

use super::{
    Options,
    figures::{Bound::AtMost, Findings, Table, interleave},
    rig::{self, Rig},
    stopwatch::{Ring, Stopwatch},
};

const MANY: u32 = 100_000;
const REPEAT: u32 = 1_000_000;
/// New handshakes in one measurement: several times what the table keeps.
const SYNS: u32 = 50_000;

// The services' ports.
const ESTABLISHED: u16 = 6443;
const FEW_BACKENDS: u16 = 3;
const MANY_BACKENDS: u16 = 256;

enum Work {
    Bare,
    /// A frame that stays as it is needs no wrapper.
    Foreign,
    Ring(Ring),
    SetUp(u16),
}

struct Case(&'static str, Work);

impl fmt::Display for Case {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.0)
    }
}

struct Bench<'a> {
    agent: &'a Agent,
    rig: Rig,
    stopwatch: Stopwatch,
}

pub(super) fn run(options: &Options, findings: &mut Findings) {
    let lab = Lab::new(Wire::Xdp, Family::V4);
    rig::invent_backends(&lab);
    let services = [
        rig::service(Family::V4, ESTABLISHED, 7000..7008),
        rig::service(Family::V6, ESTABLISHED + 1, 7000..7003),
        rig::service(Family::V4, FEW_BACKENDS, 8000..8000 + FEW_BACKENDS),
        rig::service(Family::V4, MANY_BACKENDS, 9000..9000 + MANY_BACKENDS),
    ];
    let config = lab.config_of(&services.join(", "));
    let agent = lab.start(&format!("max-connections: 131072\n{config}"));
    let [rows] = lab.balancer.inside(|| {
        let bench = Bench::new(&agent);
        interleave(options.rounds, &bench.cases(), |case| [bench.measure(case)])
    });

    let [bare, v4, v6, _, many, foreign, _, few_backends, many_backends] = &rows[..] else {
        unreachable!("there is a row for each case")
    };
    findings.target(
        "Established packet, IPv4, times a bare `XDP_PASS`",
        AtMost(4.5),
        v4.over(bare),
    );
    findings.target(
        "Established packet, IPv6, times a bare `XDP_PASS`",
        AtMost(4.5),
        v6.over(bare),
    );
    findings.target("The same over 100,000 connections, times one", AtMost(3.0), many.over(v4));
    findings.target(
        "A packet that is not ours, times a bare `XDP_PASS`",
        AtMost(2.0),
        foreign.over(bare),
    );
    let set_up = many_backends.over(few_backends);
    findings.target("Connection set-up with 256 backends, times that with 3", AtMost(1.5), set_up);
    findings.tables.push(Table::new("One packet", "ns", rows.clone()).against([bare]));
}

impl<'a> Bench<'a> {
    fn new(agent: &'a Agent) -> Self {
        let rig = Rig::new(agent);
        Self { agent, stopwatch: Stopwatch::new(&rig), rig }
    }

    fn cases(&self) -> Vec<Case> {
        let established = |family, port, count| {
            Work::Ring(self.ring(&self.rig.established_frames(family, port, count), XDP_TX))
        };
        let foreign = [self.stopwatch.foreign_frame().to_vec()];
        let cases = vec![
            Case("bare `XDP_PASS`", Work::Bare),
            Case("established, IPv4", established(Family::V4, ESTABLISHED, 1)),
            Case("established, IPv6", established(Family::V6, ESTABLISHED + 1, 1)),
            Case(
                "established, IPv4, 1,000 connections",
                established(Family::V4, ESTABLISHED, 1000),
            ),
            Case(
                "established, IPv4, 100,000 connections",
                established(Family::V4, ESTABLISHED, MANY),
            ),
            Case("not ours", Work::Foreign),
            Case("not ours, through the wrapper", Work::Ring(self.ring(&foreign, XDP_PASS))),
            Case("SYN, 3 backends", Work::SetUp(FEW_BACKENDS)),
            Case("SYN, 256 backends", Work::SetUp(MANY_BACKENDS)),
        ];
        self.agent.await_connections(u64::from(MANY) + 1002);
        // Fills the table of handshakes, so that every measured SYN displaces one.
        self.set_up(FEW_BACKENDS);
        cases
    }

    fn ring(&self, frames: &[Vec<u8>], action: i32) -> Ring {
        self.stopwatch.ring(&self.rig.program, frames, action)
    }

    /// Nanoseconds for each packet.
    fn measure(&self, case: &Case) -> f64 {
        match &case.1 {
            Work::Bare => self.stopwatch.time_bare(REPEAT),
            Work::Foreign => {
                self.counted(0, || self.stopwatch.time_foreign(&self.rig.program, REPEAT))
            }
            Work::Ring(ring) => self.time(ring, REPEAT),
            Work::SetUp(port) => self.set_up(*port),
        }
    }

    fn set_up(&self, port: u16) -> f64 {
        let syns: Vec<_> = (0..SYNS).map(|_| self.rig.syn(Family::V4, port).bytes()).collect();
        self.time(&self.ring(&syns, XDP_TX), SYNS)
    }

    fn time(&self, ring: &Ring, count: u32) -> f64 {
        let hits = if ring.action == XDP_TX { count } else { 0 };
        self.counted(hits, || self.stopwatch.time(ring, count))
    }

    /// Voids the measure unless XDP translated exactly this many packets during `work`.
    fn counted(&self, expected: u32, work: impl FnOnce() -> f64) -> f64 {
        let before = self.agent.counter("packets/xdp");
        let result = work();
        let hits = self.agent.counter("packets/xdp") - before;
        assert!(hits == u64::from(expected), "XDP translated {hits} packets, not {expected}");
        result
    }
}
