//! Which SYNs to a frontend are left to the server that they name.

use lb_common::{
    layout::{Interface, Pool, Roles},
    net::{Port, Tuple},
};

use crate::{
    admit,
    maps::{self, setting},
    packet::{Packet, Receiver, Segment, Steps as _, Tc},
    shared::{Shared, field},
};

/// Whether the frame comes from this host or one of its pods.
#[inline(always)]
pub fn is_inner(packet: &impl Packet) -> bool {
    packet.is_on_loopback()
        || maps::interface(packet.interface())
            .is_some_and(|interface| field!(interface, Interface.inner).get() != 0)
}

/// Whether a SYN that the host sends needs an entry.
#[inline(always)]
pub fn is_balanced(packet: &mut Tc, segment: &Segment) -> bool {
    let frontend = maps::frontend(&segment.tuple.receiver()).map(Shared::get);
    let is_wanted = frontend.is_some_and(|frontend| {
        setting!(local_clients) != 0
            && packet.is_from_cgroup(setting!(cgroup))
            && !packet.means_the_backend(frontend, &segment.tuple, true)
    });
    is_wanted || (packet.is_on_loopback() && admit::shadowed(segment).is_some())
}

/// Whether a SYN to a frontend that is also a backend's address is meant for that backend.
///
/// Another apilb's connections and probes are, or they would be balanced twice. So are those from
/// this host and its pods, unless the backend is here and does not listen.
#[inline(always)]
pub fn means_the_backend(packet: &impl Packet, frontend: u32, tuple: &Tuple, inner: bool) -> bool {
    if !maps::roles(&tuple.destination, tuple.destination_port).has(Roles::BACKEND) {
        return false;
    }
    let is_here = maps::pool(frontend).is_some_and(|pool| field!(pool, Pool.local).get() != 0);
    if inner && (!is_here || packet.receiver(tuple) != Receiver::Nobody) {
        return true;
    }
    is_here
        && setting!(kin_ports).contain(tuple.source_port)
        && maps::roles(&tuple.source, Port::ANY).has(Roles::KIN)
}
