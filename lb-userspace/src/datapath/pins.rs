//! The pin directory, which keeps maps and links alive between agents, and says whose they are.

use std::{
    ffi::OsStr,
    fs::{self, DirBuilder},
    os::unix::{ffi::OsStrExt as _, fs::DirBuilderExt as _},
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, anyhow};
use aya::maps::{Array, Map, MapData, MapError};
use bytemuck::{Pod, Zeroable};
use lb_common::layout;
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use super::{attachments, layouts::Layout, raw_map::RawMap};
use crate::error;

/// Starts the name of each of our pins, since the directory may be shared.
pub(super) const PREFIX: &str = "apilb_";
const OWNER: &str = "owner";

/// Pinned first and removed last. Its shape is the same in every layout version.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Owner {
    layout_version: u32,
    /// The length of the connection table.
    slots: u32,
    /// Padded with zeros.
    state_dir: [u8; libc::PATH_MAX as usize],
}

type OwnerBytes = [u8; size_of::<Owner>()];

fn open_map<T: TryFrom<Map, Error = MapError>>(path: &Path) -> Result<T, MapError> {
    Map::from_map_data(MapData::from_pin(path)?)?.try_into()
}

fn open_owner(path: &Path) -> Result<Array<MapData, OwnerBytes>, MapError> {
    open_map(path)
}

/// A pin directory that belongs to our state directory.
#[derive(Clone)]
pub(super) struct Pins {
    directory: PathBuf,
    layout_version: u32,
    slots: u32,
    existed: bool,
}

impl Pins {
    /// The pins that are there, if any. Those of another state directory are an error.
    pub(super) fn find(directory: &Path, state_dir: &Path) -> Result<Option<Self>> {
        let path = directory.join(format!("{PREFIX}{OWNER}"));
        let context = || format!("cannot read {}", path.display());
        if !path.try_exists().with_context(context)? {
            return Ok(None);
        }
        let read = || open_owner(&path)?.get(&0, 0);
        let owner: Owner = bytemuck::cast(read().with_context(context)?);
        let theirs = Path::new(OsStr::from_bytes(
            owner.state_dir.split(|&byte| byte == 0).next().unwrap_or_default(),
        ));
        if theirs != state_dir {
            return Err(error::with_help(
                format!(
                    "the pins in {} belong to the state directory {}",
                    directory.display(),
                    theirs.display()
                ),
                "pass that as --state-dir, even if it is gone; only a second apilb needs another --pin-dir",
            ));
        }
        let Owner { layout_version, slots, .. } = owner;
        Ok(Some(Self { directory: directory.to_owned(), layout_version, slots, existed: true }))
    }

    /// Adopts the pins that are there, or starts new ones for a table of `slots`.
    pub(super) fn claim(directory: &Path, state_dir: &Path, slots: u32) -> Result<Self> {
        if let Some(pins) = Self::find(directory, state_dir)? {
            return Ok(pins);
        }

        let nearest =
            std::path::absolute(directory)?.ancestors().find_map(|path| statfs(path).ok());
        if nearest.is_none_or(|filesystem| filesystem.filesystem_type() != BPF_FS_MAGIC) {
            return Err(error::with_help(
                format!("the pin directory {} is not on a BPF filesystem", directory.display()),
                "mount one with `mount -t bpf bpf /sys/fs/bpf`, or choose another --pin-dir",
            ));
        }
        let pins = Self {
            directory: directory.to_owned(),
            layout_version: layout::VERSION,
            slots,
            existed: false,
        };
        pins.write_owner(state_dir)
            .with_context(|| format!("cannot create pins in {}", directory.display()))?;
        Ok(pins)
    }

    fn write_owner(&self, state_dir: &Path) -> Result<()> {
        let mut owner =
            Owner { layout_version: self.layout_version, slots: self.slots, ..Owner::zeroed() };
        let name = state_dir.as_os_str().as_bytes();
        owner
            .state_dir
            .get_mut(..name.len())
            .context("the state directory's path is too long")?
            .copy_from_slice(name);
        let mut map = Array::<_, OwnerBytes>::create(1, 0).map_err(|error| {
            error::with_help(
                anyhow!(error),
                "apilb needs Linux 5.15, and root on the host or in a privileged container",
            )
        })?;
        map.set(0, bytemuck::cast::<_, OwnerBytes>(owner), 0)?;
        DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)?;
        Ok(map.pin(self.path(OWNER))?)
    }

    /// Whether an earlier agent made them.
    pub(super) fn existed(&self) -> bool {
        self.existed
    }

    pub(super) fn slots(&self) -> u32 {
        self.slots
    }

    pub(super) fn layout_version(&self) -> u32 {
        self.layout_version
    }

    /// The pins' layout. Fails if this binary has no programs for it.
    pub(super) fn layout(&self) -> Result<&'static Layout> {
        let (place, found, newest) =
            (self.directory.display(), self.layout_version, layout::VERSION);
        Layout::find(found).ok_or_else(|| {
            error::with_help(
                format!(
                    "the pins in {place} have layout version {found}, and this apilb knows {}; they keep forwarding",
                    Layout::versions()
                ),
                format!(
                    "run `apilb downgrade --layout {newest}` with the apilb that made them, or `apilb detach`, which ends their connections"
                ),
            )
        })
    }

    /// Checks that each pinned map is what `layout` says, since the loader would use it unseen.
    pub(super) fn check_shapes(&self, layout: &Layout) -> Result<()> {
        let pinned = self.names()?;
        if pinned == [OWNER] {
            return Ok(());
        }
        for (name, expected) in
            layout.shapes(self.slots)?.iter().filter(|(name, _)| pinned.contains(name))
        {
            let path = self.path(name);
            let found = RawMap::from_pin(&path)?.shape();
            if found != *expected {
                let (path, version) = (path.display(), layout.version);
                return Err(error::with_help(
                    format!(
                        "the pinned map {path} has {found}, but layout version {version} needs {expected}; the datapath keeps forwarding"
                    ),
                    "run `apilb detach`, which ends its connections, and start again",
                ));
            }
        }
        Ok(())
    }

    /// Records the layout and the length of a table that a migration has put in service.
    pub(super) fn set_table(&mut self, layout_version: u32, slots: u32) -> Result<()> {
        let mut map = open_owner(&self.path(OWNER))?;
        let owner = Owner { layout_version, slots, ..bytemuck::cast(map.get(&0, 0)?) };
        map.set(0, bytemuck::cast::<_, OwnerBytes>(owner), 0)?;
        (self.layout_version, self.slots) = (layout_version, slots);
        Ok(())
    }

    /// Opens a pinned map of the current layout.
    pub(super) fn open<T: TryFrom<Map, Error = MapError>>(&self, name: &str) -> Result<T> {
        let path = self.path(name);
        open_map(&path).with_context(|| format!("cannot open {}", path.display()))
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.directory.join(format!("{PREFIX}{name}"))
    }

    /// The names of our pins, as [`path`](Self::path) takes them.
    pub(super) fn names(&self) -> Result<Vec<String>> {
        let entries =
            fs::read_dir(&self.directory).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let entries =
            entries.with_context(|| format!("cannot list {}", self.directory.display()))?;
        Ok(entries
            .iter()
            .filter_map(|entry| Some(entry.file_name().to_str()?.strip_prefix(PREFIX)?.to_owned()))
            .collect())
    }

    pub(super) fn unpin(&self, name: &str) -> Result<()> {
        let path = self.path(name);
        fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))
    }

    /// Gives a pin another name in one step, in place of any pin that has it.
    pub(super) fn rename(&self, name: &str, new_name: &str) -> Result<()> {
        let path = self.path(name);
        fs::rename(&path, self.path(new_name))
            .with_context(|| format!("cannot rename {}", path.display()))
    }

    /// Detaches and removes everything.
    pub(super) fn remove_all(&self) -> Result<()> {
        attachments::detach_all(self)?;
        for name in self.names()?.iter().filter(|name| *name != OWNER) {
            self.unpin(name)?;
        }
        self.unpin(OWNER)?;
        // It stays if it is a mount point or holds someone else's pins.
        let _ = fs::remove_dir(&self.directory);
        Ok(())
    }

    /// After a failed start: removes the pins if they are new, and leaves adopted ones forwarding.
    pub(super) fn undo_claim(&self) {
        if !self.existed
            && let Err(error) = self.remove_all()
        {
            log::error!("cannot clean up: {error:#}");
        }
    }
}
