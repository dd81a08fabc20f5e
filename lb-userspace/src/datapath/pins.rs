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

use super::attachments;
use crate::error;

/// Starts the name of each of our pins, since the directory may be shared.
pub const PREFIX: &str = "apilb_";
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

fn open_owner(path: &Path) -> Result<Array<MapData, OwnerBytes>, MapError> {
    Map::from_map_data(MapData::from_pin(path)?)?.try_into()
}

/// A pin directory that belongs to our state directory.
#[derive(Clone)]
pub struct Pins {
    directory: PathBuf,
    layout_version: u32,
    slots: u32,
    existed: bool,
}

impl Pins {
    /// The pins that are there, if any. Those of another state directory are an error.
    pub fn find(directory: &Path, state_dir: &Path) -> Result<Option<Self>> {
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
                "pass that as --state-dir, or choose another --pin-dir",
            ));
        }
        let Owner { layout_version, slots, .. } = owner;
        Ok(Some(Self { directory: directory.to_owned(), layout_version, slots, existed: true }))
    }

    /// Adopts the pins that are there, or starts new ones for a table of `slots`.
    pub fn claim(directory: &Path, state_dir: &Path, slots: u32) -> Result<Self> {
        if let Some(pins) = Self::find(directory, state_dir)? {
            if pins.layout_version != layout::VERSION {
                let (place, found, known) =
                    (directory.display(), pins.layout_version, layout::VERSION);
                return Err(error::with_help(
                    format!(
                        "the pins in {place} have layout version {found}, and this apilb uses {known}; they keep forwarding"
                    ),
                    "run the apilb that made them, or `apilb detach`, which ends their connections",
                ));
            }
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
    pub fn existed(&self) -> bool {
        self.existed
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn slots(&self) -> u32 {
        self.slots
    }

    /// Records another length of the connection table.
    pub fn set_slots(&mut self, slots: u32) -> Result<()> {
        let mut map = open_owner(&self.path(OWNER))?;
        let owner = Owner { slots, ..bytemuck::cast(map.get(&0, 0)?) };
        map.set(0, bytemuck::cast::<_, OwnerBytes>(owner), 0)?;
        self.slots = slots;
        Ok(())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.join(format!("{PREFIX}{name}"))
    }

    /// The names of our pins, as [`path`](Self::path) takes them.
    pub fn names(&self) -> Result<Vec<String>> {
        let entries =
            fs::read_dir(&self.directory).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let entries =
            entries.with_context(|| format!("cannot list {}", self.directory.display()))?;
        Ok(entries
            .iter()
            .filter_map(|entry| Some(entry.file_name().to_str()?.strip_prefix(PREFIX)?.to_owned()))
            .collect())
    }

    pub fn unpin(&self, name: &str) -> Result<()> {
        let path = self.path(name);
        fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))
    }

    /// Detaches and removes everything.
    pub fn remove_all(&self) -> Result<()> {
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
    pub fn undo_claim(&self) {
        if !self.existed
            && let Err(error) = self.remove_all()
        {
            log::error!("cannot clean up: {error:#}");
        }
    }
}
