//! The maps that the agent writes. A write may wait for an RCU grace period, or for a migration, so
//! one worker owns them.

use std::time::Instant;

use anyhow::{Context as _, Result};
use lb_common::layout::{ConntrackEntry, GlobalSettings, ReportFilter, RoleFlags, Verb};

use super::{
    backends::{Backends, Installed},
    conntrack::{Conntrack, Table, TableGuard},
    direct::DirectMaps,
    frontends::Frontends,
    guarded::GuardedMap,
    pins::Pins,
    recover,
    roles::RoleMaps,
    routes::RouteMap,
    sys,
};
use crate::{
    config::{Service, Settings},
    model::BackendKey,
    plan::{Plan, direct::Knowledge},
    worker,
};

/// Calls of [`Maps::tidy`] in which the sweep goes round the table, unless that is very large.
const SWEEPS_PER_ROUND: u32 = 8;
/// Upper bound on the slots that one call sweeps, which takes a few milliseconds.
const SLOTS_PER_SWEEP: u32 = 1 << 16;

pub(crate) struct Maps {
    conntrack: Conntrack,
    frontends: Frontends,
    backends: Backends,
    roles: RoleMaps,
    routes: RouteMap,
    direct: DirectMaps,
    guarded: GuardedMap,
    /// The id of the cgroup whose processes are this host's clients, or 0 for all.
    cgroup: u64,
}

impl Maps {
    pub(super) fn adopt(pins: &Pins, conntrack: Conntrack, cgroup: u64) -> Result<Self> {
        conntrack.read().forget_all_tests()?;
        Ok(Self {
            conntrack,
            frontends: Frontends::adopt(pins)?,
            backends: Backends::adopt(pins)?,
            roles: RoleMaps::adopt(pins)?,
            routes: RouteMap::adopt(pins)?,
            direct: DirectMaps::adopt(pins)?,
            guarded: GuardedMap::adopt(pins)?,
            cgroup,
        })
    }

    /// Makes the maps follow the plan. `on_loopback` says whether our programs are on the loopback interface.
    pub(crate) fn write(
        &mut self,
        settings: &Settings,
        plan: &Plan,
        on_loopback: bool,
    ) -> Result<()> {
        plan.check_limits(settings)?;
        let _waiting = worker::waiting_for("the kernel, to update the maps");
        let conntrack = self.conntrack.clone();
        let table = conntrack.write();
        self.roles.write(plan).context("cannot update the table of roles")?;
        self.write_settings(&table, settings, plan, on_loopback)?;
        self.direct.write_settings(plan).context("cannot write the datapath's settings")?;
        if !self.routes.holds(&plan.routes) {
            let written = self.routes.write(&plan.routes).context("cannot update the routes");
            written.and(step_hop_epoch(&table))?;
        }
        // Backends first, so that no pool names an entry that is not there yet.
        self.backends.write(&table, plan).context("cannot update the backend table")?;
        self.frontends.write(plan, &self.backends).context("cannot update the frontend tables")?;
        self.guarded.write(plan, &self.backends).context("cannot update the guarded backends")?;
        self.direct.write(plan, &self.backends).context("cannot update the direct ports")
    }

    fn write_settings(
        &mut self,
        table: &Table,
        wanted: &Settings,
        plan: &Plan,
        on_loopback: bool,
    ) -> Result<()> {
        let nat = &plan.nat;
        let (changes, counts) = self.roles.snat_address_changes(&nat.addresses)?;
        if !changes.is_empty() {
            // No SYN must read an address that is half written.
            table.change_settings(|settings| settings.nat_addresses = [0; 2])?;
            sys::await_grace_period();
        }
        for (index, address) in changes {
            self.roles.set_snat_address(index, address)?;
        }
        // What egress hands to the loopback interface would be lost without our program there.
        let local_clients = wanted.local_clients && on_loopback;
        let has_standby = plan.roles.values().any(|roles| roles.contains(RoleFlags::STANDBY));
        table.change_settings(|settings| {
            *settings = GlobalSettings {
                max_connections: wanted.max_connections.min(table.capacity()),
                nat_ports: nat.all_ports,
                node_ports: nat.node_ports,
                vip_ports: nat.vip_ports,
                nat_addresses: counts,
                local_clients: local_clients.into(),
                has_standby: has_standby.into(),
                cgroup: self.cgroup,
                reported: match wanted.connection_log {
                    Some(_) => ReportFilter::ALL,
                    None if plan.peers.is_empty() => ReportFilter::NONE,
                    None => ReportFilter::REPLICATED,
                },
                ..*settings
            };
        })
    }

    /// Has replies routed by the kernel's tables until their client is heard from again.
    pub(crate) fn outdate_client_hops(&mut self) -> Result<()> {
        step_hop_epoch(&self.conntrack.write())
    }

    /// Frees the conntrack entries that have timed out, and the removed backends that none refers to.
    pub(crate) fn tidy(&mut self, now: Instant) -> Result<()> {
        let table = self.conntrack.write();
        table.sweep(table.slot_count().div_ceil(SWEEPS_PER_ROUND).min(SLOTS_PER_SWEEP))?;
        self.backends.forget_unused(&table, now)
    }

    /// Enters a peer's connection to `backend`, and says whether there was room.
    pub(crate) fn insert(
        &mut self,
        table: &TableGuard,
        backend: BackendKey,
        entry: ConntrackEntry,
    ) -> Result<bool> {
        let backend = self.backends.reserve(table, backend)?;
        table.execute(Verb::Insert, 0, ConntrackEntry { backend, ..entry })
    }

    /// The backends in the table, removed ones that may still have connections included.
    pub(crate) fn installed(&self) -> Installed {
        self.backends.installed()
    }

    /// What an earlier agent knew about direct return.
    pub(crate) fn direct_knowledge(&self) -> Result<Knowledge> {
        self.direct.knowledge(&self.installed()).context("cannot read the direct ports")
    }

    pub(crate) fn backend_count(&self) -> usize {
        self.backends.count()
    }

    /// The services that an earlier agent left in the maps, under names that keep their ids.
    pub(crate) fn recover_services(&self) -> Result<Vec<Service>> {
        recover::services(&self.conntrack.read(), &self.frontends, &self.backends, &self.roles)
    }
}

fn step_hop_epoch(table: &Table) -> Result<()> {
    table.change_settings(|settings| {
        settings.hop_epoch = settings.hop_epoch.wrapping_add(1) & !ConntrackEntry::ASYMMETRIC;
    })
}
