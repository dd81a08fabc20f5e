//! The programs' entry points.

#![expect(clippy::needless_pass_by_value, reason = "aya fixes the signature of an entry point")]

mod command;
mod handled;
mod steps;

use aya_ebpf::{
    bindings::sk_action::{SK_DROP, SK_PASS},
    macros::{classifier, sk_lookup, xdp},
    programs::{SkLookupContext, TcContext, XdpContext},
};
use lb_common::{counters::Hook, layout::SWEEP_BATCH};

use crate::{
    conntrack::table,
    observe::{
        counters,
        trace::{self, Traceable},
    },
    packet::{Tc, Xdp},
    pipeline::{egress, ingress, policy},
    sys::{Outcome, Verdict, sockets},
};

/// Balances in the NIC's driver.
#[xdp(frags)]
fn apilb_xdp(context: XdpContext) -> u32 {
    at_xdp(&context)
}

/// Takes the place of `apilb_xdp` before Linux 5.18, where a frame cannot span several buffers.
#[xdp]
fn apilb_xdp_flat(context: XdpContext) -> u32 {
    at_xdp(&context)
}

#[inline(always)]
fn at_xdp(context: &XdpContext) -> u32 {
    let mut packet = Xdp::new(context);
    let verdict = ingress::run(&mut packet, Hook::Xdp);
    finish(&mut packet, Hook::Xdp, verdict)
}

/// Balances where there is no XDP, and finishes the frames that XDP and egress leave to it.
#[classifier]
#[inline(always)] // A call from the macro's entry point would take 32 bytes of stack on Linux 6.1.
fn apilb_ingress(context: TcContext) -> i32 {
    let mut packet = Tc::new(&context);
    let verdict = ingress::run_at_tc(&mut packet);
    finish(&mut packet, Hook::Ingress, verdict)
}

/// Handles the frames of local clients and local backends.
#[classifier]
#[inline(always)]
fn apilb_egress(context: TcContext) -> i32 {
    let mut packet = Tc::new(&context);
    let verdict = egress::run(&mut packet);
    finish(&mut packet, Hook::Egress, verdict)
}

/// Sees a pod's SYN to one of the host's addresses after the node's policy has.
#[sk_lookup]
fn apilb_lookup(context: SkLookupContext) -> u32 {
    let tuple = sockets::sought_tuple(&context);
    if tuple.is_some_and(|tuple| policy::on_socket_look_up(&tuple)) { SK_DROP } else { SK_PASS }
}

/// Sweeps for timeouts while no SYN comes. It is attached to nothing: the agent runs it.
#[classifier]
fn apilb_sweep(_: TcContext) -> i32 {
    table::sweep(SWEEP_BATCH);
    0
}

/// Executes a command, and returns 1 if it did. It is attached to nothing: the agent runs it.
#[classifier]
fn apilb_command(context: TcContext) -> i32 {
    (command::execute(&context) == Some(true)).into()
}

/// Counts and traces the verdict, and returns the action for the kernel.
#[inline(always)]
fn finish<P: Traceable>(packet: &mut P, hook: Hook, verdict: Verdict) -> P::Action {
    let counter = counters::count_verdict(verdict, P::PATH);
    trace::end(packet, hook, counter);
    // A frame that was refused has become the answer to its sender.
    let is_done_with = matches!(verdict, Err(_) | Ok(Outcome::Consumed));
    if is_done_with && !packet.is_sent() { P::DROP } else { packet.action() }
}
