//! Ways to keep the compiler and the verifier in agreement.

#![expect(unsafe_code, reason = "inline assembly")]

use core::arch::asm;

use bytemuck::NoUninit;

/// Hides what the compiler knows about a variable, so that a following bounds check is kept.
#[inline(always)]
pub(crate) fn opaque(mut value: usize) -> usize {
    if core::intrinsics::is_val_statically_known(value) {
        return value;
    }
    // Empty assembly would do, but leaves two line records for one instruction, which the kernel refuses.
    // SAFETY: the instruction changes nothing.
    unsafe { asm!("{0} = {0}", inout(reg) value, options(nomem, nostack)) };
    value
}

/// Checks an argument of a global function, which the verifier thinks may be null.
///
/// No argument can be read without this, so the bound keeps padding out of all of them. The verifier
/// of early Linux 5.15 refuses a pointer to a byte of stack that was never written.
#[inline(always)]
pub(crate) fn checked<T: NoUninit>(argument: &T) -> Option<&T> {
    // SAFETY: it is the same pointer.
    unsafe { (opaque(core::ptr::from_ref(argument) as usize) as *const T).as_ref() }
}

/// [`checked`] for a mutable argument.
#[inline(always)]
pub(crate) fn checked_mut<T: NoUninit>(argument: &mut T) -> Option<&mut T> {
    // SAFETY: it is the same pointer.
    unsafe { (opaque(core::ptr::from_mut(argument) as usize) as *mut T).as_mut() }
}

/// Words of zero that the compiler cannot see through. Known zeros become a call that writes them byte by byte.
#[inline(always)]
pub(crate) fn zeros<const N: usize>() -> [u32; N] {
    let zero: u64;
    // SAFETY: the instruction only sets the register.
    unsafe { asm!("{0} = 0", out(reg) zero, options(nomem, nostack, pure)) };
    [bytemuck::cast::<u64, [u32; 2]>(zero)[0]; N]
}

/// Truncates a length or an index to 32 bits.
#[expect(clippy::cast_possible_truncation, reason = "no frame or map is 4 GiB long")]
pub(crate) const fn narrow(number: usize) -> u32 {
    number as u32
}

/// Truncates a number that is known to fit 16 bits, where a checked conversion would only add a branch.
#[expect(clippy::cast_possible_truncation, reason = "that is the point")]
pub(crate) const fn low_half(number: u32) -> u16 {
    number as u16
}
