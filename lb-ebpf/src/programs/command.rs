//! The agent's commands. Only a program can change a state word atomically, or read any pool.

use core::mem::MaybeUninit;

use aya_ebpf::programs::TcContext;
use lb_common::{
    layout::{AgentCommand, COMMAND_OFFSET, ConntrackEntry, Verb},
    net::Port,
    tcp::{Phase, SeqState, Side, StateFlags},
};

use crate::{
    conntrack::{Entry, table},
    packet::{Packet as _, Tc},
    sys::{self, field, maps, sockets::Socket},
};

/// Executes the [`AgentCommand`] in the frame. `Some(true)` if it took effect.
#[inline(always)]
pub(super) fn execute(context: &TcContext) -> Option<bool> {
    let mut place = MaybeUninit::uninit();
    let command: &AgentCommand = sys::load(context, COMMAND_OFFSET, &mut place)?;
    let established = || find(command).filter(|entry| entry.state().is_established());
    let abort = || {
        let entry = established()?;
        Some(entry.transition(entry.state().with_phase(Phase::Aborted)))
    };
    match command.verb()? {
        Verb::Insert => insert(&command.entry),
        Verb::Release => Some(find(command)?.release()),
        Verb::Abort => abort(),
        Verb::AbortIfNoSocket => {
            let socket = Tc::new(context).find_socket(&command.entry.tuples[1].reversed());
            if socket == Socket::Listener { abort() } else { None }
        }
        Verb::Refresh => {
            let entry = established()?;
            entry.guess_client_hop(command.entry.client_hop);
            field!(entry.seq(Side::Client), SeqState.last_seen).set(sys::now());
            Some(entry.transition(entry.state() | StateFlags::REPLICA))
        }
        Verb::CopyPool => {
            Some(maps::POOL_COPY.set(0, maps::pool(command.slot)?.as_ref(), 0).is_ok())
        }
    }
}

/// The entry that the command is about, unless its slot was freed since the agent read it.
#[inline(always)]
fn find(command: &AgentCommand) -> Option<Entry> {
    Entry::at(command.slot).filter(|entry| {
        entry.state().is_occupied() && entry.state().same_connection(command.entry.state)
    })
}

/// Creates an established entry from `template`, in any free slot.
#[inline(always)]
fn insert(template: &ConntrackEntry) -> Option<bool> {
    if table::is_full() {
        return None;
    }
    let mut entry = table::allocate()?;
    let has_original = entry.insert_tuple(Side::Client, &template.tuples[0]);
    entry.tuple(Side::Backend).set(template.tuples[1]);
    if !has_original || !(template.state.hands_over() || entry.index_tuple(Side::Backend)) {
        if has_original {
            entry.remove_tuple(Side::Client);
        }
        entry.free();
        return None;
    }
    entry.init(template.backend.into(), template.opened);
    entry.set_handed_over_to(Port::ANY);
    entry.seq(Side::Client).set(template.seq[0]);
    entry.seq(Side::Backend).set(template.seq[1]);
    entry.guess_client_hop(template.client_hop);
    Some(entry.publish(Phase::Established, template.state.flags()))
}
