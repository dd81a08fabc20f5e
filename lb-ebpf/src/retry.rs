//! Gives a SYN that a backend turned away another chance, unseen by the client.
//!
//! The backend's answer is rebuilt into the client's SYN, which then arrives once more. So it is
//! balanced like any other, to a local backend or a remote one.

use lb_common::{
    counters::DropReason,
    layout::{Connection, Handshake, Load},
    net::Hop,
    tcp::{Answer, Marks, Phase, Side, State},
};

use crate::{
    kernel,
    maps::{self, setting},
    packet::{self, Packet, Segment},
    report::{Attempt, Outcome},
    select,
    shared::{Shared, field},
    table::Entry,
};

/// After so many, the client gets the last answer. To a challenge it replies with a RST, which
/// clears the backend's `TIME_WAIT`.
const MAX_RETRIES: u16 = 8;

/// Takes a backend's segment that turns a SYN away. `None` if the segment should be forwarded.
#[inline(always)]
pub fn if_turned_away<P: Packet>(
    packet: &mut P,
    segment: &Segment,
    entry: &Entry,
) -> Option<Result<Outcome, DropReason>> {
    if !may_retry(entry) || segment.has_ip_options() {
        return None;
    }
    let refused =
        match segment.control.answer_to(field!(entry.marks(Side::Client), Marks.end).get()) {
            Answer::Refusal => true,
            // A local backend sees the client's own port, so another try would meet the same answer.
            Answer::Challenge if !entry.state.has(State::LOCAL) => false,
            _ => return None,
        };
    if P::CAN_DEFER { Some(Ok(Outcome::Deferred)) } else { attempt(packet, entry, refused) }
}

#[inline(always)]
pub fn may_retry(entry: &Entry) -> bool {
    entry.state.phase() == Phase::SynSent && !entry.state.has(State::OWN)
}

/// Replaces the frame with the connection's SYN, unless no retry is left.
#[inline(always)]
pub fn attempt(
    packet: &mut impl Packet,
    entry: &Entry,
    refused: bool,
) -> Option<Result<Outcome, DropReason>> {
    match packet.retry(entry.slot, entry.state, refused) {
        Attempt::Declined => None,
        Attempt::Sent => Some(Ok(Outcome::Retried)),
        Attempt::Failed => Some(Err(DropReason::Contended)),
    }
}

/// The work of [`attempt`]. With `refused`, the backend is shunned, and else only the port changes.
#[inline(always)]
pub fn rebuild(packet: &mut packet::Tc, slot: u32, state: State, refused: bool) -> Attempt {
    let Some(connection) = maps::connection(slot) else { return Attempt::Declined };
    let entry = Entry { connection, slot, state };
    let Some(syn) = entry.handshake() else { return Attempt::Declined };
    let retries = field!(syn, Handshake.retries).get();
    // A port must not be tried twice, since its socket sends only two challenges a second.
    let ports =
        if state.has(State::SHARED) { setting!(shared_ports) } else { setting!(node_ports) };
    let limit = if refused { MAX_RETRIES } else { MAX_RETRIES.min(ports.count.saturating_sub(1)) };
    if (refused && !shun(&entry)) || retries >= limit {
        return Attempt::Declined;
    }
    let first_byte = field!(entry.marks(Side::Client), Marks.end).get();
    let way_back = field!(entry.connection, Connection.client_hop).get();
    let way_in = Hop { neighbour: way_back.own, own: way_back.neighbour, ..way_back };
    let built = packet::turn_into_syn(packet, entry.tuple(Side::Client), first_byte, syn);
    // If the entry is still as we found it, all that was read above is its own.
    if built.is_ok() && entry.release() && packet.receive_again(&way_in, retries + 1).is_ok() {
        Attempt::Sent
    } else {
        Attempt::Failed
    }
}

/// Has SYNs avoid the connection's backend for a moment, and says whether they have another.
#[inline(always)]
fn shun(entry: &Entry) -> bool {
    if let Some(load) = maps::load(entry.backend()) {
        field!(load, Load.refused).set(kernel::now());
    }
    let frontend = maps::frontend(&entry.tuple(Side::Client).lend().receiver());
    frontend.map(Shared::get).is_some_and(select::has_willing)
}
