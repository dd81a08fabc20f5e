//! The kernel's routes, as the agent copies them for the programs.
//!
//! `bpf_fib_lookup` would ask the kernel itself, but it needs IP forwarding on.

use bytemuck::{Pod, Zeroable};

use crate::net::{Address, Hop};

/// The key of a [`Route`], which matches a whole source and a prefix of the destination.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct RouteKey {
    /// The address that a routing rule selects by, or [`ANY_SOURCE`](Self::ANY_SOURCE).
    pub source: Address,
    /// The destination.
    pub destination: Address,
}

impl RouteKey {
    /// The source of the routes for every address that has none of its own.
    pub const ANY_SOURCE: Address = Address([0; 4]);
    /// The prefix length of a single destination.
    pub const BITS: u32 = 256;

    /// A key that is present if clients which come in by `interface` are answered the way they came.
    pub const fn way_in(interface: u32) -> Self {
        Self { source: Address([u32::MAX; 4]), destination: Address([0, 0, 0, interface]) }
    }
}

/// Where the kernel would send a packet.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Route {
    /// The interface, or 0 for no route. Only a gateway's MAC address may be known.
    pub hop: Hop,
    /// 1 if the packet goes to a gateway, and 0 if its destination is on the link.
    pub has_gateway: u32,
}
