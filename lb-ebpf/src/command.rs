//! What the agent has the kernel do to the table, since only the programs may change a state.

use aya_ebpf::programs::TcContext;
use lb_common::{
    layout::{Abort, COMMAND_OFFSET},
    tcp::Phase,
};

use crate::table::Entry;

/// Ends an established connection. Returns whether it did.
#[inline(always)]
pub fn abort(context: &TcContext) -> Option<bool> {
    let Abort { slot, state } = context.load(COMMAND_OFFSET).ok()?;
    let entry = Entry::at(slot)?;
    Some(
        entry.state.is_established()
            && entry.state.same_connection(state)
            && entry.transition(entry.state.with_phase(Phase::Aborted)),
    )
}
