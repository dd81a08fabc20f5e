//! Pointers into map memory, which other CPUs and the agent change while a program uses it.

#![expect(unsafe_code, reason = "a Rust reference would promise that nobody else writes")]

use core::{
    intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg, atomic_xadd},
    ptr::NonNull,
};

use bytemuck::Pod;

use super::opaque;

/// A pointer to a value in a map. The kernel keeps the memory until the program returns.
#[derive(Clone, Copy)]
pub(crate) struct MapPtr<T: Pod>(NonNull<T>);

/// Narrows a [`MapPtr`] to one field.
macro_rules! field {
    ($pointer:expr, $type:ident . $field:ident) => {
        $pointer.project(core::mem::offset_of!($type, $field), |whole: &$type| &whole.$field)
    };
}
pub(crate) use field;

impl<T: Pod> MapPtr<T> {
    /// Wraps the result of a map look-up.
    ///
    /// # Safety
    ///
    /// The pointer must come from a map whose value type is `T`.
    #[inline(always)]
    pub(super) unsafe fn from_lookup(pointer: Option<*mut T>) -> Option<Self> {
        NonNull::new(pointer?).map(Self)
    }

    /// Narrows to the field at `offset`, for [`field!`]. The function only names the field's type.
    #[inline(always)]
    pub(crate) fn project<F: Pod>(self, offset: usize, _: fn(&T) -> &F) -> MapPtr<F> {
        assert!(
            offset + size_of::<F>() <= size_of::<T>() && offset.is_multiple_of(align_of::<F>())
        );
        // SAFETY: in bounds and aligned, as just checked; any bytes are a valid `F`.
        MapPtr(unsafe { self.0.byte_add(offset).cast() })
    }

    /// Copies the value out. Each word is read once and whole, in program order.
    #[inline(always)]
    pub(crate) fn get(self) -> T {
        let mut value = T::zeroed();
        if const { align_of::<T>() == 4 } {
            for word in 0..size_of::<T>() / 4 {
                // SAFETY: both are live and aligned, and any bytes are a valid `T`.
                unsafe {
                    *(&raw mut value).cast::<u32>().add(word) =
                        self.0.cast::<u32>().add(word).read_volatile();
                };
            }
        } else {
            // SAFETY: as above.
            value = unsafe { self.0.read_volatile() };
        }
        value
    }

    /// Copies a value in. A plain copy of a struct would become a loop over its bytes.
    #[inline(always)]
    pub(crate) fn set(self, value: T) {
        if const { align_of::<T>() == 4 } {
            for word in 0..size_of::<T>() / 4 {
                // SAFETY: both are live and aligned, and `T` has no padding.
                unsafe {
                    self.0
                        .cast::<u32>()
                        .add(word)
                        .write_volatile(*(&raw const value).cast::<u32>().add(word));
                };
            }
        } else {
            // SAFETY: as above.
            unsafe { self.0.write_volatile(value) };
        }
    }

    /// Compares the value with another, with no branch and no copy on the small BPF stack.
    #[inline(always)]
    pub(crate) fn equals(self, other: &T) -> bool {
        let mut difference = 0;
        for (index, word) in
            bytemuck::must_cast_slice::<T, u32>(core::slice::from_ref(other)).iter().enumerate()
        {
            // SAFETY: the memory is live, and as long and as aligned as `other`.
            let own = unsafe { self.0.cast::<u32>().add(index).read_volatile() };
            difference = opaque(difference | (own ^ word) as usize);
        }
        difference == 0
    }

    /// Borrows the value, which saves a copy on the small BPF stack. The reader must allow for a change.
    #[inline(always)]
    pub(crate) fn as_ref(&self) -> &T {
        // SAFETY: the memory is live and aligned. A change gives an old or a new word.
        unsafe { self.0.as_ref() }
    }

    /// Writes `new` if it differs from `old`, so that a cache line stays shared between CPUs.
    #[inline(always)]
    pub(crate) fn update(self, old: T, new: T)
    where
        T: PartialEq,
    {
        if old != new {
            self.set(new);
        }
    }

    /// Atomically replaces a 32-bit `old` with `new`, and says whether `old` was still there.
    #[inline(always)]
    pub(crate) fn compare_and_swap(self, old: T, new: T) -> bool {
        const { assert!(size_of::<T>() == 4 && align_of::<T>() == 4) };
        let (old, new): (u32, u32) = (bytemuck::cast(old), bytemuck::cast(new));
        // SAFETY: the memory is a live, aligned 32-bit word.
        unsafe { atomic_cxchg::<u32, { SeqCst }, { SeqCst }>(self.0.as_ptr().cast(), old, new).1 }
    }
}

impl<T: Pod, const N: usize> MapPtr<[T; N]> {
    /// Narrows to one element of the array.
    #[inline(always)]
    pub(crate) fn at(self, index: usize) -> MapPtr<T> {
        // The verifier must see the bound even where the compiler could prove it.
        let index = opaque(index);
        let index = if N.is_power_of_two() { index & (N - 1) } else { index.min(N - 1) };
        // SAFETY: in bounds.
        MapPtr(unsafe { self.0.cast().add(index) })
    }
}

impl MapPtr<u32> {
    /// Atomically adds, wrapping, and returns the value before.
    #[inline(always)]
    pub(crate) fn fetch_add(self, change: i32) -> u32 {
        // SAFETY: the memory is live and aligned.
        unsafe { atomic_xadd::<u32, u32, { SeqCst }>(self.0.as_ptr(), change.cast_unsigned()) }
    }
}

impl MapPtr<u64> {
    /// Atomically adds one.
    #[inline(always)]
    pub(crate) fn increment(self) {
        // SAFETY: the memory is live and aligned.
        unsafe { atomic_xadd::<u64, u64, { SeqCst }>(self.0.as_ptr(), 1) };
    }
}
