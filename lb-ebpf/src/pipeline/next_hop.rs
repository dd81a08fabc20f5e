//! The next hop towards each end of a connection.

use lb_common::{
    counters::DropReason,
    layout::Backend,
    net::{Hop, Mac},
    tcp::{Side, StateFlags},
};

use crate::{
    conntrack::Entry,
    packet::{self, Packet},
    sys::{field, maps, setting},
};

/// Stores the hop that a client's frame came from. Replies go back there, with no route look-up.
#[inline(always)]
pub(super) fn learn_client_hop(packet: &impl Packet, entry: &Entry) {
    let (stored, epoch) = (entry.client_hop(), entry.hop_epoch());
    if let Ok(hop) = packet::return_hop(packet)
        && !stored.equals(&hop)
    {
        stored.set(hop);
    }
    epoch.update(epoch.get(), setting!(hop_epoch));
}

/// The next hop of frames that go to `side`.
#[inline(always)]
pub(super) fn to(entry: &Entry, side: Side) -> Result<Hop, DropReason> {
    let hop = match side {
        Side::Client => to_client(entry),
        Side::Backend => {
            field!(maps::backend(entry.backend()).ok_or(DropReason::Internal)?, Backend.hop).get()
        }
    };
    if hop.interface == 0 { Err(DropReason::NoRoute) } else { Ok(hop) }
}

/// The next hop of replies. If the network changed since the client's last segment, the kernel's
/// tables choose the neighbour.
#[inline(always)]
pub(super) fn to_client(entry: &Entry) -> Hop {
    let mut hop = entry.client_hop().get();
    if entry.hop_epoch().get() != setting!(hop_epoch)
        && !entry.state().contains(StateFlags::LOCAL_CLIENT)
    {
        hop.neighbour = Mac::UNKNOWN;
    }
    hop
}
