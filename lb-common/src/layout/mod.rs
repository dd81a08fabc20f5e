//! The keys and values of the maps. Pinned maps outlive the agent, so this is a stored format.

mod agent;
mod conntrack;
mod direct;
mod host;
mod route;
mod service;

pub use agent::{AgentCommand, Capture, Verb};
pub use conntrack::{ConntrackEntry, HalfOpen, IndexValue, SavedSyn, Totals};
pub use direct::{
    DIRECT_PORTS, DirectPort, DirectRoute, DirectRouteKey, MAX_DIRECT_PORTS, MAX_DIRECT_ROUTES,
    MAX_DIRECT_TESTS, Report, TestAnswer, Token,
};
pub use host::{ExtraSettings, GlobalSettings, InterfaceInfo, PortFilter, ReportFilter, RoleFlags};
pub use route::{Route, RouteKey};
pub use service::{Backend, BackendFlags, Candidate, Load, Policy, Pool, ScopedAddress, SynCounts};

#[expect(deprecated, reason = "their released paths")]
pub use crate::released::{Command, Connection, Handshake, Interface, Roles, Settings};

/// The layout's version. It changes whenever a pinned map changes its shape or meaning.
pub const VERSION: u32 = 1 + cfg!(feature = "next-layout") as u32;

/// Upper bound on handshakes that are under way at once. One more evicts the oldest.
pub const MAX_HANDSHAKES: u32 = 16_384;
/// The same in a [compact](is_compact) datapath.
pub const COMPACT_HANDSHAKES: u32 = 1024;
/// Upper bound on the backends that `guard` covers.
pub const MAX_GUARDED_BACKENDS: u32 = 1024;
/// Upper bound on the frontends of all services together.
pub const MAX_FRONTENDS: u32 = 1024;
/// Upper bound on the backends of all services, removed ones that still have connections included.
pub const MAX_BACKENDS: u32 = 16_384;
/// The same in a [compact](is_compact) datapath.
pub const COMPACT_BACKENDS: u32 = 1024;
/// Upper bound on the backends of one service, since a [`Pool::schedule`] entry is one byte.
pub const MAX_CANDIDATES: usize = 256;
/// Upper bound on `allow` prefixes, counted once for each frontend that they apply to.
pub const MAX_ALLOWED: u32 = 65_536;
/// Upper bound on the SNAT addresses in `nat-addresses`.
pub const MAX_NAT_ADDRESSES: usize = 64;
/// Upper bound on the interfaces that the programs are attached to.
pub const MAX_INTERFACES: u32 = 1024;
/// Upper bound on the routes that are copied from the kernel. A host with more has none copied.
pub const MAX_ROUTES: u32 = 32_768;
/// Upper bound on the clients whose backend `sticky` remembers. Others go by the hash of their address.
pub const MAX_AFFINITIES: u32 = 16_384;
/// Upper bound on the clients whose connections are counted against a limit. Others have none.
pub const MAX_COUNTED_CLIENTS: u32 = 16_384;
/// The number of SNAT port cursors. Backends with the same cursor only reuse their ports sooner.
pub const PORT_CURSORS: u32 = 4096;
/// The length of a Maglev table: a prime, with 32 entries per backend at the limit.
pub const SCHEDULE_LENGTH: usize = 8191;
/// The number of slots that one run of the `apilb_sweep` program checks for a timeout.
pub const SWEEP_BATCH: u32 = 16;

/// The size of the ring buffer in which the programs report a connection's start and end.
pub const EVENT_BYTES: usize = 512 << 10;

/// The size of the ring buffer in which they report each [`HalfOpen`].
pub const HALF_OPEN_BYTES: usize = 256 << 10;

/// The offset of the [`AgentCommand`] in the frame that the agent runs `apilb_command` on.
pub const COMMAND_OFFSET: usize = 64;

/// The `SO_PRIORITY` of the agent's own segments. They may have a client's tuple, and egress must not
/// take them for the client's.
pub const AGENT_PRIORITY: u32 = 0xa91b_0000;
/// The priority of those that egress turns round, so that they arrive on the interface instead.
pub const INBOUND_PRIORITY: u32 = AGENT_PRIORITY + 0x10;
/// The priority of the probes' sockets, whose connections `guard` leaves out.
///
/// A qdisc chooses its band by the lowest four bits, so those are zero, as for any other socket.
pub const PROBE_PRIORITY: u32 = AGENT_PRIORITY + 0x20;

/// Whether a table of `slots` belongs to a compact datapath, whose other maps are smaller too.
///
/// Any other table has room for [`MAX_HANDSHAKES`] and at least one connection.
#[inline]
pub const fn is_compact(slots: u32) -> bool {
    slots <= MAX_HANDSHAKES
}

/// The length of the ring of handshakes beside a table of `slots`. It is a power of two.
#[inline]
pub const fn handshakes(slots: u32) -> u32 {
    if is_compact(slots) { COMPACT_HANDSHAKES } else { MAX_HANDSHAKES }
}

/// How many established connections leave room for one that goes straight to a backend. The last quarter of
/// `max-connections` is kept for balanced ones, which a full table would refuse.
#[inline]
pub const fn guard_limit(max_connections: u32) -> u32 {
    max_connections - max_connections / 4
}

// A change here needs a new `VERSION`. A value may grow only at its end, where zero must mean "as before".
#[cfg(not(feature = "next-layout"))]
const _: () = {
    assert!(size_of::<GlobalSettings>() == 56);
    assert!(size_of::<ExtraSettings>() == 32);
    assert!(size_of::<DirectPort>() == 68);
    assert!(size_of::<DirectRoute>() == 20);
    assert!(size_of::<Report>() == 60);
    assert!(size_of::<InterfaceInfo>() == 12);
    assert!(size_of::<Route>() == 20);
    assert!(size_of::<Totals>() == 20);
    assert!(size_of::<Pool>() == 9228);
    assert!(size_of::<Backend>() == 72);
    assert!(size_of::<Load>() == 24);
    assert!(size_of::<SynCounts>() == 32);
    assert!(size_of::<HalfOpen>() == 44);
    assert!(size_of::<SavedSyn>() == 56);
    assert!(size_of::<ConntrackEntry>() == 128);
};
