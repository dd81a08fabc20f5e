//! The fast path, which nearly every packet takes: data or an ACK on an established connection, which
//! leaves through the interface that it arrived on. A frame that it declines is untouched.
//!
//! It is one function and reads no hash map. Where the kernel guards returns against speculation,
//! the slow path's calls cost more than all of this.

use lb_common::{
    layout::{Backend, ConntrackEntry},
    net::Mac,
    tcp::{SeqState, Side},
};

use crate::{
    conntrack::{flow_cache, table},
    observe::trace,
    packet::{DataSegment, IPV4_HEADERS, IPV6_HEADERS, Packet},
    sys::{self, Attempt, field, maps, setting},
};

/// Tries the fast path on a frame that the prefilter found to be TCP in this family.
#[inline(always)]
pub(crate) fn run(packet: &mut impl Packet, is_ipv4: bool) -> Attempt {
    let attempt =
        if is_ipv4 { forward::<IPV4_HEADERS>(packet) } else { forward::<IPV6_HEADERS>(packet) };
    attempt.unwrap_or(Attempt::Declined)
}

#[inline(always)]
fn forward<const HEADERS: usize>(packet: &mut impl Packet) -> Option<Attempt> {
    let segment = DataSegment::<HEADERS>::of(packet)?;
    let (entry, side) = flow_cache::find(&segment.tuple())?;
    let (now, hop_epoch) = (sys::now(), entry.hop_epoch().get());
    if !entry.state().allows_fast_path()
        || !segment.has_tuple(entry.tuple(side))
        || table::is_frozen_at(now)
        || trace::is_on(now)
        || !ConntrackEntry::is_hop_current(hop_epoch, setting!(hop_epoch))
        || entry.is_standby()
    {
        return None;
    }
    let mut hop = entry.client_hop();
    if side == Side::Client {
        // A client that has moved is left to the slow path, which learns its new hop.
        if hop_epoch & ConntrackEntry::ASYMMETRIC == 0
            && (!segment.is_from(hop)
                || !segment.is_for(hop)
                || hop.as_ref().interface != packet.interface())
        {
            return None;
        }
        hop = field!(maps::backend(entry.backend())?, Backend.hop);
    }
    if hop.as_ref().interface != packet.interface()
        || hop.as_ref().neighbour == Mac::UNKNOWN
        || !segment.is_for(hop)
        || packet.has_vlan_tag()
    {
        return None;
    }

    let seq = SeqState::after(&segment.fields(), now);
    let delta = segment.apply_nat(entry.tuple(side.opposite()));
    // Another CPU may have reused the slot since the tuple was compared. The frame then has a
    // stranger's addresses, and must not leave.
    if !entry.is_current() {
        return Some(Attempt::Failed);
    }
    if !entry.seq(side).equals(&seq) {
        entry.seq(side).set(seq);
    }
    let sent = delta.apply(packet).and_then(|()| packet.send(hop.as_ref()));
    Some(if sent.is_ok() { Attempt::Sent } else { Attempt::Failed })
}
