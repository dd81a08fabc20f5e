//! The kinds of NAT that a connection can have.

use super::StateFlags;

const LOCAL_CLIENT: u32 = StateFlags::LOCAL_CLIENT.bits();
const LOCAL_BACKEND: u32 = StateFlags::LOCAL_BACKEND.bits();
const DIRECT: u32 = StateFlags::DIRECT.bits();

/// Where a connection's ends are, and which NAT it gets. The mode is fixed when the entry is created.
///
/// The state word stores it as [`StateFlags`], of which no other combination occurs.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[repr(u32)]
pub enum Mode {
    /// A remote client and a remote backend: DNAT, and SNAT to an address of this node.
    SnatToNode = 0,
    /// A remote client: DNAT, and SNAT to the frontend's VIP, so that a peer can take it over.
    SnatToVip = StateFlags::SNAT_TO_VIP.bits(),
    /// A client on this host or in a pod, and a remote backend: DNAT, and SNAT to this node.
    LocalClient = LOCAL_CLIENT,
    /// A remote client and a backend on this host: DNAT only, unless the client's port clashes.
    LocalBackend = LOCAL_BACKEND,
    /// Both ends on this host: DNAT only, unless the client's port clashes.
    LocalClientAndBackend = LOCAL_CLIENT | LOCAL_BACKEND,
    /// A remote client with direct return: DNAT to a direct port of the backend's node, which answers it.
    Direct = DIRECT,
    /// The same connection at the backend's node, which may be its entry node too. It is as
    /// [`LocalBackend`](Self::LocalBackend), but any peer may hand its segments over.
    DirectLocal = DIRECT | LOCAL_BACKEND,
    /// Not balanced: the host's or a pod's own connection to a backend, from a port that SNAT also
    /// uses. Its entry keeps balanced connections off that port.
    PortReservation = StateFlags::PORT_RESERVATION.bits(),
    /// The same from any port, to a backend with `guard`, so that it can be reset when that is lost.
    Guarded = StateFlags::PORT_RESERVATION.bits() | LOCAL_CLIENT,
}

impl Mode {
    /// The mode of a balanced connection. A local client never follows a VIP, so it ignores `snat_to_vip`.
    #[inline]
    pub const fn balanced(local_client: bool, local_backend: bool, snat_to_vip: bool) -> Self {
        match (local_client, local_backend) {
            (true, true) => Self::LocalClientAndBackend,
            (true, false) => Self::LocalClient,
            (false, _) if snat_to_vip => Self::SnatToVip,
            (false, true) => Self::LocalBackend,
            (false, false) => Self::SnatToNode,
        }
    }

    /// The mode that a state word's flags store.
    #[inline]
    pub(super) const fn of(flags: StateFlags) -> Self {
        if flags.contains(StateFlags::PORT_RESERVATION) {
            let is_guarded = flags.contains(StateFlags::LOCAL_CLIENT);
            return if is_guarded { Self::Guarded } else { Self::PortReservation };
        }
        if flags.contains(StateFlags::DIRECT) {
            let is_local = flags.contains(StateFlags::LOCAL_BACKEND);
            return if is_local { Self::DirectLocal } else { Self::Direct };
        }
        Self::balanced(
            flags.contains(StateFlags::LOCAL_CLIENT),
            flags.contains(StateFlags::LOCAL_BACKEND),
            flags.contains(StateFlags::SNAT_TO_VIP),
        )
    }

    /// The flags that store the mode in a state word.
    #[inline]
    pub const fn flags(self) -> StateFlags {
        StateFlags::from_bits_retain(self as u32)
    }

    /// Whether the backend's segments come from this host's own stack.
    #[inline]
    pub const fn has_local_backend(self) -> bool {
        self.flags().contains(StateFlags::LOCAL_BACKEND)
    }

    /// Whether the backend sees the client's own address, and its port too if that is free.
    #[inline]
    pub const fn keeps_source(self) -> bool {
        self.flags().intersects(StateFlags::LOCAL_BACKEND.union(StateFlags::PORT_RESERVATION))
    }
}
