//! Retries a SYN that a backend rejected, with a RST or a challenge ACK, unseen by the client.
//!
//! The backend's reply is rebuilt into the client's SYN, which is then recirculated. So it is
//! balanced like any other, to a local backend or a remote one.

use lb_common::{
    counters::DropReason,
    layout::{SavedSyn, SynCounts},
    net::{Hop, Port},
    tcp::{Phase, Side, State, StateFlags, SynReply},
};

use super::Steps;
use crate::{
    conntrack::{Entry, handshakes},
    packet::{self, Segment, Tc},
    select,
    sys::{Attempt, MapPtr, Outcome, Verdict, field, maps, setting},
};

/// Upper bound on the retries of one SYN. The client then gets the last reply. It answers a
/// challenge ACK with a RST, which clears the backend's `TIME_WAIT`.
const MAX_RETRIES: u16 = 8;
/// With either of these, the backend sees the client's own address and port.
const KEEPS_SOURCE: StateFlags = StateFlags::LOCAL_BACKEND.union(StateFlags::DIRECT);

/// Retries if a backend's segment rejects the SYN. `None` if the segment should be forwarded.
#[inline(always)]
pub(super) fn if_rejected<P: Steps>(
    packet: &mut P,
    segment: &Segment,
    entry: &Entry,
) -> Option<Verdict> {
    if !may_retry(entry) || segment.has_ip_options() {
        return None;
    }
    let refused = match segment.fields().as_syn_reply(entry.client_isn_plus_one()) {
        SynReply::Refused => true,
        // From the same port, a retry would draw another challenge ACK.
        SynReply::ChallengeAck if !entry.state().intersects(KEEPS_SOURCE) => false,
        _ => return None,
    };
    if P::CAN_DEFER { Some(Ok(Outcome::Deferred)) } else { attempt(packet, entry, refused) }
}

/// Whether this node has balanced the connection, and no backend has accepted its SYN yet.
#[inline(always)]
pub(super) fn may_retry(entry: &Entry) -> bool {
    entry.state().phase() == Phase::SynSent
        && !entry.state().contains(StateFlags::PORT_RESERVATION)
        && entry.handed_over_to() == Port::ANY
}

/// Runs [`resend_syn`]. `None` if no retry is left, and the frame is untouched.
#[inline(always)]
pub(super) fn attempt(packet: &mut impl Steps, entry: &Entry, refused: bool) -> Option<Verdict> {
    match packet.resend_syn(entry.slot(), entry.state(), refused) {
        Attempt::Declined => None,
        Attempt::Sent => Some(Ok(Outcome::Retried)),
        Attempt::Failed => Some(Err(DropReason::Contended)),
    }
}

/// Replaces the frame with the connection's SYN, deletes the entry, and recirculates the frame.
///
/// If the backend `refused`, it is penalized. After a challenge ACK, only the SNAT port need change.
#[inline(always)]
pub(crate) fn resend_syn(packet: &mut Tc, slot: u32, state: State, refused: bool) -> Attempt {
    let Some(entry) = Entry::as_seen(slot, state) else { return Attempt::Declined };
    let Some(syn) = handshakes::saved_syn(&entry) else { return Attempt::Declined };
    let retries = field!(syn, SavedSyn.retries).get();
    // A SNAT port must not be tried twice, since its socket sends only two challenge ACKs a second.
    let to_vip = state.contains(StateFlags::SNAT_TO_VIP);
    let ports = if to_vip { setting!(vip_ports) } else { setting!(node_ports) };
    let limit = if refused { MAX_RETRIES } else { MAX_RETRIES.min(ports.count.saturating_sub(1)) };
    let Some(counts) = maps::syn_counts(entry.backend()) else { return Attempt::Declined };
    if refused {
        select::penalize(entry.backend());
        if !state.intersects(StateFlags::LOCAL_CLIENT | KEEPS_SOURCE) {
            field!(counts, SynCounts.refused).fetch_add(1);
        }
    }
    // With direct return it may be the backend's node that refuses, and the retry gets NAT.
    if (refused && !state.hands_over() && !has_other_backend(&entry)) || retries >= limit {
        return Attempt::Declined;
    }
    field!(counts, SynCounts.retried).increment();
    let isn = entry.client_isn_plus_one().wrapping_sub(1);
    let to_client = entry.client_hop().get();
    let from_client = Hop { neighbour: to_client.own, own: to_client.neighbour, ..to_client };
    let built = packet::replace_with_syn(packet, entry.tuple(Side::Client), isn, syn);
    // The release fails if another CPU changed the entry, so all that was read above is its own.
    if built.is_ok() && entry.release() && packet.recirculate(&from_client, retries + 1).is_ok() {
        Attempt::Sent
    } else {
        Attempt::Failed
    }
}

/// Whether the connection's frontend has a backend that is not penalized.
#[inline(always)]
fn has_other_backend(entry: &Entry) -> bool {
    let frontend = maps::frontend(&entry.tuple(Side::Client).as_ref().receiver());
    frontend.map(MapPtr::get).is_some_and(select::has_available)
}
