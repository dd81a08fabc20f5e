//! The maps, and typed access to them. The agent sizes those that have `SIZED_AT_LOAD`, and shortens
//! others in a [compact](layout::is_compact) datapath.
//!
//! Most maps are pinned under the name of their `static`, so those names are a stored format.

#![expect(unsafe_code, reason = "map look-ups return raw pointers")]

use aya_ebpf::{
    Global,
    bindings::{
        BPF_ANY, BPF_F_INNER_MAP, BPF_F_MMAPABLE, BPF_F_NO_PREALLOC,
        bpf_map_type::BPF_MAP_TYPE_ARRAY,
    },
    btf_maps::{
        Array, ArrayOfMaps, HashMap, LpmTrie, LruHashMap, PerCpuArray, PerfEventArray, Queue,
        RingBuf, lpm_trie::Key,
    },
    helpers::bpf_map_lookup_elem,
    macros::btf_map,
};
use lb_common::{
    counters,
    layout::{
        self, Backend, ConntrackEntry, DirectPort, DirectRoute, DirectRouteKey, ExtraSettings,
        GlobalSettings, HalfOpen, IndexValue, InterfaceInfo, Load, Pool, PortFilter, RoleFlags,
        Route, RouteKey, SavedSyn, ScopedAddress, SynCounts, TestAnswer, Totals,
    },
    net::{Address, Endpoint, Hop, Port, Tuple},
    time::Instant,
};

use super::{MapPtr, field};

const SIZED_AT_LOAD: usize = 1;

/// The length of the conntrack table. As a constant of the program, it costs no look-up.
#[unsafe(no_mangle)]
pub(crate) static SLOTS: Global<u32> = Global::new(0);

/// A bucket of the flow cache.
pub(crate) type FlowBucket = [u32; 8];

/// What `conntrack::flood` remembers.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Flood {
    /// When the present window began, and the SYNs from unknown clients in it.
    pub window: Instant,
    pub syns: u32,
    /// When a window last had too many, or 0.
    pub flooded: Instant,
    /// A fingerprint of each address that has completed a handshake, at a place that its hash gives.
    pub known: [u16; 1 << 15],
    /// The same for the SYNs that were challenged.
    pub challenged: [u16; 1 << 16],
}

/// A recent copy of an element of `INTERFACES`. See `pipeline::interface_cache`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct CachedInterface {
    pub index: u32,
    pub copied: Instant,
    pub info: InterfaceInfo,
}

/// A client that did not get its backend's SYN-ACK with direct return. See `pipeline::direct`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct NatClient {
    /// A part of the hash of its address. Another part is its place in the map.
    pub fingerprint: u32,
    pub since: Instant,
}

/// The lengths of `INTERFACE_CACHE` and `NAT_CLIENTS`.
pub(crate) const CACHED_INTERFACES: u32 = 256;
pub(crate) const NAT_CLIENT_PLACES: u32 = 4096;

/// A pod's SYN that the node's policy is judging. See `pipeline::policy`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct PodSyn {
    pub tuple: Tuple,
    /// The hop that it came from.
    pub hop: Hop,
    pub isn: u32,
    pub asked: Instant,
    pub saved: SavedSyn,
}

/// What the look-up of a socket, which has only a tuple, knows of a [`PodSyn`].
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct PodTuple {
    pub asked: Instant,
    /// 1 once a listener was looked for.
    pub has_arrived: u32,
}

/// The definition of an array with one [`Pool`] per frontend number, of any length.
///
/// It gives sizes, not types. The agent's arrays have no BTF, and Linux 6.1 refuses to put one
/// where the definition has.
#[repr(C)]
struct PoolArray {
    r#type: *const [i32; BPF_MAP_TYPE_ARRAY as usize],
    key_size: *const [i32; size_of::<u32>()],
    value_size: *const [i32; size_of::<Pool>()],
    max_entries: *const [i32; 1],
    map_flags: *const [i32; BPF_F_INNER_MAP as usize],
}

// Written by the agent.
#[btf_map]
static SETTINGS: Array<GlobalSettings, 1> = Array::new();
#[btf_map]
static EXTRA_SETTINGS: Array<ExtraSettings, 1> = Array::new();
#[btf_map]
static INTERFACES: HashMap<u32, InterfaceInfo, { layout::MAX_INTERFACES as usize }> =
    HashMap::new();
/// Each frontend's number. Each frontend address also has a key with `Port::ANY`.
#[btf_map]
static FRONTENDS: HashMap<Endpoint, u32, { 2 * layout::MAX_FRONTENDS as usize }> = HashMap::new();
#[btf_map]
static POOLS: ArrayOfMaps<PoolArray, 1> = ArrayOfMaps::new();
/// The frontends' `allow` lists. It has room for twice the limit, since a new list goes in before the old one goes out.
#[btf_map]
static ALLOWED: LpmTrie<ScopedAddress, u8, { 2 * layout::MAX_ALLOWED as usize }> = LpmTrie::new();
#[btf_map]
static BACKENDS: Array<Backend, { layout::MAX_BACKENDS as usize }> = Array::new();
/// The roles of each backend, frontend, peer and SNAT address, and of their addresses alone.
#[btf_map]
static ROLES: HashMap<
    Endpoint,
    RoleFlags,
    { 4 * layout::MAX_BACKENDS as usize },
    { BPF_F_NO_PREALLOC as usize },
> = HashMap::new();
/// The index of each backend whose straight connections are tracked.
#[btf_map]
static GUARDED: HashMap<
    Endpoint,
    u32,
    { layout::MAX_GUARDED_BACKENDS as usize },
    { BPF_F_NO_PREALLOC as usize },
> = HashMap::new();
#[btf_map]
static PORT_FILTER: Array<PortFilter, 1> = Array::new();
/// The SNAT addresses of `nat-addresses`: the first half for IPv6, the second for IPv4.
#[btf_map]
static NAT_ADDRESSES: Array<Address, { 2 * layout::MAX_NAT_ADDRESSES }> = Array::new();

/// It has room for twice the limit, since new routes go in before old ones go out.
#[btf_map]
static ROUTES: LpmTrie<RouteKey, Route, { 2 * layout::MAX_ROUTES as usize }> = LpmTrie::new();

#[btf_map]
static DIRECT_PORTS: Array<DirectPort, { layout::MAX_DIRECT_PORTS as usize }> = Array::new();
#[btf_map]
static DIRECT_ROUTES: HashMap<
    DirectRouteKey,
    DirectRoute,
    { layout::MAX_DIRECT_ROUTES as usize },
    { BPF_F_NO_PREALLOC as usize },
> = HashMap::new();
/// The agent adds a test's number, and the programs note its answer.
#[btf_map]
static DIRECT_TESTS: HashMap<
    u32,
    TestAnswer,
    { layout::MAX_DIRECT_TESTS as usize },
    { BPF_F_NO_PREALLOC as usize },
> = HashMap::new();

/// Where `Verb::CopyPool` leaves a pool for the agent. Not pinned.
#[btf_map]
pub(crate) static POOL_COPY: Array<Pool, 1> = Array::new();

// For `apilb trace`.
/// When `apilb trace` last asked for frames, or 0.
#[btf_map]
static TRACING: Array<Instant, 1> = Array::new();
#[btf_map]
pub(crate) static CAPTURES: PerfEventArray = PerfEventArray::new();

// Written by the programs.
/// A copy of each reported connection, from when it was established and from when it ceased to be.
#[btf_map]
pub(crate) static EVENTS: RingBuf<ConntrackEntry, { layout::EVENT_BYTES }> = RingBuf::new();
#[btf_map]
static HALF_OPEN: RingBuf<HalfOpen, { layout::HALF_OPEN_BYTES }> = RingBuf::new();
/// The conntrack table. The agent scans it through `mmap`, whose flag also aligns the slots with cache lines.
#[btf_map]
static CONNECTIONS: Array<ConntrackEntry, SIZED_AT_LOAD, { BPF_F_MMAPABLE as usize }> =
    Array::new();
/// The conntrack index, which has both tuples of each entry.
#[btf_map]
pub(crate) static INDEX: HashMap<Tuple, IndexValue, SIZED_AT_LOAD> = HashMap::new();
/// The flow cache. New programs start with an empty one, which the slow path fills again.
/// The flag keeps each bucket within a cache line.
#[btf_map]
static FLOW_CACHE: Array<FlowBucket, SIZED_AT_LOAD, { BPF_F_MMAPABLE as usize }> = Array::new();
/// New programs start with an empty one: a client that is forgotten only has to repeat one SYN.
#[btf_map]
static FLOOD: Array<Flood, 1> = Array::new();
/// New programs start with an empty one, which the slow path fills again.
#[btf_map]
static INTERFACE_CACHE: Array<CachedInterface, { CACHED_INTERFACES as usize }> = Array::new();
#[btf_map]
static NAT_CLIENTS: Array<NatClient, { NAT_CLIENT_PLACES as usize }> = Array::new();
/// Slots that are free or whose connection is over, oldest first.
#[btf_map]
pub(crate) static REUSABLE: Queue<u32, SIZED_AT_LOAD> = Queue::new();
#[btf_map]
static HANDSHAKES: Array<SavedSyn, { layout::MAX_HANDSHAKES as usize }> = Array::new();
#[btf_map]
static TOTALS: Array<Totals, 1> = Array::new();
#[btf_map]
static LOADS: Array<Load, { layout::MAX_BACKENDS as usize }> = Array::new();
#[btf_map]
static SYN_COUNTS: Array<SynCounts, { layout::MAX_BACKENDS as usize }> = Array::new();
/// The established connections of each client of a service that limits them.
#[btf_map]
pub(crate) static CLIENTS: HashMap<
    ScopedAddress,
    u32,
    { layout::MAX_COUNTED_CLIENTS as usize },
    { BPF_F_NO_PREALLOC as usize },
> = HashMap::new();
#[btf_map]
static PORT_CURSORS: Array<u32, { layout::PORT_CURSORS as usize }> = Array::new();
/// Each frontend's position in its schedule.
#[btf_map]
static TURNS: Array<u32, { layout::MAX_FRONTENDS as usize }> = Array::new();
#[btf_map]
static AFFINITIES: LruHashMap<ScopedAddress, u32, { layout::MAX_AFFINITIES as usize }> =
    LruHashMap::new();
/// The policy mostly judges a SYN within microseconds. One that it denies stays until it is pushed out.
#[btf_map]
pub(crate) static POD_SYNS: LruHashMap<Tuple, PodSyn, SIZED_AT_LOAD> = LruHashMap::new();
#[btf_map]
pub(crate) static POD_TUPLES: LruHashMap<Tuple, PodTuple, SIZED_AT_LOAD> = LruHashMap::new();
#[btf_map]
static COUNTERS: PerCpuArray<u64, { counters::SLOTS }> = PerCpuArray::new();

macro_rules! lookups {
    ($($name:ident($($key:ident: $key_type:ty)?) -> $value:ty = $lookup:expr;)*) => {$(
        #[inline(always)]
        pub(crate) fn $name($($key: $key_type)?) -> Option<MapPtr<$value>> {
            // SAFETY: the pointer comes straight from a map of that value type.
            unsafe { MapPtr::from_lookup($lookup) }
        }
    )*};
}

lookups! {
    settings() -> GlobalSettings = SETTINGS.get_ptr_mut(0);
    extra_settings() -> ExtraSettings = EXTRA_SETTINGS.get_ptr_mut(0);
    direct_port(port: Port) -> DirectPort = DIRECT_PORTS.get_ptr_mut(DirectPort::index(port));
    direct_route(key: &DirectRouteKey) -> DirectRoute = DIRECT_ROUTES.get_ptr_mut(key);
    direct_test(number: u32) -> TestAnswer = DIRECT_TESTS.get_ptr_mut(number);
    nat_client(place: u32) -> NatClient = NAT_CLIENTS.get_ptr_mut(place % NAT_CLIENT_PLACES);
    cached_interface(index: u32) -> CachedInterface = INTERFACE_CACHE.get_ptr_mut(index % CACHED_INTERFACES);
    interface(index: u32) -> InterfaceInfo = INTERFACES.get_ptr_mut(index);
    frontend(endpoint: &Endpoint) -> u32 = FRONTENDS.get_ptr_mut(endpoint);
    pool(frontend: u32) -> Pool = POOLS.get(0).map(|pools| {
        bpf_map_lookup_elem(core::ptr::from_ref(pools).cast_mut().cast(), (&raw const frontend).cast()).cast()
    });
    guarded_backend(endpoint: &Endpoint) -> u32 = GUARDED.get_ptr_mut(endpoint);
    port_filter() -> PortFilter = PORT_FILTER.get_ptr_mut(0);
    nat_address(index: u32) -> Address = NAT_ADDRESSES.get_ptr_mut(index);
    tracing() -> Instant = TRACING.get_ptr_mut(0);
    backend(index: u32) -> Backend = BACKENDS.get_ptr_mut(index);
    conntrack_entry(slot: u32) -> ConntrackEntry = CONNECTIONS.get_ptr_mut(slot);
    index(tuple: &Tuple) -> IndexValue = INDEX.get_ptr_mut(tuple);
    flow_bucket(position: u32) -> FlowBucket = FLOW_CACHE.get_ptr_mut(position);
    saved_syn(position: u32) -> SavedSyn = HANDSHAKES.get_ptr_mut(position);
    flood() -> Flood = FLOOD.get_ptr_mut(0);
    totals() -> Totals = TOTALS.get_ptr_mut(0);
    load(backend: u32) -> Load = LOADS.get_ptr_mut(backend);
    syn_counts(backend: u32) -> SynCounts = SYN_COUNTS.get_ptr_mut(backend);
    client_count(client: &ScopedAddress) -> u32 = CLIENTS.get_ptr_mut(client);
    port_cursor(index: u32) -> u32 = PORT_CURSORS.get_ptr_mut(index);
    turn(frontend: u32) -> u32 = TURNS.get_ptr_mut(frontend);
    affinity(client: &ScopedAddress) -> u32 = AFFINITIES.get_ptr_mut(client);
    pod_syn(key: &Tuple) -> PodSyn = POD_SYNS.get_ptr_mut(key);
    pod_tuple(tuple: &Tuple) -> PodTuple = POD_TUPLES.get_ptr_mut(tuple);
    counter(index: u32) -> u64 = COUNTERS.get_ptr_mut(index);
}

/// Reads one field of the [`GlobalSettings`].
macro_rules! setting {
    ($name:ident) => {{
        use lb_common::layout::GlobalSettings;
        let read = |settings: $crate::sys::MapPtr<GlobalSettings>| {
            $crate::sys::field!(settings, GlobalSettings.$name).get()
        };
        $crate::sys::maps::settings().map_or(bytemuck::Zeroable::zeroed(), read)
    }};
}
pub(crate) use setting;

/// The roles of an endpoint, or with [`Port::ANY`], of an address.
///
/// Not inlined, so that the key is on the stack only for as long as it is needed.
#[inline(never)]
pub(crate) fn roles(address: &Address, port: Port) -> RoleFlags {
    // SAFETY: the pointer comes straight from a map of that value type.
    let found = unsafe { MapPtr::from_lookup(ROLES.get_ptr_mut(Endpoint::new(*address, port))) };
    found.map_or(RoleFlags::empty(), MapPtr::get)
}

/// Whether the client is in a frontend's `allow` list.
#[inline(always)]
pub(crate) fn is_allowed(client: ScopedAddress) -> bool {
    ALLOWED.get(&Key::new(ScopedAddress::BITS, client)).is_some()
}

/// The route with the longest prefix among those of this very source.
#[inline(always)]
pub(crate) fn route(source: &Address, destination: &Address) -> Option<MapPtr<Route>> {
    let key = Key::new(RouteKey::BITS, RouteKey { source: *source, destination: *destination });
    // SAFETY: the pointer comes straight from a map of that value type.
    unsafe { MapPtr::from_lookup(ROUTES.get(&key).map(|it| core::ptr::from_ref(it).cast_mut())) }
}

/// The role of an interface, as in [`InterfaceInfo::local`].
#[inline(always)]
pub(crate) fn interface_role(index: u32) -> u8 {
    interface(index).map_or(InterfaceInfo::UPLINK, |it| field!(it, InterfaceInfo.local).get())
}

/// Remembers a sticky client's backend. On failure the hash of its address decides again.
#[inline(always)]
pub(crate) fn set_affinity(client: &ScopedAddress, backend: u32) {
    let _ = AFFINITIES.insert(client, backend, BPF_ANY.into());
}

/// Has `fill` write a report for the agent, unless the ring buffer is full. The stack has no room for one.
#[inline(always)]
pub(crate) fn report_half_open(fill: impl FnOnce(MapPtr<HalfOpen>)) {
    let Some(mut record) = HALF_OPEN.reserve(0) else { return };
    // SAFETY: the memory is the ring buffer's, of that type, and ours until it is submitted.
    if let Some(report) = unsafe { MapPtr::from_lookup(Some(record.as_mut_ptr())) } {
        fill(report);
    }
    record.submit(0);
}
