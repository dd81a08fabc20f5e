//! The programs that stand at every hook during a migration, and tail-call those of the table that
//! is in service. [`lb_common::switch`] has the protocol.
//!
//! They are an object of their own, so that they can stand in front of programs of any layout. They
//! have the names of the programs that they stand in for, so the agent attaches both alike.

#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![expect(internal_features, reason = "`core` offers no read-modify-write atomics on this target")]
#![expect(unsafe_code, reason = "helper calls and map memory")]
#![expect(clippy::inline_always, reason = "a tail call must be made from the entry point")]
#![expect(clippy::needless_pass_by_value, reason = "aya fixes the signature of an entry point")]

use core::intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg};

use aya_ebpf::{
    EbpfContext,
    bindings::{BPF_F_MMAPABLE, TC_ACT_SHOT, xdp_action::XDP_DROP},
    btf_maps::{Array, ProgramArray},
    helpers::bpf_ktime_get_coarse_ns,
    macros::{btf_map, classifier, xdp},
    programs::{TcContext, XdpContext},
};
use lb_common::{
    counters::Hook,
    switch::{Position, Switch},
    time::Instant,
};

#[btf_map]
static SWITCH: Array<Switch, 1, { BPF_F_MMAPABLE as usize }> = Array::new();
#[btf_map]
static SWITCH_XDP: ProgramArray<2> = ProgramArray::new();
#[btf_map]
static SWITCH_TC: ProgramArray<4> = ProgramArray::new();

#[xdp(frags)]
fn apilb_xdp(context: XdpContext) -> u32 {
    dispatch(&context, &SWITCH_XDP, Hook::Xdp);
    XDP_DROP
}

#[xdp]
fn apilb_xdp_flat(context: XdpContext) -> u32 {
    dispatch(&context, &SWITCH_XDP, Hook::Xdp);
    XDP_DROP
}

#[classifier]
fn apilb_ingress(context: TcContext) -> i32 {
    dispatch(&context, &SWITCH_TC, Hook::Ingress);
    TC_ACT_SHOT
}

#[classifier]
fn apilb_egress(context: TcContext) -> i32 {
    dispatch(&context, &SWITCH_TC, Hook::Egress);
    TC_ACT_SHOT
}

/// Returns only if the array has no program. The packet is then dropped, since the host would answer
/// one of ours with a RST.
#[inline(always)]
fn dispatch<const N: usize>(context: &impl EbpfContext, programs: &ProgramArray<N>, hook: Hook) {
    let Some(switch) = SWITCH.get_ptr_mut(0) else { return };
    // SAFETY: the pointer comes from the map, whose memory is live and aligned until we return.
    unsafe {
        let word = &raw mut (*switch).position.0;
        let mut position = Position(word.read_volatile());
        if position.has_lapsed(Instant::from_nanoseconds(bpf_ktime_get_coarse_ns())) {
            // If the agent's commit wins this race, the packet must follow it to the new table.
            let swap =
                atomic_cxchg::<u32, { SeqCst }, { SeqCst }>(word, position.0, Position::OLD.0);
            position = Position(swap.0);
        }
        programs.tail_call(context, position.program_index(hook));
    }
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
