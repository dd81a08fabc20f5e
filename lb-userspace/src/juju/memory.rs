//! What a unit remembers from one hook to the next, in the state directory.

use std::{collections::BTreeSet, fs, net::SocketAddr, path::Path};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Version, host::Host, ledger::Ledger, model::Network};
use crate::store::{self, PRIVATE, replace_file};

const FILE: &str = "juju.json";

/// One of the unit's own addresses that consumers were given, and the frontend at which they arrive.
pub(super) type Promise = (Host, SocketAddr);

#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct Memory {
    version: Version,
    /// For the hooks of a lost relation, in which `network-get` fails.
    pub network: Network,
    /// For the hooks in which there is no peer relation.
    pub ledger: Option<Ledger>,
    pub promises: BTreeSet<Promise>,
    /// What hacluster was asked to float before it had said `clustered`.
    pub asked_early: BTreeSet<Host>,
    /// Why the unit does not serve all that was granted.
    pub lacks: Vec<String>,
}

impl Memory {
    /// A unit that has lost its memory learns the current answers again from the ledger.
    pub(super) fn load(state_dir: &Path) -> Self {
        let Ok(Some(bytes)) = store::read(&state_dir.join(FILE)) else { return Self::default() };
        serde_json::from_slice(&bytes)
            .inspect_err(|error| log::warn!("{FILE} is damaged, and is made anew: {error}"))
            .unwrap_or_default()
    }

    pub(super) fn save(&self, state_dir: &Path) -> Result<()> {
        let (path, bytes) = (state_dir.join(FILE), serde_json::to_vec_pretty(self)?);
        if fs::read(&path).is_ok_and(|stored| stored == bytes) {
            return Ok(());
        }
        replace_file(&path, &bytes, PRIVATE)
    }

    pub(super) fn forget(state_dir: &Path) {
        let _ = fs::remove_file(state_dir.join(FILE));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_loses_no_memory() {
        let directory = tempfile::tempdir().unwrap();
        let memory = Memory { lacks: vec!["port 443".to_owned()], ..Memory::default() };
        let text = format!("\u{feff}{}", serde_json::to_string(&memory).unwrap());
        fs::write(directory.path().join(FILE), text).unwrap();
        assert_eq!(Memory::load(directory.path()).lacks, memory.lacks);
    }
}
