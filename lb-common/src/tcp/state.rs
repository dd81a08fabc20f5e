//! The one word of a connection that both directions write.

use bytemuck::{Pod, Zeroable};

use super::Side;
use crate::time::Ticks;

/// Where a slot is in its life.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Phase {
    /// It holds no connection.
    Free = 0,
    /// One CPU is filling or clearing it.
    Busy = 1,
    /// The client's SYN went to the backend.
    SynSent = 2,
    /// The backend's SYN-ACK went to the client.
    SynReceived = 3,
    /// The client acknowledged that. The entry is never evicted.
    Established = 4,
    /// A side sent a believable RST. Further traffic from the other undoes this.
    Reset = 5,
    /// Both FINs were acknowledged.
    Closed = 6,
    /// The agent ended it. Whoever still sends is answered with a RST.
    Aborted = 7,
}

/// A [`Phase`] in bits 0 to 2, flags up to bit 15, and above them a count of the slot's uses.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct State(pub u32);

impl State {
    const PHASE: u32 = 0b111;
    const CLIENT_FIN: u32 = 1 << 3;
    const BACKEND_FIN: u32 = 1 << 4;
    /// Each side has sent a FIN.
    pub const BOTH_FINS: u32 = Self::CLIENT_FIN | Self::BACKEND_FIN;
    /// The last segment was a RST with an unexpected sequence number.
    pub const DOUBTED: u32 = 1 << 5;
    /// The backend is on this host.
    pub const LOCAL: u32 = 1 << 6;
    /// The slot is in the queue of reusable ones.
    pub const QUEUED: u32 = 1 << 7;
    /// The last segment was a new SYN from the client, which may have forgotten this connection.
    pub const REOPENING: u32 = 1 << 8;
    /// The backend answered the SYN with neither a SYN-ACK nor a RST, as from `TIME_WAIT`.
    pub const CHALLENGED: u32 = 1 << 9;
    /// The client is this host or one of its pods, and so never moves.
    pub const INNER: u32 = 1 << 10;
    /// Not balanced: the host's or a pod's own connection to a backend, which occupies a NAT port.
    pub const OWN: u32 = 1 << 11;
    /// It is translated from its frontend's address, so that a peer can carry it on.
    pub const SHARED: u32 = 1 << 12;
    /// A peer has told of it, and none of its segments has passed here since.
    pub const REPLICA: u32 = 1 << 13;
    /// The last believed RST came from the backend.
    pub const RESET_BY_BACKEND: u32 = 1 << 14;
    const GENERATION_SHIFT: u32 = 16;

    /// The flag for a FIN from `side`.
    pub const fn fin(side: Side) -> u32 {
        Self::CLIENT_FIN << side as u32
    }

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

    /// The same in another phase.
    pub const fn with_phase(self, phase: Phase) -> Self {
        Self(self.0 & !Self::PHASE | phase as u32)
    }

    /// Whether all of `flags` are set.
    pub const fn has(self, flags: u32) -> bool {
        self.0 & flags == flags
    }

    /// Whether any of `flags` is set.
    pub const fn has_any(self, flags: u32) -> bool {
        self.0 & flags != 0
    }

    /// The same with `flags` set.
    pub const fn with(self, flags: u32) -> Self {
        Self(self.0 | flags)
    }

    /// The same with `flags` cleared.
    pub const fn without(self, flags: u32) -> Self {
        Self(self.0 & !flags)
    }

    /// The state of this slot once its connection is gone.
    pub const fn freed(self) -> Self {
        let generation = (self.0 >> Self::GENERATION_SHIFT) + 1;
        Self(generation << Self::GENERATION_SHIFT | self.0 & Self::QUEUED)
    }

    /// Whether the slot has not been freed between the two states.
    pub const fn same_connection(self, other: Self) -> bool {
        (self.0 ^ other.0) >> Self::GENERATION_SHIFT == 0
    }

    /// Whether the slot holds a connection, in any phase.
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

    /// Whether it is established between two other hosts, and data would not change this word.
    pub const fn is_plain(self) -> bool {
        const HARMLESS: u32 = State::QUEUED | State::CHALLENGED | State::SHARED;
        self.0 & ((1 << Self::GENERATION_SHIFT) - 1) & !HARMLESS == Phase::Established as u32
    }

    /// Whether the connection has ended, so that its slot and port may be taken when needed.
    pub const fn is_over(self) -> bool {
        self.0 & Self::PHASE >= Phase::Reset as u32
    }

    /// How long the connection is kept without a segment.
    #[inline]
    pub const fn timeout(self) -> Ticks {
        if self.is_over() {
            // Long enough for a lost last ACK to be repeated.
            const { Ticks::seconds(10) }
        } else if self.is_opening() {
            const { Ticks::seconds(30) }
        } else if self.has(Self::BOTH_FINS) {
            // TCP's longest pause between retransmissions.
            const { Ticks::seconds(120) }
        } else if self.has(Self::DOUBTED) {
            // Longer than the keep-alive interval of Kubernetes' clients and servers.
            const { Ticks::seconds(600) }
        } else if self.0 & Self::BOTH_FINS != 0 {
            const { Ticks::seconds(3600) }
        } else {
            // A watch can be silent for hours.
            const { Ticks::seconds(24 * 3600) }
        }
    }
}
