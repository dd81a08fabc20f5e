//! The kernel's helpers that belong to no map and no hook's packet type.

#![expect(unsafe_code, reason = "helper calls")]

use core::mem::MaybeUninit;

use aya_ebpf::{
    EbpfContext as _,
    helpers::{bpf_get_prandom_u32, bpf_ktime_get_coarse_ns, bpf_ktime_get_ns, bpf_skb_load_bytes},
    programs::TcContext,
};
use bytemuck::Pod;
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

/// Reads a `T` from the frame into `place`. aya's `load` returns it, and so needs the stack for two.
#[inline(always)]
pub(crate) fn load<'a, T: Pod>(
    context: &TcContext,
    offset: usize,
    place: &'a mut MaybeUninit<T>,
) -> Option<&'a T> {
    let (offset, length) = (super::narrow(offset), super::narrow(size_of::<T>()));
    // SAFETY: on success the helper has written `length` bytes, and any bytes are a valid `T`.
    unsafe {
        let error = bpf_skb_load_bytes(context.as_ptr(), offset, place.as_mut_ptr().cast(), length);
        (error == 0).then(|| place.assume_init_ref())
    }
}
