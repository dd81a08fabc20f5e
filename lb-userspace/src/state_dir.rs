//! The state directory: the lock, and the services that were applied.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File, TryLockError},
    io::{ErrorKind, Write as _},
    os::unix::fs::{DirBuilderExt as _, OpenOptionsExt as _},
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context as _, Result};
use serde::{Deserialize, Serialize};

use crate::{
    config::{Name, Service},
    help,
    sources::Sources,
};

const APPLIED: &str = "applied.json";
const FORMAT_VERSION: u32 = 1;

#[derive(Deserialize, Serialize)]
struct Applied {
    version: u32,
    sources: BTreeMap<Name, Vec<Service>>,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

/// A state directory that this process alone uses, until it ends.
pub struct StateDir {
    path: PathBuf,
    _lock: File,
}

impl StateDir {
    /// Creates the directory if need be, and locks it.
    pub fn lock(path: &Path) -> Result<Self> {
        let context = || format!("cannot use the state directory {}", path.display());
        DirBuilder::new().recursive(true).mode(0o700).create(path).with_context(context)?;
        let path = path.canonicalize().with_context(context)?;
        let mut lock = private().truncate(false).open(path.join("lock")).with_context(context)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(error)) => return Err(error).with_context(context),
            Err(TryLockError::WouldBlock) => {
                let pid = fs::read_to_string(path.join("lock")).unwrap_or_default();
                return Err(help::error(
                    format!(
                        "an agent is already running with the state directory {} (pid {})",
                        path.display(),
                        pid.trim()
                    ),
                    "stop it first, or change it with `apilb reload` or `apilb apply`",
                ));
            }
        }
        // Only for the message above, so a full disk must not keep the agent from starting.
        let _ = lock.set_len(0).and_then(|()| writeln!(lock, "{}", std::process::id()));
        Ok(Self { path, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Reads what was applied. A damaged file is set aside, so that the other services still start.
    pub fn load(&self) -> Result<Sources> {
        let path = self.path.join(APPLIED);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Sources::default()),
            result => result.with_context(|| format!("cannot read {}", path.display()))?,
        };
        if let Ok(Versioned { version }) = serde_json::from_slice(&bytes)
            && version > FORMAT_VERSION
        {
            return Err(help::error(
                format!(
                    "{} has format version {version}, and this apilb reads up to {FORMAT_VERSION}",
                    path.display()
                ),
                "run the newer apilb, or move the file away and apply its services again",
            ));
        }
        decode(&bytes).or_else(|error| {
            let stamp = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
            let aside = self.path.join(format!("{APPLIED}.damaged-{stamp}"));
            fs::rename(&path, &aside)
                .with_context(|| format!("cannot set aside the damaged {}", path.display()))?;
            log::error!(
                "the applied services are damaged ({error:#}); kept them as {}",
                aside.display()
            );
            Ok(Sources::default())
        })
    }

    /// Stores what was applied. After a crash the file is the old one or the new one, whole.
    pub fn save(&self, sources: &Sources) -> Result<()> {
        let (path, draft) = (self.path.join(APPLIED), self.path.join("applied.new"));
        let write = || -> Result<()> {
            let applied = Applied { version: FORMAT_VERSION, sources: sources.applied() };
            let mut file = private().truncate(true).open(&draft)?;
            file.write_all(&serde_json::to_vec_pretty(&applied)?)?;
            file.sync_all()?;
            fs::rename(&draft, &path)?;
            Ok(File::open(&self.path)?.sync_all()?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}

fn private() -> fs::OpenOptions {
    let mut options = File::options();
    options.write(true).create(true).mode(0o600);
    options
}

fn decode(bytes: &[u8]) -> Result<Sources> {
    let mut sources = Sources::default();
    for (source, services) in serde_json::from_slice::<Applied>(bytes)?.sources {
        sources.replace(&source, services)?;
    }
    Ok(sources)
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = include_str!("../tests/fixtures/applied-v1.json");

    fn with_file(text: &str) -> (tempfile::TempDir, StateDir) {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join(APPLIED), text).unwrap();
        let state = StateDir::lock(directory.path()).unwrap();
        (directory, state)
    }

    #[test]
    fn version_1_opens_whole() {
        let (directory, state) = with_file(VERSION_1);
        state.save(&state.load().unwrap()).unwrap();
        let json = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
        assert_eq!(
            json(&fs::read_to_string(directory.path().join(APPLIED)).unwrap()),
            json(VERSION_1)
        );
    }

    #[test]
    fn a_damaged_file_is_kept_aside() {
        let (directory, state) = with_file(&VERSION_1[..90]);
        assert_eq!(state.load().unwrap().iter().count(), 0);
        let mut paths = fs::read_dir(directory.path()).unwrap().map(|entry| entry.unwrap().path());
        let aside = paths.find(|path| path.to_string_lossy().contains("damaged")).unwrap();
        assert_eq!(fs::read_to_string(aside).unwrap(), &VERSION_1[..90]);
    }

    #[test]
    fn a_newer_format_is_refused_and_left_alone() {
        let (directory, state) = with_file(r#"{"version": 2}"#);
        assert!(state.load().unwrap_err().to_string().contains("format version 2"));
        assert!(directory.path().join(APPLIED).exists());
    }
}
