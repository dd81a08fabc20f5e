//! The maps that say what an address or a port is to us.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use anyhow::Result;
use aya::maps::{Array, HashMap, MapData};
use lb_common::{
    layout::{MAX_NAT_ADDRESSES, PortFilter, RoleFlags},
    net::{Address, Endpoint, Port},
};

use super::{pins::Pins, sync::sync};
use crate::plan::Plan;

pub(super) struct RoleMaps {
    roles: HashMap<MapData, Endpoint, RoleFlags>,
    filter: Array<MapData, PortFilter>,
    nat_addresses: Array<MapData, Address>,
    /// What `roles` holds.
    written: BTreeMap<SocketAddr, RoleFlags>,
}

impl RoleMaps {
    pub(super) fn adopt(pins: &Pins) -> Result<Self> {
        let roles: HashMap<_, Endpoint, RoleFlags> = pins.open("ROLES")?;
        Ok(Self {
            written: roles
                .iter()
                .map(|entry| entry.map(|(key, roles)| (key.into(), roles)))
                .collect::<Result<_, _>>()?,
            filter: pins.open("PORT_FILTER")?,
            nat_addresses: pins.open("NAT_ADDRESSES")?,
            roles,
        })
    }

    /// The roles that the map has for an endpoint.
    pub(super) fn of(&self, endpoint: SocketAddr) -> RoleFlags {
        self.written.get(&endpoint).copied().unwrap_or_default()
    }

    pub(super) fn write(&mut self, plan: &Plan) -> Result<()> {
        // No bit is ever cleared, since a connection may outlive its service.
        let before = self.filter.get(&0, 0)?;
        let mut filter = before;
        let endpoints = plan.frontends.keys().chain(plan.backends.keys().map(|key| &key.address));
        let own = plan.direct.ports.keys().flat_map(|&port| [port, port + 1]);
        let direct = own.chain(plan.direct.routes.values().map(|route| route.offer.port));
        // Port 0 is for the programs to judge too.
        for port in endpoints.map(SocketAddr::port).chain(direct).chain([0]) {
            let (word, bit) = PortFilter::place(Port::new(port));
            filter.words[word] |= bit;
        }
        if filter != before {
            self.filter.set(0, filter, 0)?;
        }

        sync(&mut self.written, &plan.roles, |key, roles| match roles {
            Some(roles) => Ok(self.roles.insert(Endpoint::from(key), roles, 0)?),
            None => Ok(self.roles.remove(&key.into())?),
        })
    }

    /// The writes that would make the map of SNAT addresses hold `addresses`, and how many it then has of each family.
    pub(super) fn snat_address_changes(
        &self,
        addresses: &[IpAddr],
    ) -> Result<(BTreeMap<u32, Address>, [u32; 2])> {
        let (mut changes, mut counts) = (BTreeMap::new(), [0; 2]);
        for &address in addresses {
            let family = usize::from(address.is_ipv4());
            let index = u32::try_from(family * MAX_NAT_ADDRESSES)? + counts[family];
            counts[family] += 1;
            if self.nat_addresses.get(&index, 0)? != address.into() {
                changes.insert(index, address.into());
            }
        }
        Ok((changes, counts))
    }

    pub(super) fn set_snat_address(&mut self, index: u32, address: Address) -> Result<()> {
        Ok(self.nat_addresses.set(index, address, 0)?)
    }
}
