//! The map of routes.

use std::net::IpAddr;

use anyhow::Result;
use aya::maps::{LpmTrie, MapData, lpm_trie::Key};
use ipnet::IpNet;
use lb_common::layout::{Route, RouteKey};

use super::pins::Pins;
use crate::plan::Routes;

pub(super) struct RouteMap {
    map: LpmTrie<MapData, RouteKey, Route>,
    /// What `map` holds.
    written: Routes,
}

impl RouteMap {
    pub(super) fn adopt(pins: &Pins) -> Result<Self> {
        let map: LpmTrie<_, RouteKey, Route> = pins.open("ROUTES")?;
        let entries = map.iter().map(|entry| {
            let (key, route) = entry?;
            Ok((decode(&key)?, route))
        });
        Ok(Self { written: entries.collect::<Result<_>>()?, map })
    }

    pub(super) fn holds(&self, routes: &Routes) -> bool {
        self.written == *routes
    }

    pub(super) fn write(&mut self, routes: &Routes) -> Result<()> {
        for (&key, &route) in routes {
            if self.written.get(&key) != Some(&route) {
                self.map.insert(&encode(key), route, 0)?;
                self.written.insert(key, route);
            }
        }
        let gone = self.written.keys().filter(|key| !routes.contains_key(key));
        for key in gone.copied().collect::<Vec<_>>() {
            self.map.remove(&encode(key))?;
            self.written.remove(&key);
        }
        Ok(())
    }
}

/// Counted from the end, a prefix's length is the same for an IPv4 address and its mapped form.
fn encode((source, destination): (Option<IpAddr>, IpNet)) -> Key<RouteKey> {
    let host_bits = u32::from(destination.max_prefix_len() - destination.prefix_len());
    let source = source.map_or(RouteKey::ANY_SOURCE, Into::into);
    Key::new(
        RouteKey::BITS - host_bits,
        RouteKey { source, destination: destination.addr().into() },
    )
}

fn decode(key: &Key<RouteKey>) -> Result<(Option<IpAddr>, IpNet)> {
    let RouteKey { source, destination } = key.data();
    let (address, host_bits) = (IpAddr::from(destination), RouteKey::BITS - key.prefix_len());
    let length = IpNet::from(address).max_prefix_len().saturating_sub(host_bits.try_into()?);
    Ok(((source != RouteKey::ANY_SOURCE).then(|| source.into()), IpNet::new(address, length)?))
}
