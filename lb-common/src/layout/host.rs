//! What the agent tells the programs about this host: its settings, interfaces and addresses.

use bitflags::bitflags;
use bytemuck::{Pod, Zeroable};

use super::Token;
use crate::{
    net::{Mac, Port},
    ports::Ports,
    tcp::{State, StateFlags},
    time::{Instant, Ticks},
};

/// The settings that apply to all services.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct GlobalSettings {
    /// The length of the conntrack table.
    pub slots: u32,
    /// Upper bound on established connections.
    pub max_connections: u32,
    /// All of `nat-ports`. A source port in this range tells a peer's connection from a client's.
    pub nat_ports: Ports,
    /// The ports for SNAT to an address of this node.
    pub node_ports: Ports,
    /// The ports for SNAT to a VIP: this node's slice of `node_ports`.
    pub vip_ports: Ports,
    /// How many SNAT addresses the `NAT_ADDRESSES` map has for IPv6, and for IPv4.
    pub nat_addresses: [u32; 2],
    /// 1 if the connections of this host and its pods are balanced.
    pub local_clients: u16,
    /// 1 if any frontend has the role [`RoleFlags::STANDBY`].
    pub has_standby: u16,
    /// The id of the cgroup whose sockets count as this host's clients, or 0 for all sockets.
    pub cgroup: u64,
    /// The connections whose start and end the programs report to the agent.
    pub reported: ReportFilter,
    /// The `skb->tc_index` that marks this datapath's own packets. A multiple of 16, below 65,536.
    pub mark: u32,
    /// A count of route and neighbour changes, in 31 bits. A step outdates every entry's `client_hop`.
    pub hop_epoch: u32,
    /// When the agent froze the conntrack table to copy it, or 0. A frozen table takes no packet.
    pub frozen_at: Instant,
}

impl GlobalSettings {
    /// How long a freeze lasts unless it is renewed, in case the agent dies while it copies.
    pub const FREEZE_TIMEOUT: Ticks = Ticks::seconds(3);
}

/// The settings that release 0.1.0 lacks. They have a map of their own, and zeros are always safe.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct ExtraSettings {
    /// This node's token as an entry node.
    pub token: Token,
    /// 1 if no frontend's address has routes of its own, so that a local backend's reply keeps the
    /// route that the stack gave it.
    pub has_plain_routes: u32,
    /// Unused, and zero.
    pub padding: [u32; 5],
}

/// A choice of connections to report, stored as a mask over their [`State`].
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct ReportFilter(u32);

impl ReportFilter {
    /// No connection.
    pub const NONE: Self = Self(0);
    /// The connections with SNAT to a VIP, which peers replicate.
    pub const SNAT_TO_VIP: Self = Self(StateFlags::SNAT_TO_VIP.bits());
    /// Those and the connections with direct return: all that peers replicate.
    pub const REPLICATED: Self = Self(StateFlags::SNAT_TO_VIP.union(StateFlags::DIRECT).bits());
    /// Every balanced connection.
    pub const ALL: Self = Self(u32::MAX);

    /// Whether a connection in this state is reported.
    pub const fn matches(self, state: State) -> bool {
        self.0 & state.0 != 0
    }
}

/// An interface that the programs are attached to.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct InterfaceInfo {
    /// The interface's MAC address. Frames for any other are not ours. A tunnel has [`Mac::UNKNOWN`].
    pub mac: Mac,
    /// 1 if XDP can redirect frames to and from the interface.
    pub xdp: u8,
    /// The interface's role: [`UPLINK`](Self::UPLINK), [`LOCAL`](Self::LOCAL) or [`TRANSIT`](Self::TRANSIT).
    pub local: u8,
    /// The length of the longest IP packet that the interface takes.
    pub mtu: u32,
}

impl InterfaceInfo {
    /// The interface takes remote clients.
    pub const UPLINK: u8 = 0;
    /// The interface leads to the host itself or to a pod.
    pub const LOCAL: u8 = 1;
    /// The interface takes no clients, but replies may pass through it.
    ///
    /// Release 0.1.0 takes this for a pod that is gone, and detaches. It would stay on an uplink.
    pub const TRANSIT: u8 = 2;
}

/// What an endpoint is to the datapath, or, with [`Port::ANY`], what an address is.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct RoleFlags(u32);

bitflags! {
    impl RoleFlags: u32 {
        /// The endpoint is a backend.
        const BACKEND = 1 << 0;
        /// The endpoint is a frontend whose connections get SNAT to its own address, a VIP.
        const SNAT_TO_VIP = 1 << 1;
        /// The endpoint is a frontend with SNAT to a VIP that this host lacks, and must not send from.
        const STANDBY = 1 << 2;
        /// The address may be the source of another apilb's connections and probes.
        const PEER_SOURCE = 1 << 3;
        /// This node allocates SNAT ports on the address.
        const SNAT_SOURCE = 1 << 4;
        /// The endpoint is a frontend with `own-address: strict`.
        const STRICT = 1 << 5;
        /// The endpoint is a frontend with `forwarding: direct`. The programs do not read this.
        const DIRECT = 1 << 6;
    }
}

/// The prefilter's bitmap, with a bit for each port that a frontend or a backend has ever had.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct PortFilter {
    /// The bitmap, indexed by [`PortFilter::place`].
    pub words: [u32; 2048],
}

impl PortFilter {
    /// The index of the port's word in the bitmap, and the port's bit in that word.
    pub const fn place(port: Port) -> (usize, u32) {
        (port.0 as usize / 32, 1 << (port.0 % 32))
    }
}
