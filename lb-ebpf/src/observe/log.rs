//! Logs the refusals that the operator can cure, through aya-log.

use aya_log_ebpf::macro_support::{AYA_LOGS, Argument as _, Field, Header, Level, LogValueLength};
use lb_common::{counters::DropReason, layout::Totals, time::Ticks};

use crate::sys::{self, field, maps};

/// The least time between two lines. Refusals come in floods, and one line says enough.
const LOG_INTERVAL: Ticks = Ticks::seconds(10);
/// The room that each record takes in aya-log's ring buffer.
const RECORD_BYTES: usize = 256;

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
    let logged = if table_is_full {
        warn("refusing connections: the table is full; raise max-connections")
    } else {
        warn("refusing connections: a backend has no free NAT port; widen nat-ports")
    };
    logged.is_some()
}

/// Writes the record that aya-log's `warn!` would, but reserves a constant size for it.
///
/// The macro finds the size in a loop, on a value that the verifier cannot follow. Recent kernels
/// then verify the whole program six or seven times over.
#[inline(always)]
fn warn(message: &str) -> Option<()> {
    let header = Header::new(module_path!(), Level::Warn, module_path!(), file!(), line!(), 1)?;
    let (kind, value) = message.as_argument();
    let argument = Field::new(kind, value)?;

    let mut record = AYA_LOGS.reserve_bytes(RECORD_BYTES, 0)?;
    let mut length = size_of::<LogValueLength>();
    let mut append = |bytes: &[u8]| {
        record.get_mut(length..length + bytes.len())?.copy_from_slice(bytes);
        length += bytes.len();
        Some(())
    };
    if header.with_bytes(&mut append).and_then(|()| argument.with_bytes(&mut append)).is_none() {
        record.discard(0);
        return None;
    }
    let length: LogValueLength = sys::low_half(sys::narrow(length));
    record[..size_of_val(&length)].copy_from_slice(&length.to_ne_bytes());
    record.submit(0);
    Some(())
}
