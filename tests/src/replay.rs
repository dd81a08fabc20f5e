//! Gives an XDP program a fresh frame on each repetition of a test run.
//!
//! The kernel repeats a run on one buffer, so a program that translates would see its own output
//! from the second time on. A wrapper, assembled here, first copies the next of a ring of frames
//! into the buffer, and then tail-calls the program.

use std::{
    os::fd::{AsRawFd as _, OwnedFd},
    time::Duration,
};

use aya::maps::MapType;
use aya_obj::generated::BPF_F_XDP_HAS_FRAGS;

use crate::assembly::{
    ADD, ADD_K, CALL_K, ITS_VALUE, LOAD_16, LOAD_64, LOAD_WIDE_K, MOVE, MOVE_K, SKIP_IF_AT_MOST_K,
    STORE_16, STORE_64, TAIL_CALL, THE_MAP, exit_with, op, require_length,
};
use crate::kernel::{Program, XDP_ABORTED, cell};

/// The ring starts with the offset of its next frame.
const CURSOR: i16 = 8;

/// A program behind the wrapper.
pub struct Replay {
    wrapper: Program,
    first: Vec<u8>,
    /// The kernel empties an array of programs when its last descriptor closes.
    _target: OwnedFd,
}

impl Replay {
    /// `frames` must all have one even length.
    pub fn new(program: &Program, frames: &[Vec<u8>]) -> Self {
        let first = frames[0].clone();
        let alike = frames.iter().all(|frame| frame.len() == first.len());
        assert!(alike && first.len().is_multiple_of(2), "the frames do not fit a ring");
        let ring = cell(MapType::Array, &[vec![0; CURSOR as usize], frames.concat()].concat())
            .expect("cannot store the frames");
        let target = cell(MapType::ProgramArray, &program.as_raw_fd().to_ne_bytes())
            .expect("cannot make the program a tail call's target");
        let length = first.len().try_into().expect("the frame is too long");
        let last = ((frames.len() - 1) * first.len()).try_into().expect("too many frames");
        let code = assemble(&ring, &target, length, last);
        // A tail call's two programs must agree in this flag.
        let wrapper =
            Program::load(&code, 0).or_else(|_| Program::load(&code, BPF_F_XDP_HAS_FRAGS));
        Self { wrapper: wrapper.expect("cannot load the wrapper"), first, _target: target }
    }

    /// Runs it on the next `count` frames. Returns the last action, and the mean time of a run.
    pub fn time(&self, interface: u32, count: u32) -> (i32, Duration) {
        let (action, _, time) = self.wrapper.time(&self.first, interface, count);
        (action, time)
    }
}

/// `last` is the offset of the ring's last frame. Register 1 holds the context throughout.
fn assemble(ring: &OwnedFd, target: &OwnedFd, length: i16, last: i32) -> Vec<u64> {
    let [data, scratch, source, cursor] = [2, 4, 5, 6];
    let mut code = require_length(length, XDP_ABORTED);
    code.extend([
        op(LOAD_WIDE_K, source, ITS_VALUE, 0, ring.as_raw_fd()),
        0,
        op(LOAD_64, cursor, source, 0, 0),
        op(SKIP_IF_AT_MOST_K, cursor, 0, 1, last),
        op(MOVE_K, cursor, 0, 0, 0),
        op(MOVE, scratch, cursor, 0, 0),
        op(ADD_K, scratch, 0, 0, length.into()),
        op(STORE_64, source, scratch, 0, 0),
        op(ADD, source, cursor, 0, 0),
    ]);
    // The odd bytes go first. No address then straddles two stores, which would stall its load.
    let head = (0..length % 8).step_by(2).map(|at| (LOAD_16, STORE_16, at));
    let rest = (length % 8..length).step_by(8).map(|at| (LOAD_64, STORE_64, at));
    for (load, store, at) in head.chain(rest) {
        code.extend([op(load, scratch, source, CURSOR + at, 0), op(store, data, scratch, at, 0)]);
    }
    code.extend([
        op(LOAD_WIDE_K, 2, THE_MAP, 0, target.as_raw_fd()),
        0,
        op(MOVE_K, 3, 0, 0, 0),
        op(CALL_K, 0, 0, 0, TAIL_CALL),
    ]);
    code.extend(exit_with(XDP_ABORTED));
    code
}
