//! apilb's kernel programs. `docs/architecture.md` draws a packet's path through them.
//!
//! The verifier walks a static function again for every path that calls it, but a global one
//! (`no_mangle`) only once. So the larger steps are global. Such a function can take only plain
//! numbers, the context, and references that it checks with [`kernel::checked`].

#![no_std]
#![no_main]
#![feature(asm_experimental_arch, core_intrinsics)]
#![expect(internal_features, reason = "`core` offers no read-modify-write atomics on this target")]
#![expect(
    clippy::inline_always,
    reason = "a BPF call takes five arguments at most, and the verifier forgets bounds kept in memory"
)]
#![expect(clippy::needless_pass_by_value, reason = "aya fixes the signature of an entry point")]

mod admit;
mod balance;
mod command;
mod egress;
mod forward;
mod hints;
mod icmp;
mod kernel;
mod local;
mod maps;
mod mtu;
mod nat_ports;
mod packet;
mod report;
mod retry;
mod select;
mod shared;
mod shortcut;
mod table;
mod trace;

use aya_ebpf::{
    macros::{classifier, xdp},
    programs::{TcContext, XdpContext},
};

use lb_common::counters::Hook;

use crate::packet::{Tc, Xdp};

/// Balances at the NIC.
#[xdp(frags)]
fn apilb_xdp(context: XdpContext) -> u32 {
    at_xdp(&context)
}

/// The same before Linux 5.18, where a frame cannot span several buffers.
#[xdp]
fn apilb_xdp_flat(context: XdpContext) -> u32 {
    at_xdp(&context)
}

#[inline(always)]
fn at_xdp(context: &XdpContext) -> u32 {
    let mut packet = Xdp::new(context);
    let outcome = balance::incoming(&mut packet, Hook::Xdp);
    report::conclude(&mut packet, Hook::Xdp, outcome)
}

/// Balances where there is no XDP, and finishes what XDP and egress left.
#[classifier]
fn apilb_ingress(context: TcContext) -> i32 {
    let mut packet = Tc::new(&context);
    let outcome = balance::incoming(&mut packet, Hook::Ingress);
    report::conclude(&mut packet, Hook::Ingress, outcome)
}

/// Sees to what this host sends.
#[classifier]
fn apilb_egress(context: TcContext) -> i32 {
    let mut packet = Tc::new(&context);
    let outcome = egress::outgoing(&mut packet);
    report::conclude(&mut packet, Hook::Egress, outcome)
}

/// Attached to nothing: the agent runs it, so that entries expire while no packet comes.
#[classifier]
fn apilb_sweep(_: TcContext) -> i32 {
    table::sweep(lb_common::layout::SWEEP_BATCH);
    0
}

/// Attached to nothing: the agent runs it to change a connection. Returns 1 if it did.
#[classifier]
fn apilb_command(context: TcContext) -> i32 {
    (command::obey(&context) == Some(true)).into()
}

#[expect(unsafe_code, reason = "the loader finds the licence by its section")]
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

// The verifier rejects an endless loop, so a program that could panic never loads.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
