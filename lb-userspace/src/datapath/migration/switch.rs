//! The agent's side of the switch. [`lb_common::switch`] has the protocol.

use std::{
    fmt,
    os::fd::{AsFd as _, AsRawFd as _},
    sync::atomic::{AtomicU32, Ordering::SeqCst},
};

use anyhow::{Context as _, Result};
use lb_common::{
    counters::Hook,
    switch::{self, Position},
    time::Instant,
};
use memmap2::{MmapOptions, MmapRaw};

use crate::datapath::{
    conntrack::Table,
    now,
    pins::Pins,
    programs::{EGRESS, INGRESS, Programs, XDP},
    raw_map::RawMap,
    sys,
};

/// The pin of the switch's word, and the start of its other pins.
const PIN: &str = "switch";
const MAPS: [(&str, &str); 3] =
    [("SWITCH_XDP", "switch_xdp"), ("SWITCH_TC", "switch_tc"), ("SWITCH", PIN)];

/// The error of a copy that took so long that the old table went on.
#[derive(Debug)]
pub(super) struct Lapsed;

impl fmt::Display for Lapsed {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(
            "the agent stalled while it copied the connection table, and the old one went on",
        )
    }
}

impl std::error::Error for Lapsed {}

pub(super) struct Switch {
    programs: Programs,
    /// The switch map's value.
    memory: MmapRaw,
}

impl Switch {
    /// Pins a switch in the position [`Position::OLD`], for a migration to `layout_version`.
    pub(super) fn create(pins: &Pins, layout_version: u32) -> Result<Self> {
        let programs = Programs::load_switch(MAPS.map(|(map, pin)| (map, pins.path(pin))).into())?;
        let map = programs.raw_map("SWITCH")?;
        map.set(&0_u32, &switch::Switch { position: Position::OLD, layout_version })?;
        let memory = MmapOptions::new().len(map.shape().stride()).map_raw(map.as_fd().as_raw_fd());
        Ok(Self { programs, memory: memory.context("cannot map the switch")? })
    }

    pub(super) fn is_pinned(pins: &Pins) -> Result<bool> {
        Ok(pins.names()?.iter().any(|name| name.starts_with(PIN)))
    }

    /// The layout version of the new table, if a pinned switch has put it in service.
    pub(super) fn committed_version(pins: &Pins) -> Result<Option<u32>> {
        if !pins.path(PIN).exists() {
            return Ok(None);
        }
        let found: switch::Switch = RawMap::from_pin(&pins.path(PIN))?.at(0)?;
        Ok((found.position == Position::NEW).then_some(found.layout_version))
    }

    /// Removes the switch, whose programs must be attached nowhere.
    pub(super) fn unpin(pins: &Pins) -> Result<()> {
        let pinned = MAPS.into_iter().filter(|(_, pin)| pins.path(pin).exists());
        pinned.into_iter().try_for_each(|(_, pin)| pins.unpin(pin))
    }

    pub(super) fn programs(&mut self) -> &mut Programs {
        &mut self.programs
    }

    /// Gives the switch the programs of both tables to tail-call.
    pub(super) fn connect(&self, old: &Programs, new: &Programs) -> Result<()> {
        for (array, name, hook) in [
            ("SWITCH_XDP", XDP, Hook::Xdp),
            ("SWITCH_TC", INGRESS, Hook::Ingress),
            ("SWITCH_TC", EGRESS, Hook::Egress),
        ] {
            let array = self.programs.raw_map(array)?;
            for (position, programs) in [(Position::OLD, old), (Position::NEW, new)] {
                let program = programs.descriptor(name)?.as_fd().as_raw_fd();
                array
                    .set(&position.program_index(hook), &program)
                    .with_context(|| format!("the kernel refuses a tail call to {name}"))?;
            }
        }
        Ok(())
    }

    /// Has the old table drop our packets, and waits for those that it is handling. TCP resends them.
    pub(super) fn freeze<'a>(&'a self, table: &'a Table) -> Result<Freeze<'a>> {
        #[expect(unsafe_code, reason = "a word that the kernel shares")]
        // SAFETY: the position is the first word of the mapping, which starts at a page and outlives
        // the reference. The programs change it only atomically.
        let word = unsafe { AtomicU32::from_ptr(self.memory.as_mut_ptr().cast()) };
        let mut freeze = Freeze { table, word, position: Position::OLD };
        freeze.renew()?;
        sys::await_grace_period();
        Ok(freeze)
    }
}

/// The lease on a frozen table. Dropping it without a commit thaws the table.
pub(super) struct Freeze<'a> {
    table: &'a Table,
    word: &'a AtomicU32,
    /// What we last wrote to the word.
    position: Position,
}

impl Freeze<'_> {
    /// Fails with [`Lapsed`] if the table may have changed since it was frozen.
    pub(super) fn renew(&mut self) -> Result<()> {
        let position = Position::copying(now());
        self.table.change_settings(|settings| settings.frozen_at = Instant(position.0))?;
        self.move_to(position)
    }

    /// Puts the new table in service at every hook, or fails as [`renew`](Self::renew) does.
    pub(super) fn commit(mut self) -> Result<()> {
        self.move_to(Position::NEW)
    }

    fn move_to(&mut self, position: Position) -> Result<()> {
        self.word.compare_exchange(self.position.0, position.0, SeqCst, SeqCst).or(Err(Lapsed))?;
        self.position = position;
        Ok(())
    }
}

impl Drop for Freeze<'_> {
    fn drop(&mut self) {
        if self.position != Position::NEW {
            // If this fails, the freeze times out.
            let _ = self.table.change_settings(|settings| settings.frozen_at = Instant(0));
        }
    }
}
