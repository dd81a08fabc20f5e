//! The programs' packet counters.

use anyhow::{Context as _, Result};
use aya::maps::{MapData, PerCpuArray};

use super::pins::Pins;

pub(crate) struct Counters(PerCpuArray<MapData, u64>);

impl Counters {
    pub(super) fn open(pins: &Pins) -> Result<Self> {
        pins.open("COUNTERS").map(Self)
    }

    /// A counter's sum over all CPUs.
    pub(crate) fn get(&self, counter: impl Into<u32>) -> Result<u64> {
        Ok(self.0.get(&counter.into(), 0).context("cannot read a counter")?.iter().sum())
    }
}
