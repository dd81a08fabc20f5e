//! Tracks the host's and its pods' straight connections to a backend, so that the agent can reset them.
//!
//! They are seen where they leave the host, after any NAT of netfilter's. Nothing here changes or drops
//! a frame: a connection that cannot be tracked goes on as it would with no apilb.

use lb_common::{
    layout::{IndexValue, InterfaceInfo},
    net::Tuple,
    tcp::{Phase, Side},
};

use super::forward;
use crate::{
    conntrack::{
        self,
        table::{self, Lookup},
    },
    packet::{Segment, Tc},
    select::NO_BACKEND,
    sys::{self, MapPtr, Outcome, maps},
};

/// The index of the backend for whose sake a segment that leaves should get an entry, or [`NO_BACKEND`].
///
/// Data counts as well as a SYN, since a watch may be older than `guard`.
#[inline(always)]
pub(super) fn backend_of(packet: &Tc, segment: &Segment) -> u32 {
    let flags = segment.flags();
    if !(flags.is_initial_syn() || flags.is_data_or_ack()) || packet.is_from_probe() {
        return NO_BACKEND;
    }
    guarded_backend(segment.tuple(), packet.way_in())
}

/// The same for a segment with `tuple`, which came in by the interface `way_in`, or by none with 0.
#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
pub(super) extern "C" fn guarded_backend(tuple: &Tuple, way_in: u32) -> u32 {
    let is_uplink = |it: MapPtr<InterfaceInfo>| it.as_ref().local == InterfaceInfo::UPLINK;
    let backend = sys::checked(tuple).and_then(|tuple| maps::guarded_backend(&tuple.receiver()));
    // What is routed through this host is another's to look after.
    let backend = backend.filter(|_| !maps::interface(way_in).is_some_and(is_uplink));
    backend.map_or(NO_BACKEND, MapPtr::get)
}

/// Tracks a segment whose entry [is transparent](conntrack::Entry::is_transparent).
#[inline(always)]
pub(crate) fn observe(packet: &Tc, segment: &Segment, found: Lookup) -> Outcome {
    let Some((entry, side)) = found.entry() else { return Outcome::Foreign };
    if table::is_frozen() || segment.defect().is_some() {
        return Outcome::Foreign;
    }
    let mut translated: Tuple = bytemuck::cast(sys::zeros::<9>());
    // The two ends judge a segment that does not fit, as they would with no apilb.
    let _ = conntrack::track(&entry, side, segment.fields(), &mut translated);
    let state = entry.state();
    if !state.is_guarded() {
        // The reservation may be older than `guard`.
        let backend = if side == Side::Client { backend_of(packet, segment) } else { NO_BACKEND };
        if backend != NO_BACKEND && state.is_established() {
            entry.guard(backend);
        }
        return Outcome::Local;
    }
    if state.allows_client_fast_path() {
        forward::fill_flow_cache(segment.tuple(), IndexValue::new(entry.slot(), side).0);
    }
    let lacks_reply = state.phase() == Phase::SynSent && !segment.flags().is_initial_syn();
    if lacks_reply && side == Side::Client { Outcome::Unguarded } else { Outcome::Guarded }
}
