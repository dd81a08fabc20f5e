//! The connection table's slots, mapped into this process for as long as a scan or a copy takes.

#![expect(unsafe_code, reason = "memory that the kernel changes while we read it")]

use std::os::fd::{AsFd as _, AsRawFd as _};

use anyhow::{Context as _, Result};
use aya::maps::MapData;
use lb_common::{layout::Connection, tcp::State, time::Instant};
use memmap2::{MmapOptions, MmapRaw};
use nix::time::{ClockId, clock_gettime};

pub struct Table {
    memory: MmapRaw,
    slots: u32,
}

impl Table {
    pub fn map(connections: &MapData) -> Result<Self> {
        let slots = connections.info()?.max_entries();
        let memory = MmapOptions::new()
            .len(slots as usize * size_of::<Connection>())
            .map_raw(connections.fd().as_fd().as_raw_fd())
            .context("cannot map the connection table")?;
        Ok(Self { memory, slots })
    }

    pub fn slots(&self) -> u32 {
        self.slots
    }

    #[expect(clippy::cast_ptr_alignment, reason = "a mapping starts at a page")]
    fn place(&self, slot: u32) -> *mut Connection {
        assert!(slot < self.slots);
        self.memory.as_mut_ptr().cast::<Connection>().wrapping_add(slot as usize)
    }

    /// A copy of the slot's connection, if it has one.
    pub fn get(&self, slot: u32) -> Option<Connection> {
        let place = (slot < self.slots).then(|| self.place(slot))?;
        // SAFETY: the place is mapped and aligned, and any bytes are a valid `Connection`.
        let state = || -> State { unsafe { (&raw const (*place).state).read_volatile() } };
        let before = Some(state()).filter(|state| state.is_occupied())?;
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        // SAFETY: as above.
        let connection = unsafe { place.read_volatile() };
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        // The copy is torn if the slot was reused meanwhile.
        (connection.state.is_occupied() && state().same_connection(before)).then_some(connection)
    }

    /// Each connection, in any phase, with its slot.
    pub fn iter(&self) -> impl Iterator<Item = (u32, Connection)> {
        (0..self.slots).filter_map(|slot| Some((slot, self.get(slot)?)))
    }

    /// Fills a slot of a table that no program uses yet.
    pub fn set(&mut self, slot: u32, connection: Connection) {
        // SAFETY: the place is mapped and aligned.
        unsafe { self.place(slot).write_volatile(connection) };
    }
}

/// The time by the programs' clock.
pub fn now() -> Instant {
    let time = clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).map(std::time::Duration::from);
    Instant::from_nanoseconds(time.unwrap_or_default().as_nanos().try_into().unwrap_or_default())
}
