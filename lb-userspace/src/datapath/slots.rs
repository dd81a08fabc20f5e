//! The conntrack table's slots, mapped into this process for as long as a scan or a copy takes.

#![expect(unsafe_code, reason = "memory that the kernel changes while we read it")]

use std::{
    os::fd::{AsFd as _, AsRawFd as _},
    sync::atomic::{Ordering, fence},
};

use anyhow::{Context as _, Result};
use bytemuck::Zeroable as _;
use lb_common::{layout::ConntrackEntry, tcp::State, time::Instant};
use memmap2::{MmapOptions, MmapRaw};
use nix::time::{ClockId, clock_gettime};

use super::raw_map::RawMap;

/// The slots of a table of any layout version.
pub(crate) struct Slots {
    memory: MmapRaw,
    count: u32,
    /// The length of a slot, in 32-bit words.
    words: usize,
}

impl Slots {
    pub(super) fn map(connections: &RawMap) -> Result<Self> {
        let (count, stride) = (connections.shape().max_entries, connections.shape().stride());
        let memory = MmapOptions::new()
            .len(count as usize * stride)
            // Every user reads all slots, and a fault for each page would cost more than that.
            .populate()
            .map_raw(connections.as_fd().as_raw_fd())
            .context("cannot map the connection table")?;
        Ok(Self { memory, count, words: stride / size_of::<u32>() })
    }

    pub(crate) fn count(&self) -> u32 {
        self.count
    }

    /// The slot's first word, which is its state.
    #[expect(clippy::cast_ptr_alignment, reason = "a mapping starts at a page")]
    fn start(&self, slot: u32) -> *mut u32 {
        assert!(slot < self.count);
        self.memory.as_mut_ptr().cast::<u32>().wrapping_add(slot as usize * self.words)
    }

    /// A copy of the slot's entry, if it has one.
    pub(crate) fn get(&self, slot: u32) -> Option<ConntrackEntry> {
        let mut entry = ConntrackEntry::zeroed();
        self.read(slot, &mut entry).then_some(entry)
    }

    /// [`get`](Self::get) into an entry that began as zeros, which spares a scan half of its time.
    /// Says whether the slot had one.
    pub(crate) fn read(&self, slot: u32, entry: &mut ConntrackEntry) -> bool {
        let Some(start) = (slot < self.count).then(|| self.start(slot)) else { return false };
        // SAFETY: the slot is mapped and aligned, and only words within it are asked for.
        let read = |word: usize| unsafe { start.add(word).read_volatile() };
        let before = State(read(0));
        if !before.is_occupied() {
            return false;
        }
        fence(Ordering::Acquire);
        let words: &mut [u32] = bytemuck::must_cast_slice_mut(std::slice::from_mut(entry));
        for (index, word) in words.iter_mut().take(self.words).enumerate() {
            *word = read(index);
        }
        fence(Ordering::Acquire);
        // The copy is torn if the slot was reused meanwhile.
        entry.state.is_occupied() && State(read(0)).same_connection(before)
    }

    /// Each entry, in any phase, with its slot.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (u32, ConntrackEntry)> {
        (0..self.count).filter_map(|slot| Some((slot, self.get(slot)?)))
    }

    /// Fills a slot of a table that no program uses yet.
    pub(super) fn set(&mut self, slot: u32, entry: &ConntrackEntry) {
        let words: &[u32] = bytemuck::must_cast_slice(std::slice::from_ref(entry));
        let length = words.len().min(self.words);
        // SAFETY: the slot is mapped and aligned, and has that many words.
        unsafe { self.start(slot).copy_from_nonoverlapping(words.as_ptr(), length) };
    }
}

/// The time by the programs' clock.
pub(crate) fn now() -> Instant {
    let time = clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).map(std::time::Duration::from);
    Instant::from_nanoseconds(time.unwrap_or_default().as_nanos().try_into().unwrap_or_default())
}
