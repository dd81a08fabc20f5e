//! What happened to a frame, counted by name.

use aya_log_ebpf::warn;
use lb_common::{
    counters::{DropReason, Hook, Path},
    layout::{Capture, Totals},
    time::Ticks,
};

use crate::{kernel, maps, packet::Packet, shared::field, trace};

/// Refusals come in floods, and one line says enough.
const LOG_INTERVAL: Ticks = Ticks::seconds(10);

/// What we did with a frame that we did not drop.
///
/// No variant has a field: the compiler computes with the unset fields of the others, in registers
/// that the verifier will not let it read.
#[derive(Clone, Copy)]
pub enum Outcome {
    /// It is not ours, and is untouched.
    Foreign,
    /// It is ours, and is untouched for tc to finish.
    Deferred,
    /// It is translated for, or from, a backend on this host.
    Local,
    /// It is translated and sent on.
    Forwarded,
    /// The host sent it, and it is untouched for ingress to finish.
    Looped,
    /// It is an ICMP error, translated and passed on.
    Relayed,
    /// It became the client's SYN again, and arrives once more.
    Retried,
}

/// What a step that may take a frame over did with it.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub enum Attempt {
    /// Nothing.
    Declined,
    /// It is rewritten, and on its way.
    Sent,
    /// It is spoilt.
    Failed,
}

/// Counts the outcome, and returns what the hook must do about it.
#[inline(always)]
pub fn conclude<P: Packet>(
    packet: &mut P,
    hook: Hook,
    outcome: Result<Outcome, DropReason>,
) -> P::Action {
    let counter = match outcome {
        Ok(Outcome::Foreign) => Capture::PASSED,
        Ok(Outcome::Deferred) => Path::Deferred.into(),
        Ok(Outcome::Looped) => Path::Looped.into(),
        Ok(Outcome::Relayed) => Path::Icmp.into(),
        Ok(Outcome::Retried) => Path::Retried.into(),
        Ok(Outcome::Local) => Path::Local.into(),
        Ok(Outcome::Forwarded) => P::PATH.into(),
        Err(reason) => reason.into(),
    };
    if counter != Capture::PASSED {
        increment(counter);
    }
    trace::end(packet, hook, counter);
    // A frame that was refused has become the answer to its sender.
    if outcome.is_err() && !packet.is_sent() { P::DROP } else { packet.action() }
}

/// Now and then logs a refusal that the operator can cure.
#[inline(always)]
pub fn shortage(reason: DropReason) {
    if matches!(reason, DropReason::TableFull | DropReason::NoPort) {
        log_shortage(reason == DropReason::TableFull);
    }
}

/// Returns whether it logged.
#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn log_shortage(table_is_full: bool) -> bool {
    let Some(totals) = maps::totals() else { return false };
    let (last_logged, now) = (field!(totals, Totals.last_logged), kernel::now());
    let last = last_logged.get();
    if last.is_within(LOG_INTERVAL, now) || !last_logged.swap_if(last, now) {
        return false;
    }
    if table_is_full {
        log_table_full();
    } else {
        log_no_port();
    }
    true
}

// One function each: merged, the size of the record would be no constant, as the verifier demands.
#[inline(never)]
fn log_table_full() {
    warn!((), "refusing connections: the table is full; raise max-connections");
}

#[inline(never)]
fn log_no_port() {
    warn!((), "refusing connections: a backend has no free NAT port; widen nat-ports");
}

#[inline(always)]
pub fn increment(index: u32) {
    // Each CPU has its own counter.
    if let Some(counter) = maps::counter(index) {
        counter.set(counter.get() + 1);
    }
}
