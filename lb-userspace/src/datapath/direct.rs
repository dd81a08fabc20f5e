//! The maps of direct return: this node's direct ports, its routes to those of others, and their tests.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use anyhow::{Context as _, Result};
use aya::maps::{Array, HashMap, MapData};
use bytemuck::Zeroable as _;
use lb_common::{
    layout::{
        DIRECT_PORTS, DirectPort, DirectRoute, DirectRouteKey, ExtraSettings, TestAnswer, Token,
    },
    net::{Endpoint, Port},
};

use super::{
    backends::{Backends, Installed},
    conntrack::Table,
    pins::Pins,
    sync::sync,
};
use crate::{
    model::{
        BackendKey,
        direct::{EntryNode, Handover, Offer, PathTest},
    },
    plan::{
        Plan,
        direct::{self, Knowledge},
    },
};

pub(super) struct DirectMaps {
    settings: Array<MapData, ExtraSettings>,
    ports: Array<MapData, DirectPort>,
    routes: HashMap<MapData, DirectRouteKey, DirectRoute>,
    /// What `ports` holds by port number, and `routes` by frontend and backend's index.
    written_ports: BTreeMap<u16, DirectPort>,
    written_routes: BTreeMap<(SocketAddr, u16), DirectRoute>,
}

impl DirectMaps {
    pub(super) fn adopt(pins: &Pins) -> Result<Self> {
        let ports: Array<_, DirectPort> = pins.open("DIRECT_PORTS")?;
        let routes: HashMap<_, DirectRouteKey, DirectRoute> = pins.open("DIRECT_ROUTES")?;
        let all = ports.iter().collect::<Result<Vec<_>, _>>()?;
        let numbered = (DIRECT_PORTS.first..).step_by(2).zip(all);
        let route = |(key, route): (DirectRouteKey, _)| {
            ((Endpoint::new(key.address, key.port).into(), key.backend), route)
        };
        Ok(Self {
            written_ports: numbered.filter(|(_, port)| *port != DirectPort::zeroed()).collect(),
            written_routes: routes.iter().map(|it| it.map(route)).collect::<Result<_, _>>()?,
            settings: pins.open("EXTRA_SETTINGS")?,
            ports,
            routes,
        })
    }

    /// What the last agent knew, as far as the maps show it. A new datapath gets a new token.
    pub(super) fn knowledge(&self, installed: &Installed) -> Result<Knowledge> {
        let token = self.settings.get(&0, 0)?.token;
        let mut known = Knowledge {
            token: if token == Token::zeroed() { new_token()? } else { token },
            ..Knowledge::default()
        };
        let backend = |index| installed.iter().find(|(_, backend)| backend.index == index);
        for (&number, port) in &self.written_ports {
            let Some((&BackendKey { service, address }, _)) = backend(port.backend) else {
                continue;
            };
            let (frontend, is_open) = (port.frontend.into(), port.is_open != 0);
            let handover =
                Handover { entry_node: port.entry_node.into(), frontend, backend: address };
            let entry_node = EntryNode { token: port.token, mtu: port.mtu.try_into()? };
            known.ports.insert(number, direct::Port { handover, service, entry_node, is_open });
            known.entry_nodes.extend(is_open.then_some((handover.entry_node, entry_node)));
        }
        for (&(frontend, index), route) in &self.written_routes {
            let Some((key, backend)) = backend(index) else { continue };
            let entry_node = IpAddr::from(route.entry_node);
            let (handover, port) =
                (Handover { entry_node, frontend, backend: key.address }, route.port.number());
            let (is_open, mtu) = (route.is_usable != 0, backend.direct_mtu);
            known.offers.insert(handover, Offer { port, is_open });
            known.mtus.insert(handover, mtu);
            known.tests.extend(is_open.then_some(((handover, port), PathTest::Passed { mtu })));
        }
        Ok(known)
    }

    pub(super) fn write_settings(&mut self, plan: &Plan) -> Result<()> {
        let has_plain_routes = !plan.routes.keys().any(|&(source, _)| {
            source.is_some_and(|source| plan.frontends.keys().any(|it| it.ip() == source))
        });
        let (token, has_plain_routes) = (plan.direct.token, has_plain_routes.into());
        Ok(self.settings.set(
            0,
            ExtraSettings { token, has_plain_routes, ..ExtraSettings::zeroed() },
            0,
        )?)
    }

    /// `backends` must hold the plan's.
    pub(super) fn write(&mut self, plan: &Plan, backends: &Backends) -> Result<()> {
        let index = |key: BackendKey| {
            backends
                .index(key)
                .with_context(|| format!("{} is not in the backend table", key.address))
        };
        let mut ports = BTreeMap::new();
        for (&number, port) in &plan.direct.ports {
            let Handover { entry_node, frontend, backend } = port.handover;
            let encoded = DirectPort {
                address: backend.ip().into(),
                frontend: frontend.into(),
                entry_node: entry_node.into(),
                token: port.entry_node.token,
                mtu: port.entry_node.mtu.into(),
                backend: index(port.backend())?,
                is_open: port.is_open.into(),
            };
            ports.insert(number, encoded);
        }
        sync(&mut self.written_ports, &ports, |number, port| {
            let index = DirectPort::index(Port::new(number));
            Ok(self.ports.set(index, port.unwrap_or(DirectPort::zeroed()), 0)?)
        })?;

        let mut routes = BTreeMap::new();
        for (&(key, frontend), route) in &plan.direct.routes {
            let encoded = DirectRoute {
                port: Port::new(route.offer.port),
                is_usable: route.is_usable.into(),
                entry_node: route.handover.entry_node.into(),
            };
            routes.insert((frontend, index(key)?), encoded);
        }
        sync(&mut self.written_routes, &routes, |(frontend, backend), route| {
            let Endpoint { address, port, .. } = frontend.into();
            let key = DirectRouteKey { address, port, backend };
            match route {
                Some(route) => Ok(self.routes.insert(key, route, 0)?),
                None => Ok(self.routes.remove(&key)?),
            }
        })
    }
}

fn new_token() -> Result<Token> {
    let bytes = ring::rand::generate::<[u8; 8]>(&ring::rand::SystemRandom::new());
    Ok(bytemuck::must_cast(bytes.ok().context("the kernel gives no random numbers")?.expose()))
}

impl Table {
    /// Has the programs note the answer to the test with this number.
    pub(crate) fn expect_test(&self, number: u32) -> Result<()> {
        self.direct_tests.set(&number, &TestAnswer::NONE)
    }

    pub(crate) fn test_answer(&self, number: u32) -> Result<TestAnswer> {
        Ok(self.direct_tests.get(&number)?.unwrap_or_default())
    }

    pub(crate) fn forget_test(&self, number: u32) -> Result<()> {
        self.direct_tests.remove(&number)
    }

    /// Forgets the tests that an earlier agent left.
    pub(super) fn forget_all_tests(&self) -> Result<()> {
        let (keys, _) = self.direct_tests.get_all()?;
        keys.chunks(size_of::<u32>())
            .map(bytemuck::pod_read_unaligned)
            .try_for_each(|it| self.forget_test(it))
    }
}
