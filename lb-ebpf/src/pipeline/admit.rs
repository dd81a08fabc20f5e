//! Decides about a segment that has no conntrack entry, and creates the entry for a SYN.

use lb_common::{
    counters::DropReason,
    layout::{BackendFlags, Pool, RoleFlags, ScopedAddress},
    tcp::{Mode, Phase, SeqState, Side, StateFlags},
};

use super::{Steps, local};
use crate::{
    conntrack::{Entry, clients, flood, table},
    packet::{Packet, Segment},
    select::{self, NO_BACKEND},
    sys::{self, MapPtr, field, maps, setting},
};

/// The slots that each SYN sweeps: more than it fills, so that the table empties with no agent.
const SWEPT_PER_SYN: u32 = 2;

/// Whether a segment that has no conntrack entry is for [`admit`] to decide about.
#[inline(always)]
pub(super) fn is_ours(segment: &Segment) -> bool {
    maps::frontend(&segment.tuple().receiver()).is_some()
        || local::clashing_entry(segment).is_some()
}

/// Creates a conntrack entry for a segment that has none. `None` leaves the segment to the host,
/// with `has_asked` set if that is only to hear the node's policy.
///
/// The backend with the index `avoided` is selected only for want of another.
#[inline(always)]
pub(super) fn admit(
    packet: &mut impl Steps,
    segment: &Segment,
    avoided: u32,
    has_asked: &mut bool,
) -> Result<Option<Entry>, DropReason> {
    let (tuple, local_client) = (segment.tuple(), local::is_local_client(packet));
    let (mut backend, mut snat_to_vip) = (NO_BACKEND, false);
    if let Some(frontend) = maps::frontend(&tuple.receiver()).map(MapPtr::get) {
        let roles = maps::roles(&tuple.destination, tuple.destination_port);
        if !local_client && roles.contains(RoleFlags::STANDBY) {
            return Err(DropReason::Standby);
        }
        if should_balance(packet, frontend, segment, local_client)? {
            let is_new = avoided == NO_BACKEND && !packet.is_recirculated();
            if is_new && local_client {
                // The host's own SYN is recirculated, so this is a pod's.
                *has_asked = packet.ask_policy(segment);
                return if *has_asked { Ok(None) } else { Err(DropReason::Internal) };
            }
            if is_new && flood::flood_challenges(tuple, segment.fields().seq) {
                return Err(DropReason::Challenged);
            }
            backend = select::backend(frontend, tuple, avoided).ok_or(DropReason::NoBackend)?;
            snat_to_vip = roles.contains(RoleFlags::SNAT_TO_VIP);
        }
    }
    if backend == NO_BACKEND {
        let other = local::clashing_entry(segment)
            .filter(|other| !(other.state().is_over() && other.release()));
        let Some(other) = other else { return Ok(None) };
        backend = other.backend();
    }
    let chosen = maps::backend(backend).ok_or(DropReason::Internal)?;
    let chosen = chosen.as_ref();
    let mode = if !local_client && chosen.flags().contains(BackendFlags::SNAT_TO_NODE) {
        Mode::SnatToNode
    } else {
        Mode::balanced(local_client, chosen.local != 0, snat_to_vip)
    };
    if clients::is_at_limit(backend, tuple) {
        return Err(DropReason::ClientLimit);
    }
    create_entry(packet, segment, backend, mode).map(Some)
}

/// Checks `allow` for a SYN that has an entry, since the backend may take it for a new connection.
#[inline(always)]
pub(super) fn readmit(packet: &impl Packet, segment: &Segment) -> Result<(), DropReason> {
    let Some(frontend) = maps::frontend(&segment.tuple().receiver()).map(MapPtr::get) else {
        return Ok(());
    };
    check_allowed(packet, frontend, segment)
}

/// Checks the segment's source against the frontend's `allow` list. The host itself is always allowed.
#[inline(always)]
fn check_allowed(packet: &impl Packet, frontend: u32, segment: &Segment) -> Result<(), DropReason> {
    let pool = maps::pool(frontend).ok_or(DropReason::Internal)?;
    let client = ScopedAddress { scope: frontend, address: segment.tuple().source };
    let is_allowed = field!(pool, Pool.restricted).get() == 0
        || packet.is_on_loopback()
        || maps::is_allowed(client);
    if is_allowed { Ok(()) } else { Err(DropReason::NotAllowed) }
}

/// Whether a segment to `frontend` should get a backend.
#[inline(always)]
fn should_balance(
    packet: &mut impl Steps,
    frontend: u32,
    segment: &Segment,
    local_client: bool,
) -> Result<bool, DropReason> {
    let pool = maps::pool(frontend).ok_or(DropReason::Internal)?;
    let is_syn = segment.flags().is_initial_syn();
    if local_client && setting!(local_clients) == 0 {
        return Ok(false);
    }
    if !is_syn && (local_client || field!(pool, Pool.local).get() != 0) {
        // The connection may be older than apilb. If not, the stack that has the address sends the RST.
        return Ok(false);
    }
    let targets_backend = is_syn && packet.targets_backend(frontend, segment.tuple(), local_client);
    if !(targets_backend && local_client) {
        check_allowed(packet, frontend, segment)?;
    }
    if is_syn { Ok(!targets_backend) } else { Err(DropReason::NoConnection) }
}

/// Creates the conntrack entry for a SYN that goes to the backend with this index.
#[inline(always)]
pub(super) fn create_entry(
    packet: &mut impl Steps,
    segment: &Segment,
    backend: u32,
    mode: Mode,
) -> Result<Entry, DropReason> {
    table::sweep(SWEPT_PER_SYN);
    if table::is_full() {
        return Err(DropReason::TableFull);
    }
    let mut entry = table::allocate().ok_or(DropReason::Contended)?;
    if !entry.insert_tuple(Side::Client, segment.tuple()) {
        entry.free();
        return Err(DropReason::Contended);
    }
    if !packet.allocate_snat(entry.slot(), backend, mode) {
        entry.remove_tuple(Side::Client);
        entry.free();
        return Err(DropReason::NoPort);
    }

    let now = sys::now();
    entry.init(backend, now);
    let isn_plus_one = segment.fields().seq.wrapping_add(1);
    entry.seq(Side::Client).set(SeqState { next_seq: isn_plus_one, last_ack: 0, last_seen: now });
    entry.seq(Side::Backend).set(SeqState { next_seq: 0, last_ack: 0, last_seen: now });
    packet.save_syn(entry.slot(), segment);
    let is_remote =
        !mode.flags().intersects(StateFlags::LOCAL_CLIENT | StateFlags::PORT_RESERVATION);
    packet.choose_client_hop(entry.slot(), is_remote);
    // This cannot fail, since no other CPU changes a busy slot.
    entry.publish(Phase::SynSent, mode.flags());
    Ok(entry)
}
