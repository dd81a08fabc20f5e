//! apilb's kernel programs. `docs/architecture.md` draws a packet's path through them.
//!
//! A module imports only from the layers below its own, or without a cycle from its own layer.
//! `lb-userspace/tests/layers.rs` checks that.
//!
//! | Layer | Modules | Concern |
//! |---|---|---|
//! | 4 | [`programs`] | Entry points, each hook's global functions, the agent's commands |
//! | 3 | [`pipeline`] | What happens to a frame, written once for both hooks and both families |
//! | 2 | [`conntrack`], [`select`], [`observe`] | Connections, the choice of a backend, counters and traces |
//! | 1 | [`packet`] | Header access at both hooks. It knows no connection. |
//! | 0 | [`sys`] | Maps, pointers into them, helpers, verdicts |
//!
//! The verifier walks a static function again for every path that calls it, but a global one
//! (`no_mangle`) only once. So the larger steps are global. Such a function can take only scalars,
//! the context, and references that it checks with [`sys::checked`].

#![no_std]
#![no_main]
#![feature(asm_experimental_arch, core_intrinsics)]
#![expect(internal_features, reason = "`core` offers no read-modify-write atomics on this target")]
#![expect(
    clippy::inline_always,
    reason = "a BPF call takes five arguments at most, and the verifier forgets bounds kept in memory"
)]

mod conntrack;
mod observe;
mod packet;
mod pipeline;
mod programs;
mod select;
mod sys;

#[expect(unsafe_code, reason = "the loader finds the licence by its section")]
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

// The verifier rejects an endless loop, so a program that could panic never loads.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
