//! Has the units replicate their connections while they share a VIP, or use direct return.

use std::{fs, path::Path};

use anyhow::{Context as _, Result};

use super::model::{Model, PEERS};
use crate::{
    config::{Forwarding, NatSource, Service},
    replication::Key,
    store::{PEER_KEY, replace_file},
};

/// The entry in the peers' databag under which the leader shares the key.
pub(super) const ENTRY: &str = "peer-key";

/// Whether the units' agents must talk to each other to serve these.
pub(super) fn is_needed(services: &[Service]) -> bool {
    (services.iter())
        .any(|it| it.nat_source == NatSource::Frontend || it.forwarding == Forwarding::Direct)
}

/// The key that the leader has shared. A leader that has not yet makes one.
pub(super) fn key(model: &Model) -> Result<Option<String>> {
    let shared = model.leaders_entry(ENTRY).map(str::to_owned);
    if shared.is_some() || !model.leader || model.relations(PEERS).next().is_none() {
        return Ok(shared);
    }
    Key::new_secret().map(Some)
}

/// Leaves the key where the agent looks for it. Without one, the agent opens no port.
pub(super) fn store(key: Option<&str>, state_dir: &Path) -> Result<()> {
    let path = state_dir.join(PEER_KEY);
    match key {
        Some(key) => replace_file(&path, key.as_bytes(), 0o600),
        None if path.exists() => {
            fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))
        }
        None => Ok(()),
    }
}
