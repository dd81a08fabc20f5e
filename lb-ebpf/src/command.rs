//! What the agent has the kernel do to the table, since only the programs may change a state.

use aya_ebpf::programs::TcContext;
use lb_common::{
    layout::{COMMAND_OFFSET, Command, Connection, Verb},
    tcp::{Marks, Phase, Side, State},
};

use crate::{
    kernel, maps,
    shared::field,
    table::{self, Entry},
};

/// Returns whether it did as told.
#[inline(always)]
pub fn obey(context: &TcContext) -> Option<bool> {
    let Command { verb, slot, connection } = &context.load(COMMAND_OFFSET).ok()?;
    if *verb == Verb::CopyPool as u32 {
        return Some(maps::POOL_COPY.set(0, maps::pool(*slot)?.lend(), 0).is_ok());
    }
    if *verb == Command::INSERT {
        return insert(connection);
    }
    let entry = Entry::at(*slot)?;
    if !entry.state.is_occupied() || !entry.state.same_connection(connection.state) {
        return None;
    }
    Some(match *verb {
        Command::RELEASE => entry.release(),
        _ if !entry.state.is_established() => false,
        Command::ABORT => entry.transition(entry.state.with_phase(Phase::Aborted)),
        _ => {
            field!(entry.connection, Connection.client_hop).set(connection.client_hop);
            field!(entry.marks(Side::Client), Marks.seen).set(kernel::now());
            entry.transition(entry.state.with(State::REPLICA))
        }
    })
}

#[inline(always)]
fn insert(connection: &Connection) -> Option<bool> {
    if table::is_full() {
        return None;
    }
    let entry = table::take_slot()?;
    let has_client = entry.link(Side::Client, &connection.tuples[0]);
    if !has_client || !entry.link(Side::Backend, &connection.tuples[1]) {
        if has_client {
            entry.unlink(Side::Client);
        }
        entry.free();
        return None;
    }
    field!(entry.connection, Connection.backend).set(connection.backend);
    field!(entry.connection, Connection.marks).set(connection.marks);
    field!(entry.connection, Connection.client_hop).set(connection.client_hop);
    field!(entry.connection, Connection.opened).set(connection.opened);
    Some(entry.transition(entry.state.with_phase(Phase::Established).with(connection.state.0)))
}
