//! Why the last agent did not start, for whoever cannot read its log.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::{PRIVATE, StateDir, replace_file};

const FILE: &str = "start-error";
pub(crate) const VERIFIER_LOG: &str = "verifier.log";

pub(crate) fn write(state_dir: &Path, error: &anyhow::Error) {
    // The log has the error too.
    let _ = try_write(state_dir, FILE, &format!("{error:#}"));
}

/// Returns the file, if there is a log and it could be written.
pub(crate) fn write_verifier_log(state_dir: &Path, log: &str) -> Option<PathBuf> {
    (!log.is_empty()).then(|| try_write(state_dir, VERIFIER_LOG, log))?
}

/// Does nothing if there is no state directory yet, or another agent has it.
fn try_write(state_dir: &Path, name: &str, text: &str) -> Option<PathBuf> {
    let locked = state_dir.exists().then(|| StateDir::lock(state_dir))?.ok()?;
    let path = locked.path().join(name);
    replace_file(&path, text.as_bytes(), PRIVATE).ok().map(|()| path)
}

pub(crate) fn read(state_dir: &Path) -> Option<String> {
    fs::read_to_string(state_dir.join(FILE)).ok()
}

pub(crate) fn clear(state_dir: &Path) {
    for name in [FILE, VERIFIER_LOG] {
        let _ = fs::remove_file(state_dir.join(name));
    }
}
