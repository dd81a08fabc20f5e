//! Copies frames to `apilb trace`, as they came and as they left.

use aya_ebpf::EbpfContext;
use lb_common::{
    counters::Hook,
    layout::Capture,
    time::{Instant, Ticks},
};

use crate::{kernel, maps, packet::Packet};

/// Tracing ends by itself, in case the command is killed.
const LEASE: Ticks = Ticks::seconds(3);

#[inline(always)]
pub fn is_on(now: Instant) -> bool {
    maps::tracing().is_some_and(|asked| asked.get().is_within(LEASE, now))
}

/// Called once a frame is known to be ours.
#[inline(always)]
pub fn begin(packet: &mut impl Packet, hook: Hook) {
    if maps::tracing().is_some_and(|asked| asked.get().0 != 0) && is_on(kernel::now()) {
        *packet.traced() = true;
        packet.capture(hook.into(), Capture::BEFORE);
    }
}

#[inline(always)]
pub fn end(packet: &mut impl Packet, hook: Hook, verdict: u32) {
    if *packet.traced() {
        packet.capture(hook.into(), verdict);
    }
}

/// The kernel appends the frame's first bytes.
#[inline(always)]
pub fn capture(packet: &impl Packet, context: &impl EbpfContext, hook: u32, verdict: u32) {
    let length = kernel::narrow(packet.len());
    let interface = packet.interface();
    let capture = Capture { time: kernel::precise_time(), interface, length, hook, verdict };
    maps::CAPTURES.output(context, &capture, length.min(kernel::narrow(Capture::BYTES)));
}
