//! Moves the connections to a table of another size or another layout. The agent may be killed or
//! stalled at any step: exactly one table is in service at all times, and it is whole.
//!
//! | Step | Table in service | What the next agent does after a kill |
//! |---|---|---|
//! | Load the new programs, with new maps pinned as `next_*` | Old | Removes those pins |
//! | Attach the switch programs | Old | The same, and attaches its own |
//! | Freeze the old table, and copy it | Old, which thaws within 3 s | The same |
//! | Commit, by one compare-and-swap | New, at every hook | Does the steps below |
//! | Update the owner record, and rename the pins | New | Does what is left |
//! | Attach the new programs, and unpin the switch | New | Does what is left |

mod carry;
mod switch;

use anyhow::{Context as _, Result};
use switch::{Lapsed, Switch};

use super::{
    conntrack::{Conntrack, Table},
    hook::Hook,
    kept,
    layouts::{Layout, OTHER_MAPS, TABLE_MAPS},
    pins::Pins,
    programs::{MapPins, Programs},
    raw_map::RawMap,
    sys,
};
use crate::worker;

/// Starts the pins of the new maps until they take the place of the old ones.
const NEXT: &str = "next_";
/// The new map that is renamed last. While its pin exists, the renaming is unfinished.
const LAST: &str = "next_CONNECTIONS";
/// How often the copy is begun, if the agent keeps stalling in it.
const ATTEMPTS: u32 = 3;

/// The pins of all maps, of which those in `new` are a migration's. A new table has new kept maps.
pub(super) fn map_pins(pins: &Pins, new: &[&str]) -> MapPins {
    let path = |pin, is_new| pins.path(&format!("{}{pin}", if is_new { NEXT } else { "" }));
    let lasting = TABLE_MAPS.into_iter().chain(OTHER_MAPS);
    let kept = kept::MAPS.map(|(name, pin)| (name, path(pin, !new.is_empty())));
    lasting.map(|name| (name, path(name, new.contains(&name)))).chain(kept).collect()
}

/// A datapath that is to be migrated. Its programs must not be attached elsewhere meanwhile.
pub(super) struct Migration<'a> {
    pub pins: &'a mut Pins,
    pub programs: &'a mut Programs,
    pub conntrack: &'a Conntrack,
}

impl Migration<'_> {
    /// Puts a table of `slots` in the layout `target` in service. After an error, one table goes on whole.
    ///
    /// For a change of layout, or from compact maps, no other thread may write to any map.
    pub(super) fn run(mut self, target: &Layout, slots: u32) -> Result<()> {
        self.finish()?;
        let mut attempt = 1;
        loop {
            let outcome = self.switch_to(target, slots);
            let finished = self.finish();
            match outcome {
                Err(error) if error.is::<Lapsed>() && attempt < ATTEMPTS && finished.is_ok() => {
                    log::warn!("{error}; copying the table again");
                    attempt += 1;
                }
                outcome => return outcome.and(finished),
            }
        }
    }

    fn switch_to(&mut self, target: &Layout, slots: u32) -> Result<()> {
        let source = Layout::find(self.pins.layout_version()).context("the layout is unknown")?;
        let changed = carry::changed_maps((source, self.pins.slots()), (target, slots))?;
        let mut switch = Switch::create(self.pins, target.version)?;
        let new_maps = [&TABLE_MAPS[..], &changed].concat();
        let next = Programs::load(target, slots, map_pins(self.pins, &new_maps), None)?;
        let table = Table::of(&next)?;
        switch.connect(self.programs, &next)?;
        Hook::attach_all(self.pins, switch.programs())?;

        let _waiting = worker::waiting_for("the copy of the connection table");
        self.conntrack.replace(|old| {
            for name in changed {
                carry::other_map(name, self.pins, old, target, &next)
                    .with_context(|| format!("cannot copy the map {name}"))?;
            }
            let mut freeze = switch.freeze(old)?;
            carry::table(old, &table, || freeze.renew())?;
            freeze.commit().map(|()| table)
        })?;
        *self.programs = next;
        Ok(())
    }

    /// Ends a migration, of this agent or of an earlier one, with whichever table is in service.
    pub(super) fn finish(&mut self) -> Result<()> {
        settle_pins(self.pins)?;
        if Switch::is_pinned(self.pins)? {
            Hook::attach_all(self.pins, self.programs)?;
            // Unpinning empties the program arrays, which a packet may still be about to use.
            sys::await_grace_period();
            Switch::unpin(self.pins)?;
        }
        kept::keep(self.pins, self.programs)
    }
}

/// Gives the maps that are in service their usual pins, and removes those of the other table.
pub(super) fn settle_pins(pins: &mut Pins) -> Result<()> {
    let mut names = pins.names()?;
    names.retain(|name| name.starts_with(NEXT));
    names.sort_by_key(|name| name == LAST);
    let slots = names.iter().any(|name| name == LAST).then(|| RawMap::from_pin(&pins.path(LAST)));
    let slots = slots.transpose()?.map(|table| table.shape().max_entries);
    let committed = if Switch::is_pinned(pins)? {
        Switch::committed_version(pins)?.zip(slots)
    } else {
        // The first release resizes with no switch, and commits by writing the owner record.
        slots.filter(|&slots| slots == pins.slots()).map(|slots| (pins.layout_version(), slots))
    };
    let Some((version, slots)) = committed else {
        return names.iter().rev().try_for_each(|name| pins.unpin(name));
    };
    pins.set_table(version, slots)?;
    names.iter().try_for_each(|name| pins.rename(name, &name[NEXT.len()..]))
}
