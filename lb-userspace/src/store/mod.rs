//! The state directory: the lock, and what must outlast a reboot.

mod applied;
pub(crate) mod start_error;
mod version;

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{ErrorKind, Write as _},
    os::unix::fs::{DirBuilderExt as _, OpenOptionsExt as _},
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context as _, Result};
use serde::Deserialize;
use serde_json::{Value, json};
pub(crate) use version::KNOWN as KNOWN_VERSION;

use crate::{
    error,
    model::{Answers, applied::Applied, sources::Sources},
    worker,
};

pub(crate) const DEFAULT_STATE_DIR: &str = "/var/lib/apilb";
/// The key that peers share, unless the config names another file.
pub(crate) const PEER_KEY: &str = "peer.key";
const APPLIED: &str = "applied.json";
/// How the name of a damaged file's copy begins.
const COPY: &str = "applied.json.damaged-";
const ANSWERS: &str = "answers.json";
const ANSWERS_VERSION: u32 = 1;
/// The mode of a file that only we may read.
pub(crate) const PRIVATE: u32 = 0o600;

#[derive(Deserialize)]
struct AnswersFile {
    answers: Answers,
}

/// A state directory that this process alone uses, until it ends.
pub(crate) struct StateDir {
    path: PathBuf,
    _lock: File,
}

impl StateDir {
    /// Creates the directory, for us alone, if need be.
    pub(crate) fn create(path: &Path) -> Result<()> {
        let created = DirBuilder::new().recursive(true).mode(0o700).create(path);
        created.with_context(|| format!("cannot create the state directory {}", path.display()))
    }

    /// Creates the directory if need be, and locks it.
    pub(crate) fn lock(path: &Path) -> Result<Self> {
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

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Reads what was applied. Keeps a copy of a damaged file, which stays in place until the next
    /// write. Also returns a line about the damage if no copy could be made to tell of it.
    pub(crate) fn load(&self) -> Result<(Applied, Option<String>)> {
        let Some(bytes) = read(&self.path.join(APPLIED))? else { return Ok(Default::default()) };
        let (mut applied, damage) = applied::decode(&bytes);
        let Some(cause) = damage else { return Ok((applied, None)) };
        applied.unknown.needs_recovery = true;
        let stamp = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
        let failure =
            replace_file(&self.path.join(format!("{COPY}{stamp}")), &bytes, PRIVATE).err();
        Ok((applied, failure.map(|error| format!("{APPLIED} is damaged ({cause}); {error:#}"))))
    }

    /// Stores what was applied.
    pub(crate) fn save(&self, applied: &Applied) -> Result<()> {
        self.write(APPLIED, &applied::encode(applied)?)
    }

    /// Reads what each look-up last found.
    pub(crate) fn load_answers(&self) -> Result<Answers> {
        peek_answers(&self.path)
    }

    pub(crate) fn save_answers(&self, answers: &Answers) -> Result<()> {
        self.write(ANSWERS, &json!({"version": ANSWERS_VERSION, "answers": answers}))
    }

    fn write(&self, name: &str, file: &Value) -> Result<()> {
        let _waiting = worker::waiting_for(format!("the disk, to store {name}"));
        replace_file(&self.path.join(name), &serde_json::to_vec_pretty(file)?, PRIVATE)
    }
}

/// The applied services, for one who must not lock or change the directory. Also returns a line for
/// each thing that was not understood.
pub(crate) fn peek_sources(directory: &Path) -> Result<(Sources, Vec<String>)> {
    let path = directory.join(APPLIED);
    let Some(bytes) = read(&path)? else { return Ok(Default::default()) };
    match applied::decode(&bytes) {
        (_, Some(damage)) => anyhow::bail!("cannot read {}: {damage}", path.display()),
        (applied, None) => Ok((applied.sources, applied.unknown.notes(KNOWN_VERSION))),
    }
}

/// The same for what each look-up last found.
pub(crate) fn peek_answers(directory: &Path) -> Result<Answers> {
    let Some(bytes) = read(&directory.join(ANSWERS))? else { return Ok(Answers::new()) };
    let file: AnswersFile =
        serde_json::from_slice(&bytes).with_context(|| format!("{ANSWERS} is damaged"))?;
    Ok(file.answers)
}

/// A line for each copy of a damaged `applied.json`. Only the operator knows when nothing in it is
/// missed any more, and says so by removing it.
pub(crate) fn damaged_copies(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let copies = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(COPY));
    let describe = |copy: PathBuf| {
        let cause = applied::decode(&read(&copy).ok()??).1?;
        Some(format!(
            "{APPLIED} was damaged ({cause}), and is kept as {}; apply again what it held, remove that copy, and reload",
            copy.display()
        ))
    };
    copies.filter_map(|entry| describe(entry.path())).collect()
}

/// Returns `None` if there is no such file. Leaves out the byte order mark that an editor may add.
pub(crate) fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Ok(bytes) => Ok(Some(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Writes a file so that, after a crash, it is the old one or the new one, whole.
pub(crate) fn replace_file(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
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

    fn with_file(name: &str, text: &str) -> (tempfile::TempDir, StateDir) {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join(name), text).unwrap();
        let state = StateDir::lock(directory.path()).unwrap();
        (directory, state)
    }

    #[test]
    fn version_1_of_the_answers_opens_whole_and_is_written_alike() {
        let file = json!({"version": 1, "answers": {"cp.example": ["192.0.2.11:0"]}});
        let (directory, state) = with_file(ANSWERS, &file.to_string());
        let expected = [("cp.example".to_owned(), vec!["192.0.2.11:0".parse().unwrap()])].into();
        state.save_answers(&state.load_answers().unwrap()).unwrap();
        assert_eq!(state.load_answers().unwrap(), expected);
        let written = fs::read(directory.path().join(ANSWERS)).unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&written).unwrap(), file);
    }

    #[test]
    fn a_byte_order_mark_is_no_damage() {
        let text = format!("\u{feff}{}", include_str!("../../tests/fixtures/applied-v1.json"));
        let (_directory, state) = with_file(APPLIED, &text);
        assert_eq!(state.load().unwrap().0.sources.iter().count(), 1);
    }

    #[test]
    fn a_damaged_file_is_copied_and_asks_for_recovery_until_an_agent_has_done_it() {
        let text = &include_str!("../../tests/fixtures/applied-v1.json")[..90];
        let (directory, state) = with_file(APPLIED, text);
        let (applied, _) = state.load().unwrap();
        assert_eq!(applied.sources.iter().count(), 0);
        let [note] = &damaged_copies(directory.path())[..] else { panic!("not one copy") };
        let copy = note.split_once("kept as ").unwrap().1.split_once(';').unwrap().0;
        assert_eq!(fs::read_to_string(copy).unwrap(), text);

        // As a Juju hook does while no agent runs.
        state.save(&applied).unwrap();
        assert!(state.load().unwrap().0.unknown.needs_recovery);
        assert_eq!(damaged_copies(directory.path()).len(), 1);
        assert!(
            fs::read_to_string(directory.path().join(APPLIED)).unwrap().contains("\"version\": 1")
        );
    }
}
