//! Uses every public name of release 0.1.0 as an outside program would, and checks that the map
//! values still have that release's bytes.

#![expect(deprecated, reason = "the released names are the subject")]

use core::{
    mem::offset_of,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use bytemuck::{Zeroable as _, must_cast};
use lb_common::{
    checksum::Sum,
    counters::{self, DropReason, Hook, Path},
    hash,
    layout::{self, *},
    net::{Address, Endpoint, Hop, Mac, Port, Tuple},
    ports::{self, Ports},
    tcp::{Answer, Control, Flags, Marks, Phase, SeqState, Side, State, Track},
    time::{Instant, Ticks},
};

/// Asserts each field's type and offset, and that the struct has no other field. With a second name
/// for the struct and each field, asserts that today's struct has the same offsets.
macro_rules! fields {
    ($old:ident { $($field:ident: $type:ty = $offset:literal),* }) => {
        let $old { $($field),* } = $old::zeroed();
        $(let _: $type = $field; assert_eq!(offset_of!($old, $field), $offset);)*
    };
    ($old:ident as $new:ident { $($field:ident as $now:ident: $type:ty = $offset:literal),* }) => {
        fields!($old { $($field: $type = $offset),* });
        $(assert_eq!(offset_of!($new, $now), $offset);)*
    };
}

#[test]
fn map_values_keep_their_fields_and_offsets() {
    fields!(Settings as GlobalSettings {
        slots as slots: u32 = 0,
        max_connections as max_connections: u32 = 4,
        kin_ports as nat_ports: Ports = 8,
        node_ports as node_ports: Ports = 12,
        shared_ports as vip_ports: Ports = 16,
        nat_addresses as nat_addresses: [u32; 2] = 20,
        local_clients as local_clients: u16 = 28,
        has_standby as has_standby: u16 = 30,
        cgroup as cgroup: u64 = 32,
        reported as reported: u32 = 40,
        mark as mark: u32 = 44,
        hop_epoch as hop_epoch: u32 = 48,
        frozen_at as frozen_at: Instant = 52
    });
    fields!(Interface as InterfaceInfo {
        mac as mac: Mac = 0, xdp as xdp: u8 = 6, inner as local: u8 = 7, mtu as mtu: u32 = 8
    });
    fields!(Connection as ConntrackEntry {
        state as state: State = 0,
        backend as backend: u16 = 4,
        handshake as handshake: u16 = 6,
        tuples as tuples: [Tuple; 2] = 8,
        marks as seq: [Marks; 2] = 80,
        client_hop as client_hop: Hop = 104,
        hop_epoch as hop_epoch: u32 = 120,
        opened as opened: Instant = 124
    });
    fields!(Marks as SeqState {
        end as next_seq: u32 = 0, acknowledged as last_ack: u32 = 4, seen as last_seen: Instant = 8
    });
    fields!(Handshake as SavedSyn {
        slot as slot: u32 = 0,
        state as state: State = 4,
        word as offset_flags_window: u32 = 8,
        options as options: [u32; 10] = 12,
        hops as ttl: u16 = 52,
        retries as retries: u16 = 54
    });
    fields!(Totals {
        established: u32 = 0,
        next_handshake: u32 = 4,
        next_sweep: u32 = 8,
        last_logged: Instant = 12,
        lost_events: u32 = 16
    });
    fields!(Pool {
        service: u32 = 0,
        candidate_count: u16 = 4,
        schedule_length: u16 = 6,
        policy: Policy = 8,
        restricted: u8 = 9,
        local: u8 = 10,
        schedule: [u8; SCHEDULE_LENGTH] = 11,
        padding: u16 = 8202,
        candidates: [Candidate; MAX_CANDIDATES] = 8204
    });
    fields!(Backend {
        service: u64 = 0,
        endpoint: Endpoint = 8,
        nat_address: Address = 28,
        hop: Hop = 44,
        local: u8 = 60,
        eligible: u8 = 61,
        health: u8 = 62,
        padding: [u8; 9] = 63
    });
    fields!(Load {
        opening: u32 = 0,
        established: u32 = 4,
        total: u64 = 8,
        refused: Instant = 16,
        padding: u32 = 20
    });
    fields!(Capture {
        time: u64 = 0,
        interface: u32 = 8,
        length: u32 = 12,
        hook: u32 = 16,
        verdict: u32 = 20
    });
    fields!(Tuple {
        source: Address = 0,
        destination: Address = 16,
        source_port: Port = 32,
        destination_port: Port = 34
    });
    fields!(Command { verb: u32 = 0, slot: u32 = 4, connection: Connection = 8 });
    fields!(Candidate { backend: u16 = 0, weight: u16 = 2 });
    fields!(ScopedAddress { scope: u32 = 0, address: Address = 4 });
    fields!(PortFilter { words: [u32; 2048] = 0 });
    fields!(Hop { interface: u32 = 0, neighbour: Mac = 4, own: Mac = 10 });
    fields!(Ports { first: u16 = 0, count: u16 = 2 });
}

#[cfg(feature = "user")]
#[test]
fn aya_takes_the_map_values() {
    fn take<A: aya::Pod, B: aya::Pod>() {}
    take::<Backend, Connection>();
    take::<Handshake, Interface>();
    take::<Load, Pool>();
    take::<PortFilter, Roles>();
    take::<ScopedAddress, Settings>();
    take::<Totals, Address>();
    take::<Endpoint, Tuple>();
}

#[test]
fn constants_keep_their_values() {
    assert_eq!(layout::VERSION, 1);
    assert_eq!([MAX_HANDSHAKES, MAX_BACKENDS, MAX_AFFINITIES], [16_384; 3]);
    assert_eq!([MAX_FRONTENDS, MAX_INTERFACES, MAX_ALLOWED], [1024, 1024, 65_536]);
    assert_eq!([PORT_CURSORS, SWEEP_BATCH, ports::ATTEMPTS], [4096, 16, 64]);
    assert_eq!([MAX_NAT_ADDRESSES, COMMAND_OFFSET, counters::SLOTS], [64; 3]);
    assert_eq!([EVENT_BYTES, Capture::BYTES], [512 << 10, 128]);
    assert_eq!([Capture::BEFORE, Capture::PASSED], [256, 257]);
    assert_eq!([ScopedAddress::SCOPE_BITS, ScopedAddress::BITS], [32, 160]);
    assert_eq!(Settings::FREEZE, Ticks::seconds(3));
    assert_eq!([Command::ABORT, Command::RELEASE, Command::INSERT, Command::REFRESH], [0, 1, 2, 3]);
    assert_eq!([Flags::FIN, Flags::SYN, Flags::RST, Flags::ACK], [1, 2, 4, 16]);
    let policies = [Policy::LEAST_CONNECTIONS, Policy::ROUND_ROBIN, Policy::MAGLEV, Policy::STICKY];
    assert_eq!(must_cast::<_, [u8; 4]>(policies), [0, 1, 2, 3]);
    let roles = [Roles::BACKEND, Roles::SHARING, Roles::STANDBY, Roles::KIN, Roles::NAT_SOURCE];
    assert_eq!(roles, [1, 2, 4, 8, 16]);
    assert!(Roles(Roles::default().0 | Roles::KIN).has(Roles::KIN));
}

#[test]
fn counters_keep_their_numbers_and_names() {
    fn check<T: Copy + Into<u32> + PartialEq>(
        all: &[(T, &str)],
        first: u32,
        variants: &[T],
        names: &str,
    ) {
        assert_eq!(variants.len(), names.split_whitespace().count());
        for ((number, &variant), name) in (first..).zip(variants).zip(names.split_whitespace()) {
            assert!(variant.into() == number && all.contains(&(variant, name)), "{name}");
        }
    }
    use DropReason::*;
    use Path::*;
    check(Hook::ALL, 0, &[Hook::Xdp, Hook::Ingress, Hook::Egress], "xdp ingress egress");
    let paths = [Xdp, Tc, Local, Deferred, Retried, Looped, Icmp];
    check(Path::ALL, 0, &paths, "xdp tc local deferred retried looped icmp");
    let refusals = [NoBackend, TableFull, NoPort, NoConnection, BackendLost];
    let names = "no_backend table_full no_port no_connection backend_lost";
    check(DropReason::ALL, 16, &refusals, names);
    let drops = [NotAllowed, Truncated, Malformed, Fragment, IpOptions, HopLimit, OutOfState];
    let names = "not_allowed truncated malformed fragment ip_options hop_limit out_of_state";
    check(DropReason::ALL, 32, &drops, names);
    let drops = [NoRoute, Contended, Internal, Resizing, TooBig, Standby];
    check(DropReason::ALL, 39, &drops, "no_route contended internal resizing too_big standby");
    assert!(BackendLost.is_refusal() && !NotAllowed.is_refusal());
}

#[test]
fn the_state_word_keeps_its_bits() {
    use Phase::*;
    const LOCAL: State = State(0).with_phase(Established).with(State::LOCAL);
    let flags = [
        State::fin(Side::Client),
        State::fin(Side::Client.peer()),
        State::DOUBTED,
        State::LOCAL,
        State::QUEUED,
        State::REOPENING,
        State::CHALLENGED,
        State::INNER,
        State::OWN,
        State::SHARED,
        State::REPLICA,
        State::RESET_BY_BACKEND,
    ];
    assert!(flags.into_iter().eq((3..15).map(|bit| 1 << bit)));
    let phases = [Free, Busy, SynSent, SynReceived, Established, Reset, Closed, Aborted];
    assert!(phases.into_iter().eq((0..8).map(|word| State(word).phase())));

    assert!(LOCAL.has(State::LOCAL) && !LOCAL.has_any(State::BOTH_FINS));
    assert!(!LOCAL.is_plain() && LOCAL.without(State::LOCAL).is_plain());
    assert!(LOCAL.is_occupied() && LOCAL.is_established());
    assert!(!LOCAL.is_opening() && !LOCAL.is_over() && !LOCAL.same_connection(LOCAL.freed()));
    assert_eq!(LOCAL.timeout(), Ticks::seconds(24 * 3600));
}

#[test]
fn the_released_tracker_follows_a_handshake() {
    let segment =
        |flags, sequence, acknowledged| Control { sequence, acknowledged, payload: 0, flags };
    let syn = segment(Flags(Flags::SYN), 100, 0);
    let syn_ack = segment(Flags(Flags::SYN | Flags::ACK), 500, 101);
    assert!(syn.flags.opens() && syn.flags.is_valid() && syn.flags.any(Flags::SYN));
    assert_eq!(
        [syn_ack, syn.reset(), syn, syn_ack.reset()].map(|reply| reply.answer_to(syn.end())),
        [Answer::Acceptance, Answer::Refusal, Answer::Challenge, Answer::Stray]
    );

    let (state, now) = (State(0).with_phase(Phase::SynSent), Instant(7));
    let mut track = Track { state, own: Marks::zeroed(), peer: Marks::after(&syn, now) };
    assert!(track.advance(Side::Backend, &syn_ack, now));
    assert_eq!(track.state.phase(), Phase::SynReceived);
    assert_eq!(track.own, Marks { end: 501, acknowledged: 101, seen: now });
    assert_eq!(track.peer, Marks { end: 101, acknowledged: 501, seen: now });
}

#[test]
fn addresses_sums_and_times_keep_their_methods() {
    let ends = [1, 2, 3, 4].map(|last| SocketAddr::from(([192, 0, 2, last], last.into())));
    let [client, frontend, nat, server] = ends.map(Endpoint::from);
    let tuple = Tuple::new(&client, &frontend);
    let tuples = [tuple, Tuple::new(&nat, &server).reversed()];
    let entry = Connection { tuples, ..Connection::zeroed() };
    assert_eq!([entry.client(), entry.frontend(), entry.nat(), entry.server()], ends);
    assert_eq!(tuple.sender(), Endpoint::new(client.address, client.port));
    assert_eq!(SocketAddr::from(tuple.receiver()), ends[1]);
    assert_eq!(IpAddr::from(Address::from_ipv4(client.address.0[3])), ends[0].ip());
    assert!(Address::from(ends[0].ip()).is_ipv4() && !Address([0; 4]).is_ipv4());
    assert_eq!([Mac::from([0; 6]), Mac([0; 3]), Hop::LOOPBACK.own], [Mac::UNKNOWN; 3]);
    assert_eq!((Port::new(443).number(), PortFilter::place(Port(Port::ANY.0))), (443, (0, 1)));
    assert!(Ports { first: 1, count: 1 }.contain(client.port) && ports::stride(0, 100) == 1);

    let sum = Sum::pseudo_header(&tuple, 20).plus(Sum::addresses(&tuple)).word(tuple.ports());
    assert_eq!(Sum::ZERO.replace(1_u16, 1_u16).update(sum.checksum()), !sum.fold());
    assert_eq!(hash::text("a"), hash::mix(hash::text(""), 97));
    assert_ne!(hash::tuple(&tuple), hash::endpoint(&client.address, client.port));

    let (now, span) = (Instant::from_nanoseconds(1 << 40), Ticks::milliseconds(2));
    assert_eq!(Duration::from(now.since(now.before(span))), Duration::from_nanos(1 << 20));
    assert!(Instant(now.0).is_within(span, now));
}
