//! The programs, maps and links in the kernel. Only this module knows aya.
//!
//! [`Datapath::open`] returns its parts apart, since each may wait for something else, and so
//! belongs to another thread.

mod attachments;
mod backends;
mod clients;
mod conntrack;
mod counters;
mod direct;
mod events;
mod frontends;
mod guarded;
mod half_open;
mod hook;
mod hooks;
mod kept;
mod layouts;
mod maps;
mod migration;
pub(crate) mod observe;
mod pins;
mod privilege;
mod programs;
mod raw_map;
mod recover;
mod refusal;
mod roles;
mod routes;
pub(crate) mod segments;
mod sender;
mod slots;
mod sync;
mod sys;

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
pub(crate) use attachments::{Attachment, Effort};
pub(crate) use backends::Installed;
pub(crate) use clients::Client;
pub(crate) use conntrack::{Conntrack, Table, TableGuard};
pub(crate) use counters::Counters;
pub(crate) use events::Events;
pub(crate) use half_open::HalfOpenReports;
pub(crate) use hook::inspect;
pub(crate) use hooks::{HookReport, Hooks};
use layouts::Layout;
use lb_common::layout::is_compact;
pub(crate) use maps::Maps;
use pins::Pins;
pub(crate) use privilege::check as check_privilege;
pub(crate) use refusal::Refusal;
pub(crate) use sender::Sender;
pub(crate) use slots::now;

use crate::config::Settings;

/// For the advice in an error. No version number is ever checked.
pub(crate) const KERNEL_NEEDS: &str = "the eBPF features of Linux 5.15, and a kernel with BTF";

/// The parts of a datapath beside its [`Hooks`]. It goes on forwarding when they are dropped.
pub(crate) struct Datapath {
    pub maps: Maps,
    pub conntrack: Conntrack,
    pub counters: Counters,
    pub events: Events,
    pub half_open: HalfOpenReports,
    pub pin_dir: PathBuf,
    /// Whether an earlier agent made it.
    pub was_adopted: bool,
}

impl Datapath {
    /// Loads the programs, onto the maps in `pin_dir` if there are any, and moves those to the current
    /// layout. Attaches to no new interface. Must be called within the runtime that reads the events.
    pub(crate) fn open(
        pin_dir: &Path,
        state_dir: &Path,
        settings: &Settings,
        cgroup: u64,
    ) -> Result<(Hooks, Self)> {
        let slots = layouts::slots(settings.max_connections, settings.wants_compact_maps());
        let pins = Pins::claim(pin_dir, state_dir, slots)?;
        let open = || {
            let mut hooks = Hooks::load(pins.clone())?;
            hooks.change_layout(Layout::current())?;
            if is_compact(hooks.pins().slots()) && !is_compact(slots) {
                hooks.enlarge_maps(settings.max_connections)?;
            }
            let (pins, conntrack) = (hooks.pins(), hooks.conntrack().clone());
            let this = Self {
                maps: Maps::adopt(pins, conntrack.clone(), cgroup)?,
                counters: Counters::open(pins)?,
                events: Events::open(pins)?,
                half_open: HalfOpenReports::open(pins)?,
                was_adopted: pins.existed(),
                conntrack,
                pin_dir: std::path::absolute(pin_dir)?,
            };
            anyhow::Ok((hooks, this))
        };
        open().inspect_err(|_| pins.undo_claim())
    }
}

/// Fails unless the kernel takes the programs. It attaches and pins nothing.
pub(crate) fn try_loading() -> Result<()> {
    programs::Programs::load(Layout::current(), 1, Vec::new(), None).map(drop)
}

/// Removes the datapath of `state_dir`, whatever its layout version, and says whether there was one.
/// No agent may be running.
pub(crate) fn detach(pin_dir: &Path, state_dir: &Path) -> Result<bool> {
    let pins = Pins::find(pin_dir, &resolve(state_dir)?)?;
    pins.map_or(Ok(false), |pins| pins.remove_all().map(|()| true))
}

/// Whether the datapath of `state_dir` is on any interface.
pub(crate) fn is_attached(pin_dir: &Path, state_dir: &Path) -> bool {
    let pins = resolve(state_dir).and_then(|state_dir| Pins::find(pin_dir, &state_dir));
    pins.ok().flatten().is_some_and(|pins| hook::Hook::pinned(&pins).is_ok_and(|it| !it.is_empty()))
}

/// Moves the datapath of `state_dir` to the layout with this version, and says whether that took a
/// change. No agent may be running.
pub(crate) fn change_layout(pin_dir: &Path, state_dir: &Path, version: u32) -> Result<bool> {
    let target = Layout::find(version).with_context(|| {
        format!("there is no layout version {version}; this apilb knows {}", Layout::versions())
    })?;
    let pins = Pins::find(pin_dir, &resolve(state_dir)?)?;
    pins.map_or(Ok(false), |pins| Hooks::load(pins)?.change_layout(target))
}

/// The path that the pins know a state directory by, even if it is gone.
fn resolve(state_dir: &Path) -> Result<PathBuf> {
    Ok(state_dir.canonicalize().or_else(|_| std::path::absolute(state_dir))?)
}
