//! Passes an ICMP error about a translated packet on to whoever really sent that.

use lb_common::{
    counters::{DropReason, Hook},
    tcp::{Marks, Side, State},
};

use crate::{
    forward,
    packet::{self, Packet as _, Quote, Tc},
    report::Outcome,
    retry,
    shared::field,
    table::{self, Entry, Found},
    trace,
};

/// The ends check the quoted sequence number, as they would without us.
#[inline(always)]
pub fn relay(packet: &mut Tc) -> Result<Outcome, DropReason> {
    let Some((entry, side)) = packet.find_quoted(false).entry() else {
        return Ok(Outcome::Foreign);
    };
    if entry.is_sent_by_host(side)
        || !packet.is_for_host()
        || (entry.state.has(State::SHARED) && forward::is_standby(&entry))
    {
        return Ok(Outcome::Foreign);
    }
    trace::begin(packet, Hook::Ingress);
    if side == Side::Backend
        && retry::may_retry(&entry)
        && !table::is_frozen()
        && packet.find_quoted(true).entry().is_some()
        && let Some(outcome) = retry::attempt(packet, &entry, true)
    {
        return outcome;
    }
    let is_for_here = entry.state.has_any(State::LOCAL | State::OWN);
    let hop = if is_for_here { None } else { Some(forward::way_to(&entry, side.peer())?) };
    if !packet.translate_quote(entry.slot, side.peer() == Side::Client, !is_for_here) {
        return Err(DropReason::HopLimit);
    }
    hop.map_or(Ok(()), |hop| packet.send(&hop)).map(|()| Outcome::Relayed)
}

/// The connection that the error is about. With `refusal`, only if it turns that one's SYN away.
#[inline(always)]
pub fn find(packet: &mut Tc, refusal: bool) -> Option<Found> {
    let mut quote = Quote::blank();
    quote.read(packet)?;
    let found = table::look_up(&quote.answer);
    let first_byte = field!(found.entry()?.0.marks(Side::Client), Marks.end).get();
    (!refusal || (!quote.is_too_big && quote.sequence.wrapping_add(1) == first_byte))
        .then_some(found)
}

/// Makes it an error for the client, or else for the backend. `onward` is for one that leaves this host.
#[inline(always)]
pub fn translate(packet: &mut Tc, slot: u32, for_client: bool, onward: bool) -> Option<()> {
    let mut quote = Quote::blank();
    quote.read(packet)?;
    if onward {
        packet::spend_hop(packet, quote.answer.source.is_ipv4()).ok()?;
    }
    let original = Entry::at(slot)?.tuple(if for_client { Side::Client } else { Side::Backend });
    quote.translate(packet, original.lend(), onward).ok()
}
