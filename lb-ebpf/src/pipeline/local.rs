//! The rules for clients and backends on this host.

use lb_common::{
    layout::{InterfaceInfo, Pool, RoleFlags},
    net::{Port, Tuple},
    tcp::{Side, StateFlags},
};

use super::Steps as _;
use crate::{
    conntrack::{Entry, table},
    packet::{Packet, Segment, Tc},
    sys::{MapPtr, field, maps, setting, sockets::Socket},
};

/// Whether the frame comes from this host or one of its pods, and not from an uplink.
#[inline(always)]
pub(super) fn is_local_client(packet: &impl Packet) -> bool {
    packet.is_on_loopback() || maps::interface_role(packet.interface()) == InterfaceInfo::LOCAL
}

/// Whether the segment's frontend takes local clients. A loopback frontend has no others.
#[inline(always)]
pub(super) fn serves_local_clients(segment: &Segment) -> bool {
    setting!(local_clients) != 0 || segment.tuple().destination.is_loopback()
}

/// Whether a SYN that the host sends needs a conntrack entry.
#[inline(always)]
pub(super) fn needs_entry(packet: &mut Tc, segment: &Segment) -> bool {
    let frontend = maps::frontend(&segment.tuple().receiver()).map(MapPtr::get);
    let is_balanced = frontend.is_some_and(|frontend| {
        serves_local_clients(segment)
            && packet.is_from_cgroup(setting!(cgroup))
            && !packet.targets_backend(frontend, segment.tuple(), true)
    });
    is_balanced || (packet.is_on_loopback() && clashing_entry(segment).is_some())
}

/// For a SYN straight to a local backend: the balanced connection that has the same tuple after DNAT.
///
/// A client may use one source port for a frontend and for the backend's own address at once. The
/// second connection then needs an entry too, which gives it another port by SNAT.
#[inline(always)]
pub(super) fn clashing_entry(segment: &Segment) -> Option<Entry> {
    if !segment.flags().is_initial_syn() {
        return None;
    }
    let (entry, side) = table::find(&segment.tuple().reversed())?;
    (side == Side::Backend && entry.state().contains(StateFlags::LOCAL_BACKEND)).then_some(entry)
}

/// Whether a SYN to a frontend that is also a backend's address is meant for that backend.
///
/// Another apilb's connections and probes are, or they would be balanced twice. So are the SYNs of
/// local clients, unless the backend is on this host, does not listen, and is not strict about it.
#[inline(always)]
pub(crate) fn targets_backend(
    packet: &impl Packet,
    frontend: u32,
    tuple: &Tuple,
    local_client: bool,
) -> bool {
    let roles = maps::roles(&tuple.destination, tuple.destination_port);
    if !roles.contains(RoleFlags::BACKEND) {
        return false;
    }
    let is_on_host = maps::pool(frontend).is_some_and(|pool| field!(pool, Pool.local).get() != 0);
    if local_client
        && (!is_on_host
            || roles.contains(RoleFlags::STRICT)
            || packet.find_socket(tuple) != Socket::None)
    {
        return true;
    }
    is_on_host
        && setting!(nat_ports).contains(tuple.source_port)
        && maps::roles(&tuple.source, Port::ANY).contains(RoleFlags::PEER_SOURCE)
}
