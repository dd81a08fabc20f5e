//! Map memory, which other CPUs and the agent change while we use it.

#![expect(unsafe_code, reason = "a Rust reference would promise that nobody else writes")]

use core::{
    intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg, atomic_xadd},
    ptr::NonNull,
};

use bytemuck::Pod;

use crate::kernel;

/// A value in a map. The kernel keeps its memory until the program returns.
#[derive(Clone, Copy)]
pub struct Shared<T: Pod>(NonNull<T>);

/// Narrows a [`Shared`] to one field.
macro_rules! field {
    ($shared:expr, $type:ident . $field:ident) => {
        $shared.part(core::mem::offset_of!($type, $field), |whole: &$type| &whole.$field)
    };
}
pub(crate) use field;

impl<T: Pod> Shared<T> {
    /// Wraps the result of a map look-up.
    ///
    /// # Safety
    ///
    /// The pointer must come from a map whose value type is `T`.
    #[inline(always)]
    pub unsafe fn from_lookup(pointer: Option<*mut T>) -> Option<Self> {
        NonNull::new(pointer?).map(Self)
    }

    /// The work behind [`field!`]. The function only names the field's type.
    #[inline(always)]
    pub fn part<F: Pod>(self, offset: usize, _: fn(&T) -> &F) -> Shared<F> {
        assert!(
            offset + size_of::<F>() <= size_of::<T>() && offset.is_multiple_of(align_of::<F>())
        );
        // SAFETY: in bounds and aligned, as just checked; any bytes are a valid `F`.
        Shared(unsafe { self.0.byte_add(offset).cast() })
    }

    /// Copies the value out. Each word is read once and whole, in program order.
    #[inline(always)]
    pub fn get(self) -> T {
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
    pub fn set(self, value: T) {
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
    pub fn holds(self, other: &T) -> bool {
        let mut difference = 0;
        for (index, word) in
            bytemuck::must_cast_slice::<T, u32>(core::slice::from_ref(other)).iter().enumerate()
        {
            // SAFETY: the memory is live, and as long and as aligned as `other`.
            let own = unsafe { self.0.cast::<u32>().add(index).read_volatile() };
            difference = kernel::opaque(difference | (own ^ word) as usize);
        }
        difference == 0
    }

    /// Lends the value, which saves a copy on the small BPF stack. The reader must allow for a change.
    #[inline(always)]
    pub fn lend(&self) -> &T {
        // SAFETY: the memory is live and aligned. A change gives an old or a new word.
        unsafe { self.0.as_ref() }
    }

    /// Writes `new` if it differs from `old`, so that a cache line stays shared between CPUs.
    #[inline(always)]
    pub fn update(self, old: T, new: T)
    where
        T: PartialEq,
    {
        if old != new {
            self.set(new);
        }
    }

    /// Atomically replaces a 32-bit `old` with `new`, and says whether `old` was still there.
    #[inline(always)]
    pub fn swap_if(self, old: T, new: T) -> bool {
        const { assert!(size_of::<T>() == 4 && align_of::<T>() == 4) };
        let (old, new): (u32, u32) = (bytemuck::cast(old), bytemuck::cast(new));
        // SAFETY: the memory is a live, aligned 32-bit word.
        unsafe { atomic_cxchg::<u32, { SeqCst }, { SeqCst }>(self.0.as_ptr().cast(), old, new).1 }
    }
}

impl<T: Pod, const N: usize> Shared<[T; N]> {
    /// Narrows to one element.
    #[inline(always)]
    pub fn at(self, index: usize) -> Shared<T> {
        // The verifier must see the bound even where the compiler could prove it.
        let index = kernel::opaque(index);
        let index = if N.is_power_of_two() { index & (N - 1) } else { index.min(N - 1) };
        // SAFETY: in bounds.
        Shared(unsafe { self.0.cast().add(index) })
    }
}

impl Shared<u32> {
    /// Atomically adds, wrapping, and returns the value before.
    #[inline(always)]
    pub fn add(self, change: i32) -> u32 {
        // SAFETY: the memory is live and aligned.
        unsafe { atomic_xadd::<u32, u32, { SeqCst }>(self.0.as_ptr(), change.cast_unsigned()) }
    }
}

impl Shared<u64> {
    /// Atomically adds one.
    #[inline(always)]
    pub fn increment(self) {
        // SAFETY: the memory is live and aligned.
        unsafe { atomic_xadd::<u64, u64, { SeqCst }>(self.0.as_ptr(), 1) };
    }
}
