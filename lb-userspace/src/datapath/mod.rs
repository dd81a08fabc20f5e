//! The programs, maps and links in the kernel. Only this module knows aya.

mod backends;
mod frontends;
mod grace;
mod hook;
mod links;
mod pins;
mod privilege;
mod programs;
mod resize;
mod sys;
mod table;

use std::{collections::BTreeSet, path::Path};

use anyhow::{Context as _, Result};
use aya::maps::{Array, HashMap, MapData, PerCpuArray};
use backends::Backends;
use frontends::Frontends;
use lb_common::{
    layout::{self, Abort, Connection, Load, MAX_HANDSHAKES, Totals},
    time::Instant,
};
use links::Links;
pub use links::{Attachment, Effort};
use pins::Pins;
pub use privilege::check as check_privilege;
use programs::Programs;
use table::Table;
pub use table::now;

use crate::{
    config::Settings,
    health::State,
    plan::{BackendKey, Plan},
    state_dir::StateDir,
};

/// The most slots that one call of [`Datapath::tidy`] sweeps, which takes a few milliseconds.
const SLOTS_PER_SWEEP: u32 = 1 << 17;

type SettingsMap = Array<MapData, layout::Settings>;

/// A datapath. It goes on forwarding when this is dropped.
pub struct Datapath {
    pins: Pins,
    programs: Programs,
    links: Links,
    frontends: Frontends,
    backends: Backends,
    settings: SettingsMap,
    interfaces: HashMap<MapData, u32, layout::Interface>,
    counters: PerCpuArray<MapData, u64>,
}

impl Datapath {
    /// Loads the programs, onto the maps in `pin_dir` if there are any. Attaches nothing yet.
    pub fn open(pin_dir: &Path, state_dir: &Path, max_connections: u32) -> Result<Self> {
        let pins = Pins::claim(pin_dir, state_dir, max_connections + MAX_HANDSHAKES)?;
        Self::load(pins.clone()).inspect_err(|_| pins.undo_claim())
    }

    fn load(pins: Pins) -> Result<Self> {
        Programs::settle_pins(&pins)?;
        let mut programs = Programs::load(&pins, None)?;
        let mut this = Self {
            links: Links::adopt(&pins)?,
            frontends: Frontends::adopt(&mut programs)?,
            backends: Backends::adopt(&mut programs)?,
            settings: programs.take_map("SETTINGS")?,
            interfaces: programs.take_map("INTERFACES")?,
            counters: programs.take_map("COUNTERS")?,
            programs,
            pins,
        };
        let slots = this.pins.slots();
        this.change_settings(|settings| {
            (settings.slots, settings.frozen_at) = (slots, Instant(0));
        })?;
        // The sweep is what queues the slots of a new table.
        this.programs.sweep(slots)?;
        Ok(this)
    }

    /// Whether an earlier agent made it.
    pub fn was_adopted(&self) -> bool {
        self.pins.existed()
    }

    /// The most established connections that the table has room for.
    pub fn capacity(&self) -> u32 {
        self.pins.slots() - MAX_HANDSHAKES
    }

    /// Makes the kernel follow the plan.
    pub fn apply(&mut self, settings: &Settings, plan: &Plan, effort: Effort) -> Result<()> {
        Frontends::check(plan)?;
        let left_out =
            self.links.attach(&self.pins, &mut self.programs, &plan.interfaces, effort)?;
        self.write_interfaces(plan).context("cannot update the interface table")?;
        // A table that is too full to shrink keeps its size, under the lower limit.
        if effort == Effort::AllOrNothing
            && settings.max_connections != self.capacity()
            && settings.max_connections >= self.established()?
        {
            self.resize(settings.max_connections).context("cannot resize the connection table")?;
        }
        let (max_connections, ports) =
            (settings.max_connections.min(self.capacity()), settings.nat_ports);
        self.change_settings(|settings| {
            settings.max_connections = max_connections;
            settings.first_port = ports.first.into();
            settings.port_count = u32::from(ports.last - ports.first) + 1;
        })?;
        // Backends first, so that no pool names an entry that is not there yet.
        self.backends.write(plan).context("cannot update the backend table")?;
        self.frontends.write(plan, &self.backends).context("cannot update the frontend tables")?;
        self.links.prune(&self.pins)?;
        left_out.map_or(Ok(()), Err)
    }

    fn write_interfaces(&mut self, plan: &Plan) -> Result<()> {
        for index in self.interfaces.keys().collect::<Result<Vec<_>, _>>()? {
            if !plan.interfaces.iter().any(|interface| interface.index == index) {
                self.interfaces.remove(&index)?;
            }
        }
        for Attachment { interface, xdp, .. } in self.links.attachments() {
            let entry = layout::Interface { mac: interface.mac, xdp: (*xdp).into() };
            if self.interfaces.get(&interface.index, 0).ok() != Some(entry) {
                self.interfaces.insert(interface.index, entry, 0)?;
            }
        }
        Ok(())
    }

    fn change_settings(&mut self, change: impl FnOnce(&mut layout::Settings)) -> Result<()> {
        let mut settings =
            self.settings.get(&0, 0).context("cannot read the datapath's settings")?;
        change(&mut settings);
        self.settings.set(0, settings, 0).context("cannot write the datapath's settings")
    }

    /// Has replies routed by the kernel's tables until their client is heard from again.
    pub fn outdate_client_hops(&mut self) -> Result<()> {
        self.change_settings(|settings| settings.hop_epoch = settings.hop_epoch.wrapping_add(1))
    }

    /// Frees entries that have timed out, and logs what the programs had to say.
    pub fn tidy(&mut self) -> Result<()> {
        self.programs.flush_log();
        self.programs.sweep(self.pins.slots().min(SLOTS_PER_SWEEP))?;
        self.backends.forget_unused()
    }

    /// Whether someone has removed one of our programs. The next [`apply`](Self::apply) puts it back.
    pub fn check_for_damage(&mut self) -> bool {
        self.links.forget_broken(&self.pins, &mut self.programs)
    }

    /// The interfaces that have our programs, perhaps from an earlier agent.
    pub fn attached(&self) -> &BTreeSet<u32> {
        self.links.indices()
    }

    pub fn attachments(&self) -> impl Iterator<Item = &Attachment> {
        self.links.attachments()
    }

    /// What else is attached to an interface. Nothing, if the interface has just gone.
    pub fn other_programs(&self, interface: u32) -> Vec<crate::status::OtherProgram> {
        hook::Hook::others_on(interface, &self.pins).unwrap_or_default()
    }

    /// The backends in the table, removed ones that may still have connections included.
    pub fn held(&self) -> BTreeSet<BackendKey> {
        self.backends.keys().collect()
    }

    /// The health that was last written for a backend, perhaps by an earlier agent.
    pub fn last_health(&self, key: BackendKey) -> State {
        self.backends.health(key)
    }

    pub fn load_of(&self, key: BackendKey) -> Result<Load> {
        self.backends.load(key)
    }

    /// The index by which connections refer to a backend.
    pub fn index_of(&self, key: BackendKey) -> Option<u16> {
        self.backends.index(key)
    }

    /// All established connections.
    pub fn established(&self) -> Result<u32> {
        let totals: Array<_, Totals> = self.programs.map("TOTALS")?.try_into()?;
        // Two CPUs' steps can be counted out of order, which shows for a moment as -1.
        Ok(totals.get(&0, 0)?.established.cast_signed().max(0).cast_unsigned())
    }

    pub fn table(&self) -> Result<Table> {
        self.programs.table()
    }

    /// Ends the connection that was found in `slot`, and says whether it was still established.
    pub fn abort(&mut self, slot: u32, connection: &Connection) -> Result<bool> {
        self.programs.abort(Abort { slot, state: connection.state })
    }

    /// Hops that were learnt under another value are in doubt.
    pub fn hop_epoch(&self) -> Result<u32> {
        Ok(self.settings.get(&0, 0)?.hop_epoch)
    }

    /// A counter's sum over all CPUs.
    pub fn counter(&self, counter: impl Into<u32>) -> Result<u64> {
        Ok(self.counters.get(&counter.into(), 0).context("cannot read a counter")?.iter().sum())
    }

    /// Each program's name and its id in the kernel.
    pub fn program_ids(&self) -> impl Iterator<Item = (&'static str, u32)> {
        self.programs.ids()
    }

    /// Removes the datapath from the kernel.
    pub fn remove(self) -> Result<()> {
        self.pins.remove_all()
    }
}

/// Removes the datapath of `state_dir`, whatever its layout version, and says whether there was one.
pub fn detach(pin_dir: &Path, state_dir: &Path) -> Result<bool> {
    check_privilege()?;
    let state_dir = state_dir.canonicalize().or_else(|_| std::path::absolute(state_dir))?;
    let _no_agent = state_dir.exists().then(|| StateDir::lock(&state_dir)).transpose()?;
    Pins::find(pin_dir, &state_dir)?.map_or(Ok(false), |pins| pins.remove_all().map(|()| true))
}
