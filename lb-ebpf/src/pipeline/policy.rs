//! Balances a pod's SYN only once the node's policy, in netfilter or in a CNI's programs, has admitted it.
//!
//! Ingress on the pod's veth saves the SYN, and leaves it to the node. What shows consent depends on
//! where the SYN goes then:
//!
//! | The frontend's address is | The SYN has passed the policy when |
//! |---|---|
//! | Elsewhere | It is about to leave the host. A masquerade may have changed its source, but not its ISN. |
//! | The host's | The stack looks for a listener, is told that there is none, and sends a RST. |
//!
//! Egress rebuilds that SYN or RST into the saved SYN, and recirculates it.
//!
//! A policy may send a RST too, so the stack's must show two signs. A listener was looked for, though a
//! `socket` match does that before the policy has run. And the RST has a DSCP, which the stack copies
//! from the SYN and netfilter leaves at 0, though a rule may set one.

#![expect(clippy::needless_borrows_for_generic_args, reason = "a copy would take more stack")]

use aya_ebpf::bindings::BPF_ANY;
use lb_common::{
    layout::InterfaceInfo,
    net::{Address, Endpoint, Hop, Port, Tuple},
    tcp::TcpFlags,
    time::Ticks,
};

use crate::{
    packet::{self, Packet as _, Segment, Tc},
    sys::{
        self, Attempt, field,
        maps::{self, PodSyn, PodTuple},
    },
};

/// How long a saved SYN counts. The stack may hold it while it finds a neighbour.
const TIMEOUT: Ticks = Ticks::seconds(5);

/// What a new element starts as. The stack has no room for it.
static BLANK: PodSyn = bytemuck::must_cast([0_u32; size_of::<PodSyn>() / 4]);

/// The key of a saved SYN: its tuple, with the sequence number that follows it in place of the source.
#[inline(always)]
fn key(frontend: Endpoint, next_seq: u32) -> Tuple {
    Tuple {
        source: Address::from_ipv4(next_seq),
        destination: frontend.address,
        source_port: Port::ANY,
        destination_port: frontend.port,
    }
}

/// Saves a pod's SYN, which is about to be left to the node.
#[inline(always)]
pub(crate) fn ask(packet: &mut Tc, segment: &Segment) -> Option<()> {
    let (tuple, isn, asked) = (segment.tuple(), segment.fields().seq, sys::now());
    let key = key(tuple.receiver(), segment.fields().next_seq());
    maps::POD_SYNS.insert(&key, &BLANK, BPF_ANY.into()).ok()?;
    let syn = maps::pod_syn(&key)?;
    field!(syn, PodSyn.tuple).set(*tuple);
    field!(syn, PodSyn.hop).set(packet::return_hop(packet).ok()?);
    field!(syn, PodSyn.isn).set(isn);
    packet::save_syn(packet, segment, field!(syn, PodSyn.saved))?;
    field!(syn, PodSyn.asked).set(asked);
    let saved = field!(syn, PodSyn.tuple);
    maps::POD_TUPLES
        .insert(saved.as_ref(), PodTuple { asked, has_arrived: 0 }, BPF_ANY.into())
        .ok()?;
    packet::set_some_dscp(packet, tuple.source.is_ipv4())
}

/// Notes that a listener for `tuple` is looked for. Returns whether none must be found.
#[inline(always)]
pub(crate) fn on_socket_look_up(tuple: &Tuple) -> bool {
    let asked = maps::pod_tuple(tuple)
        .filter(|it| field!(it, PodTuple.asked).get().is_within(TIMEOUT, sys::now()));
    asked.map(|it| field!(it, PodTuple.has_arrived).set(1)).is_some()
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
    let (is_syn, fields) = (segment.flags().is_initial_syn(), segment.fields());
    let key = if is_syn {
        key(segment.tuple().receiver(), fields.next_seq())
    } else {
        key(segment.tuple().sender(), fields.ack)
    };
    let Some(syn) = maps::pod_syn(&key) else { return Attempt::Declined };
    let tuple = field!(syn, PodSyn.tuple);
    let is_admitted = if is_syn {
        // A bridge takes a frame to another pod past the policy.
        maps::interface_role(packet.interface()) != InterfaceInfo::LOCAL
    } else {
        packet::has_dscp(packet, key.destination.is_ipv4())
            && maps::pod_tuple(tuple.as_ref())
                .is_some_and(|it| field!(it, PodTuple.has_arrived).get() != 0)
    };
    let is_recent = field!(syn, PodSyn.asked).get().is_within(TIMEOUT, sys::now());
    if !is_admitted || !is_recent || segment.has_ip_options() {
        return Attempt::Declined;
    }
    let _ = maps::POD_TUPLES.remove(tuple.as_ref());
    let to_pod = field!(syn, PodSyn.hop).get();
    let from_pod = Hop { neighbour: to_pod.own, own: to_pod.neighbour, ..to_pod };
    let (isn, saved) = (field!(syn, PodSyn.isn).get(), field!(syn, PodSyn.saved));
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
