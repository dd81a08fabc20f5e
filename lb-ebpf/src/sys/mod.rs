//! The kernel as the programs see it: maps, pointers into them, helpers, and the verifier's needs.

mod context;
mod helpers;
mod map_ptr;
pub(crate) mod maps;
pub(crate) mod sockets;
mod verdict;
mod verifier;

pub(crate) use context::context;
pub(crate) use helpers::{load, now, precise_time, random};
pub(crate) use map_ptr::{MapPtr, field};
pub(crate) use maps::setting;
pub(crate) use verdict::{Attempt, Fast, Outcome, Verdict};
pub(crate) use verifier::{checked, checked_mut, low_half, narrow, opaque, zeros};
