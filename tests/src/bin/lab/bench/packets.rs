//! What one packet costs the XDP program, by `BPF_PROG_TEST_RUN`.

use std::{fmt, time::Duration};

use testbed::{Agent, Family, Lab, Program, Replay, Wire};

use super::{
    Options,
    figures::{Bound::AtMost, Findings, Table, interleave},
    rig::{self, Rig, XDP_PASS, XDP_TX},
    segment::Segment,
};

const MANY: u32 = 100_000;
const REPEAT: u32 = 1_000_000;
/// New handshakes in one measurement: several times what the table keeps.
const SYNS: u32 = 50_000;

// The services' ports.
const ESTABLISHED: u16 = 6443;
const FEW_BACKENDS: u16 = 3;
const MANY_BACKENDS: u16 = 256;
const NO_SERVICE: u16 = 22;

enum Work {
    Bare,
    /// A frame that stays as it is needs no wrapper.
    Foreign(Vec<u8>),
    Ring(Ring),
    SetUp(u16),
}

struct Case(&'static str, Work);

impl fmt::Display for Case {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.0)
    }
}

/// The same frames behind the same wrapper, for apilb and for the bare program.
struct Ring {
    apilb: Replay,
    bare: Replay,
    action: i32,
}

struct Bench<'a> {
    agent: &'a Agent,
    rig: Rig,
    bare: Program,
    /// What the bare program is given.
    frame: Vec<u8>,
}

pub fn run(options: &Options, findings: &mut Findings) {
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
        let frame = rig.syn(Family::V4, NO_SERVICE).answer().answer().bytes();
        Self { agent, rig, bare: Program::bare(XDP_PASS), frame }
    }

    fn cases(&self) -> Vec<Case> {
        let established = |family, port, count| {
            let mut acks: Vec<_> =
                (0..count).flat_map(|_| self.rig.connect(family, port)).collect();
            // In the order of their opening, the processor would prefetch the table's entries.
            fastrand::Rng::with_seed(6443).shuffle(&mut acks);
            let frames: Vec<_> = acks.iter().map(Segment::bytes).collect();
            Work::Ring(self.ring(&frames, XDP_TX))
        };
        let foreign = [self.frame.clone()];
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
            Case("not ours", Work::Foreign(self.frame.clone())),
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
        let [apilb, bare] =
            [&self.rig.program, &self.bare].map(|program| Replay::new(program, frames));
        Ring { apilb, bare, action }
    }

    /// Nanoseconds for each packet.
    fn measure(&self, case: &Case) -> f64 {
        match &case.1 {
            Work::Bare => self.time_unwrapped(&self.bare, &self.frame),
            Work::Foreign(frame) => {
                self.counted(0, || self.time_unwrapped(&self.rig.program, frame))
            }
            Work::Ring(ring) => self.time(ring, REPEAT),
            Work::SetUp(port) => self.set_up(*port),
        }
    }

    fn set_up(&self, port: u16) -> f64 {
        let syns: Vec<_> = (0..SYNS).map(|_| self.rig.syn(Family::V4, port).bytes()).collect();
        self.time(&self.ring(&syns, XDP_TX), SYNS)
    }

    fn time_unwrapped(&self, program: &Program, frame: &[u8]) -> f64 {
        let (action, after, time) = program.time(frame, self.rig.interface, REPEAT);
        assert!(action == XDP_PASS && after == frame, "a frame that is not ours was touched");
        nanoseconds(time)
    }

    /// The time without the wrapper's, and so with the test run's own, as a bare program has it.
    fn time(&self, ring: &Ring, count: u32) -> f64 {
        let time = |replay: &Replay, expected| {
            let (action, time) = replay.time(self.rig.interface, count);
            assert!(action == expected, "XDP returned {action}, not {expected}");
            nanoseconds(time)
        };
        let hits = if ring.action == XDP_TX { count } else { 0 };
        let whole = self.counted(hits, || time(&ring.apilb, ring.action));
        whole - time(&ring.bare, XDP_PASS) + self.time_unwrapped(&self.bare, &self.frame)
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

fn nanoseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e9
}
