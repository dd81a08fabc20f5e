//! The counts of each client's connections, which the programs keep and the agent checks.

use std::{collections::HashMap, net::IpAddr};

use anyhow::{Context as _, Result};
use lb_common::layout::ScopedAddress;

use super::{conntrack::Table, frontends::pool_id};

/// A client of one service.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct Client {
    scope: u32,
    address: IpAddr,
}

impl Client {
    pub(crate) fn new(service: u64, address: IpAddr) -> Self {
        Self { scope: pool_id(service), address }
    }
}

impl Table {
    pub(crate) fn client_counts(&self) -> Result<HashMap<Client, i64>> {
        let (keys, values) = self.clients.get_all().context("cannot read the clients' counts")?;
        let keys = keys.chunks(size_of::<ScopedAddress>()).map(bytemuck::pod_read_unaligned);
        let values = values.chunks(size_of::<i32>()).map(bytemuck::pod_read_unaligned::<i32>);
        let client = |ScopedAddress { scope, address }| Client { scope, address: address.into() };
        Ok(keys.map(client).zip(values.map(i64::from)).collect())
    }

    /// Adds to a client's count. Fails if the map is full.
    pub(crate) fn correct_client_count(&self, client: Client, change: i64) -> Result<()> {
        let key = ScopedAddress { scope: client.scope, address: client.address.into() };
        match i64::from(self.clients.get::<i32>(&key)?.unwrap_or(0)) + change {
            ..=0 => self.clients.remove(&key),
            count => self.clients.set(&key, &i32::try_from(count)?),
        }
    }
}
