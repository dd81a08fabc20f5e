//! Direct return at the entry node, which sees a connection's client and hears of its backend only in
//! reports. [`handed_over`](super::handed_over) is the other end.
//!
//! The SYN-ACK goes straight to the client, so each handshake tests that client's own path. Where it
//! fails, the client's next SYN gets NAT.

use lb_common::{
    counters::{DropReason, Path},
    hash,
    layout::{
        Backend, BackendFlags, DIRECT_PORTS, DirectRoute, DirectRouteKey, ExtraSettings,
        IndexValue, SynCounts, TestAnswer,
    },
    net::{Endpoint, Port, Tuple},
    tcp::{Phase, Side, TcpFlags},
    time::Ticks,
};

use super::{Steps, next_hop};
use crate::{
    conntrack::{
        self, Entry,
        table::{self, Lookup},
    },
    observe::counters,
    packet::{self, Packet, Segment, Tc},
    sys::{
        self, MapPtr, Outcome, Verdict, field,
        maps::{self, NatClient},
    },
};

/// A client that repeats its SYN this long after the first has missed more than one SYN-ACK.
const LOST_SYN_ACKS: Ticks = Ticks::milliseconds(1500);
/// How long such a client gets NAT.
const NAT_TIME: Ticks = Ticks::seconds(600);
/// Upper bound on how long after a replica its route is written, if it has one.
const ROUTE_DELAY: Ticks = Ticks::seconds(3);

/// Whether the backend with this index has direct return.
#[inline(always)]
pub(super) fn is_direct(backend: u32) -> bool {
    maps::backend(backend).is_some_and(|it| it.as_ref().flags().contains(BackendFlags::DIRECT))
}

/// The port to hand a new connection with `tuple` over to, as a number. 0 if it must get NAT.
#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
pub(super) extern "C" fn direct_port_for(tuple: &Tuple, backend: u32) -> u32 {
    let port = || {
        let tuple = sys::checked(tuple)?;
        let (client, fingerprint) = nat_client(tuple)?;
        let needs_nat = field!(client, NatClient.fingerprint).get() == fingerprint
            && field!(client, NatClient.since).get().is_within(NAT_TIME, sys::now());
        // The backend's host would take its own address as spoofed.
        if needs_nat || maps::backend(backend)?.as_ref().endpoint.address == tuple.source {
            return None;
        }
        let route = route(tuple, backend)?;
        (field!(route, DirectRoute.is_usable).get() != 0).then(|| route.as_ref().port)
    };
    port().unwrap_or(Port::ANY).0.into()
}

#[inline(always)]
fn route(original: &Tuple, backend: u32) -> Option<MapPtr<DirectRoute>> {
    maps::direct_route(&DirectRouteKey {
        address: original.destination,
        port: original.destination_port,
        backend: sys::low_half(backend),
    })
}

/// The place of the sender of `tuple` among the clients that need NAT, and its fingerprint.
#[inline(always)]
fn nat_client(tuple: &Tuple) -> Option<(MapPtr<NatClient>, u32)> {
    let [fingerprint, place] = bytemuck::cast(hash::endpoint(&tuple.source, Port::ANY));
    Some((maps::nat_client(place)?, fingerprint))
}

/// Writes the second tuple of a busy slot whose connection is handed over to `port`.
#[inline(always)]
pub(super) fn set_route(entry: &Entry, backend: u32, port: Port) -> Option<()> {
    let (backend, reply) =
        (field!(maps::backend(backend)?, Backend.endpoint), entry.tuple(Side::Backend));
    field!(reply, Tuple.source).set(field!(backend, Endpoint.address).get());
    field!(reply, Tuple.source_port).set(field!(backend, Endpoint.port).get());
    field!(reply, Tuple.destination).set(field!(entry.tuple(Side::Client), Tuple.source).get());
    entry.direct_port().set(port);
    Some(())
}

/// Makes sure that an entry which hands over has its direct port. A replica starts without.
#[inline(always)]
pub(super) fn ensure_port(entry: &Entry) -> Result<(), DropReason> {
    let has_port = !entry.state().hands_over()
        || entry.direct_port().get() != Port::ANY
        || direct_find_port(entry.slot());
    match has_port {
        true => Ok(()),
        false if entry.idle(sys::now()) < ROUTE_DELAY => Err(DropReason::NoRoute),
        false => Err(DropReason::NoConnection),
    }
}

/// A route serves an open connection even while it is not usable for new ones.
#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn direct_find_port(slot: u32) -> bool {
    let find = || {
        let entry = Entry::at(slot)?;
        let route = route(entry.tuple(Side::Client).as_ref(), entry.backend())?;
        entry.state().hands_over().then(|| entry.direct_port().set(route.as_ref().port))
    };
    find().is_some()
}

/// Upon a repeated SYN: whether the entry has direct return, and its client misses the SYN-ACKs.
#[inline(always)]
pub(super) fn misses_syn_acks(entry: &Entry) -> bool {
    entry.state().hands_over()
        && entry.state().phase() == Phase::SynReceived
        && entry.age(sys::now()) > LOST_SYN_ACKS
}

/// Notes that the handshake in `slot` has failed, and that its client is about to get NAT.
#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
pub(super) extern "C" fn direct_fall_back(slot: u32) -> bool {
    let note = || {
        let entry = Entry::at(slot)?;
        counters::count(Path::DirectFallback);
        let failed = field!(maps::syn_counts(entry.backend())?, SynCounts.direct_failed);
        failed.set(failed.get().wrapping_add(1));
        // An unanswered SYN may be the backend's fault, and the agent has it repeated sooner.
        if entry.state().phase() == Phase::SynReceived {
            let (client, fingerprint) = nat_client(entry.tuple(Side::Client).as_ref())?;
            client.set(NatClient { fingerprint, since: sys::now() });
        }
        Some(())
    };
    note().is_some()
}

/// The length of the longest IP packet that the entry's client may send, if it is handed over.
#[inline(always)]
pub(super) fn mtu(entry: &Entry) -> Option<u32> {
    let backend = maps::backend(entry.backend()).filter(|_| entry.state().hands_over())?;
    Some(backend.as_ref().direct_mtu())
}

/// Whether the segment is of the kind that carries a report, or answers a test.
#[inline(always)]
pub(super) fn may_be_report(segment: &Segment) -> bool {
    let tuple = segment.tuple();
    tuple.source_port == tuple.destination_port
        && DIRECT_PORTS.contains(tuple.source_port)
        && segment.flags().contains(TcpFlags::RST)
}

/// If the segment carries a report with this node's token, has it [stand for](Segment::is_report) the
/// reported one, and finds its entry. Notes the answer to a test.
#[inline(always)]
pub(crate) fn take_report(packet: &mut impl Packet, segment: &mut Segment) -> Option<Lookup> {
    let mut report = packet::blank_report();
    if packet::read_report(packet, segment, &mut report).is_none() {
        maps::direct_test(segment.fields().seq)?.set(TestAnswer::CLOSED);
        return None;
    }
    if !field!(maps::extra_settings()?, ExtraSettings.token).equals(&report.token) {
        return None;
    }
    packet::stand_for_reported(segment, &report);
    let Some((entry, _)) = table::find(&report.tuple) else {
        maps::direct_test(segment.fields().seq)?.set(TestAnswer::REPORTED);
        return None;
    };
    // The client may have been given another backend since.
    let from = segment.tuple();
    let has_port = || entry.direct_port().get() == from.source_port;
    let is_its_backend = entry.state().hands_over()
        && field!(entry.tuple(Side::Backend), Tuple.source).equals(&from.source)
        && (has_port() || (direct_find_port(entry.slot()) && has_port()));
    is_its_backend.then(|| Lookup::new(IndexValue::new(entry.slot(), Side::Backend), entry.state()))
}

/// Tracks a reported segment. A RST is passed on, since the backend's node may have had no entry by
/// which to send it.
#[inline(always)]
pub(crate) fn on_report<P: Steps>(packet: &mut P, segment: &Segment, found: Lookup) -> Verdict {
    let (entry, _) = found.entry().ok_or(DropReason::Internal)?;
    let is_rst = segment.flags().contains(TcpFlags::RST);
    if is_rst && P::CAN_DEFER {
        return Ok(Outcome::Deferred);
    }
    let mut translated: Tuple = bytemuck::cast(sys::zeros::<9>());
    conntrack::track(&entry, Side::Backend, segment.fields(), &mut translated)?;
    if !is_rst || segment.has_ip_options() {
        return Ok(Outcome::Consumed);
    }
    if !packet.replace_with_rst(&translated, segment) {
        return Err(DropReason::Internal);
    }
    packet.send(&next_hop::to(&entry, Side::Client)?).map(|()| Outcome::Forwarded)
}

/// Replaces a report with the RST that it stands for.
#[inline(always)]
pub(crate) fn replace_with_rst(packet: &mut Tc, tuple: &Tuple, segment: &Segment) -> Option<()> {
    packet::replace_with_segment(packet, tuple, segment.fields(), &[]).ok()
}
