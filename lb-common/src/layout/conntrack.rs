//! The conntrack table, its index, and the ring of handshakes.

use core::net::SocketAddr;

use bytemuck::{Pod, Zeroable};

use super::DIRECT_PORTS;
use crate::{
    net::{Hop, Port, Tuple},
    tcp::{SeqState, Side, State},
    time::Instant,
};

/// One connection in the conntrack table. The arrays are indexed by [`Side`].
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct ConntrackEntry {
    /// The state word. It changes only by compare-and-swap, or on the CPU that made the slot busy.
    pub state: State,
    /// The index of the connection's backend and load. Out of range for a mere port reservation.
    pub backend: u16,
    /// The position of the connection's [`SavedSyn`] in the ring of handshakes, or else what
    /// [`handed_over_to`](Self::handed_over_to) returns.
    pub handshake: u16,
    /// The original and the reply tuple: what each side's segments carry before NAT. Both are keys
    /// of the `INDEX` map.
    ///
    /// With [`Mode::Direct`](crate::tcp::Mode::Direct) no reply comes, so the second is no key. It has the direct port of the
    /// backend's node in place of a SNAT port, or [`Port::ANY`] until that is needed.
    pub tuples: [Tuple; 2],
    /// The sequence numbers that each side sent last.
    pub seq: [SeqState; 2],
    /// The next hop of replies.
    pub client_hop: Hop,
    /// The settings' `hop_epoch` when `client_hop` was chosen, and the flag [`ASYMMETRIC`](Self::ASYMMETRIC).
    pub hop_epoch: u32,
    /// When the connection's first SYN came.
    pub opened: Instant,
    /// Stands for a field that a later layout adds.
    #[cfg(feature = "next-layout")]
    pub added: [u32; 2],
}

impl ConntrackEntry {
    /// Set in `hop_epoch` if the client's segments come from another hop than replies go to.
    pub const ASYMMETRIC: u32 = 1 << 31;

    /// Whether an entry's `hop_epoch` says that its `client_hop` still holds in the `current` epoch.
    #[inline]
    pub const fn is_hop_current(hop_epoch: u32, current: u32) -> bool {
        (hop_epoch ^ current) & !Self::ASYMMETRIC == 0
    }

    /// The interface that the client's segments come in on, if replies are known to leave by it too.
    pub const fn two_way_interface(&self) -> Option<u32> {
        if self.hop_epoch & Self::ASYMMETRIC == 0 { Some(self.client_hop.interface) } else { None }
    }

    /// The direct port of this node at which the client's last segment came, if it was handed over.
    pub const fn handed_over_to(&self) -> Option<Port> {
        let port = Port::new(self.handshake);
        if DIRECT_PORTS.contains(port) { Some(port) } else { None }
    }

    /// The tuple that a segment of `side` has on this node's wire before NAT, or would have.
    pub fn wire_tuple(&self, side: Side) -> Tuple {
        let [original, reply] = self.tuples;
        match side {
            Side::Client => original,
            Side::Backend if self.state.hands_over() => reply.handed_over(&original),
            Side::Backend => reply,
        }
    }

    /// The source that the client sends from.
    pub fn client(&self) -> SocketAddr {
        self.tuples[Side::Client as usize].sender().into()
    }

    /// The destination that the client sends to.
    pub fn frontend(&self) -> SocketAddr {
        self.tuples[Side::Client as usize].receiver().into()
    }

    /// The source after SNAT, as the backend sees it.
    pub fn snat_source(&self) -> SocketAddr {
        self.wire_tuple(Side::Backend).receiver().into()
    }

    /// The destination after DNAT.
    pub fn backend_address(&self) -> SocketAddr {
        self.tuples[Side::Backend as usize].sender().into()
    }
}

impl Tuple {
    /// Turns the second tuple of a handed-over entry into one from the direct port to the client.
    #[inline]
    pub const fn handed_over(self, original: &Self) -> Self {
        Self { source_port: self.destination_port, destination_port: original.source_port, ..self }
    }
}

/// What the `INDEX` map has for a tuple: twice its entry's slot, plus the [`Side`] that sends it.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct IndexValue(pub u32);

impl IndexValue {
    /// The value for the tuple that `side` sends on the connection in `slot`.
    pub const fn new(slot: u32, side: Side) -> Self {
        Self(slot << 1 | side as u32)
    }

    /// The slot of the tuple's entry.
    pub const fn slot(self) -> u32 {
        self.0 >> 1
    }

    /// The side that sends the tuple.
    pub const fn side(self) -> Side {
        if self.0 & 1 == 0 { Side::Client } else { Side::Backend }
    }
}

/// An element of the ring of handshakes: enough of a client's SYN to send it again.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct SavedSyn {
    /// The slot of the SYN's conntrack entry.
    pub slot: u32,
    /// The entry's state when it was created, which shows whether the slot was reused since.
    pub state: State,
    /// The fourth word of the SYN's TCP header: the data offset, the flags and the window.
    pub offset_flags_window: u32,
    /// The SYN's TCP options.
    pub options: [u32; 10],
    /// The SYN's TTL or hop limit.
    pub ttl: u16,
    /// How often backends have rejected the SYN before.
    pub retries: u16,
}

/// A handshake whose entry was deleted after the SYN-ACK, so that the backend may hold a socket for it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct HalfOpen {
    /// The tuple that the backend's segments carry.
    pub reply: Tuple,
    /// The client's ISN + 1, which a RST must carry.
    pub next_seq: u32,
    /// The index of the backend.
    pub backend: u32,
}

/// The counts and cursors that all of the conntrack table has in common.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Totals {
    /// The number of established connections.
    pub established: u32,
    /// The next position in the ring of handshakes.
    pub next_handshake: u32,
    /// The next slot that the sweep checks for a timeout.
    pub next_sweep: u32,
    /// When a refusal was last logged.
    pub last_logged: Instant,
    /// The number of events for which the ring buffer had no room.
    pub lost_events: u32,
}
