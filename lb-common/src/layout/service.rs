//! A service's pools, backends and clients.

use bitflags::bitflags;
use bytemuck::{Pod, Zeroable};

use super::{MAX_CANDIDATES, SCHEDULE_LENGTH};
use crate::{
    net::{Address, Endpoint, Hop},
    time::Instant,
};

/// An address within one frontend's `allow` list, or among one service's clients.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct ScopedAddress {
    /// The frontend's number, or the service's [`Pool::service`].
    pub scope: u32,
    /// The client's address.
    pub address: Address,
}

impl ScopedAddress {
    /// The prefix length that covers the scope and no bit of the address.
    pub const SCOPE_BITS: u32 = u32::BITS;
    /// The prefix length of a single client.
    pub const BITS: u32 = Self::SCOPE_BITS + 128;
}

/// The algorithm that selects a backend from a [`Pool`]. Not an enum, since a map may hold any byte.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Policy(u8);

impl Policy {
    /// The schedule's next entry, unless another candidate has fewer connections for its weight.
    pub const LEAST_CONNECTIONS: Self = Self(0);
    /// The schedule's next entry.
    pub const ROUND_ROBIN: Self = Self(1);
    /// The schedule's entry at the hash of the client's address and port.
    pub const MAGLEV: Self = Self(2);
    /// The client's last backend, or else the schedule's entry at the hash of its address.
    pub const STICKY: Self = Self(3);
}

/// A backend that may be given new connections.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Candidate {
    /// The index of the candidate's [`Backend`] and [`Load`].
    pub backend: u16,
    /// The candidate's weight, above 0.
    pub weight: u16,
}

/// Everything that decides where a frontend sends a SYN. Never changed once the programs can see it.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Pool {
    /// The low half of the service's [`Backend::service`].
    pub service: u32,
    /// How many `candidates` are in use.
    pub candidate_count: u16,
    /// How much of `schedule` is in use.
    pub schedule_length: u16,
    /// The algorithm that selects a candidate.
    pub policy: Policy,
    /// 1 if only the clients in the `ALLOWED` map may connect.
    pub restricted: u8,
    /// 1 if the host has the frontend's address, so that its own sockets may use it.
    pub local: u8,
    /// Indices into `candidates`, each as often as its weight deserves.
    pub schedule: [u8; SCHEDULE_LENGTH],
    /// With `prefer-local`: 1 + the index of the backend that local clients get. Otherwise 0.
    pub padding: u16,
    /// The backends to select from.
    pub candidates: [Candidate; MAX_CANDIDATES],
    /// Stands for a field that a later layout adds.
    #[cfg(feature = "next-layout")]
    pub added: u32,
}

/// One backend of one service. Only the agent writes it.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Backend {
    /// A hash of the service's source and name, by which the next agent finds the entry. 0 if free.
    pub service: u64,
    /// The backend's address and port: the target of DNAT.
    pub endpoint: Endpoint,
    /// The address for SNAT, unless the backend is local.
    pub nat_address: Address,
    /// The next hop towards the backend.
    pub hop: Hop,
    /// 1 if the backend is on this host.
    pub local: u8,
    /// 1 if the backend is among its service's candidates.
    pub eligible: u8,
    /// The backend's health, kept for the next agent. The programs do not read it.
    pub health: u8,
    /// Holds [`flags`](Self::flags), [`client_limit`](Self::client_limit) and
    /// [`direct_mtu`](Self::direct_mtu). The rest is zero.
    pub padding: [u8; 9],
    /// Stands for a field that a later layout adds.
    #[cfg(feature = "next-layout")]
    pub added: u64,
}

bitflags! {
    /// What else is known of a [`Backend`].
    #[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
    pub struct BackendFlags: u8 {
        /// Remote clients get SNAT to `nat_address`, since their usual source does not get through.
        const SNAT_TO_NODE = 1 << 0;
        /// It is listed as `backup`. The programs do not read this.
        const BACKUP = 1 << 1;
        /// It is no candidate only because others are better. The programs do not read this.
        const OUTRANKED = 1 << 2;
        /// Remote clients get direct return, if it is local or has a usable route for their frontend.
        const DIRECT = 1 << 3;
        /// Its service has `guard`. The programs do not read this.
        const GUARD = 1 << 4;
        /// Its service has `prefer-local`. The programs do not read this.
        const PREFER_LOCAL = 1 << 5;
    }
}

impl Backend {
    /// Decodes the flags.
    #[inline]
    pub const fn flags(&self) -> BackendFlags {
        BackendFlags::from_bits_retain(self.padding[0])
    }

    /// Upper bound on one client's connections to the backend's service, or 0 for none.
    #[inline]
    pub const fn client_limit(&self) -> u32 {
        u32::from_ne_bytes([self.padding[1], self.padding[2], self.padding[3], self.padding[4]])
    }

    /// The length of the longest IP packet that is known to reach its node's direct ports.
    ///
    /// A router would tell the client of a longer one, but in terms that the client does not know.
    #[inline]
    pub const fn direct_mtu(&self) -> u32 {
        // Zero wraps to 65,536, which is no limit.
        u16::from_ne_bytes([self.padding[5], self.padding[6]]).wrapping_sub(1) as u32 + 1
    }

    /// Stores the [`direct_mtu`](Self::direct_mtu), or 0 for none.
    pub fn set_direct_mtu(&mut self, mtu: u16) {
        self.padding[5..7].copy_from_slice(&mtu.to_ne_bytes());
    }

    /// Stores the flags and the limit.
    pub fn set_options(&mut self, flags: BackendFlags, client_limit: u32) {
        self.padding[0] = flags.bits();
        self.padding[1..5].copy_from_slice(&client_limit.to_ne_bytes());
    }

    /// The key under which the `CLIENTS` map counts a client of the backend's service.
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "a scope is the low half of the id")]
    pub const fn client(&self, address: Address) -> ScopedAddress {
        ScopedAddress { scope: self.service as u32, address }
    }
}

/// What became of the SYNs that one [`Backend`] was sent. The programs write it.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct SynCounts {
    /// SYNs that it rejected, and that were sent again unseen by the client.
    pub retried: u64,
    /// SYNs that it left unanswered until the client repeated them.
    pub unanswered: u64,
    /// Handshakes that remote clients completed, unless they were handed over to its node. It wraps.
    pub completed: u32,
    /// Remote clients' SYNs that it refused, though they had SNAT. It wraps.
    pub refused: u32,
    /// The sequence number of the last RST from a client whose SYN was unanswered, less that
    /// client's ISN + 1. A client shows by it that it got the agent's challenge.
    pub last_client_rst: u32,
    /// Handshakes that were handed over to its node, and completed. It wraps, and may miss a step.
    pub direct_completed: u16,
    /// Those that failed, so that the client got NAT. Likewise.
    pub direct_failed: u16,
}

/// The connection counts of one [`Backend`]. The programs write them, atomically.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Load {
    /// Connections that are in their handshake.
    pub opening: u32,
    /// Connections that are established now, guarded ones included.
    pub established: u32,
    /// Connections that were ever established.
    pub total: u64,
    /// When the backend last refused a SYN.
    pub refused: Instant,
    /// Holds [`guarded`](Self::guarded).
    pub padding: u32,
    /// Stands for a field that a later layout adds.
    #[cfg(feature = "next-layout")]
    pub added: u64,
}

impl Load {
    /// The established connections that go straight to the backend, and that `guard` tracks.
    pub fn guarded(&self) -> u32 {
        self.padding.cast_signed().max(0).cast_unsigned().min(self.established)
    }

    /// The other established connections.
    pub fn balanced(&self) -> u32 {
        self.established - self.guarded()
    }
}
