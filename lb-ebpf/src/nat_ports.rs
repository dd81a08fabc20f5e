//! Finds the port by which a backend will know a new connection.

use lb_common::{
    layout::{Backend, Settings},
    net::{Endpoint, Port, Tuple},
    ports,
    tcp::Side,
    time::Ticks,
};

use crate::{
    kernel, maps,
    packet::Packet,
    shared::field,
    table::{self, Entry},
};

/// After this long, an unfinished handshake gives its port to a new one that comes round to it.
const HANDSHAKE_GRACE: Ticks = Ticks::milliseconds(100);

/// Claims the tuple on which `backend` will reply, for a busy `slot` that has its client's tuple.
#[inline(always)]
pub fn claim(packet: &impl Packet, slot: u32, backend: u32) -> bool {
    let (Some(entry), Some(backend)) = (&Entry::at(slot), maps::backend(backend)) else {
        return false;
    };
    let local = field!(backend, Backend.local).get() != 0;
    let mut reply = entry.tuple(Side::Client).get().reversed();
    let Endpoint { address, port, .. } = field!(backend, Backend.endpoint).get();
    let is_unchanged = reply.source == address && reply.source_port == port;
    (reply.source, reply.source_port) = (address, port);

    if local {
        // A local backend sees the client's own port, unless that would be ambiguous. Where
        // nothing is translated, a socket with this tuple is only the client's own last one.
        if is_vacant(&reply)
            && (is_unchanged || !host_uses(packet, &reply, local))
            && entry.link(Side::Backend, &reply)
        {
            return true;
        }
    } else {
        reply.destination = field!(backend, Backend.nat_address).get();
    }

    let cursor = maps::port_cursor(field!(backend, Backend.port_cursor).get());
    let (Some(cursor), Some(settings)) = (cursor, maps::settings()) else { return false };
    // A new table starts anywhere, since backends may still remember the ports of the last one.
    if cursor.get() == 0 {
        cursor.set(kernel::random() >> 16);
    }
    for attempt in 0..ports::ATTEMPTS {
        // Kept in the map between attempts, so that CPUs move one cursor on together.
        let count = field!(settings, Settings.port_count).get().max(1);
        let offset = (cursor.get() + ports::stride(attempt, count) - 1) % count;
        cursor.set(offset + 1);
        let [_, _, high, low] =
            (field!(settings, Settings.first_port).get() + offset).to_be_bytes();
        reply.destination_port = Port(u16::from_ne_bytes([high, low]));
        if is_vacant(&reply)
            && !host_uses(packet, &reply, local)
            && entry.link(Side::Backend, &reply)
        {
            return true;
        }
    }
    false
}

/// Whether a connection of the host's own has `reply`: from a local backend, or to a remote one.
#[inline(always)]
fn host_uses(packet: &impl Packet, reply: &Tuple, local: bool) -> bool {
    packet.host_receives(&if local { reply.reversed() } else { *reply })
}

/// Whether no connection has `reply`, after ending one that no longer needs it.
#[inline(always)]
fn is_vacant(reply: &Tuple) -> bool {
    let Some((holder, _)) = table::find(reply) else { return true };
    let abandoned = holder.state.is_opening() && holder.idle(kernel::now()) > HANDSHAKE_GRACE;
    (holder.state.is_over() || abandoned) && holder.release()
}
