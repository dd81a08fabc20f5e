//! Copies the content of the old maps to the new ones.

use std::os::fd::{AsFd as _, AsRawFd as _};

use anyhow::{Context as _, Result, ensure};
use lb_common::{
    layout::{ConntrackEntry, IndexValue, MAX_FRONTENDS, SavedSyn, is_compact},
    tcp::{Side, StateFlags},
    time::Instant,
};

use crate::datapath::{
    conntrack::Table,
    layouts::{INNER_POOLS, Layout, OTHER_MAPS},
    pins::Pins,
    programs::Programs,
    raw_map::{RawMap, Shape},
    slots::Slots,
};

/// The connections that are copied between two renewals of the freeze, in a few milliseconds.
const CONNECTIONS_PER_BATCH: usize = 4096;
/// The same for the slots that are swept.
const SLOTS_PER_BATCH: u32 = 1 << 16;

/// The maps beside the table that two datapaths cannot share. Each is a layout, and its table's length.
pub(super) fn changed_maps(
    (source, old_slots): (&Layout, u32),
    (target, new_slots): (&Layout, u32),
) -> Result<Vec<&'static str>> {
    if source.version == target.version && is_compact(old_slots) == is_compact(new_slots) {
        return Ok(Vec::new());
    }
    let (old, new) = (source.shapes(old_slots)?, target.shapes(new_slots)?);
    // The shapes of these two say nothing of the values that they hold.
    let differs =
        |name: &&str| ["EVENTS", "POOLS"].contains(name) || old.get(*name) != new.get(*name);
    Ok(OTHER_MAPS.into_iter().filter(differs).collect())
}

/// Copies one of the [`changed_maps`] to the map that `next` has in its place.
pub(super) fn other_map(
    name: &str,
    pins: &Pins,
    old: &Table,
    target: &Layout,
    next: &Programs,
) -> Result<()> {
    match name {
        // Streams start empty. Peers get the whole table from each agent that starts.
        "CAPTURES" | "EVENTS" | "HALF_OPEN" => Ok(()),
        "POOLS" => pools(old, target.shapes(1)?[INNER_POOLS], &next.raw_map(name)?),
        _ => RawMap::from_pin(&pins.path(name))?.copy_to(&next.raw_map(name)?),
    }
}

fn pools(old: &Table, shape: Shape, outer: &RawMap) -> Result<()> {
    let pools = (0..MAX_FRONTENDS).map_while(|number| old.pool(number).transpose());
    let pools = pools.collect::<Result<Vec<_>>>()?;
    let inner = RawMap::create(Shape { max_entries: pools.len().max(1).try_into()?, ..shape })?;
    (0_u32..).zip(&pools).try_for_each(|(number, pool)| inner.set(&number, pool))?;
    outer.set(&0_u32, &inner.as_fd().as_raw_fd())
}

/// Copies a frozen table to an empty one, and calls `renew` often enough to keep it frozen.
pub(super) fn table(old: &Table, new: &Table, mut renew: impl FnMut() -> Result<()>) -> Result<()> {
    let slots = new.slot_count();
    old.settings.copy_to(&new.settings)?;
    new.change_settings(|settings| (settings.slots, settings.frozen_at) = (slots, Instant(0)))?;
    old.totals.copy_to(&new.totals)?;
    old.loads.copy_to(&new.loads)?;

    let (source, mut target) = (old.slots()?, new.slots()?);
    let mut entries = (0..).zip(live_first(&source)).peekable();
    while let Some(&(next, (_, entry))) = entries.peek() {
        renew()?;
        if next == slots {
            ensure!(entry.state.is_over(), "more connections are open than would fit");
            break;
        }
        let (mut keys, mut values) = (Vec::new(), Vec::new());
        let room = CONNECTIONS_PER_BATCH.min((slots - next) as usize);
        for (slot, (old_slot, entry)) in entries.by_ref().take(room) {
            target.set(slot, &ConntrackEntry { state: entry.state - StateFlags::QUEUED, ..entry });
            let indexed = if entry.state.hands_over() { 1 } else { 2 };
            for side in [Side::Client, Side::Backend].into_iter().take(indexed) {
                keys.push(entry.tuples[side as usize]);
                values.push(IndexValue::new(slot, side));
            }
            if entry.state.is_opening() && entry.handed_over_to().is_none() {
                let position = u32::from(entry.handshake);
                let syn: SavedSyn = old.handshakes.at(position)?;
                if syn.slot == old_slot {
                    new.handshakes.set(&position, &SavedSyn { slot, ..syn })?;
                }
            }
        }
        new.index
            .set_all(bytemuck::cast_slice(&keys), bytemuck::cast_slice(&values))
            .context("cannot copy the connections")?;
    }
    // The sweep queues the free slots.
    for first in (0..slots).step_by(SLOTS_PER_BATCH as usize) {
        renew()?;
        new.sweep(SLOTS_PER_BATCH.min(slots - first))?;
    }
    Ok(())
}

/// Connections that are over come last, since they need not fit.
fn live_first(slots: &Slots) -> impl Iterator<Item = (u32, ConntrackEntry)> {
    let those = |is_over| slots.iter().filter(move |(_, entry)| entry.state.is_over() == is_over);
    those(false).chain(those(true))
}
