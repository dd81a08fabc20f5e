//! The backend table. An entry keeps its index for as long as a connection may refer to it.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use aya::maps::{Array, MapData};
use bytemuck::Zeroable as _;
use lb_common::{
    layout::{Backend, Load, MAX_BACKENDS},
    net::Hop,
};

use super::programs::Programs;
use crate::{
    model::{BackendKey, health::State},
    plan::{self, Plan, Reach},
};

/// How long a removed backend's entry outlives its last connection, which is no longer counted
/// but still translated for 10 s after its end.
const LINGER: Duration = Duration::from_secs(15);

struct Entry {
    index: u16,
    written: Backend,
    /// Since when it has been neither listed nor connected to.
    unused_since: Option<Instant>,
    listed: bool,
}

pub struct Backends {
    table: Array<MapData, Backend>,
    loads: Array<MapData, Load>,
    entries: BTreeMap<BackendKey, Entry>,
    free: VecDeque<u16>,
}

impl Backends {
    pub fn adopt(programs: &mut Programs) -> Result<Self> {
        let table: Array<_, Backend> = programs.take_map("BACKENDS")?;
        let (mut entries, mut free) = (BTreeMap::new(), VecDeque::new());
        for (index, written) in (0..=u16::MAX).zip(table.iter()) {
            let written = written.context("cannot read the backend table")?;
            if written.service == 0 {
                free.push_back(index);
            } else {
                let key = BackendKey { service: written.service, address: written.endpoint.into() };
                entries.insert(key, Entry { index, written, unused_since: None, listed: true });
            }
        }
        Ok(Self { table, loads: programs.take_map("LOADS")?, entries, free })
    }

    pub fn write(&mut self, plan: &Plan) -> Result<()> {
        for (&key, backend) in &plan.backends {
            self.reserve(key)?;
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
    pub fn reserve(&mut self, key: BackendKey) -> Result<u16> {
        if let Some(index) = self.index(key) {
            return Ok(index);
        }
        let index = self.free.pop_front().with_context(|| {
            format!("all {MAX_BACKENDS} entries are taken; a removed backend keeps its own until its connections end")
        })?;
        self.loads.set(index.into(), Load::default(), 0)?;
        self.entries.insert(
            key,
            Entry { index, written: Backend::zeroed(), unused_since: None, listed: false },
        );
        Ok(index)
    }

    /// Frees the entries of removed backends that nothing refers to any more.
    pub fn forget_unused(&mut self) -> Result<()> {
        let mut expired = Vec::new();
        for (key, entry) in &mut self.entries {
            let is_idle = |load: Load| load.opening == 0 && load.established == 0;
            if entry.listed || !is_idle(self.loads.get(&entry.index.into(), 0)?) {
                entry.unused_since = None;
            } else if entry.unused_since.get_or_insert_with(Instant::now).elapsed() > LINGER {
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

    pub fn keys(&self) -> impl ExactSizeIterator<Item = BackendKey> {
        self.entries.keys().copied()
    }

    pub fn index(&self, key: BackendKey) -> Option<u16> {
        self.entries.get(&key).map(|entry| entry.index)
    }

    pub fn health(&self, key: BackendKey) -> State {
        self.entries
            .get(&key)
            .map_or(State::Unknown, |entry| State::from_stored(entry.written.health))
    }

    pub fn load(&self, key: BackendKey) -> Result<Load> {
        let load = self.index(key).map(|index| self.loads.get(&index.into(), 0)).transpose();
        Ok(load.context("cannot read a backend's load")?.unwrap_or_default())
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
        Reach::Local => entry.hop = Hop::LOOPBACK,
        Reach::Unreachable => {}
    }
    entry
}
