//! Why the last agent did not start, for whoever cannot read its log.

use std::{fs, path::Path};

use super::{PRIVATE, StateDir, replace_file};

const FILE: &str = "start-error";

/// Does nothing if there is no state directory yet, or another agent has it.
pub(crate) fn write(state_dir: &Path, error: &anyhow::Error) {
    if let Some(Ok(locked)) = state_dir.exists().then(|| StateDir::lock(state_dir)) {
        // The log has the error too.
        let _ = replace_file(&locked.path().join(FILE), format!("{error:#}").as_bytes(), PRIVATE);
    }
}

pub(crate) fn read(state_dir: &Path) -> Option<String> {
    fs::read_to_string(state_dir.join(FILE)).ok()
}

pub(crate) fn clear(state_dir: &Path) {
    let _ = fs::remove_file(state_dir.join(FILE));
}
