//! The map of the backends whose straight connections are tracked.

use std::{collections::BTreeMap, net::SocketAddr};

use anyhow::Result;
use aya::maps::{HashMap, MapData};
use lb_common::net::Endpoint;

use super::{backends::Backends, pins::Pins, sync::sync};
use crate::plan::Plan;

pub(super) struct GuardedMap {
    map: HashMap<MapData, Endpoint, u32>,
    /// What `map` holds: each backend's index.
    written: BTreeMap<SocketAddr, u32>,
}

impl GuardedMap {
    pub(super) fn adopt(pins: &Pins) -> Result<Self> {
        let map: HashMap<_, Endpoint, u32> = pins.open("GUARDED")?;
        let entries = map.iter().map(|entry| entry.map(|(key, index)| (key.into(), index)));
        Ok(Self { written: entries.collect::<Result<_, _>>()?, map })
    }

    pub(super) fn write(&mut self, plan: &Plan, backends: &Backends) -> Result<()> {
        let indexed = |(&address, &key)| Some((address, u32::from(backends.index(key)?)));
        let wanted: BTreeMap<_, _> = plan.guarded.iter().filter_map(indexed).collect();
        sync(&mut self.written, &wanted, |address, index| match index {
            Some(index) => Ok(self.map.insert(Endpoint::from(address), index, 0)?),
            None => Ok(self.map.remove(&address.into())?),
        })
    }
}
