//! Helpers that need no packet, and ways to keep the compiler and the verifier in agreement.

#![expect(unsafe_code, reason = "helper calls and inline assembly")]

use core::arch::asm;

use aya_ebpf::helpers::{bpf_get_prandom_u32, bpf_ktime_get_coarse_ns, bpf_ktime_get_ns};
use lb_common::time::Instant;

/// The time at the last timer tick, which costs no read of the hardware clock.
#[inline(always)]
pub fn now() -> Instant {
    // SAFETY: the helper takes no argument.
    Instant::from_nanoseconds(unsafe { bpf_ktime_get_coarse_ns() })
}

/// The time in nanoseconds.
#[inline(always)]
pub fn precise_time() -> u64 {
    // SAFETY: the helper takes no argument.
    unsafe { bpf_ktime_get_ns() }
}

/// A pseudo-random number.
#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: the helper takes no argument.
    unsafe { bpf_get_prandom_u32() }
}

/// Hides what the compiler knows about a variable, so that a following bounds check is kept.
#[inline(always)]
pub fn opaque(mut value: usize) -> usize {
    if core::intrinsics::is_val_statically_known(value) {
        return value;
    }
    // Empty assembly would do, but leaves two line records for one instruction, which the kernel refuses.
    // SAFETY: the instruction changes nothing.
    unsafe { asm!("{0} = {0}", inout(reg) value, options(nomem, nostack)) };
    value
}

/// Checks an argument of a global function, which the verifier thinks may be null.
#[inline(always)]
pub fn checked<T>(argument: &T) -> Option<&T> {
    // SAFETY: it is the same pointer.
    unsafe { (opaque(core::ptr::from_ref(argument) as usize) as *const T).as_ref() }
}

/// Like [`checked`].
#[inline(always)]
pub fn checked_mut<T>(argument: &mut T) -> Option<&mut T> {
    // SAFETY: it is the same pointer.
    unsafe { (opaque(core::ptr::from_mut(argument) as usize) as *mut T).as_mut() }
}

/// Zeros. Those that the compiler knows of become a call that writes them byte by byte.
#[inline(always)]
pub fn zeros<const N: usize>() -> [u32; N] {
    let zero: u64;
    // SAFETY: the instruction only sets the register.
    unsafe { asm!("{0} = 0", out(reg) zero, options(nomem, nostack, pure)) };
    [bytemuck::cast::<u64, [u32; 2]>(zero)[0]; N]
}

/// For a length or an index.
#[expect(clippy::cast_possible_truncation, reason = "no frame or map is 4 GiB long")]
pub const fn narrow(number: usize) -> u32 {
    number as u32
}

/// For a number that is known to fit, where a checked conversion would only add a branch.
#[expect(clippy::cast_possible_truncation, reason = "that is the point")]
pub const fn low_half(number: u32) -> u16 {
    number as u16
}
