//! Logs the refusals that the operator can cure.

use aya_log_ebpf::warn;
use lb_common::{counters::DropReason, layout::Totals, time::Ticks};

use crate::sys::{self, field, maps};

/// The least time between two lines. Refusals come in floods, and one line says enough.
const LOG_INTERVAL: Ticks = Ticks::seconds(10);

/// Logs a refusal for want of slots or SNAT ports, at a limited rate.
#[inline(always)]
pub(crate) fn refusal(reason: DropReason) {
    if matches!(reason, DropReason::TableFull | DropReason::NoPort) {
        log_shortage(reason == DropReason::TableFull);
    }
}

/// Logs unless a line was logged within [`LOG_INTERVAL`], and returns whether it did.
#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn log_shortage(table_is_full: bool) -> bool {
    let Some(totals) = maps::totals() else { return false };
    let (last_logged, now) = (field!(totals, Totals.last_logged), sys::now());
    let last = last_logged.get();
    if last.is_within(LOG_INTERVAL, now) || !last_logged.compare_and_swap(last, now) {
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
