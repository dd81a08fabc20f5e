//! Balances a pod's SYN only once the node's policy, in netfilter or in a CNI's programs, has admitted it.
//!
//! Ingress on the pod's veth saves the SYN, and leaves it to the node. What shows consent depends on
//! where the SYN goes then:
//!
//! | The frontend's address is | The SYN has passed the policy when |
//! |---|---|
//! | Elsewhere | It is about to leave the host. A masquerade may have changed its source, but not its ISN. |
//! | The host's | The stack looks for a listener. It is told that there is none, and so sends a RST. |
//!
//! Egress rebuilds that SYN or RST into the saved SYN, and recirculates it. A policy's own RST looks
//! the same as the stack's, but comes with no look-up.

#![expect(clippy::needless_borrows_for_generic_args, reason = "a copy would take more stack")]

use aya_ebpf::bindings::BPF_ANY;
use lb_common::{
    layout::{InterfaceInfo, Pool},
    net::{Address, Hop, Port, Tuple},
    tcp::TcpFlags,
    time::Ticks,
};

use crate::{
    packet::{self, Packet as _, Segment, Tc},
    sys::{
        self, Attempt, MapPtr, field,
        maps::{self, PodSyn},
    },
};

/// How long a saved SYN counts. The stack may hold it while it finds a neighbour.
const TIMEOUT: Ticks = Ticks::seconds(5);

/// The key of a SYN that leaves the host: its tuple, with the ISN for a source.
#[inline(always)]
fn departure_key(segment: &Segment) -> Tuple {
    let source = Address::from_ipv4(segment.fields().seq);
    Tuple { source, source_port: Port::ANY, ..*segment.tuple() }
}

#[inline(always)]
fn recent(key: &Tuple) -> Option<MapPtr<PodSyn>> {
    maps::pod_syn(key).filter(|syn| field!(syn, PodSyn.asked).get().is_within(TIMEOUT, sys::now()))
}

/// Saves a pod's SYN to `frontend`, which is about to be left to the node.
#[inline(always)]
pub(crate) fn ask(packet: &mut Tc, segment: &Segment, frontend: u32) -> Option<()> {
    let is_on_host = field!(maps::pool(frontend)?, Pool.local).get() != 0;
    let key = if is_on_host { *segment.tuple() } else { departure_key(segment) };
    let blank: PodSyn = bytemuck::cast(sys::zeros::<{ size_of::<PodSyn>() / 4 }>());
    maps::POD_SYNS.insert(&key, &blank, BPF_ANY.into()).ok()?;
    let syn = maps::pod_syn(&key)?;
    field!(syn, PodSyn.tuple).set(*segment.tuple());
    field!(syn, PodSyn.hop).set(packet::return_hop(packet).ok()?);
    field!(syn, PodSyn.isn).set(segment.fields().seq);
    packet::save_syn(packet, segment, field!(syn, PodSyn.saved))?;
    field!(syn, PodSyn.asked).set(sys::now());
    Some(())
}

/// Notes that the stack looks for a listener for `tuple`. Returns whether it must find none.
#[inline(always)]
pub(crate) fn on_socket_look_up(tuple: &Tuple) -> bool {
    recent(tuple).map(|syn| field!(syn, PodSyn.has_arrived).set(1)).is_some()
}

/// Whether a segment that leaves is of a kind that [`resume`] may take.
#[inline(always)]
pub(super) fn may_show_consent(packet: &Tc, segment: &Segment) -> bool {
    segment.flags().contains(TcpFlags::RST)
        || (segment.flags().is_initial_syn() && !packet.is_from_host())
}

/// Replaces a segment that shows the policy's consent with the pod's SYN, and recirculates that.
#[inline(always)]
pub(crate) fn resume(packet: &mut Tc, segment: &Segment) -> Attempt {
    let is_syn = segment.flags().is_initial_syn();
    let key = if is_syn { departure_key(segment) } else { segment.tuple().reversed() };
    let Some(syn) = recent(&key) else { return Attempt::Declined };
    let isn = field!(syn, PodSyn.isn).get();
    let is_admitted = if is_syn {
        // A bridge takes a frame to another pod past the policy.
        maps::interface_role(packet.interface()) != InterfaceInfo::LOCAL
    } else {
        field!(syn, PodSyn.has_arrived).get() != 0
    };
    if !is_admitted || segment.has_ip_options() {
        return Attempt::Declined;
    }
    let to_pod = field!(syn, PodSyn.hop).get();
    let from_pod = Hop { neighbour: to_pod.own, own: to_pod.neighbour, ..to_pod };
    let (tuple, saved) = (field!(syn, PodSyn.tuple), field!(syn, PodSyn.saved));
    let built = packet::replace_with_syn(packet, tuple, isn, saved);
    // The removal fails if the element was given to another SYN, so all that was read is its own.
    if built.is_ok()
        && maps::POD_SYNS.remove(&key).is_ok()
        && packet.recirculate(&from_pod, 0).is_ok()
    {
        Attempt::Sent
    } else {
        Attempt::Failed
    }
}
