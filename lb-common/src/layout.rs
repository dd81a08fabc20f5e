//! The keys and values of the maps. Pinned maps outlive the agent, so this is a stored format.

use core::net::SocketAddr;

use bytemuck::{Pod, Zeroable};

use crate::{
    net::{Address, Endpoint, Hop, Mac, Port, Tuple},
    ports::Ports,
    tcp::{Marks, Side, State},
    time::{Instant, Ticks},
};

/// Changes whenever a pinned map changes its shape or meaning.
pub const VERSION: u32 = 1;

/// Handshakes that may be under way at once. One more displaces the oldest.
pub const MAX_HANDSHAKES: u32 = 16_384;
/// Frontends of all services together.
pub const MAX_FRONTENDS: u32 = 1024;
/// Backends of all services together, removed ones that still hold connections included.
pub const MAX_BACKENDS: u32 = 16_384;
/// Backends of one service. A [`Pool::schedule`] entry is one byte.
pub const MAX_CANDIDATES: usize = 256;
/// `allow` prefixes, counted once for each frontend that they apply to.
pub const MAX_ALLOWED: u32 = 65_536;
/// Addresses in `nat-addresses`.
pub const MAX_NAT_ADDRESSES: usize = 64;
/// Interfaces that the programs are attached to.
pub const MAX_INTERFACES: u32 = 1024;
/// Clients whose backend `sticky` remembers. Others fall back on the hash of their address.
pub const MAX_AFFINITIES: u32 = 16_384;
/// NAT port cursors. Backends that share one only reuse their ports a little sooner.
pub const PORT_CURSORS: u32 = 4096;
/// The length of a Maglev table: a prime, with 32 entries per backend at the limit.
pub const SCHEDULE_LENGTH: usize = 8191;
/// Slots that one run of the `apilb_sweep` program looks at.
pub const SWEEP_BATCH: u32 = 16;

/// The size of the ring of [`Connection`]s whose start or end the programs report.
pub const EVENT_BYTES: usize = 512 << 10;

/// Where the agent's argument lies in the frame that it runs a program on.
pub const COMMAND_OFFSET: usize = 64;

/// The values that apply to all services.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Settings {
    /// The length of the connection table.
    pub slots: u32,
    /// The limit on established connections.
    pub max_connections: u32,
    /// All of `nat-ports`, by which another node's connections are told from ordinary clients'.
    pub kin_ports: Ports,
    /// The ports that are claimed on an address of this node.
    pub node_ports: Ports,
    /// This node's slice of those, which are claimed on a frontend's address.
    pub shared_ports: Ports,
    /// How many addresses the `NAT_ADDRESSES` map has for IPv6, and for IPv4.
    pub nat_addresses: [u32; 2],
    /// 1 if the host's own connections are balanced.
    pub local_clients: u16,
    /// 1 if any frontend has the role [`Roles::STANDBY`].
    pub has_standby: u16,
    /// Unless 0: the id of the cgroup to which that is limited.
    pub cgroup: u64,
    /// A connection that has one of these [`State`] bits is reported when it starts and ends.
    pub reported: u32,
    /// Marks this datapath's own packets. A multiple of 16, below 65,536.
    pub mark: u32,
    /// Goes up when a route or a neighbour changes, which outdates each [`Connection::client_hop`].
    pub hop_epoch: u32,
    /// Unless 0: the table is being copied, and takes no packet for [`Settings::FREEZE`] from then.
    pub frozen_at: Instant,
}

impl Settings {
    /// A freeze ends by itself, in case the agent dies while it copies.
    pub const FREEZE: Ticks = Ticks::seconds(3);
}

/// What the programs keep between packets, besides connections.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Totals {
    /// Established connections.
    pub established: u32,
    /// The next position in the ring of handshakes.
    pub next_handshake: u32,
    /// The next slot that the sweep looks at.
    pub next_sweep: u32,
    /// When a refusal was last logged.
    pub last_logged: Instant,
    /// Events for which the ring had no room.
    pub lost_events: u32,
}

/// An interface that the programs are attached to.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Interface {
    /// Frames for any other address are not ours.
    pub mac: Mac,
    /// 1 if it runs native XDP, and so can send what XDP redirects to it.
    pub xdp: u8,
    /// 1 if it leads to the host itself or to its pods.
    pub inner: u8,
    /// The longest IP packet.
    pub mtu: u32,
}

/// What an endpoint is to us, or, with [`Port::ANY`], an address. A set of bits.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Roles(pub u32);

impl Roles {
    /// The endpoint is a backend.
    pub const BACKEND: u32 = 1 << 0;
    /// The frontend's connections are translated from its own address.
    pub const SHARING: u32 = 1 << 1;
    /// They would be, but this host does not have that address now, and so must not send from it.
    pub const STANDBY: u32 = 1 << 2;
    /// The address may be another apilb's.
    pub const KIN: u32 = 1 << 3;
    /// NAT ports are claimed on the address.
    pub const NAT_SOURCE: u32 = 1 << 4;

    /// Whether the role is among them.
    pub const fn has(self, role: u32) -> bool {
        self.0 & role != 0
    }
}

/// A bit for each port that a frontend or a backend has ever had, which tells most foreign packets.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct PortFilter {
    /// The bits.
    pub words: [u32; 2048],
}

impl PortFilter {
    /// The index of the port's word, and its bit in that.
    pub const fn place(port: Port) -> (usize, u32) {
        (port.0 as usize / 32, 1 << (port.0 % 32))
    }
}

/// An address within one frontend's `allow` list, or one service's `sticky` clients.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct ScopedAddress {
    /// The frontend's number, or the service's [`Pool::service`].
    pub scope: u32,
    /// The client.
    pub address: Address,
}

impl ScopedAddress {
    /// The prefix length that covers the scope and no bit of the address.
    pub const SCOPE_BITS: u32 = u32::BITS;
    /// The prefix length of a single client.
    pub const BITS: u32 = Self::SCOPE_BITS + 128;
}

/// How a [`Pool`] is drawn from.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Policy(u8);

impl Policy {
    /// The schedule's next entry, unless another candidate has fewer connections for its weight.
    pub const LEAST_CONNECTIONS: Self = Self(0);
    /// The schedule's next entry.
    pub const ROUND_ROBIN: Self = Self(1);
    /// The entry at the hash of the client's address and port.
    pub const MAGLEV: Self = Self(2);
    /// The client's last backend, or else the entry at the hash of its address.
    pub const STICKY: Self = Self(3);
}

/// A backend that may be given new connections.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Candidate {
    /// The index of its [`Backend`] and [`Load`].
    pub backend: u16,
    /// Its share, above 0.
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
    /// How to choose.
    pub policy: Policy,
    /// 1 if only the clients in the `ALLOWED` map may connect.
    pub restricted: u8,
    /// 1 if the host has the frontend's address, so that its own sockets may use it.
    pub local: u8,
    /// Indices into `candidates`, each as often as its weight deserves.
    pub schedule: [u8; SCHEDULE_LENGTH],
    /// Zero.
    pub padding: u16,
    /// The backends to choose from.
    pub candidates: [Candidate; MAX_CANDIDATES],
}

/// One backend of one service. Only the agent writes it.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Backend {
    /// A hash of the service's source and name, by which the next agent finds the entry. 0 if free.
    pub service: u64,
    /// Where connections go.
    pub endpoint: Endpoint,
    /// The address that they come from, unless the backend is local.
    pub nat_address: Address,
    /// The way there.
    pub hop: Hop,
    /// 1 if it is on this host.
    pub local: u8,
    /// 1 if it is among its service's candidates.
    pub eligible: u8,
    /// Its health, kept for the next agent. The programs do not read it.
    pub health: u8,
    /// Zero.
    pub padding: [u8; 9],
}

/// The connections of one [`Backend`]. The programs write it, atomically.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Load {
    /// In their handshake.
    pub opening: u32,
    /// Established now.
    pub established: u32,
    /// Ever established.
    pub total: u64,
    /// When it last refused a SYN.
    pub refused: Instant,
    /// Zero.
    pub padding: u32,
}

/// One slot of the connection table. The arrays are indexed by [`Side`].
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Connection {
    /// Changed only by compare-and-swap, or by the CPU that made it busy.
    pub state: State,
    /// The index of its [`Backend`] and [`Load`]. Beyond the last, if it is [`State::OWN`].
    pub backend: u16,
    /// Its place in the ring of handshakes.
    pub handshake: u16,
    /// What each side's segments carry when they reach us. Both are keys of the `INDEX` map.
    pub tuples: [Tuple; 2],
    /// What each side sent last.
    pub marks: [Marks; 2],
    /// Where the client's last segment came from, and so where replies go.
    pub client_hop: Hop,
    /// The [`Settings::hop_epoch`] at that segment.
    pub hop_epoch: u32,
    /// When its first SYN came.
    pub opened: Instant,
}

impl Connection {
    /// Where the client connects from.
    pub fn client(&self) -> SocketAddr {
        self.tuples[Side::Client as usize].sender().into()
    }

    /// Where it connects to.
    pub fn frontend(&self) -> SocketAddr {
        self.tuples[Side::Client as usize].receiver().into()
    }

    /// Where the backend sees it come from.
    pub fn nat(&self) -> SocketAddr {
        self.tuples[Side::Backend as usize].receiver().into()
    }

    /// The backend's address.
    pub fn server(&self) -> SocketAddr {
        self.tuples[Side::Backend as usize].sender().into()
    }
}

/// A slot's use by one connection, as the ring of handshakes remembers it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Handshake {
    /// The slot.
    pub slot: u32,
    /// Its state when the connection was opened.
    pub state: State,
    /// The fourth word of its SYN's TCP header: the header's length, the flags and the window.
    pub word: u32,
    /// That SYN's options, with which it can be sent again.
    pub options: [u32; 10],
    /// That SYN's TTL or hop limit.
    pub hops: u16,
    /// How often backends have turned that SYN away before.
    pub retries: u16,
}

/// What the agent passes to the `apilb_command` program, at [`COMMAND_OFFSET`].
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Command {
    /// What to do.
    pub verb: u32,
    /// The slot in which the connection was found.
    pub slot: u32,
    /// Its state shows whether the slot still holds it.
    pub connection: Connection,
}

impl Command {
    /// Ends an established connection, so that whoever still sends gets a RST.
    pub const ABORT: u32 = 0;
    /// Forgets a connection.
    pub const RELEASE: u32 = 1;
    /// Enters an established connection, in any free slot.
    pub const INSERT: u32 = 2;
    /// Notes that a peer carries the connection now, and takes over its client's hop.
    pub const REFRESH: u32 = 3;
}

/// Precedes a frame that is copied to `apilb trace`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Capture {
    /// The monotonic clock, in nanoseconds.
    pub time: u64,
    /// The index of the interface that the frame is on.
    pub interface: u32,
    /// The frame's whole length.
    pub length: u32,
    /// The [`Hook`](crate::counters::Hook).
    pub hook: u32,
    /// The number of the counter that counts the frame, or one of the constants.
    pub verdict: u32,
}

impl Capture {
    /// The frame is as it came, and its verdict follows.
    pub const BEFORE: u32 = 256;
    /// The frame is left to the host after all.
    pub const PASSED: u32 = 257;
    /// How much of a frame is copied: enough for an ICMP error with the headers that it quotes.
    pub const BYTES: usize = 128;
}

// A change here needs a new `VERSION`.
const _: () = {
    assert!(size_of::<Settings>() == 56);
    assert!(size_of::<Totals>() == 20);
    assert!(size_of::<Pool>() == 9228);
    assert!(size_of::<Backend>() == 72);
    assert!(size_of::<Load>() == 24);
    assert!(size_of::<Handshake>() == 56);
    assert!(size_of::<Connection>() == 128);
};
