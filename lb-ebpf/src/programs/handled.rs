//! What a stage has done with a frame, in the one scalar that a global function can return.

#![expect(unsafe_code, reason = "an enum becomes a number, and back")]

use core::mem::transmute;

use crate::{packet::Packet, sys::Verdict};

/// A stage has a [`Packet`] of its own, so the caller's must be told what has become of that.
#[repr(C)]
pub(super) struct Handled {
    verdict: Verdict,
    flags: u16,
}

impl Handled {
    const SENT: u16 = 1;
    const REDIRECTED: u16 = 2;
    const TRACED: u16 = 4;

    #[inline(always)]
    pub(super) fn pack(packet: &mut impl Packet, verdict: Verdict) -> u32 {
        let flags = (u16::from(packet.is_sent()) * Self::SENT)
            | (u16::from(packet.is_redirected()) * Self::REDIRECTED)
            | (u16::from(*packet.traced()) * Self::TRACED);
        // SAFETY: a verdict is a tag and one byte in either case, so no byte is unset.
        unsafe { transmute::<Self, u32>(Self { verdict, flags }) }
    }

    /// # Safety
    ///
    /// `word` must come from [`pack`](Self::pack).
    #[inline(always)]
    pub(super) unsafe fn unpack(packet: &mut impl Packet, word: u32) -> Verdict {
        // SAFETY: the caller vouches for it.
        let Self { verdict, flags } = unsafe { transmute::<u32, Self>(word) };
        if flags & Self::SENT != 0 {
            packet.set_sent(flags & Self::REDIRECTED != 0);
        }
        *packet.traced() |= flags & Self::TRACED != 0;
        verdict
    }
}
