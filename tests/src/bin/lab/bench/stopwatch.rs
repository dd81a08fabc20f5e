//! Times an XDP program by `BPF_PROG_TEST_RUN`, in nanoseconds for each packet.

use std::time::Duration;

use testbed::{Family, Program, Replay, XDP_PASS};

use super::rig::Rig;

/// A port of the balancer that no service has.
const NO_SERVICE: u16 = 22;

/// The same frames behind the same wrapper, for apilb and for the bare program.
pub(super) struct Ring {
    apilb: Replay,
    bare: Replay,
    /// What apilb must return for each frame.
    pub action: i32,
    /// The number of frames.
    pub length: u32,
    interface: u32,
}

impl Ring {
    /// The same frames, from another interface than `eth0`.
    pub(super) fn arriving_on(self, interface: u32) -> Self {
        Self { interface, ..self }
    }
}

/// Must be used inside the host of the rig that it was made for.
pub(super) struct Stopwatch {
    interface: u32,
    bare: Program,
    foreign_frame: Vec<u8>,
}

impl Stopwatch {
    pub(super) fn new(rig: &Rig) -> Self {
        let foreign_frame = rig.syn(Family::V4, NO_SERVICE).answer().answer().bytes();
        Self { interface: rig.interface, bare: Program::bare(XDP_PASS), foreign_frame }
    }

    /// An ACK that is not apilb's.
    pub(super) fn foreign_frame(&self) -> &[u8] {
        &self.foreign_frame
    }

    pub(super) fn ring(&self, apilb: &Program, frames: &[Vec<u8>], action: i32) -> Ring {
        let [apilb, bare] = [apilb, &self.bare].map(|program| Replay::new(program, frames));
        let length = frames.len().try_into().expect("too many frames");
        Ring { apilb, bare, action, length, interface: self.interface }
    }

    /// The time without the wrapper's, and so with the test run's own, as a bare program has it.
    pub(super) fn time(&self, ring: &Ring, count: u32) -> f64 {
        let time = |replay: &Replay, expected| {
            let (action, time) = replay.time(ring.interface, count);
            assert!(action == expected, "XDP returned {action}, not {expected}");
            nanoseconds(time)
        };
        time(&ring.apilb, ring.action) - time(&ring.bare, XDP_PASS) + self.time_bare(count)
    }

    /// The time of a program that only returns `XDP_PASS`.
    pub(super) fn time_bare(&self, count: u32) -> f64 {
        self.time_foreign(&self.bare, count)
    }

    /// The time for the foreign frame, which needs no wrapper since it stays as it is.
    pub(super) fn time_foreign(&self, program: &Program, count: u32) -> f64 {
        let (action, after, time) = program.time(&self.foreign_frame, self.interface, count);
        assert!(
            action == XDP_PASS && after == self.foreign_frame,
            "a frame that is not ours was touched"
        );
        nanoseconds(time)
    }
}

fn nanoseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e9
}
