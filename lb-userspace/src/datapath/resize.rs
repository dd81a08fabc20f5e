//! Moves the connections to a table of another size.
//!
//! The old table is frozen while it is copied, so that nothing is lost between the two. Its
//! programs drop our packets for that moment, and TCP sends them again.

use std::collections::HashMap as Lookup;

use anyhow::{Context as _, Result, ensure};
use aya::maps::{Array, HashMap};
use lb_common::{
    layout::{Handshake, MAX_HANDSHAKES},
    net::Tuple,
    tcp::State,
    time::Instant,
};

use super::{
    Datapath, grace,
    hook::Hook,
    programs::Programs,
    table::{self, Table},
};

/// The freeze is renewed after this many connections, far within its term.
const BATCH: u32 = 4096;

impl Datapath {
    /// Gives the table room for `max_connections`. On an error, the old one goes on.
    pub(super) fn resize(&mut self, max_connections: u32) -> Result<()> {
        let slots = max_connections + MAX_HANDSHAKES;
        let prepared = Programs::load(&self.pins, Some(slots)).and_then(|mut next| {
            let settings = self.copy_to(&mut next, slots)?;
            self.pins.set_slots(slots)?;
            Ok((next, settings))
        });
        let (next, settings) = prepared.or_else(|error| {
            self.change_settings(|settings| settings.frozen_at = Instant(0))?;
            Programs::settle_pins(&self.pins).and(Err(error))
        })?;
        (self.programs, self.settings) = (next, settings);
        for hook in Hook::pinned(&self.pins)? {
            if let Ok(name) = nix::net::if_::if_indextoname(hook.interface) {
                hook.attach(&self.pins, &mut self.programs, &name.to_string_lossy())?;
            }
        }
        log::info!("the table now has room for {max_connections} connections");
        Programs::settle_pins(&self.pins)
    }

    /// Returns the new table's settings.
    fn copy_to(&mut self, next: &mut Programs, slots: u32) -> Result<super::SettingsMap> {
        let mut settings: super::SettingsMap = next.take_map("SETTINGS")?;
        let thawed = self.settings.get(&0, 0)?;
        settings.set(0, lb_common::layout::Settings { slots, ..thawed }, 0)?;
        let (old, mut new) = (self.programs.table()?, next.table()?);
        let mut index: HashMap<_, Tuple, u32> = next.map_mut("INDEX")?.try_into()?;

        self.freeze()?;
        grace::await_running_programs();
        let mut opening = Lookup::new();
        for (slot, (old_slot, mut connection)) in (0..).zip(in_order_of_need(&old)) {
            if slot == slots {
                ensure!(connection.state.is_over(), "more connections are open than would fit");
                break;
            }
            if slot % BATCH == 0 {
                self.freeze()?;
            }
            opening.extend(connection.state.is_opening().then_some((old_slot, slot)));
            connection.state = connection.state.without(State::QUEUED);
            new.set(slot, connection);
            for (side, tuple) in (0..).zip(connection.tuples) {
                index.insert(tuple, slot << 1 | side, 0).context("cannot copy a connection")?;
            }
        }
        let old_ring: Array<_, Handshake> = self.programs.map("HANDSHAKES")?.try_into()?;
        let mut new_ring: Array<_, Handshake> = next.map_mut("HANDSHAKES")?.try_into()?;
        for (&old_slot, &slot) in &opening {
            let place = old.get(old_slot).context("the table was not frozen")?.handshake.into();
            new_ring.set(place, Handshake { slot, ..old_ring.get(&place, 0)? }, 0)?;
        }
        self.freeze()?;
        // The sweep is what queues the free slots.
        next.sweep(slots)?;
        Ok(settings)
    }

    fn freeze(&mut self) -> Result<()> {
        self.change_settings(|settings| settings.frozen_at = Instant(table::now().0.max(1)))
    }
}

/// Connections that are over come last, since they need not fit.
fn in_order_of_need(table: &Table) -> impl Iterator<Item = (u32, lb_common::layout::Connection)> {
    let those =
        |over| table.iter().filter(move |(_, connection)| connection.state.is_over() == over);
    those(false).chain(those(true))
}
