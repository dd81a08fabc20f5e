//! The path of nearly every packet: a plain segment of an established connection, which leaves
//! through the interface that it came in on. It changes nothing unless it can do all.
//!
//! It is one function and reads no hash map. Where the kernel guards returns against speculation,
//! the general path's calls cost more than all of this.

use lb_common::{
    layout::{Backend, Connection},
    net::Mac,
    tcp::{Marks, Side, State},
};

use crate::{
    forward, hints, kernel,
    maps::{self, setting},
    packet::{Packet, Plain, plain},
    report::Attempt,
    shared::field,
    table, trace,
};

#[inline(always)]
pub fn take(packet: &mut impl Packet, is_ipv4: bool) -> Attempt {
    let attempt = if is_ipv4 {
        forward::<{ plain::IPV4 }>(packet)
    } else {
        forward::<{ plain::IPV6 }>(packet)
    };
    attempt.unwrap_or(Attempt::Declined)
}

#[inline(always)]
fn forward<const HEADERS: usize>(packet: &mut impl Packet) -> Option<Attempt> {
    let segment = Plain::<HEADERS>::of(packet)?;
    let (entry, side) = hints::find(&segment.tuple())?;
    let now = kernel::now();
    if !entry.state.is_plain()
        || !segment.has_tuple(entry.tuple(side))
        || table::is_frozen_at(now)
        || trace::is_on(now)
        || field!(entry.connection, Connection.hop_epoch).get() != setting!(hop_epoch)
        || (entry.state.has(State::SHARED) && forward::is_standby(&entry))
    {
        return None;
    }
    let mut hop = field!(entry.connection, Connection.client_hop);
    if side == Side::Client {
        if !segment.is_from(hop)
            || !segment.is_for(hop)
            || hop.lend().interface != packet.interface()
        {
            return None;
        }
        hop = field!(maps::backend(entry.backend())?, Backend.hop);
    }
    if hop.lend().interface != packet.interface()
        || hop.lend().neighbour == Mac::UNKNOWN
        || !segment.is_for(hop)
        || packet.is_tagged()
    {
        return None;
    }

    let (seen, change) =
        (Marks::after(&segment.control(), now), segment.answer(entry.tuple(side.peer())));
    // That shows whether the slot was reused meanwhile.
    if !entry.word().get().same_connection(entry.state) {
        return Some(Attempt::Failed);
    }
    if !entry.marks(side).holds(&seen) {
        entry.marks(side).set(seen);
    }
    let sent = change.settle(packet).and_then(|()| packet.send(hop.lend()));
    Some(if sent.is_ok() { Attempt::Sent } else { Attempt::Failed })
}
