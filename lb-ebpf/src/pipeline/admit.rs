//! Decides about a SYN, or a segment that has no open connection, and creates the entry for a SYN.

use lb_common::{
    counters::DropReason,
    layout::{BackendFlags, IndexValue, Pool, RoleFlags, ScopedAddress, SynCounts},
    net::Port,
    tcp::{Mode, Phase, SeqState, Side, State, StateFlags},
    time::Ticks,
};

use super::{Steps, direct, handed_over, local};
use crate::{
    conntrack::{
        Entry, clients, flood,
        table::{self, Lookup},
    },
    packet::{Packet, Segment},
    select::{self, NO_BACKEND},
    sys::{self, MapPtr, Outcome, Verdict, field, maps},
};

/// The slots that each SYN sweeps: more than it fills, so that the table empties with no agent.
const SWEPT_PER_SYN: u32 = 2;
/// A second SYN within this time is a duplicate that the network made, not a retransmission.
const DUPLICATE_SYN: Ticks = Ticks::milliseconds(150);

/// Whether a segment that has no conntrack entry is for [`run`] to decide about.
#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
pub(super) extern "C" fn is_to_admit(segment: &Segment) -> bool {
    sys::checked(segment).is_some_and(|segment| {
        maps::frontend(&segment.tuple().receiver()).is_some()
            || local::clashing_entry(segment).is_some()
    })
}

/// Keeps the entry that was `found`, replaces it, or creates one. The outcome counts if none is left.
#[inline(always)]
pub(crate) fn run(packet: &mut impl Steps, segment: &Segment, found: &mut Lookup) -> Verdict {
    let mut avoided = NO_BACKEND;
    if let Some((entry, side)) = found.entry() {
        if side == Side::Client && is_unanswered(&entry, segment) {
            avoided = entry.backend();
            if entry.state().hands_over() {
                direct::direct_fall_back(entry.slot());
            }
            if entry.state().phase() == Phase::SynSent
                && let Some(counts) = maps::syn_counts(avoided)
            {
                field!(counts, SynCounts.unanswered).increment();
            }
        }
        if !evict_stale(&entry, segment, avoided != NO_BACKEND) {
            if segment.flags().is_initial_syn() {
                readmit(packet, segment)?;
            }
            return Ok(Outcome::Foreign);
        }
    }
    *found = Lookup::NONE;
    let mut has_asked = false;
    if let Some(entry) = admit(packet, segment, avoided, &mut has_asked)? {
        *found = Lookup::new(IndexValue::new(entry.slot(), Side::Client), entry.state());
    }
    Ok(if has_asked { Outcome::Asked } else { Outcome::Foreign })
}

/// Whether the segment is another SYN from a client that has had no answer to its last.
#[inline(always)]
fn is_unanswered(entry: &Entry, segment: &Segment) -> bool {
    if !segment.flags().is_initial_syn() {
        return false;
    }
    let is_repeated = entry.client_isn_plus_one() == segment.fields().seq.wrapping_add(1);
    if entry.state().phase() != Phase::SynSent {
        return is_repeated && direct::misses_syn_acks(entry);
    }
    !is_repeated
        || (!entry.state().contains(StateFlags::CHALLENGE_ACK_SEEN)
            && entry.idle(sys::now()) > DUPLICATE_SYN)
}

/// Evicts an entry that the segment should not follow. Returns whether the segment now has no entry.
#[inline(always)]
fn evict_stale(entry: &Entry, segment: &Segment, is_unanswered: bool) -> bool {
    let is_stale = entry.state().is_over()
        && (segment.flags().is_initial_syn() || entry.has_timed_out(sys::now()));
    let is_released = (is_stale || is_unanswered) && entry.release();
    // The backend's SYN-ACK may change the state of an unanswered entry on another CPU first. The
    // release then fails, and the SYN follows the entry as a retransmission.
    is_released || is_stale
}

/// Creates a conntrack entry for a segment that has none. `None` leaves the segment to the host,
/// with `has_asked` set if that is only to hear the node's policy.
///
/// The backend with the index `avoided` is selected only for want of another.
#[inline(always)]
fn admit<P: Steps>(
    packet: &mut P,
    segment: &Segment,
    avoided: u32,
    has_asked: &mut bool,
) -> Result<Option<Entry>, DropReason> {
    let (tuple, local_client) = (segment.tuple(), local::is_local_client(packet));
    let (mut backend, mut snat_to_vip, mut may_be_direct) = (NO_BACKEND, false, false);
    let is_handed_over = !P::CAN_DEFER && segment.is_handed_over();
    if is_handed_over {
        backend = handed_over::backend(segment)?;
        let frontend = maps::frontend(&tuple.receiver()).ok_or(DropReason::NoBackend)?;
        // Anyone may send to a direct port, so it is guarded as the frontend is.
        check_allowed(packet, frontend.get(), segment)?;
        if flood::flood_challenges(tuple, segment.fields().seq) {
            return Err(DropReason::Challenged);
        }
    } else if let Some(frontend) = maps::frontend(&tuple.receiver()).map(MapPtr::get) {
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
            backend = select::backend(frontend, tuple, local_client, avoided)
                .ok_or(DropReason::NoBackend)?;
            snat_to_vip = roles.contains(RoleFlags::SNAT_TO_VIP);
            // A SYN that has failed, or that only the backend which refused it can take, gets NAT.
            may_be_direct = !local_client
                && direct::is_direct(backend)
                && avoided == NO_BACKEND
                && (is_new || !select::has_refused(backend));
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
    let direct_port = if may_be_direct && chosen.local == 0 {
        direct::direct_port_for(tuple, backend)
    } else {
        0
    };
    let mode = if is_handed_over {
        Mode::DirectLocal
    } else if direct_port != 0 {
        Mode::Direct
    } else if !local_client && chosen.flags().contains(BackendFlags::SNAT_TO_NODE) {
        Mode::SnatToNode
    } else if may_be_direct && chosen.local != 0 {
        Mode::DirectLocal
    } else {
        Mode::balanced(local_client, chosen.local != 0, snat_to_vip)
    };
    if clients::is_at_limit(backend, tuple) {
        return Err(DropReason::ClientLimit);
    }
    let mut flags = mode.flags();
    flags.set(StateFlags::REOPENING, !is_handed_over && direct::is_direct(avoided));
    create_entry(packet, segment, backend, flags, Port(sys::low_half(direct_port))).map(Some)
}

/// Checks `allow` for a SYN that has an entry, since the backend may take it for a new connection.
#[inline(always)]
fn readmit(packet: &impl Packet, segment: &Segment) -> Result<(), DropReason> {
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
    if local_client && !local::serves_local_clients(segment) {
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

/// Creates the conntrack entry for a SYN that goes to the backend with this index. `flags` have its
/// mode, and only [`Mode::Direct`] has a `direct_port`.
#[inline(always)]
pub(super) fn create_entry(
    packet: &mut impl Steps,
    segment: &Segment,
    backend: u32,
    flags: StateFlags,
    direct_port: Port,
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
    let has_reply_tuple = if direct_port == Port::ANY {
        packet.allocate_snat(entry.slot(), backend, State::from(flags).mode())
    } else {
        direct::set_route(&entry, backend, direct_port).is_some()
    };
    if !has_reply_tuple {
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
    let is_routed = !flags.intersects(StateFlags::LOCAL_CLIENT | StateFlags::PORT_RESERVATION)
        && !segment.is_handed_over();
    packet.choose_client_hop(entry.slot(), is_routed);
    // This cannot fail, since no other CPU changes a busy slot.
    entry.publish(Phase::SynSent, flags);
    Ok(entry)
}
