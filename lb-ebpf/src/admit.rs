//! Decides about a SYN, and opens its connection.

use lb_common::{
    counters::DropReason,
    layout::{Backend, Connection, Pool, Roles, ScopedAddress},
    tcp::{Marks, Phase, Side, State},
};

use crate::{
    forward, kernel, local,
    maps::{self, setting},
    packet::{Packet, Segment},
    select::{self, NO_BACKEND},
    shared::{Shared, field},
    table::{self, Entry},
};

/// Slots that each SYN sweeps: more than it fills, so that the table empties with no agent.
const SWEPT_PER_SYN: u32 = 2;

/// Whether a segment that belongs to no connection is our business.
#[inline(always)]
pub fn concerns_us(segment: &Segment) -> bool {
    maps::frontend(&segment.tuple.receiver()).is_some() || shadowed(segment).is_some()
}

/// Opens a connection for a segment that has none. `None` leaves the segment to the host.
#[inline(always)]
pub fn admit(
    packet: &mut impl Packet,
    segment: &Segment,
    avoided: u32,
) -> Result<Option<Entry>, DropReason> {
    let mut kind = if local::is_inner(packet) { State::INNER } else { 0 };
    let mut backend = NO_BACKEND;
    if let Some(frontend) = maps::frontend(&segment.tuple.receiver()).map(Shared::get) {
        let roles = maps::roles(&segment.tuple.destination, segment.tuple.destination_port);
        if kind == 0 && roles.has(Roles::STANDBY) {
            return Err(DropReason::Standby);
        }
        if is_to_balance(packet, frontend, segment, kind != 0)? {
            backend =
                select::backend(frontend, &segment.tuple, avoided).ok_or(DropReason::NoBackend)?;
            if kind == 0 && roles.has(Roles::SHARING) {
                kind = State::SHARED;
            }
        }
    }
    if backend == NO_BACKEND {
        let other = shadowed(segment).filter(|other| !(other.state.is_over() && other.release()));
        let Some(other) = other else { return Ok(None) };
        backend = other.backend();
    }
    let is_local = field!(maps::backend(backend).ok_or(DropReason::Internal)?, Backend.local).get();
    if is_local != 0 && kind != State::SHARED {
        kind |= State::LOCAL;
    }
    open(packet, segment, backend, kind).map(Some)
}

/// The connection for which a local backend would mistake this SYN, which goes to it directly.
///
/// A client may use one source port for a frontend and for the backend's own address at once. The
/// second connection then needs an entry too, which gives it another port.
#[inline(always)]
pub fn shadowed(segment: &Segment) -> Option<Entry> {
    if !segment.control.flags.opens() {
        return None;
    }
    let (entry, side) = table::find(&segment.tuple.reversed())?;
    (side == Side::Backend && entry.state.has(State::LOCAL)).then_some(entry)
}

/// Checks `allow` for a SYN that met an entry, since the backend may take it for a new connection.
#[inline(always)]
pub fn readmit(packet: &impl Packet, segment: &Segment) -> Result<(), DropReason> {
    let Some(frontend) = maps::frontend(&segment.tuple.receiver()).map(Shared::get) else {
        return Ok(());
    };
    check_allowed(packet, frontend, segment)
}

/// The host itself is always allowed.
#[inline(always)]
fn check_allowed(packet: &impl Packet, frontend: u32, segment: &Segment) -> Result<(), DropReason> {
    let pool = maps::pool(frontend).ok_or(DropReason::Internal)?;
    let client = ScopedAddress { scope: frontend, address: segment.tuple.source };
    let allowed = field!(pool, Pool.restricted).get() == 0
        || packet.is_on_loopback()
        || maps::is_allowed(client);
    if allowed { Ok(()) } else { Err(DropReason::NotAllowed) }
}

/// Whether a segment to `frontend` should get a backend.
#[inline(always)]
fn is_to_balance(
    packet: &mut impl Packet,
    frontend: u32,
    segment: &Segment,
    inner: bool,
) -> Result<bool, DropReason> {
    let pool = maps::pool(frontend).ok_or(DropReason::Internal)?;
    let opens = segment.control.flags.opens();
    if inner && setting!(local_clients) == 0 {
        return Ok(false);
    }
    if !opens && (inner || field!(pool, Pool.local).get() != 0) {
        // The connection may be older than we are. If not, whoever has the address sends the RST.
        return Ok(false);
    }
    let is_direct = opens && packet.means_the_backend(frontend, &segment.tuple, inner);
    if !(is_direct && inner) {
        check_allowed(packet, frontend, segment)?;
    }
    if opens { Ok(!is_direct) } else { Err(DropReason::NoConnection) }
}

/// Enters a connection from the SYN's sender to the backend with this index. `kind` are [`State`] flags.
#[inline(always)]
pub fn open(
    packet: &mut impl Packet,
    segment: &Segment,
    index: u32,
    kind: u32,
) -> Result<Entry, DropReason> {
    table::sweep(SWEPT_PER_SYN);
    if table::is_full() {
        return Err(DropReason::TableFull);
    }
    let mut entry = table::take_slot().ok_or(DropReason::Contended)?;
    if !entry.link(Side::Client, &segment.tuple) {
        entry.free();
        return Err(DropReason::Contended);
    }
    if !packet.claim_port(entry.slot, index, kind) {
        entry.unlink(Side::Client);
        entry.free();
        return Err(DropReason::NoPort);
    }

    let now = kernel::now();
    field!(entry.connection, Connection.backend).set(kernel::low_half(index));
    field!(entry.connection, Connection.opened).set(now);
    let first_byte = segment.control.sequence.wrapping_add(1);
    entry.marks(Side::Client).set(Marks { end: first_byte, acknowledged: 0, seen: now });
    entry.marks(Side::Backend).set(Marks { end: 0, acknowledged: 0, seen: now });
    packet.keep_syn(entry.slot, segment);
    forward::remember_way_back(packet, &entry);
    let opening = entry.state.with_phase(Phase::SynSent).with(kind);
    // Cannot fail: nobody else changes a busy slot.
    entry.transition(opening);
    entry.state = opening;
    Ok(entry)
}
