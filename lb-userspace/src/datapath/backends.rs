//! The backend table. An entry keeps its index for as long as a connection may refer to it.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use aya::maps::{Array, IterableMap as _, MapData};
use bytemuck::Zeroable as _;
use lb_common::{
    layout::{Backend, BackendFlags, Load, SynCounts},
    net::Hop,
};

use super::{conntrack::Table, pins::Pins, raw_map::RawMap};
use crate::{
    model::{BackendKey, health::State},
    plan::{self, Plan, Reach},
};

/// How long a removed backend's entry outlives its last connection, which is no longer counted
/// but still translated for 10 s after its end.
const LINGER: Duration = Duration::from_secs(15);

/// The backends that the table has.
pub(crate) type Installed = BTreeMap<BackendKey, InstalledBackend>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct InstalledBackend {
    /// The index by which connections refer to the backend.
    pub index: u16,
    /// The health that was last written, perhaps by an earlier agent.
    pub health: State,
    eligible: bool,
    pub(super) flags: BackendFlags,
    pub(super) client_limit: u32,
    pub(super) direct_mtu: u16,
}

impl InstalledBackend {
    /// Whether its service listed it when it was last written, as far as the table shows.
    pub(crate) fn was_listed(self) -> bool {
        self.eligible || self.health != State::Unknown
    }
}

struct Entry {
    index: u16,
    written: Backend,
    /// Since when it has been neither listed nor connected to.
    unused_since: Option<Instant>,
    listed: bool,
}

pub(super) struct Backends {
    table: Array<MapData, Backend>,
    entries: BTreeMap<BackendKey, Entry>,
    free: VecDeque<u16>,
}

impl Backends {
    pub(super) fn adopt(pins: &Pins) -> Result<Self> {
        let table: Array<_, Backend> = pins.open("BACKENDS")?;
        let (mut entries, mut free) = (BTreeMap::new(), VecDeque::new());
        let all = RawMap::of(table.map())?.get_all();
        let (_, values) = all.context("cannot read the backend table")?;
        let values =
            values.chunks(size_of::<Backend>()).map(bytemuck::pod_read_unaligned::<Backend>);
        for (index, written) in (0..=u16::MAX).zip(values) {
            if written.service == 0 {
                free.push_back(index);
            } else {
                let key = BackendKey { service: written.service, address: written.endpoint.into() };
                entries.insert(key, Entry { index, written, unused_since: None, listed: true });
            }
        }
        Ok(Self { table, entries, free })
    }

    pub(super) fn write(&mut self, conntrack: &Table, plan: &Plan) -> Result<()> {
        for (&key, backend) in &plan.backends {
            self.reserve(conntrack, key)?;
            let entry = self.entries.get_mut(&key).expect("it was just ensured");
            entry.listed = backend.listed;
            let wanted = encode(key, backend);
            if entry.written != wanted {
                self.table.set(entry.index.into(), wanted, 0)?;
                entry.written = wanted;
            }
        }
        Ok(())
    }

    /// Makes sure that the backend has an entry, which the next [`write`](Self::write) fills.
    pub(super) fn reserve(&mut self, conntrack: &Table, key: BackendKey) -> Result<u16> {
        if let Some(index) = self.index(key) {
            return Ok(index);
        }
        let index = self.free.pop_front().with_context(|| {
            format!("all {} entries are taken; a removed backend keeps its own until its connections end", self.entries.len())
        })?;
        conntrack.loads.set(&u32::from(index), &Load::default())?;
        conntrack.syn_counts.set(&u32::from(index), &SynCounts::default())?;
        self.entries.insert(
            key,
            Entry { index, written: Backend::zeroed(), unused_since: None, listed: false },
        );
        Ok(index)
    }

    /// Frees the entries of removed backends that nothing refers to any more.
    pub(super) fn forget_unused(&mut self, conntrack: &Table, now: Instant) -> Result<()> {
        let mut expired = Vec::new();
        for (key, entry) in &mut self.entries {
            let is_idle = |load: Load| load.opening == 0 && load.established == 0;
            if entry.listed || !is_idle(conntrack.load(entry.index)?) {
                entry.unused_since = None;
            } else if now - *entry.unused_since.get_or_insert(now) > LINGER {
                expired.push((*key, entry.index));
            }
        }
        for (key, index) in expired {
            self.table.set(index.into(), Backend::zeroed(), 0)?;
            self.entries.remove(&key);
            self.free.push_back(index);
        }
        Ok(())
    }

    pub(super) fn count(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn installed(&self) -> Installed {
        let describe = |Entry { index, written, .. }: &Entry| InstalledBackend {
            index: *index,
            health: State::from_stored(written.health),
            eligible: written.eligible != 0,
            flags: written.flags(),
            client_limit: written.client_limit(),
            direct_mtu: written.direct_mtu().try_into().unwrap_or(0),
        };
        self.entries.iter().map(|(&key, entry)| (key, describe(entry))).collect()
    }

    pub(super) fn index(&self, key: BackendKey) -> Option<u16> {
        self.entries.get(&key).map(|entry| entry.index)
    }
}

fn encode(key: BackendKey, backend: &plan::Backend) -> Backend {
    let mut entry = Backend {
        service: key.service,
        endpoint: key.address.into(),
        local: (backend.reach == Reach::Local).into(),
        eligible: backend.eligible.into(),
        health: backend.health as u8,
        ..Backend::zeroed()
    };
    match backend.reach {
        Reach::Remote { hop, source } => (entry.hop, entry.nat_address) = (hop, source.into()),
        Reach::Local => (entry.hop, entry.nat_address) = (Hop::LOOPBACK, key.address.ip().into()),
        Reach::Unreachable => {}
    }
    entry.set_options(backend.flags, backend.client_limit);
    entry.set_direct_mtu(backend.direct_mtu);
    entry
}
