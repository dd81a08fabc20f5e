//! Decides about a SYN, and opens its connection.

use lb_common::{
    counters::DropReason,
    layout::{Backend, Connection, Pool, ScopedAddress},
    tcp::{Marks, Phase, Side, State},
};

use crate::{
    kernel, maps,
    packet::{Packet, Segment},
    select,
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
    let backend = if let Some(frontend) = maps::frontend(&segment.tuple.receiver()) {
        choose(frontend.get(), segment, avoided)?
    } else {
        shadowed(segment)
            .filter(|other| !(other.state.is_over() && other.release()))
            .map(|other| other.backend())
    };
    let Some(backend) = backend else { return Ok(None) };
    open(packet, segment, backend).map(Some)
}

/// The connection for which a local backend would mistake this SYN, which goes to it directly.
///
/// A client may use one source port for a frontend and for the backend's own address at once. The
/// second connection then needs an entry too, which gives it another port.
#[inline(always)]
fn shadowed(segment: &Segment) -> Option<Entry> {
    if !segment.control.flags.opens() {
        return None;
    }
    let (entry, side) = table::find(&segment.tuple.reversed())?;
    (side == Side::Backend && entry.state.has(State::LOCAL)).then_some(entry)
}

/// Checks `allow` for a SYN that met an entry, since the backend may take it for a new connection.
#[inline(always)]
pub fn readmit(segment: &Segment) -> Result<(), DropReason> {
    let Some(frontend) = maps::frontend(&segment.tuple.receiver()).map(Shared::get) else {
        return Ok(());
    };
    check_allowed(frontend, maps::pool(frontend).ok_or(DropReason::Internal)?, segment)
}

#[inline(always)]
fn check_allowed(frontend: u32, pool: Shared<Pool>, segment: &Segment) -> Result<(), DropReason> {
    let client = ScopedAddress { scope: frontend, address: segment.tuple.source };
    let allowed = field!(pool, Pool.restricted).get() == 0 || maps::is_allowed(client);
    if allowed { Ok(()) } else { Err(DropReason::NotAllowed) }
}

/// The backend for a segment to `frontend`.
#[inline(always)]
fn choose(frontend: u32, segment: &Segment, avoided: u32) -> Result<Option<u32>, DropReason> {
    let pool = maps::pool(frontend).ok_or(DropReason::Internal)?;
    let opens = segment.control.flags.opens();
    if !opens && field!(pool, Pool.local).get() != 0 {
        // The host may have accepted this connection before we came. If not, it sends the RST.
        return Ok(None);
    }
    check_allowed(frontend, pool, segment)?;
    if !opens {
        return Err(DropReason::NoConnection);
    }
    Ok(Some(select::backend(frontend, &segment.tuple, avoided).ok_or(DropReason::NoBackend)?))
}

/// Enters a connection from the SYN's sender to the backend with this index.
#[inline(always)]
fn open(packet: &mut impl Packet, segment: &Segment, index: u32) -> Result<Entry, DropReason> {
    table::sweep(SWEPT_PER_SYN);
    if table::is_full() {
        return Err(DropReason::TableFull);
    }
    let backend = maps::backend(index).ok_or(DropReason::Internal)?;
    let mut entry = table::take_slot().ok_or(DropReason::Contended)?;
    if !entry.link(Side::Client, &segment.tuple) {
        entry.free();
        return Err(DropReason::Contended);
    }
    if !packet.claim_port(entry.slot, index) {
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
    let local = if field!(backend, Backend.local).get() == 0 { 0 } else { State::LOCAL };
    let opening = entry.state.with_phase(Phase::SynSent).with(local);
    // Cannot fail: nobody else changes a busy slot.
    entry.transition(opening);
    entry.state = opening;
    Ok(entry)
}
