//! What was applied to the agent, and so must be stored.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    time::SystemTime,
};

use anyhow::Result;
use serde_json::{Map, Value};

use super::sources::Sources;
use crate::config::{Name, Service};

/// What the sources supply, and the drains.
#[derive(Clone, Debug, Default)]
pub(crate) struct Applied {
    pub sources: Sources,
    /// The other apilb nodes that each source knows of.
    pub peers: BTreeMap<Name, Vec<IpAddr>>,
    /// The backends that the operator has taken out of service, whether or not they are listed now.
    pub drained: BTreeSet<SocketAddr>,
    /// For some of those: when the connections that are left are to be reset.
    pub drain_deadlines: BTreeMap<SocketAddr, SystemTime>,
    pub unknown: Unknown,
}

impl Applied {
    /// Replaces what `source` supplies, or changes nothing.
    pub(crate) fn replace(
        &mut self,
        source: &Name,
        services: Vec<Service>,
        peers: Vec<IpAddr>,
    ) -> Result<()> {
        self.sources.replace(source, services)?;
        self.unknown.sources.remove(&source.to_string());
        self.peers.insert(source.clone(), peers);
        self.peers.retain(|_, peers| !peers.is_empty());
        Ok(())
    }
}

/// The parts of `applied.json` that this release does not understand.
#[derive(Clone, Debug, Default)]
pub(crate) struct Unknown {
    /// The file's format version.
    pub version: u32,
    /// Keys at the top of the file.
    pub keys: Map<String, Value>,
    /// The sources that were not understood whole, until each is applied again.
    pub sources: BTreeMap<String, UnknownSource>,
    /// Whether the file was damaged, so that any service may be missing from it.
    pub needs_recovery: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct UnknownSource {
    /// The source as the file has it, to be written back.
    pub stored: Value,
    /// What was not understood, for the operator.
    pub notes: Vec<String>,
    /// The ids of the services that could not be read. `None` stands for one without a readable name.
    pub unread: BTreeSet<Option<u64>>,
}

impl Unknown {
    /// Whether the file may have held a service that could not be read, and whose id fits `is_its_id`.
    pub(crate) fn has_lost(&self, is_its_id: impl Fn(u64) -> bool) -> bool {
        let mut unread = self.sources.values().flat_map(|source| &source.unread);
        self.needs_recovery || unread.any(|id| id.is_none_or(&is_its_id))
    }

    /// A line for each thing that was not understood by a release that knows up to `known_version`.
    pub(crate) fn notes(&self, known_version: u32) -> Vec<String> {
        let keys = self.keys.keys().map(|key| format!("the key `{key}` is unknown, and ignored"));
        let of_sources = self.sources.values().flat_map(|source| source.notes.iter().cloned());
        let mut notes: Vec<_> = keys.chain(of_sources).collect();
        if self.version > known_version && !notes.is_empty() {
            notes.push(format!(
                "it has format version {}, and this apilb knows up to {known_version}",
                self.version
            ));
        }
        notes.into_iter().map(|note| format!("applied.json: {note}")).collect()
    }
}
