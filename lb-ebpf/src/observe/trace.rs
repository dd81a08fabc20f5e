//! Copies frames to `apilb trace`, as they arrived and as they left.

use aya_ebpf::EbpfContext;
use lb_common::{
    counters::Hook,
    layout::Capture,
    time::{Instant, Ticks},
};

use crate::{
    packet::Packet,
    sys::{self, maps},
};

/// How long tracing lasts unless `apilb trace` renews it, in case that command is killed.
const LEASE: Ticks = Ticks::seconds(3);

/// A frame whose hook has [`capture`] as a global function.
pub(crate) trait Traceable: Packet {
    /// Runs [`capture`].
    fn capture(&mut self, hook: u32, verdict: u32) -> bool;
}

/// Whether `apilb trace` is running.
#[inline(always)]
pub(crate) fn is_on(now: Instant) -> bool {
    maps::tracing().is_some_and(|renewed| renewed.get().is_within(LEASE, now))
}

/// Copies a frame as it arrived, if tracing is on. To be called once the frame is known to be ours.
#[inline(always)]
pub(crate) fn begin(packet: &mut impl Traceable, hook: Hook) {
    if maps::tracing().is_some_and(|renewed| renewed.get().0 != 0) && is_on(sys::now()) {
        *packet.traced() = true;
        packet.capture(hook.into(), Capture::BEFORE);
    }
}

/// Copies a frame with its verdict, if [`begin`] copied it.
#[inline(always)]
pub(crate) fn end(packet: &mut impl Traceable, hook: Hook, verdict: u32) {
    if *packet.traced() {
        packet.capture(hook.into(), verdict);
    }
}

/// Writes a [`Capture`] to the perf buffer. The kernel appends the frame's first bytes.
#[inline(always)]
pub(crate) fn capture(packet: &impl Packet, context: &impl EbpfContext, hook: u32, verdict: u32) {
    let length = sys::narrow(packet.len());
    let interface = packet.interface();
    let capture = Capture { time: sys::precise_time(), interface, length, hook, verdict };
    maps::CAPTURES.output(context, &capture, length.min(sys::narrow(Capture::BYTES)));
}
