//! The kernel's helpers that need no packet.

#![expect(unsafe_code, reason = "helper calls")]

use aya_ebpf::helpers::{bpf_get_prandom_u32, bpf_ktime_get_coarse_ns, bpf_ktime_get_ns};
use lb_common::time::Instant;

/// The time at the last timer tick, which costs no read of the hardware clock.
#[inline(always)]
pub(crate) fn now() -> Instant {
    // SAFETY: the helper takes no argument.
    Instant::from_nanoseconds(unsafe { bpf_ktime_get_coarse_ns() })
}

/// The time in nanoseconds.
#[inline(always)]
pub(crate) fn precise_time() -> u64 {
    // SAFETY: the helper takes no argument.
    unsafe { bpf_ktime_get_ns() }
}

/// A pseudo-random number.
#[inline(always)]
pub(crate) fn random() -> u32 {
    // SAFETY: the helper takes no argument.
    unsafe { bpf_get_prandom_u32() }
}
