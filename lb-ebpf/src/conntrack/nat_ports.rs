//! Allocates a new connection's SNAT address and port, by inserting its reply tuple into the index.

use lb_common::{
    hash,
    layout::{Backend, GlobalSettings, MAX_NAT_ADDRESSES, PORT_CURSORS},
    net::{Endpoint, Port, Tuple},
    ports,
    tcp::{Mode, Side},
    time::Ticks,
};

use super::{Entry, table};
use crate::{
    packet::Packet,
    sys::{self, MapPtr, field, maps, setting, sockets::Socket},
};

/// After this long, an unfinished handshake loses its SNAT port to a new one that tries that port.
const HANDSHAKE_GRACE: Ticks = Ticks::milliseconds(100);

/// Which of the host's own sockets could clash with a reply tuple.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub(crate) enum SocketClash {
    /// NAT changes nothing, so a socket with the tuple is the connection's own.
    None,
    /// A socket that a local backend accepted.
    Server,
    /// The same unless it is in `TIME_WAIT`, which the client gets past as it would with no balancer.
    OpenServer,
    /// A socket that connects to the backend.
    Client,
}

/// Finds and indexes the reply tuple of a busy `slot` that has its original tuple.
///
/// `claim` must run [`claim`] on the slot, as a global function. Each candidate is written to the
/// slot, since the stack has no room for it.
#[inline(always)]
pub(crate) fn allocate(
    slot: u32,
    backend: u32,
    mode: Mode,
    mut claim: impl FnMut(SocketClash) -> bool,
) -> Option<()> {
    let entry = Entry::at(slot)?;
    let reply = entry.tuple(Side::Backend);
    let original = entry.tuple(Side::Client);
    let original = original.as_ref();
    let snat_address = field!(reply, Tuple.destination);
    reply.set(original.reversed());
    if let Some(backend) = maps::backend(backend) {
        let Endpoint { address, port, .. } = field!(backend, Backend.endpoint).get();
        field!(reply, Tuple.source).set(address);
        field!(reply, Tuple.source_port).set(port);
        if mode == Mode::SnatToVip {
            snat_address.set(original.destination);
        } else if !mode.keeps_source() {
            snat_address.set(field!(backend, Backend.nat_address).get());
        }
    }
    let reply = reply.as_ref();
    let clash = if mode.has_local_backend() { SocketClash::Server } else { SocketClash::Client };

    // The backend sees the client's own port, unless that would be ambiguous.
    if mode.keeps_source() {
        let lacks_dnat =
            reply.source == original.destination && reply.source_port == original.destination_port;
        let clash = match mode {
            _ if lacks_dnat => SocketClash::None,
            Mode::DirectLocal => SocketClash::OpenServer,
            _ => clash,
        };
        if snat_evict_stale(slot) && claim(clash) {
            return Some(());
        }
    }

    let is_claimed = |attempt| {
        snat_next_candidate(slot, mode, attempt) && snat_evict_stale(slot) && claim(clash)
    };
    (0..ports::ATTEMPTS).any(is_claimed).then_some(())
}

/// Writes the next SNAT address and port to try into the slot's reply tuple, and returns whether it could.
#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn snat_next_candidate(slot: u32, mode: Mode, attempt: u32) -> bool {
    Entry::at(slot)
        .and_then(|entry| advance_cursor(entry.tuple(Side::Backend), mode, attempt))
        .is_some()
}

#[inline(always)]
fn advance_cursor(reply: MapPtr<Tuple>, mode: Mode, attempt: u32) -> Option<()> {
    let (tuple, to_vip) = (reply.as_ref(), mode == Mode::SnatToVip);
    let hash = (hash::endpoint(&tuple.source, tuple.source_port) >> 32) as u32;
    let cursor = maps::port_cursor((hash % PORT_CURSORS) ^ u32::from(to_vip))?;
    // A new table starts anywhere, since backends may still remember the ports of the last one.
    if cursor.get() == 0 {
        cursor.set(sys::random() >> 16);
    }
    let range = if to_vip { setting!(vip_ports) } else { setting!(node_ports) };
    let family = usize::from(tuple.source.is_ipv4());
    let configured = field!(maps::settings()?, GlobalSettings.nat_addresses).at(family).get();
    let configured = if to_vip || mode.keeps_source() { 0 } else { configured };
    let (addresses, first_address) = (configured.max(1), sys::narrow(family * MAX_NAT_ADDRESSES));
    let count = (u32::from(range.count) * addresses).max(1);
    // The position is kept in the map between attempts, so that CPUs move one cursor on together.
    let position = (cursor.get() + ports::stride(attempt, count) - 1) % count;
    cursor.set(position + 1);
    field!(reply, Tuple.destination_port)
        .set(Port::new(range.first.wrapping_add(sys::low_half(position / addresses))));
    if configured != 0 {
        let address = maps::nat_address(first_address + position % addresses)?;
        field!(reply, Tuple.destination).set(address.get());
    }
    Some(())
}

/// Indexes the reply tuple of a busy slot, unless a socket or another entry has that tuple.
#[inline(always)]
pub(crate) fn claim(packet: &impl Packet, slot: u32, clash: SocketClash) -> Option<()> {
    let entry = Entry::at(slot)?;
    let reply = entry.tuple(Side::Backend);
    let reply = reply.as_ref();
    let is_free = clash == SocketClash::None || {
        let tuple = if clash == SocketClash::Client { *reply } else { reply.reversed() };
        match packet.find_socket(&tuple) {
            Socket::None | Socket::Listener => true,
            Socket::TimeWait => clash == SocketClash::OpenServer,
            Socket::Connected => false,
        }
    };
    (is_free && entry.index_tuple(Side::Backend)).then_some(())
}

/// Evicts an ended or abandoned entry that has the slot's reply tuple. Returns whether the tuple is free.
#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn snat_evict_stale(slot: u32) -> bool {
    let Some(entry) = Entry::at(slot) else { return false };
    let Some((other, _)) = table::find(entry.tuple(Side::Backend).as_ref()) else { return true };
    let is_abandoned = other.state().is_opening() && other.idle(sys::now()) > HANDSHAKE_GRACE;
    (other.state().is_over() || is_abandoned) && other.release()
}
