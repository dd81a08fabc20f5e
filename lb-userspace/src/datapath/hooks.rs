//! The programs and where they are attached. Everything here may wait for the verifier or for the
//! kernel's RTNL lock, so one worker owns it.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher as _, RandomState},
};

use anyhow::{Context as _, Result};
use aya::maps::{HashMap, MapData};
use lb_common::{
    layout::{COMPACT_HANDSHAKES, InterfaceInfo, MAX_HANDSHAKES, is_compact},
    time::Instant,
};

use super::{
    attachments::{Attachment, Attachments, Effort},
    conntrack::{Conntrack, Table},
    hook::Hook,
    kept,
    layouts::{self, Layout},
    migration::{self, Migration},
    pins::Pins,
    programs::Programs,
};
use crate::{
    error,
    model::status::OtherProgram,
    plan::{Attached, Interface, Interfaces, Role},
    worker,
};

/// The loaded programs of a pinned datapath. It goes on forwarding when this is dropped.
pub(crate) struct Hooks {
    pins: Pins,
    programs: Programs,
    conntrack: Conntrack,
    attachments: Attachments,
}

/// The state of the hooks after a job.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct HookReport {
    /// The interfaces that this agent has attached to.
    pub attachments: Vec<Attachment>,
    /// The interfaces that have our programs, perhaps from an earlier agent.
    pub attached: Attached,
    /// What else is attached to each uplink, by its index.
    pub other_programs: BTreeMap<u32, Vec<OtherProgram>>,
    /// Each program's id in the kernel, by its name.
    pub program_ids: BTreeMap<String, u32>,
    /// The interfaces that had to be left out.
    pub warnings: Vec<String>,
    /// Whether attaching should be tried again.
    pub is_unfinished: bool,
}

impl Hooks {
    /// Loads the programs of the pins' layout onto the pinned maps, and ends any migration that an
    /// earlier agent left unfinished.
    pub(super) fn load(mut pins: Pins) -> Result<Self> {
        migration::settle_pins(&mut pins)?;
        let (layout, slots) = (pins.layout()?, pins.slots());
        pins.check_shapes(layout)?;
        let kept_xdp = kept::take(&pins, layout)?;
        let programs = Programs::load(layout, slots, migration::map_pins(&pins, &[]), kept_xdp)?;
        let table = Table::of(&programs)?;
        table.change_settings(|settings| {
            (settings.slots, settings.frozen_at) = (slots, Instant(0));
            if settings.mark == 0 {
                settings.mark = new_mark();
            }
        })?;
        table.sweep(slots)?;
        let interfaces = programs.raw_map("INTERFACES")?;
        let role = |index| {
            let stored = interfaces.get::<InterfaceInfo>(&index).ok()??.local;
            [Role::Uplink, Role::Local, Role::Transit].into_iter().find(|&it| encode(it) == stored)
        };
        let attachments = Attachments::adopt(&pins, role)?;
        let mut this = Self { pins, programs, conntrack: Conntrack::new(table), attachments };
        this.migration().finish()?;
        Ok(this)
    }

    fn migration(&mut self) -> Migration<'_> {
        Migration { pins: &mut self.pins, programs: &mut self.programs, conntrack: &self.conntrack }
    }

    pub(super) fn pins(&self) -> &Pins {
        &self.pins
    }

    pub(super) fn conntrack(&self) -> &Conntrack {
        &self.conntrack
    }

    /// Moves the maps to the layout `target`, unless they have it. Says whether it did.
    pub(super) fn change_layout(&mut self, target: &Layout) -> Result<bool> {
        let (found, wanted, slots) =
            (self.pins.layout_version(), target.version, self.pins.slots());
        if found == wanted {
            return Ok(false);
        }
        let migrated = self.migration().run(target, slots);
        migrated
            .with_context(|| format!("cannot move the pins from layout {found} to {wanted}"))?;
        log::info!("moved the pins from layout {found} to {wanted}");
        Ok(true)
    }

    /// Replaces compact maps with those of full size. No map may have been opened yet.
    pub(super) fn enlarge_maps(&mut self, max_connections: u32) -> Result<()> {
        let room = max_connections.max(self.conntrack.read().capacity());
        let migrated = self.migration().run(Layout::current(), layouts::slots(room, false));
        migrated.context("cannot enlarge the maps")?;
        log::info!("the maps now have their full size");
        Ok(())
    }

    /// Gives the table room for `max_connections`. One that is too full to shrink keeps its size.
    pub(crate) fn resize(&mut self, max_connections: u32) -> Result<()> {
        let has_compact_maps = is_compact(self.pins.slots());
        let slots = layouts::slots(max_connections, has_compact_maps);
        if has_compact_maps && !is_compact(slots) {
            let most = MAX_HANDSHAKES - COMPACT_HANDSHAKES;
            return Err(error::with_help(
                format!("the compact maps of `profile: worker` take at most {most} connections"),
                "restart the agent, which enlarges them and keeps every connection",
            ));
        }
        if max_connections >= self.conntrack.read().established()? {
            let _waiting = worker::waiting_for("netlink, to swap the programs");
            let migrated = self.migration().run(Layout::current(), slots);
            migrated.context("cannot resize the connection table")?;
            log::info!("the table now has room for {max_connections} connections");
        }
        Ok(())
    }

    /// Puts the programs on `interfaces`, and takes them off none.
    pub(crate) fn attach(&mut self, interfaces: &Interfaces, effort: Effort) -> Result<()> {
        let _waiting = worker::waiting_for("netlink, to attach the programs");
        self.announce(interfaces).context("cannot update the interface table")?;
        self.attachments.attach(&self.pins, &mut self.programs, interfaces, effort)?;
        self.write_interfaces()
    }

    /// Takes the programs off every hook that `interfaces` do not need.
    pub(crate) fn detach_others(&mut self, interfaces: &Interfaces) -> Result<()> {
        let _waiting = worker::waiting_for("netlink, to detach programs");
        self.attachments.retain(&self.pins, interfaces)?;
        self.write_interfaces()
    }

    /// Keeps the programs first at their hooks, and logs what they had to say. Returns whether someone
    /// has removed one, which the next [`attach`](Self::attach) puts back.
    pub(crate) fn check(&mut self) -> bool {
        self.programs.flush_log();
        let _waiting = worker::waiting_for("netlink, to check the hooks");
        self.attachments.forget_broken(&self.pins, &mut self.programs)
    }

    pub(crate) fn report(&self) -> HookReport {
        let _waiting = worker::waiting_for("netlink, to list other programs");
        let uplinks = self.attachments.iter().filter(|it| it.interface.role == Role::Uplink);
        // An interface that has just gone has no programs.
        let others = |index| (index, Hook::others_on(index, &self.pins).unwrap_or_default());
        HookReport {
            attachments: self.attachments.iter().cloned().collect(),
            attached: self.attachments.indices().clone(),
            other_programs: uplinks.map(|uplink| others(uplink.interface.index)).collect(),
            program_ids: self.programs.ids().map(|(name, id)| (name.to_owned(), id)).collect(),
            warnings: self.attachments.warnings().cloned().collect(),
            is_unfinished: self.attachments.is_unfinished(),
        }
    }

    /// Removes the datapath from the kernel if this process made it, and says whether it did.
    pub(crate) fn withdraw(self) -> Result<bool> {
        if self.pins.existed() { Ok(false) } else { self.remove().map(|()| true) }
    }

    /// Removes the datapath from the kernel.
    pub(crate) fn remove(self) -> Result<()> {
        self.pins.remove_all()
    }

    /// Enters the interfaces that are new, so that no program runs on one without knowing its role.
    fn announce(&self, interfaces: &Interfaces) -> Result<()> {
        let mut map: HashMap<MapData, u32, InterfaceInfo> = self.pins.open("INTERFACES")?;
        for interface in
            interfaces.iter().filter(|it| !self.attachments.indices().contains(it.index))
        {
            // This fails only while the table is full of interfaces that are about to leave it.
            let _ = map.insert(interface.index, info(interface, false), 0);
        }
        Ok(())
    }

    fn write_interfaces(&self) -> Result<()> {
        let write = || -> Result<()> {
            let mut map: HashMap<MapData, u32, InterfaceInfo> = self.pins.open("INTERFACES")?;
            for index in map.keys().collect::<Result<Vec<_>, _>>()? {
                if !self.attachments.indices().contains(index) {
                    map.remove(&index)?;
                }
            }
            for Attachment { interface, xdp, .. } in self.attachments.iter() {
                let entry = info(interface, *xdp);
                if map.get(&interface.index, 0).ok() != Some(entry) {
                    map.insert(interface.index, entry, 0)?;
                }
            }
            Ok(())
        };
        write().context("cannot update the interface table")
    }
}

fn info(interface: &Interface, has_xdp: bool) -> InterfaceInfo {
    let Interface { mac, mtu, role, can_redirect, .. } = *interface;
    InterfaceInfo { mac, xdp: (has_xdp && can_redirect).into(), local: encode(role), mtu }
}

fn encode(role: Role) -> u8 {
    match role {
        Role::Uplink => InterfaceInfo::UPLINK,
        Role::Local => InterfaceInfo::LOCAL,
        Role::Transit => InterfaceInfo::TRANSIT,
    }
}

/// A packet mark crosses a veth, so a datapath in a container must not have its host's.
fn new_mark() -> u32 {
    let random = RandomState::new().hash_one(());
    0x8000 | (random & 0x7ff0) as u32
}
