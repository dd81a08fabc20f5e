//! What the datapath counts. The numbers index the pinned `COUNTERS` map: add, but never renumber.

/// The length of the `COUNTERS` map, with room for more counters.
pub const SLOTS: usize = if cfg!(feature = "next-layout") { 128 } else { 64 };

macro_rules! counters {
    ($(#[$doc:meta])* $kind:ident { $($(#[$about:meta])* $variant:ident = $index:literal $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Eq, PartialEq)]
        #[repr(u8)]
        pub enum $kind {
            $($(#[$about])* $variant = $index,)*
        }

        impl $kind {
            /// Every variant, with its name in `status`.
            pub const ALL: &[(Self, &str)] = &[$((Self::$variant, $name),)*];
        }

        impl From<$kind> for u32 {
            fn from(counter: $kind) -> Self {
                counter as Self
            }
        }
    };
}

counters! {
    /// Where a program runs.
    Hook {
        /// XDP, in the driver.
        Xdp = 0 "xdp",
        /// tc ingress.
        Ingress = 1 "ingress",
        /// tc egress.
        Egress = 2 "egress",
    }
}

counters! {
    /// The path that a packet of ours took.
    Path {
        /// XDP applied NAT and forwarded the packet.
        Xdp = 0 "xdp",
        /// tc applied NAT and forwarded the packet.
        Tc = 1 "tc",
        /// The packet got NAT on its way to or from this host's own stack.
        Local = 2 "local",
        /// XDP left the packet to tc, which counts it again.
        Deferred = 3 "deferred",
        /// A backend's refusal, turned back into the client's SYN for another try.
        Retried = 4 "retried",
        /// This host sent the packet, and egress redirected it to tc ingress, which counts it again.
        Looped = 5 "looped",
        /// An ICMP error, translated and passed on.
        Icmp = 6 "icmp",
        /// The fast path handled the packet. `xdp`, `tc` or `local` counts it too.
        FastPath = 7 "fast_path",
        /// The slow path handled the packet, and had to fill the flow cache for its tuple. `xdp`,
        /// `tc` or `local` counts it too.
        FlowCacheMiss = 8 "flow_cache_misses",
        /// A pod's SYN, left to the node's policy before it is balanced.
        PolicyAsked = 9 "policy_asked",
        /// Such a SYN that the policy admitted, sent to tc ingress, which counts it again.
        PolicyAdmitted = 10 "policy_admitted",
        /// A client's packet that was handed over to its backend's node. `xdp` or `tc` counts it too.
        Direct = 11 "direct",
        /// A report to an entry node, at the node that sends it and at the one that takes it.
        Report = 12 "direct_reports",
        /// A SYN that got NAT, since the client's handshake with direct return had failed.
        DirectFallback = 13 "direct_fallbacks",
        /// The packet is of a straight connection to a backend. It was tracked, and is unchanged.
        Guarded = 14 "guarded",
        /// Such a packet of a client's that `guard` has no established entry for: the table has no
        /// room, or no reply has been seen. It is unchanged.
        Unguarded = 15 "unguarded",
    }
}

counters! {
    /// Why a packet of ours was not forwarded. Those below 32 are refusals.
    DropReason {
        /// The frontend has no usable backend.
        NoBackend = 16 "no_backend",
        /// `max-connections` are established.
        TableFull = 17 "table_full",
        /// The chosen backend has no free SNAT port.
        NoPort = 18 "no_port",
        /// The segment belongs to no connection, and the frontend's address is not the host's.
        NoConnection = 19 "no_connection",
        /// The agent has reset the connection.
        BackendLost = 20 "backend_lost",
        /// The client has `max-connections-per-client` connections to the service.
        ClientLimit = 21 "client_limit",
        /// The client is not in `allow`.
        NotAllowed = 32 "not_allowed",
        /// The packet is shorter than its headers say.
        Truncated = 33 "truncated",
        /// A header is invalid.
        Malformed = 34 "malformed",
        /// An IP fragment.
        Fragment = 35 "fragment",
        /// An IPv6 routing header, too many extension headers, or IP options on a segment to refuse.
        IpOptions = 36 "ip_options",
        /// The TTL or hop limit ran out.
        HopLimit = 37 "hop_limit",
        /// The segment does not fit the handshake so far, or is a RST for no connection.
        OutOfState = 38 "out_of_state",
        /// The host has no route to the connection's backend.
        NoRoute = 39 "no_route",
        /// Another CPU changed the connection at that moment. The sender will retransmit.
        Contended = 40 "contended",
        /// A kernel helper or map look-up failed.
        Internal = 41 "internal",
        /// The conntrack table is being copied to one of another size. The sender will retransmit.
        Resizing = 42 "resizing",
        /// The packet is longer than the MTU of its egress interface. The sender is told so by ICMP.
        TooBig = 43 "too_big",
        /// The frontend has SNAT to a VIP that this host does not have now.
        Standby = 44 "standby",
        /// An unknown client's first SYN during a flood. The sender is prompted to repeat it.
        Challenged = 45 "challenged",
    }
}

impl DropReason {
    /// Whether the sender is answered with a RST.
    pub const fn is_refusal(self) -> bool {
        (self as u8) < Self::NotAllowed as u8
    }
}
