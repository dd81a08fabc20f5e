//! The programs, maps and links in the kernel. Only this module knows aya.

mod attachments;
mod backends;
mod commands;
mod events;
mod frontends;
mod grace;
mod hook;
pub mod observe;
mod pins;
mod privilege;
mod programs;
mod resize;
mod roles;
pub mod rst;
mod sys;
mod table;

use std::{
    collections::BTreeSet,
    hash::{BuildHasher as _, RandomState},
    path::Path,
};

use anyhow::{Context as _, Result};
use attachments::Links;
pub use attachments::{Attachment, Effort};
use aya::maps::{Array, HashMap, MapData, PerCpuArray};
use backends::Backends;
pub use events::Events;
use frontends::Frontends;
pub use hook::inspect;
use lb_common::{
    layout::{self, Load, MAX_HANDSHAKES, Totals},
    net::Hop,
    time::Instant,
};
use pins::Pins;
pub use privilege::check as check_privilege;
use programs::Programs;
use roles::RoleMaps;
pub use table::{Table, now};

use crate::{
    config::Settings,
    model::{BackendKey, health::State},
    plan::{Attached, Plan},
    store::StateDir,
};

/// Calls of [`Datapath::tidy`] in which the sweep goes round the table, unless that is very large.
const SWEEPS_PER_ROUND: u32 = 8;
/// The most slots that one call sweeps, which takes a few milliseconds.
const SLOTS_PER_SWEEP: u32 = 1 << 16;

type SettingsMap = Array<MapData, layout::Settings>;

/// A datapath. It goes on forwarding when this is dropped.
pub struct Datapath {
    pins: Pins,
    programs: Programs,
    links: Links,
    frontends: Frontends,
    backends: Backends,
    roles: RoleMaps,
    /// The id of the cgroup whose processes are this host's clients, or 0 for all.
    cgroup: u64,
    settings: SettingsMap,
    interfaces: HashMap<MapData, u32, layout::Interface>,
    counters: PerCpuArray<MapData, u64>,
}

impl Datapath {
    /// Loads the programs, onto the maps in `pin_dir` if there are any. Attaches nothing yet.
    pub fn open(
        pin_dir: &Path,
        state_dir: &Path,
        max_connections: u32,
        cgroup: u64,
    ) -> Result<Self> {
        let pins = Pins::claim(pin_dir, state_dir, max_connections + MAX_HANDSHAKES)?;
        Self::load(pins.clone(), cgroup).inspect_err(|_| pins.undo_claim())
    }

    fn load(pins: Pins, cgroup: u64) -> Result<Self> {
        Programs::settle_pins(&pins)?;
        let mut programs = Programs::load(&pins, None)?;
        let interfaces: HashMap<_, u32, layout::Interface> = programs.take_map("INTERFACES")?;
        let mut this = Self {
            links: Links::adopt(&pins, |index| Some(interfaces.get(&index, 0).ok()?.inner != 0))?,
            roles: RoleMaps::adopt(&mut programs)?,
            cgroup,
            frontends: Frontends::adopt(&mut programs)?,
            backends: Backends::adopt(&mut programs)?,
            settings: programs.take_map("SETTINGS")?,
            interfaces,
            counters: programs.take_map("COUNTERS")?,
            programs,
            pins,
        };
        let slots = this.pins.slots();
        this.change_settings(|settings| {
            (settings.slots, settings.frozen_at) = (slots, Instant(0));
            if settings.mark == 0 {
                settings.mark = new_mark();
            }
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
        let left_out = self.links.attach(&self.pins, &mut self.programs, plan, effort)?;
        self.write_interfaces().context("cannot update the interface table")?;
        // A table that is too full to shrink keeps its size, under the lower limit.
        if effort == Effort::AllOrNothing
            && settings.max_connections != self.capacity()
            && settings.max_connections >= self.established()?
        {
            self.resize(settings.max_connections).context("cannot resize the connection table")?;
        }
        self.roles.write(plan).context("cannot update the table of roles")?;
        self.write_settings(settings, plan)?;
        // Backends first, so that no pool names an entry that is not there yet.
        self.backends.write(plan).context("cannot update the backend table")?;
        self.frontends.write(plan, &self.backends).context("cannot update the frontend tables")?;
        self.links.prune(&self.pins)?;
        left_out.map_or(Ok(()), Err)
    }

    fn write_settings(&mut self, wanted: &Settings, plan: &Plan) -> Result<()> {
        let nat = &plan.nat;
        let (changes, counts) = self.roles.pool_changes(&nat.addresses)?;
        if !changes.is_empty() {
            // No SYN must read an address that is half written.
            self.change_settings(|settings| settings.nat_addresses = [0; 2])?;
            grace::await_running_programs();
        }
        for (place, address) in changes {
            self.roles.set_nat_address(place, address)?;
        }
        let (max_connections, cgroup) = (wanted.max_connections.min(self.capacity()), self.cgroup);
        // What egress hands to the loopback interface would be lost without our program there.
        let local_clients =
            wanted.local_clients && self.attached().local.contains(&Hop::LOOPBACK.interface);
        self.change_settings(|settings| {
            *settings = layout::Settings {
                max_connections,
                kin_ports: nat.kin_ports,
                node_ports: nat.node_ports,
                shared_ports: nat.shared_ports,
                nat_addresses: counts,
                local_clients: local_clients.into(),
                has_standby: plan
                    .roles
                    .values()
                    .any(|roles| roles.has(layout::Roles::STANDBY))
                    .into(),
                cgroup,
                reported: events::reported(wanted, plan),
                ..*settings
            };
        })
    }

    fn write_interfaces(&mut self) -> Result<()> {
        let Attached { uplinks: outer, local: inner } = self.links.indices();
        for index in self.interfaces.keys().collect::<Result<Vec<_>, _>>()? {
            if !outer.contains(&index) && !inner.contains(&index) {
                self.interfaces.remove(&index)?;
            }
        }
        for &Attachment { ref interface, xdp, inner, .. } in self.links.attachments() {
            let entry = layout::Interface {
                mac: interface.mac,
                xdp: xdp.into(),
                inner: inner.into(),
                mtu: interface.mtu,
            };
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
        self.programs.sweep(self.pins.slots().div_ceil(SWEEPS_PER_ROUND).min(SLOTS_PER_SWEEP))?;
        self.backends.forget_unused()
    }

    /// Whether someone has removed one of our programs. The next [`apply`](Self::apply) puts it back.
    pub fn check_for_damage(&mut self) -> bool {
        self.links.forget_broken(&self.pins, &mut self.programs)
    }

    /// The interfaces that have our programs, perhaps from an earlier agent.
    pub fn attached(&self) -> &Attached {
        self.links.indices()
    }

    /// What could not be done as planned, and did not stop the rest.
    pub fn warnings(&self) -> impl Iterator<Item = &String> {
        self.links.warnings()
    }

    pub fn pin_dir(&self) -> &Path {
        self.pins.directory()
    }

    pub fn attachments(&self) -> impl Iterator<Item = &Attachment> {
        self.links.attachments()
    }

    /// What else is attached to an interface. Nothing, if the interface has just gone.
    pub fn other_programs(&self, interface: u32) -> Vec<crate::model::status::OtherProgram> {
        hook::Hook::others_on(interface, &self.pins).unwrap_or_default()
    }

    /// The backends in the table, removed ones that may still have connections included.
    pub fn held(&self) -> BTreeSet<BackendKey> {
        self.backends.keys().collect()
    }

    pub fn backend_count(&self) -> usize {
        self.backends.keys().len()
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
        // Two CPUs' steps can be counted out of order, which shows for a moment as -1.
        Ok(self.totals()?.established.cast_signed().max(0).cast_unsigned())
    }

    fn totals(&self) -> Result<Totals> {
        let totals: Array<_, Totals> = self.programs.map("TOTALS")?.try_into()?;
        Ok(totals.get(&0, 0)?)
    }

    pub fn table(&self) -> Result<Table> {
        self.programs.table()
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

/// A mark crosses a veth, so a datapath in a container must not have its host's.
fn new_mark() -> u32 {
    let random = RandomState::new().hash_one(());
    0x8000 | (random & 0x7ff0) as u32
}

/// Removes the datapath of `state_dir`, whatever its layout version, and says whether there was one.
pub fn detach(pin_dir: &Path, state_dir: &Path) -> Result<bool> {
    check_privilege()?;
    let state_dir = state_dir.canonicalize().or_else(|_| std::path::absolute(state_dir))?;
    let _no_agent = state_dir.exists().then(|| StateDir::lock(&state_dir)).transpose()?;
    Pins::find(pin_dir, &state_dir)?.map_or(Ok(false), |pins| pins.remove_all().map(|()| true))
}
