//! Finds the port by which a backend will know a new connection.

use lb_common::{
    hash,
    layout::{Backend, MAX_NAT_ADDRESSES, PORT_CURSORS, Settings},
    net::{Endpoint, Port, Tuple},
    ports,
    tcp::{Side, State},
    time::Ticks,
};

use crate::{
    kernel,
    maps::{self, setting},
    packet::{Packet, Receiver},
    shared::{Shared, field},
    table::{self, Entry},
};

/// After this long, an unfinished handshake gives its port to a new one that comes round to it.
const HANDSHAKE_GRACE: Ticks = Ticks::milliseconds(100);

/// Which of the host's own sockets could have the tuple that is to be claimed.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub enum Rival {
    /// Only the connection's own.
    None,
    /// One that a local backend accepted.
    Server,
    /// One that connects to the backend.
    Client,
}

/// Claims the tuple on which `backend` will reply, for a busy `slot` that has its client's tuple.
///
/// Each candidate is written to the slot, since the stack has no room for it.
#[inline(always)]
pub fn claim(packet: &mut impl Packet, slot: u32, backend: u32, kind: State) -> Option<()> {
    let entry = Entry::at(slot)?;
    let reply = entry.tuple(Side::Backend);
    let client = entry.tuple(Side::Client);
    let client = client.lend();
    let own_address = field!(reply, Tuple.destination);
    reply.set(client.reversed());
    if let Some(backend) = maps::backend(backend) {
        let Endpoint { address, port, .. } = field!(backend, Backend.endpoint).get();
        field!(reply, Tuple.source).set(address);
        field!(reply, Tuple.source_port).set(port);
        if kind.has(State::SHARED) {
            own_address.set(client.destination);
        } else if !kind.has(State::LOCAL) {
            own_address.set(field!(backend, Backend.nat_address).get());
        }
    }
    let server = reply.lend();
    let rival = if kind.has(State::LOCAL) { Rival::Server } else { Rival::Client };

    // A local backend sees the client's own port, unless that would be ambiguous.
    if kind.has_any(State::LOCAL | State::OWN) {
        let is_unchanged =
            server.source == client.destination && server.source_port == client.destination_port;
        if vacate(slot) && packet.try_port(slot, if is_unchanged { Rival::None } else { rival }) {
            return Some(());
        }
    }

    let is_found =
        |attempt| propose(slot, kind.0, attempt) && vacate(slot) && packet.try_port(slot, rival);
    (0..ports::ATTEMPTS).any(is_found).then_some(())
}

/// Writes the next address and port to try into the slot, and says whether it could.
#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn propose(slot: u32, kind: u32, attempt: u32) -> bool {
    Entry::at(slot)
        .and_then(|entry| advance(entry.tuple(Side::Backend), State(kind), attempt))
        .is_some()
}

#[inline(always)]
fn advance(reply: Shared<Tuple>, kind: State, attempt: u32) -> Option<()> {
    let (server, shared) = (reply.lend(), kind.has(State::SHARED));
    let hash = (hash::endpoint(&server.source, server.source_port) >> 32) as u32;
    let cursor = maps::port_cursor((hash % PORT_CURSORS) ^ u32::from(shared))?;
    // A new table starts anywhere, since backends may still remember the ports of the last one.
    if cursor.get() == 0 {
        cursor.set(kernel::random() >> 16);
    }
    let range = if shared { setting!(shared_ports) } else { setting!(node_ports) };
    let family = usize::from(server.source.is_ipv4());
    let pooled = field!(maps::settings()?, Settings.nat_addresses).at(family).get();
    let pooled = if kind.has_any(State::LOCAL | State::OWN | State::SHARED) { 0 } else { pooled };
    let (addresses, pool) = (pooled.max(1), kernel::narrow(family * MAX_NAT_ADDRESSES));
    let count = (u32::from(range.count) * addresses).max(1);
    // Kept in the map between attempts, so that CPUs move one cursor on together.
    let position = (cursor.get() + ports::stride(attempt, count) - 1) % count;
    cursor.set(position + 1);
    field!(reply, Tuple.destination_port)
        .set(Port::new(range.first.wrapping_add(kernel::low_half(position / addresses))));
    if pooled != 0 {
        field!(reply, Tuple.destination).set(maps::nat_address(pool + position % addresses)?.get());
    }
    Some(())
}

/// Claims the tuple that a busy slot has for its backend, unless a socket or a connection has it.
#[inline(always)]
pub fn try_port(packet: &impl Packet, slot: u32, rival: Rival) -> Option<()> {
    let entry = Entry::at(slot)?;
    let reply = entry.tuple(Side::Backend);
    let reply = reply.lend();
    let is_free = rival == Rival::None
        || packet.receiver(&if rival == Rival::Server { reply.reversed() } else { *reply })
            != Receiver::Connection;
    (is_free && entry.index(Side::Backend)).then_some(())
}

/// Whether no connection has that tuple, after ending one that no longer needs it.
#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn vacate(slot: u32) -> bool {
    let Some(entry) = Entry::at(slot) else { return false };
    let Some((holder, _)) = table::find(entry.tuple(Side::Backend).lend()) else { return true };
    let abandoned = holder.state.is_opening() && holder.idle(kernel::now()) > HANDSHAKE_GRACE;
    (holder.state.is_over() || abandoned) && holder.release()
}
