//! The state directory: the lock, and what must outlast a reboot.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, DirBuilder, File, TryLockError},
    io::{ErrorKind, Write as _},
    net::{IpAddr, SocketAddr},
    os::unix::fs::{DirBuilderExt as _, OpenOptionsExt as _},
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context as _, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    config::{Name, Service},
    error,
    model::{
        Answers,
        sources::{Applied, Sources},
    },
};

/// The key that peers share, unless the config names another file.
pub const PEER_KEY: &str = "peer.key";
const APPLIED: &str = "applied.json";
const ANSWERS: &str = "answers.json";
const FORMAT_VERSION: u32 = 1;
/// The mode of a file that only we may read.
pub const PRIVATE: u32 = 0o600;

#[derive(Deserialize, Serialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

#[derive(Deserialize)]
struct NoFields {}

#[derive(Deserialize, Serialize)]
struct Stored {
    sources: BTreeMap<Name, Vec<Service>>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    peers: BTreeMap<Name, Vec<IpAddr>>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    drained: BTreeSet<SocketAddr>,
}

#[derive(Deserialize, Serialize)]
struct Found {
    answers: Answers,
}

/// A state directory that this process alone uses, until it ends.
pub struct StateDir {
    path: PathBuf,
    _lock: File,
}

impl StateDir {
    /// Creates the directory, for us alone, if need be.
    pub fn create(path: &Path) -> Result<()> {
        let created = DirBuilder::new().recursive(true).mode(0o700).create(path);
        created.with_context(|| format!("cannot create the state directory {}", path.display()))
    }

    /// Creates the directory if need be, and locks it.
    pub fn lock(path: &Path) -> Result<Self> {
        let context = || format!("cannot use the state directory {}", path.display());
        Self::create(path)?;
        let path = path.canonicalize().with_context(context)?;
        let mut lock = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(PRIVATE)
            .open(path.join("lock"))
            .with_context(context)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(error)) => return Err(error).with_context(context),
            Err(TryLockError::WouldBlock) => {
                let pid = fs::read_to_string(path.join("lock")).unwrap_or_default();
                return Err(error::with_help(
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

    /// Reads what was applied.
    pub fn load(&self) -> Result<Applied> {
        self.read(APPLIED, |stored: Stored| {
            let mut sources = Sources::default();
            for (source, services) in stored.sources {
                sources.replace(&source, services)?;
            }
            Ok(Applied { sources, peers: stored.peers, drained: stored.drained })
        })
    }

    /// Stores what was applied.
    pub fn save(&self, Applied { sources, peers, drained }: &Applied) -> Result<()> {
        self.write(
            APPLIED,
            &Stored { sources: sources.applied(), peers: peers.clone(), drained: drained.clone() },
        )
    }

    /// Reads what each look-up last found.
    pub fn load_answers(&self) -> Result<Answers> {
        self.read(ANSWERS, |stored: Found| Ok(stored.answers))
    }

    pub fn save_answers(&self, answers: Answers) -> Result<()> {
        self.write(ANSWERS, &Found { answers })
    }

    /// A missing file is empty. A damaged one is set aside, so that everything else still starts.
    fn read<S: DeserializeOwned, T: Default>(
        &self,
        name: &str,
        decode: impl FnOnce(S) -> Result<T>,
    ) -> Result<T> {
        let path = self.path.join(name);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(T::default()),
            result => result.with_context(|| format!("cannot read {}", path.display()))?,
        };
        if let Ok(Versioned::<NoFields> { version, .. }) = serde_json::from_slice(&bytes)
            && version > FORMAT_VERSION
        {
            return Err(error::with_help(
                format!(
                    "{} has format version {version}, and this apilb reads up to {FORMAT_VERSION}",
                    path.display()
                ),
                "run the newer apilb, or move the file away and apply its services again",
            ));
        }
        let decoded = serde_json::from_slice::<Versioned<S>>(&bytes)
            .map_err(Into::into)
            .and_then(|file| decode(file.content));
        decoded.or_else(|error| {
            let stamp = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
            let aside = self.path.join(format!("{name}.damaged-{stamp}"));
            fs::rename(&path, &aside)
                .with_context(|| format!("cannot set aside the damaged {}", path.display()))?;
            log::error!("{name} is damaged ({error:#}); kept it as {}", aside.display());
            Ok(T::default())
        })
    }

    fn write(&self, name: &str, content: &impl Serialize) -> Result<()> {
        let bytes = serde_json::to_vec_pretty(&Versioned { version: FORMAT_VERSION, content })?;
        replace_file(&self.path.join(name), &bytes, PRIVATE)
    }
}

/// The applied services, for one who must not lock or change the directory.
pub fn peek_sources(directory: &Path) -> Result<Sources> {
    let mut sources = Sources::default();
    for (source, services) in
        peek::<Stored>(&directory.join(APPLIED))?.into_iter().flat_map(|stored| stored.sources)
    {
        sources.replace(&source, services)?;
    }
    Ok(sources)
}

/// The same for what each look-up last found.
pub fn peek_answers(directory: &Path) -> Result<Answers> {
    Ok(peek::<Found>(&directory.join(ANSWERS))?.map(|found| found.answers).unwrap_or_default())
}

fn peek<S: DeserializeOwned>(path: &Path) -> Result<Option<S>> {
    let context = || format!("cannot read {}", path.display());
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        result => result.with_context(context)?,
    };
    Ok(Some(serde_json::from_slice::<Versioned<S>>(&bytes).with_context(context)?.content))
}

/// Writes a file so that, after a crash, it is the old one or the new one, whole.
pub fn replace_file(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    let write = || {
        let (directory, draft) =
            (path.parent().unwrap_or(Path::new("/")), path.with_extension("new"));
        fs::create_dir_all(directory)?;
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(mode).open(&draft)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        File::open(directory)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = include_str!("../../tests/fixtures/applied-v1.json");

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
    fn version_1_of_the_answers_opens_whole() {
        let (directory, state) = with_file(VERSION_1);
        let text = r#"{"version": 1, "answers": {"cp.example": ["192.0.2.11:0"]}}"#;
        fs::write(directory.path().join(ANSWERS), text).unwrap();
        let expected = [("cp.example".to_owned(), vec!["192.0.2.11:0".parse().unwrap()])];
        assert_eq!(state.load_answers().unwrap(), expected.into());
    }

    #[test]
    fn a_damaged_file_is_kept_aside() {
        let (directory, state) = with_file(&VERSION_1[..90]);
        assert_eq!(state.load().unwrap().sources.iter().count(), 0);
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
