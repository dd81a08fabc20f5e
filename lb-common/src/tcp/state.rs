//! The state word: the one part of a conntrack entry that both directions write.

use core::ops::{BitOr, Sub};

use bitflags::bitflags;
use bytemuck::{Pod, Zeroable};

use super::{Mode, Side};
use crate::time::Ticks;

/// The state machine of a slot in the conntrack table.
///
/// | From | To | On |
/// |---|---|---|
/// | `Free` | `Busy` | A CPU allocates the slot. |
/// | `Busy` | `SynSent` | The client's SYN is admitted. |
/// | `Busy` | `Established` | The agent inserts a peer's connection. |
/// | `Busy` | `Free` | The slot's tuples are out of the index. |
/// | `SynSent` | `SynReceived` | The backend's SYN-ACK. |
/// | `SynReceived` | `Established` | The client's ACK of the backend's ISN + 1. |
/// | `SynSent`, `SynReceived` | `Established` | With direct return, a confirmation by the backend's node. |
/// | `SynSent`, `SynReceived` | `Established` | With `guard`, the answer to a segment of an open connection. |
/// | `Established` | `Reset` | A valid RST. |
/// | `Reset` | `Established` | Any segment but a RST from the end that received the RST. |
/// | `Established` | `Closed` | The ACK of the second FIN. |
/// | `Established` | `Aborted` | The agent's command. |
/// | `SynSent`, `SynReceived` | `Busy` | A RST, a retry, a full table, or eviction by a newer handshake. |
/// | `Reset`, `Closed`, `Aborted` | `Busy` | A new connection needs the slot, a tuple or the SNAT port. |
/// | Any but `Free` and `Busy` | `Busy` | The [timeout](State::timeout), or the agent's command. |
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Phase {
    /// The slot has no connection.
    Free = 0,
    /// One CPU is filling or clearing the slot.
    Busy = 1,
    /// The client's SYN went to the backend.
    SynSent = 2,
    /// The backend's SYN-ACK went to the client.
    SynReceived = 3,
    /// The handshake is complete. The entry is never evicted.
    Established = 4,
    /// One end sent a valid RST. Further traffic from the other end undoes this.
    Reset = 5,
    /// Both FINs were acknowledged.
    Closed = 6,
    /// The agent ended the connection. Whoever still sends is answered with a RST.
    Aborted = 7,
}

bitflags! {
    /// The flags of a [`State`]. Five of them store the connection's [`Mode`].
    #[derive(Clone, Copy, Debug, Eq, PartialEq)]
    pub struct StateFlags: u32 {
        /// The client has sent a FIN.
        const CLIENT_FIN = 1 << 3;
        /// The backend has sent a FIN.
        const BACKEND_FIN = 1 << 4;
        /// Each end has sent a FIN.
        const BOTH_FINS = Self::CLIENT_FIN.bits() | Self::BACKEND_FIN.bits();
        /// The last segment was a RST with an unexpected sequence number, which shortens the timeout.
        const RST_UNVERIFIED = 1 << 5;
        /// Part of the mode: the backend is on this host, and sees the client's address.
        const LOCAL_BACKEND = 1 << 6;
        /// The slot is in the queue of reusable slots.
        const QUEUED = 1 << 7;
        /// The last segment was a new SYN from the client, which may have forgotten this connection.
        /// In a handshake: an earlier one had direct return, and its SYN-ACK may yet reach the client.
        /// In a guarded one: the client has sent a segment of a connection that is open already.
        const REOPENING = 1 << 8;
        /// The backend answered the SYN with a challenge ACK, as it does from `TIME_WAIT`.
        const CHALLENGE_ACK_SEEN = 1 << 9;
        /// Part of the mode: the client is this host or one of its pods, and so never moves.
        const LOCAL_CLIENT = 1 << 10;
        /// Part of the mode: the entry is a [`Mode::PortReservation`] or [`Mode::Guarded`].
        const PORT_RESERVATION = 1 << 11;
        /// Part of the mode: SNAT is to the frontend's VIP, so that a peer can take the connection over.
        const SNAT_TO_VIP = 1 << 12;
        /// A peer has reported the connection, and none of its segments has passed here since.
        const REPLICA = 1 << 13;
        /// The last valid RST came from the backend.
        const RESET_BY_BACKEND = 1 << 14;
        /// Part of the mode: the connection has direct return.
        const DIRECT = 1 << 15;
    }
}

impl StateFlags {
    /// The flag for a FIN from `side`.
    #[inline]
    pub const fn fin(side: Side) -> Self {
        Self::from_bits_retain(Self::CLIENT_FIN.bits() << side as u32)
    }
}

/// A conntrack entry's state word: a [`Phase`] in bits 0 to 2, [`StateFlags`] up to bit 15, and above
/// them the generation, which counts the slot's uses.
///
/// `state | flags` sets flags, and `state - flags` clears them.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct State(pub u32);

impl State {
    const PHASE: u32 = 0b111;
    const GENERATION_SHIFT: u32 = 16;

    /// Decodes the phase.
    #[inline]
    pub const fn phase(self) -> Phase {
        match self.0 & Self::PHASE {
            0 => Phase::Free,
            2 => Phase::SynSent,
            3 => Phase::SynReceived,
            4 => Phase::Established,
            5 => Phase::Reset,
            6 => Phase::Closed,
            7 => Phase::Aborted,
            _ => Phase::Busy,
        }
    }

    /// This state in another phase.
    pub const fn with_phase(self, phase: Phase) -> Self {
        Self(self.0 & !Self::PHASE | phase as u32)
    }

    /// Decodes the flags.
    #[inline]
    pub const fn flags(self) -> StateFlags {
        StateFlags::from_bits_truncate(self.0)
    }

    /// Decodes the mode.
    #[inline]
    pub const fn mode(self) -> Mode {
        Mode::of(self.flags())
    }

    /// Whether all of `flags` are set.
    #[inline]
    pub const fn contains(self, flags: StateFlags) -> bool {
        self.flags().contains(flags)
    }

    /// Whether any of `flags` is set.
    #[inline]
    pub const fn intersects(self, flags: StateFlags) -> bool {
        self.flags().intersects(flags)
    }

    /// The state of this slot once its connection is gone: free, and in the next generation.
    pub const fn freed(self) -> Self {
        let generation = (self.0 >> Self::GENERATION_SHIFT) + 1;
        Self(generation << Self::GENERATION_SHIFT | self.0 & StateFlags::QUEUED.bits())
    }

    /// Whether the slot has not been freed between the two states.
    pub const fn same_connection(self, other: Self) -> bool {
        (self.0 ^ other.0) >> Self::GENERATION_SHIFT == 0
    }

    /// Whether the slot has a connection, in any phase.
    pub const fn is_occupied(self) -> bool {
        self.0 & Self::PHASE >= Phase::SynSent as u32
    }

    /// Whether the connection is in its handshake.
    pub const fn is_opening(self) -> bool {
        self.0 & (Self::PHASE & !1) == Phase::SynSent as u32
    }

    /// Whether the connection is established.
    pub const fn is_established(self) -> bool {
        self.0 & Self::PHASE == Phase::Established as u32
    }

    /// Whether the mode is [`Mode::Direct`], at less cost than [`mode`](Self::mode).
    #[inline]
    pub const fn hands_over(self) -> bool {
        self.0 & Mode::DirectLocal as u32 == Mode::Direct as u32
    }

    /// Whether the mode is [`Mode::Guarded`], likewise.
    #[inline]
    pub const fn is_guarded(self) -> bool {
        self.contains(Mode::Guarded.flags())
    }

    /// Whether the connection is established between two other hosts, and data would not change its state.
    pub const fn allows_fast_path(self) -> bool {
        const HARMLESS: StateFlags = StateFlags::QUEUED
            .union(StateFlags::CHALLENGE_ACK_SEEN)
            .union(StateFlags::SNAT_TO_VIP)
            .union(StateFlags::DIRECT);
        self.0 & ((1 << Self::GENERATION_SHIFT) - 1) & !HARMLESS.bits() == Phase::Established as u32
    }

    /// The same for a connection between another host and a backend on this one.
    pub const fn allows_local_fast_path(self) -> bool {
        Self(self.0 ^ StateFlags::LOCAL_BACKEND.bits()).allows_fast_path()
    }

    /// The same for one between this host or a pod and another host, whether balanced or guarded.
    pub const fn allows_client_fast_path(self) -> bool {
        let straight = self.0 & StateFlags::PORT_RESERVATION.bits();
        Self(self.0 ^ straight ^ StateFlags::LOCAL_CLIENT.bits()).allows_fast_path()
    }

    /// Whether the connection has ended, so that its slot and SNAT port may be taken when needed.
    pub const fn is_over(self) -> bool {
        self.0 & Self::PHASE >= Phase::Reset as u32
    }

    /// How long the entry is kept without a segment.
    #[inline]
    pub const fn timeout(self) -> Ticks {
        if self.is_over() {
            // Long enough for a lost last ACK to be repeated.
            const { Ticks::seconds(10) }
        } else if self.is_opening() {
            const { Ticks::seconds(30) }
        } else if self.contains(StateFlags::BOTH_FINS) {
            // TCP's longest retransmission timeout.
            const { Ticks::seconds(120) }
        } else if self.contains(StateFlags::RST_UNVERIFIED) {
            // Longer than the keep-alive interval of Kubernetes' clients and servers.
            const { Ticks::seconds(600) }
        } else if self.intersects(StateFlags::BOTH_FINS) {
            const { Ticks::seconds(3600) }
        } else {
            // A watch can be silent for hours.
            const { Ticks::seconds(24 * 3600) }
        }
    }
}

impl From<StateFlags> for State {
    /// A state with only these flags, as [`Verb::Insert`](crate::layout::Verb::Insert) takes it.
    #[inline]
    fn from(flags: StateFlags) -> Self {
        Self(flags.bits())
    }
}

impl BitOr<StateFlags> for State {
    type Output = Self;

    #[inline]
    fn bitor(self, flags: StateFlags) -> Self {
        Self(self.0 | flags.bits())
    }
}

impl Sub<StateFlags> for State {
    type Output = Self;

    #[inline]
    fn sub(self, flags: StateFlags) -> Self {
        Self(self.0 & !flags.bits())
    }
}
