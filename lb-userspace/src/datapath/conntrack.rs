//! The conntrack table, which several threads use, and which a migration replaces under them.

use std::{
    ops::Deref,
    os::fd::{AsFd as _, OwnedFd},
    sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard},
};

use anyhow::{Context as _, Result};
use lb_common::{
    layout::{
        AgentCommand, COMMAND_OFFSET, ConntrackEntry, GlobalSettings, IndexValue, Load, Pool,
        SWEEP_BATCH, SavedSyn, SynCounts, Totals, Verb,
    },
    net::Tuple,
    tcp::State,
};

use super::{
    programs::{COMMAND, Programs, SWEEP},
    raw_map::RawMap,
    slots::Slots,
    sys,
};
use crate::worker::lock;

/// A handle on whichever table is in service.
#[derive(Clone)]
pub(crate) struct Conntrack(Arc<Inner>);

struct Inner {
    current: Mutex<Arc<Table>>,
    /// Taken for reading by all who change the table, and for writing by a migration.
    changes: RwLock<()>,
}

/// The table in service. No migration copies it while this lives.
pub(crate) struct TableGuard<'a> {
    table: Arc<Table>,
    _no_migration: RwLockReadGuard<'a, ()>,
}

impl Deref for TableGuard<'_> {
    type Target = Table;

    fn deref(&self) -> &Table {
        &self.table
    }
}

impl Conntrack {
    pub(super) fn new(table: Table) -> Self {
        Self(Arc::new(Inner { current: Mutex::new(Arc::new(table)), changes: RwLock::new(()) }))
    }

    /// The table, only to be read. This never waits.
    pub(crate) fn read(&self) -> Arc<Table> {
        lock(&self.0.current).clone()
    }

    /// The table, to be changed. This waits while a migration copies it, so it is for workers.
    pub(crate) fn write(&self) -> TableGuard<'_> {
        let guard = self.0.changes.read().unwrap_or_else(PoisonError::into_inner);
        TableGuard { table: self.read(), _no_migration: guard }
    }

    /// Runs `migrate` while no other thread changes the table, and puts its result in service.
    pub(super) fn replace(&self, migrate: impl FnOnce(&Table) -> Result<Table>) -> Result<()> {
        let _alone = self.0.changes.write().unwrap_or_else(PoisonError::into_inner);
        let next = Arc::new(migrate(&self.read())?);
        // Freeing a large table takes a while, so the old one is dropped outside the lock.
        let _old = std::mem::replace(&mut *lock(&self.0.current), next);
        Ok(())
    }
}

/// One conntrack table, with its counts and settings, and the programs that change it for the agent.
pub(crate) struct Table {
    pub(super) settings: RawMap,
    pub(super) totals: RawMap,
    pub(super) loads: RawMap,
    pub(super) index: RawMap,
    pub(super) handshakes: RawMap,
    pub(super) syn_counts: RawMap,
    pub(super) clients: RawMap,
    pub(super) direct_tests: RawMap,
    connections: RawMap,
    pool_copy: RawMap,
    sweep: OwnedFd,
    command: OwnedFd,
}

impl Table {
    pub(super) fn of(programs: &Programs) -> Result<Self> {
        let program = |name| anyhow::Ok(programs.descriptor(name)?.as_fd().try_clone_to_owned()?);
        Ok(Self {
            settings: programs.raw_map("SETTINGS")?,
            totals: programs.raw_map("TOTALS")?,
            loads: programs.raw_map("LOADS")?,
            index: programs.raw_map("INDEX")?,
            handshakes: programs.raw_map("HANDSHAKES")?,
            syn_counts: programs.raw_map("SYN_COUNTS")?,
            clients: programs.raw_map("CLIENTS")?,
            direct_tests: programs.raw_map("DIRECT_TESTS")?,
            connections: programs.raw_map("CONNECTIONS")?,
            pool_copy: programs.raw_map("POOL_COPY")?,
            sweep: program(SWEEP)?,
            command: program(COMMAND)?,
        })
    }

    pub(super) fn slot_count(&self) -> u32 {
        self.connections.shape().max_entries
    }

    /// Upper bound on the established connections that the table has room for.
    pub(crate) fn capacity(&self) -> u32 {
        self.slot_count() - self.handshake_count()
    }

    /// The length of the ring of handshakes.
    pub(crate) fn handshake_count(&self) -> u32 {
        self.handshakes.shape().max_entries
    }

    /// The number of established connections.
    pub(crate) fn established(&self) -> Result<u32> {
        Ok(settled(self.totals.at::<Totals>(0)?.established))
    }

    /// How many events have found the ring buffer full. It wraps.
    pub(crate) fn lost_events(&self) -> Result<u32> {
        Ok(self.totals.at::<Totals>(0)?.lost_events)
    }

    /// The connection counts of the backend with this index.
    pub(crate) fn load(&self, backend: u16) -> Result<Load> {
        let load: Load = self.loads.at(backend.into()).context("cannot read a backend's load")?;
        Ok(Load { established: settled(load.established), ..load })
    }

    /// What became of the SYNs of the backend with this index.
    pub(crate) fn syn_counts(&self, backend: u16) -> Result<SynCounts> {
        self.syn_counts.at(backend.into()).context("cannot read a backend's counts")
    }

    /// How many handshakes have begun. It wraps.
    pub(crate) fn handshakes_begun(&self) -> Result<u32> {
        Ok(self.totals.at::<Totals>(0)?.next_handshake)
    }

    /// The entry of the handshake with this number, if that is still under way.
    pub(crate) fn handshake(&self, number: u32) -> Result<Option<ConntrackEntry>> {
        let syn: SavedSyn = self.handshakes.at(number % self.handshake_count())?;
        Ok(self.entry((syn.slot, syn.state))?.filter(|entry| entry.state.is_opening()))
    }

    /// The entry in a slot, if that still has the connection that was found there in this state.
    pub(crate) fn entry(&self, (slot, state): (u32, State)) -> Result<Option<ConntrackEntry>> {
        let found = self.connections.get::<ConntrackEntry>(&slot)?;
        Ok(found.filter(|entry| entry.state.is_occupied() && entry.state.same_connection(state)))
    }

    pub(crate) fn settings(&self) -> Result<GlobalSettings> {
        self.settings.at(0).context("cannot read the datapath's settings")
    }

    pub(super) fn change_settings(&self, change: impl FnOnce(&mut GlobalSettings)) -> Result<()> {
        let mut settings = self.settings()?;
        change(&mut settings);
        self.settings.set(&0_u32, &settings).context("cannot write the datapath's settings")
    }

    /// Maps the slots, which takes milliseconds for a large table.
    pub(crate) fn slots(&self) -> Result<Slots> {
        Slots::map(&self.connections)
    }

    /// The entry that has `tuple`, in any phase, and its slot.
    pub(crate) fn find(&self, tuple: &Tuple) -> Result<Option<(u32, ConntrackEntry)>> {
        let Some(slot) = self.index.get(tuple)?.map(IndexValue::slot) else { return Ok(None) };
        let found: ConntrackEntry = self.connections.at(slot)?;
        Ok((found.state.is_occupied() && found.tuples.contains(tuple)).then_some((slot, found)))
    }

    /// The pool of the frontend with this number, or `None` beyond the last.
    pub(super) fn pool(&self, frontend: u32) -> Result<Option<Pool>> {
        let exists = self.run(&AgentCommand::copy_pool(frontend)).context("cannot read a pool")?;
        exists.then(|| self.pool_copy.at(0)).transpose()
    }

    /// Has the kernel check the next `slots` slots for timeouts, by the same code as on a SYN. That
    /// is also what queues the free slots of a new table.
    pub(super) fn sweep(&self, slots: u32) -> Result<()> {
        sys::run_program(self.sweep.as_fd(), &[0; COMMAND_OFFSET], slots.div_ceil(SWEEP_BATCH))
            .map(drop)
            .context("cannot sweep the connection table")
    }

    fn run(&self, command: &AgentCommand) -> std::io::Result<bool> {
        let frame = [&[0; COMMAND_OFFSET], bytemuck::bytes_of(command)].concat();
        Ok(sys::run_program(self.command.as_fd(), &frame, 1)? == 1)
    }
}

impl TableGuard<'_> {
    /// Has the kernel change the entry that was found in `slot`, since only the programs may change
    /// a state word. Says whether it did.
    pub(crate) fn execute(&self, verb: Verb, slot: u32, entry: ConntrackEntry) -> Result<bool> {
        self.run(&AgentCommand::new(verb, slot, entry)).context("cannot change a connection")
    }
}

/// Two CPUs' steps can be counted out of order, which shows for a moment as -1.
fn settled(count: u32) -> u32 {
    count.cast_signed().max(0).cast_unsigned()
}
