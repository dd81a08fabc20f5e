//! Bounds-checked access to a frame's bytes.

#![expect(unsafe_code, reason = "frames are raw memory")]

use core::marker::PhantomData;

use bytemuck::Pod;
use lb_common::net::{Address, Mac};

use crate::sys;

/// No header that we read starts later. The verifier wants a bound on every offset.
pub(super) const MAX_OFFSET: usize = 1024;

/// `N` bytes that are known to lie within the frame.
#[derive(Clone, Copy)]
pub(crate) struct Window<'frame, const N: usize>(*mut u8, PhantomData<&'frame ()>);

impl<const N: usize> Window<'_, N> {
    /// The `N` bytes at `offset` of the frame from `start` to `end`, if they exist.
    ///
    /// # Safety
    ///
    /// `start` and `end` must be the current `data` and `data_end` of a program's context.
    #[inline(always)]
    pub(super) unsafe fn new(start: usize, end: usize, offset: usize) -> Option<Self> {
        let offset = sys::opaque(offset);
        if offset > MAX_OFFSET {
            return None;
        }
        // Hidden from the compiler, which would otherwise rearrange the sums into a form in which
        // the verifier no longer sees that the pointer it uses is the one it checked.
        let first = sys::opaque(start + offset);
        (sys::opaque(first + N) <= end).then_some(Self(first as *mut u8, PhantomData))
    }

    /// Reads a byte or word as it lies in the frame.
    #[inline(always)]
    pub(super) fn get<T: Pod>(self, at: usize) -> T {
        assert!(at + size_of::<T>() <= N);
        // SAFETY: in bounds. BPF permits a misaligned access on the architectures that we support,
        // and the verifier refuses it on others; `read_unaligned` would go byte by byte.
        unsafe { self.0.add(at).cast::<T>().read_volatile() }
    }

    /// Writes a byte or word.
    #[inline(always)]
    pub(super) fn set<T: Pod>(self, at: usize, value: T) {
        assert!(at + size_of::<T>() <= N);
        // SAFETY: as in `get`.
        unsafe { self.0.add(at).cast::<T>().write_volatile(value) }
    }

    #[inline(always)]
    pub(super) fn mac(self, at: usize) -> Mac {
        Mac([self.get(at), self.get(at + 2), self.get(at + 4)])
    }

    #[inline(always)]
    pub(super) fn set_mac(self, at: usize, mac: Mac) {
        self.set(at, mac.0[0]);
        self.set(at + 2, mac.0[1]);
        self.set(at + 4, mac.0[2]);
    }

    #[inline(always)]
    pub(super) fn ipv6(self, at: usize) -> Address {
        Address([self.get(at), self.get(at + 4), self.get(at + 8), self.get(at + 12)])
    }

    #[inline(always)]
    pub(super) fn set_ipv6(self, at: usize, address: &Address) {
        self.set(at, address.0[0]);
        self.set(at + 4, address.0[1]);
        self.set(at + 8, address.0[2]);
        self.set(at + 12, address.0[3]);
    }
}
