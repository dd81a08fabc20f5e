//! What the kernel programs and the agent have in common: map layouts, and the packet logic that is pure.
//!
//! Nothing here allocates, panics or touches a map, so it runs unchanged in eBPF and in unit tests.

#![cfg_attr(not(test), no_std)]

pub mod checksum;
pub mod counters;
pub mod hash;
pub mod layout;
pub mod net;
pub mod ports;
pub mod switch;
pub mod tcp;
pub mod time;

#[cfg(feature = "user")]
mod pod;
mod released;
