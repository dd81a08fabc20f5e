//! Applies NAT to an ICMP error about one of our packets, and passes it on to that packet's real sender.

use lb_common::{
    counters::{DropReason, Hook},
    tcp::{Mode, Side},
};

use super::{TcSteps as _, direct, handed_over, next_hop, retry};
use crate::{
    conntrack::{
        Entry,
        table::{self, Lookup},
    },
    observe::trace,
    packet::{self, IcmpError, Packet as _, Tc},
    sys::{Outcome, Verdict},
};

/// Handles an ICMP message that arrived. The endpoint that gets it checks the quoted sequence number.
#[inline(always)]
pub(crate) fn relay(packet: &mut Tc) -> Verdict {
    let found = packet.find_quoted(false);
    let Some((entry, side)) = found.entry() else { return Ok(Outcome::Foreign) };
    if found.is_sent_by_host() || !packet.is_for_host() || entry.is_standby() {
        return Ok(Outcome::Foreign);
    }
    trace::begin(packet, Hook::Ingress);
    if side == Side::Backend
        && retry::may_retry(&entry)
        && !table::is_frozen()
        && packet.find_quoted(true).is_found()
        && let Some(verdict) = retry::attempt(packet, &entry, true)
    {
        return verdict;
    }
    direct::ensure_port(&entry)?;
    let is_for_stack = entry.ends_on_host();
    let hop = if is_for_stack { None } else { Some(next_hop::to(&entry, side.opposite())?) };
    if !packet.apply_icmp_nat(entry.slot(), side.opposite() == Side::Client, !is_for_stack) {
        return Err(DropReason::HopLimit);
    }
    hop.map_or(Ok(()), |hop| packet.send(&hop)).map(|()| Outcome::Relayed)
}

/// Looks up the connection of the segment that the error quotes.
///
/// With `only_refusal`, finds it only if the error refuses that connection's SYN.
#[inline(always)]
pub(crate) fn find_quoted(packet: &mut Tc, only_refusal: bool) -> Option<Lookup> {
    let mut error = IcmpError::blank();
    error.parse(packet)?;
    let found = look_up(&error);
    let isn_plus_one = found.entry()?.0.client_isn_plus_one();
    (!only_refusal || error.refuses_syn(isn_plus_one)).then_some(found)
}

/// The entry of the segment that the error quotes. An entry node's error quotes one from a direct port.
#[inline(always)]
pub(super) fn look_up(error: &IcmpError) -> Lookup {
    let tuple = error.reverse_tuple();
    let found = table::look_up(tuple);
    match handed_over::direct_port(tuple) {
        Some(port) if !found.is_found() => {
            let found = table::look_up(&handed_over::original(tuple, port));
            if found.state().mode() == Mode::DirectLocal { found } else { Lookup::NONE }
        }
        _ => found,
    }
}

/// Rewrites the error for the client, or else for the backend. `is_forwarded` if it leaves this host.
#[inline(always)]
pub(crate) fn apply_nat(
    packet: &mut Tc,
    slot: u32,
    for_client: bool,
    is_forwarded: bool,
) -> Option<()> {
    let mut error = IcmpError::blank();
    error.parse(packet)?;
    if is_forwarded {
        packet::decrement_ttl(packet, error.reverse_tuple().source.is_ipv4()).ok()?;
    }
    let as_sent =
        Entry::at(slot)?.wire_tuple(if for_client { Side::Client } else { Side::Backend });
    error.apply_nat(packet, &as_sent, is_forwarded).ok()
}
