//! The layout versions of the pinned maps that this binary can take over, or go back to.
//!
//! A migration needs programs on both sides, and without `CAP_SYS_ADMIN` those of an earlier agent
//! cannot be opened. So the binary embeds an eBPF object for each version.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result};
use aya_obj::generated::bpf_map_type;
use lb_common::layout::{
    COMPACT_BACKENDS, COMPACT_HANDSHAKES, MAX_HANDSHAKES, VERSION, is_compact,
};

use super::raw_map::Shape;

macro_rules! embedded {
    ($name:literal) => {
        aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/", $name, ".o"))
    };
}

macro_rules! layout {
    ($version:expr, $name:literal) => {
        Layout {
            version: $version,
            object: embedded!($name),
            digest: include_str!(concat!(env!("OUT_DIR"), "/", $name, ".digest")),
        }
    };
}

pub(super) static SWITCH_OBJECT: &[u8] = embedded!("switch");

/// The newest is last.
static LAYOUTS: &[Layout] = &[
    #[cfg(feature = "next-layout")]
    layout!(VERSION - 1, "previous"),
    layout!(VERSION, "datapath"),
];

/// The maps that make up one conntrack table. A migration always makes them anew.
pub(super) const TABLE_MAPS: [&str; 7] =
    ["CONNECTIONS", "HANDSHAKES", "INDEX", "LOADS", "REUSABLE", "SETTINGS", "TOTALS"];

/// Every other map that carries something from one agent to the next. One may be added within a
/// layout version, if an empty one will do, and an agent that ignores it does no harm.
pub(super) const OTHER_MAPS: [&str; 26] = [
    "AFFINITIES",
    "ALLOWED",
    "BACKENDS",
    "CAPTURES",
    "CLIENTS",
    "COUNTERS",
    "DIRECT_PORTS",
    "DIRECT_ROUTES",
    "DIRECT_TESTS",
    "EVENTS",
    "EXTRA_SETTINGS",
    "FRONTENDS",
    "GUARDED",
    "HALF_OPEN",
    "INTERFACES",
    "NAT_ADDRESSES",
    "POD_SYNS",
    "POD_TUPLES",
    "POOLS",
    "PORT_CURSORS",
    "PORT_FILTER",
    "ROLES",
    "ROUTES",
    "SYN_COUNTS",
    "TRACING",
    "TURNS",
];

/// The maps whose length follows the table's, and the entries that each needs for a slot.
const SIZED_BY_TABLE: [(&str, u32); 3] = [("CONNECTIONS", 1), ("REUSABLE", 1), ("INDEX", 2)];

/// LRU maps whose entries live for microseconds. Each CPU takes 128 free ones for itself, and with too
/// few of those another would take one that is in use.
const SIZED_BY_CPUS: [&str; 2] = ["POD_SYNS", "POD_TUPLES"];
const ENTRIES_PER_CPU: u32 = 256;

/// The maps that are shorter in a compact datapath, and their lengths there. A ring's is in bytes.
const COMPACT: [(&str, u32); 10] = [
    ("AFFINITIES", 1024),
    ("BACKENDS", COMPACT_BACKENDS),
    ("CLIENTS", 1024),
    ("DIRECT_TESTS", 1024),
    ("EVENTS", 64 << 10),
    ("HALF_OPEN", 64 << 10),
    ("HANDSHAKES", COMPACT_HANDSHAKES),
    ("LOADS", COMPACT_BACKENDS),
    ("ROLES", 8 * COMPACT_BACKENDS),
    ("SYN_COUNTS", COMPACT_BACKENDS),
];

/// The length of a table for so many established connections, and for its handshakes.
pub(super) fn slots(max_connections: u32, is_compact: bool) -> u32 {
    max_connections + if is_compact { COMPACT_HANDSHAKES } else { MAX_HANDSHAKES }
}

/// The length of each map that is sized when it is loaded, with a table of `slots`.
pub(super) fn lengths(slots: u32) -> Result<BTreeMap<&'static str, u32>> {
    let by_cpus = ENTRIES_PER_CPU * cpus()?;
    let by_table = SIZED_BY_TABLE.map(|(name, entries)| (name, entries * slots));
    let others = SIZED_BY_CPUS.map(|name| (name, by_cpus));
    let compact = COMPACT.into_iter().filter(|_| is_compact(slots));
    let flow_cache = ("FLOW_CACHE", slots.div_ceil(2));
    Ok(by_table.into_iter().chain(others).chain(compact).chain([flow_cache]).collect())
}

fn cpus() -> Result<u32> {
    Ok(aya::util::nr_cpus().map_err(|(_, error)| error)?.try_into()?)
}

/// The name under which [`Layout::shapes`] has the array that `POOLS` holds.
pub(super) const INNER_POOLS: &str = "POOLS.inner";

pub(super) struct Layout {
    pub version: u32,
    pub object: &'static [u8],
    /// Tells the object from any other.
    pub digest: &'static str,
}

impl Layout {
    pub(super) fn current() -> &'static Self {
        &LAYOUTS[LAYOUTS.len() - 1]
    }

    pub(super) fn find(version: u32) -> Option<&'static Self> {
        LAYOUTS.iter().find(|layout| layout.version == version)
    }

    /// The known versions, for an error.
    pub(super) fn versions() -> String {
        LAYOUTS.iter().map(|layout| layout.version.to_string()).collect::<Vec<_>>().join(" and ")
    }

    /// The shape of each map, with a table of `slots`.
    pub(super) fn shapes(&self, slots: u32) -> Result<BTreeMap<String, Shape>> {
        let object = aya_obj::Object::parse(self.object).context("cannot read the eBPF object")?;
        let pools = object.maps.get("POOLS").and_then(aya_obj::Map::inner);
        let maps = object.maps.into_iter().chain(pools.map(|map| (INNER_POOLS.to_owned(), map)));
        let (cpus, lengths) = (cpus()?, lengths(slots)?);
        let shape = |(name, map): (String, aya_obj::Map)| {
            let mut shape = Shape {
                map_type: map.map_type(),
                key_size: map.key_size(),
                value_size: map.value_size(),
                max_entries: lengths.get(&*name).copied().unwrap_or(map.max_entries()),
                flags: map.map_flags(),
            };
            // The loader overrides these two.
            if shape.is(bpf_map_type::BPF_MAP_TYPE_PERF_EVENT_ARRAY) {
                shape.max_entries = cpus;
            } else if shape.is(bpf_map_type::BPF_MAP_TYPE_RINGBUF) {
                shape.value_size = 0;
            }
            (name, shape)
        };
        Ok(maps.map(shape).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// If this fails, raise `layout::VERSION`, and keep the last object of the old version in `LAYOUTS`.
    #[test]
    fn the_shapes_of_version_1_never_change() {
        let shapes = Layout::find(1).unwrap().shapes(100_000).unwrap();
        let sizes = |name: &&str| {
            let Shape { key_size, value_size, max_entries, .. } = shapes[*name];
            let share = if SIZED_BY_CPUS.contains(name) { cpus().unwrap() } else { 1 };
            format!("{name} {key_size} {value_size} {}", max_entries / share)
        };
        let pinned = TABLE_MAPS.iter().chain(&OTHER_MAPS).filter(|name| **name != "CAPTURES");
        assert_eq!(
            pinned.chain(&[INNER_POOLS]).map(sizes).collect::<Vec<_>>().join(", "),
            "CONNECTIONS 4 128 100000, HANDSHAKES 4 56 16384, INDEX 36 4 200000, LOADS 4 24 16384, \
             REUSABLE 0 4 100000, SETTINGS 4 56 1, TOTALS 4 20 1, AFFINITIES 20 4 16384, \
             ALLOWED 24 1 131072, BACKENDS 4 72 16384, CLIENTS 20 4 16384, COUNTERS 4 8 64, \
             DIRECT_PORTS 4 68 500, DIRECT_ROUTES 20 20 1024, DIRECT_TESTS 4 4 16384, \
             EVENTS 0 0 524288, EXTRA_SETTINGS 4 32 1, \
             FRONTENDS 20 4 2048, GUARDED 20 4 1024, HALF_OPEN 0 0 262144, INTERFACES 4 12 1024, NAT_ADDRESSES 4 16 128, \
             POD_SYNS 36 116 256, POD_TUPLES 36 8 256, POOLS 4 4 1, \
             PORT_CURSORS 4 4 4096, PORT_FILTER 4 8192 1, ROLES 20 4 65536, ROUTES 36 20 65536, SYN_COUNTS 4 32 16384, TRACING 4 4 1, \
             TURNS 4 4 1024, POOLS.inner 4 9228 1"
        );
    }
}
