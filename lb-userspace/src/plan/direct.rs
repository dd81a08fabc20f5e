//! Direct return: the ports that this node offers to its peers, and the backends that it hands over to.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use lb_common::{
    hash,
    layout::{BackendFlags, DIRECT_PORTS, MAX_DIRECT_PORTS, MAX_DIRECT_ROUTES, Token},
};

use super::{Plan, Reach, VipRole};
use crate::{
    config::Forwarding,
    model::{
        BackendKey,
        direct::{Announcement, EntryNode, Handover, Offer, PathTest, PathTests},
        health::State,
    },
};

/// What this node has heard and found out. A new agent starts with what the datapath holds.
#[derive(Clone, Debug, Default)]
pub(crate) struct Knowledge {
    /// This node's token as an entry node.
    pub token: Token,
    pub entry_nodes: BTreeMap<IpAddr, EntryNode>,
    pub offers: BTreeMap<Handover, Offer>,
    pub tests: PathTests,
    /// The MTU of each handover's last test that passed. Open connections need it also while one fails.
    pub mtus: BTreeMap<Handover, u16>,
    /// The last plan's ports, less those that are closed and unused.
    pub ports: Ports,
    /// The peers that have spoken, and which entry nodes each has heard from. `None` for a release
    /// without direct return.
    pub heard: BTreeMap<IpAddr, Option<BTreeSet<IpAddr>>>,
}

/// This node's direct ports, by their numbers.
pub(crate) type Ports = BTreeMap<u16, Port>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Port {
    pub handover: Handover,
    pub service: u64,
    pub entry_node: EntryNode,
    pub is_open: bool,
}

impl Port {
    pub(crate) fn backend(&self) -> BackendKey {
        BackendKey { service: self.service, address: self.handover.backend }
    }
}

/// Another node's direct port for this node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Route {
    pub handover: Handover,
    pub offer: Offer,
    /// Whether new connections take it.
    pub is_usable: bool,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Direct {
    pub token: Token,
    pub ports: Ports,
    /// By backend and frontend.
    pub routes: BTreeMap<(BackendKey, SocketAddr), Route>,
    pub announcement: Announcement,
    /// Why a backend gets NAT, from some frontend or from all, though its service asks for direct return.
    pub obstacles: BTreeMap<BackendKey, String>,
}

impl Plan {
    /// Completes a plan that has its frontends and backends.
    pub(super) fn add_direct_return(&mut self, known: &Knowledge, has_key: bool) {
        self.direct.token = known.token;
        let wanted = self.wanted_pairs();
        let has_peers = has_key && !self.peers.is_empty();
        if has_peers {
            self.announce_as_entry_node();
        }
        self.add_routes(known);
        self.add_ports(known, if has_peers { &wanted } else { &[] });
        let (local, remote): (Vec<_>, Vec<_>) =
            wanted.iter().partition(|(key, _)| self.backends[key].reach == Reach::Local);
        for &(key, frontend) in remote.iter().chain(&local) {
            let outcome = match self.backends[&key].reach {
                _ if !has_peers => Err(Obstacle::NoPeers),
                Reach::Local => self.judge_local(key, frontend, &remote),
                Reach::Remote { source, .. } => self.judge_remote(key, frontend, source, known),
                Reach::Unreachable => Err(Obstacle::Pending("the host has no route to it")),
            };
            self.record(key, frontend, outcome);
        }
        if self.backends.values().any(|backend| backend.flags.contains(BackendFlags::DIRECT)) {
            let older = known.heard.iter().filter(|(_, heard)| heard.is_none());
            self.warnings.extend(older.map(|(peer, _)| {
                format!("peer {peer} runs an older apilb, and would reset a direct connection that moved to it")
            }));
        }
    }

    /// Each listed backend whose service asks for direct return, with each frontend of its family.
    fn wanted_pairs(&self) -> Vec<(BackendKey, SocketAddr)> {
        let frontends = self.frontends.iter().filter(|(_, it)| it.forwarding == Forwarding::Direct);
        let pairs = frontends.flat_map(|(&address, frontend)| {
            let backends = self.backends.iter().filter(move |(key, backend)| {
                key.service == frontend.service
                    && backend.listed
                    && key.address.is_ipv4() == address.is_ipv4()
            });
            backends.map(move |(&key, _)| (key, address))
        });
        pairs.collect()
    }

    /// Also a node that uses NAT itself needs ports, for the direct connections that move to it.
    fn announce_as_entry_node(&mut self) {
        let mtu = self.interfaces.uplinks.iter().map(|uplink| uplink.mtu).min().unwrap_or(u32::MAX);
        let this = EntryNode { token: self.direct.token, mtu: mtu.try_into().unwrap_or(u16::MAX) };
        for backend in self.backends.values() {
            if let Reach::Remote { source, .. } = backend.reach {
                self.direct.announcement.entry_nodes.insert(source, this);
            }
        }
    }

    /// Adds a route for each offer to this node. It serves open connections even while it is not usable.
    fn add_routes(&mut self, known: &Knowledge) {
        let route = |(&handover, &offer): (&Handover, &Offer)| {
            let service = self.frontends.get(&handover.frontend)?.service;
            let key = BackendKey { service, address: handover.backend };
            let Reach::Remote { source, .. } = self.backends.get(&key)?.reach else { return None };
            let route = Route { handover, offer, is_usable: false };
            (source == handover.entry_node).then_some(((key, handover.frontend), route))
        };
        let routes = known.offers.iter().filter_map(route).take(MAX_DIRECT_ROUTES as usize);
        self.direct.routes = routes.collect();
        for (&(key, _), route) in &self.direct.routes {
            if let Some(&mtu) = known.mtus.get(&route.handover) {
                self.backends.entry(key).and_modify(|backend| backend.direct_mtu = mtu);
            }
        }
    }

    /// Opens a port for each entry node and each local backend among `wanted`, and closes the others.
    fn add_ports(&mut self, known: &Knowledge, wanted: &[(BackendKey, SocketAddr)]) {
        let is_local = |key| self.backends.get(&key).is_some_and(|it| it.reach == Reach::Local);
        let mut ports: Ports = (known.ports.iter().filter(|(_, port)| is_local(port.backend())))
            .map(|(&number, &port)| (number, Port { is_open: false, ..port }))
            .collect();
        for &(key, frontend) in wanted.iter().filter(|&&(key, _)| is_local(key)) {
            let family =
                known.entry_nodes.iter().filter(|(it, _)| it.is_ipv4() == frontend.is_ipv4());
            for (&address, &entry_node) in family {
                let handover = Handover { entry_node: address, frontend, backend: key.address };
                let port = Port { handover, service: key.service, entry_node, is_open: true };
                match number_for(handover, &ports) {
                    Some(number) => drop(ports.insert(number, port)),
                    None => drop(self.warnings.insert(format!(
                        "all {MAX_DIRECT_PORTS} direct ports are taken, so some peers use NAT for this node's backends"
                    ))),
                }
            }
        }
        let offer = |(&port, it): (&u16, &Port)| (it.handover, Offer { port, is_open: it.is_open });
        self.direct.announcement.offers = ports.iter().map(offer).collect();
        self.direct.announcement.heard = known.entry_nodes.keys().copied().collect();
        self.direct.ports = ports;
    }

    fn judge_remote(
        &mut self,
        key: BackendKey,
        frontend: SocketAddr,
        source: IpAddr,
        known: &Knowledge,
    ) -> Result<(), Obstacle> {
        let host = key.address.ip();
        let route = self.direct.routes.get_mut(&(key, frontend)).filter(|it| it.offer.is_open);
        let route = match (route, known.heard.get(&host)) {
            (_, Some(None)) => return Err(Obstacle::OlderPeer),
            (Some(route), _) => route,
            (None, Some(Some(heard))) if heard.contains(&source) => {
                return Err(Obstacle::NotOffered);
            }
            (None, Some(_)) => {
                return Err(Obstacle::Pending("its node has not heard from this one"));
            }
            (None, None) if self.peers.contains_key(&host) => {
                return Err(Obstacle::Pending("its node's agent has not been heard from"));
            }
            (None, None) => return Err(Obstacle::NoNode),
        };
        match known.tests.get(&(route.handover, route.offer.port)) {
            None | Some(PathTest::Inconclusive) => {
                Err(Obstacle::Pending("the path to its node is being tested"))
            }
            Some(PathTest::Passed { .. }) => {
                route.is_usable = true;
                Ok(())
            }
            Some(&test) => Err(Obstacle::Failed(test, route.offer.port)),
        }
    }

    /// A local backend's connections outlive a move of the VIP only if the next holder can hand them
    /// over. Where this node can hand over to nobody, SNAT to the VIP is the safer way.
    fn judge_local(
        &self,
        key: BackendKey,
        frontend: SocketAddr,
        remote: &[(BackendKey, SocketAddr)],
    ) -> Result<(), Obstacle> {
        if self.backends[&key].flags.contains(BackendFlags::SNAT_TO_NODE) {
            return Err(Obstacle::Pending("clients reach it only from this node's address"));
        }
        let mut others = remote.iter().filter(|(_, other)| *other == frontend).peekable();
        let is_usable = |pair| self.direct.routes.get(pair).is_some_and(|route| route.is_usable);
        if self.vip_role(frontend) == VipRole::None
            || others.peek().is_none()
            || others.any(is_usable)
        {
            Ok(())
        } else {
            Err(Obstacle::Pending("direct return works for no backend on another node"))
        }
    }

    fn record(&mut self, key: BackendKey, frontend: SocketAddr, outcome: Result<(), Obstacle>) {
        let Some(backend) = self.backends.get_mut(&key) else { return };
        match outcome {
            Ok(()) => backend.flags |= BackendFlags::DIRECT,
            Err(obstacle) => {
                let reason = obstacle.reason(frontend);
                match obstacle {
                    Obstacle::NoPeers => {
                        self.warnings.insert(format!("{frontend} uses NAT: {reason}"));
                    }
                    Obstacle::Pending(_) => {}
                    // What is wrong with a backend that is not up is said elsewhere.
                    _ if backend.health != State::Up => {}
                    _ => drop(self.warnings.insert(format!(
                        "backend {} gets NAT in place of direct return: {reason}",
                        key.address
                    ))),
                }
                self.direct.obstacles.entry(key).or_insert(reason);
            }
        }
    }

    /// An address that is neither this node's nor the backend's, if one is known, to stand for a
    /// client's in a test.
    pub(crate) fn stand_in_for_client(&self, backend: SocketAddr) -> IpAddr {
        let remote =
            self.backends.iter().filter(|(_, it)| matches!(it.reach, Reach::Remote { .. }));
        let mut others = self.peers.keys().copied().chain(remote.map(|(key, _)| key.address.ip()));
        others
            .find(|other| other.is_ipv4() == backend.is_ipv4() && *other != backend.ip())
            .unwrap_or(backend.ip())
    }

    /// The backends on this host, whose direct connections this node tells its peers of.
    pub(crate) fn local_backends(&self) -> BTreeSet<SocketAddr> {
        let local = self.backends.iter().filter(|(_, backend)| backend.reach == Reach::Local);
        local.map(|(key, _)| key.address).collect()
    }
}

/// The port that a handover has, or else a free one. It starts from a hash, so that a node which has
/// booted mostly offers the ports that its peers still use, and can tell them what it has lost.
fn number_for(handover: Handover, ports: &Ports) -> Option<u16> {
    let Handover { entry_node, frontend, backend } = handover;
    let first = (hash::text(&format!("{entry_node} {frontend} {backend}")) >> 40) as u32;
    let mut all = (first..first + MAX_DIRECT_PORTS)
        .filter_map(|index| u16::try_from(2 * (index % MAX_DIRECT_PORTS)).ok())
        .map(|offset| DIRECT_PORTS.first + offset);
    let own = ports.iter().find(|(_, port)| port.handover == handover);
    own.map(|(&number, _)| number).or_else(|| all.find(|number| !ports.contains_key(number)))
}

/// Why a backend gets NAT.
#[derive(Clone, Copy)]
enum Obstacle {
    NoPeers,
    NoNode,
    OlderPeer,
    NotOffered,
    Failed(PathTest, u16),
    /// It passes by itself, or has a warning of its own.
    Pending(&'static str),
}

impl Obstacle {
    fn reason(self, frontend: SocketAddr) -> String {
        const FILTER: &str = "a cloud's anti-spoofing or a router's strict reverse-path filter";
        let (first, last) = (DIRECT_PORTS.first, DIRECT_PORTS.first + DIRECT_PORTS.count - 1);
        match self {
            Self::NoPeers => Forwarding::NEEDS_PEERS.to_owned(),
            Self::NoNode => "no peer offers it; its host must run apilb, and be in `peers`".to_owned(),
            Self::OlderPeer => "its node runs an older apilb".to_owned(),
            Self::NotOffered => {
                format!("its node does not list it under {frontend} with `forwarding: direct`; all nodes must name that address, since \":PORT\" stands only for a node's own")
            }
            Self::Pending(reason) => reason.to_owned(),
            Self::Failed(PathTest::Closed, port) => {
                format!("its host has no datapath on port {port}; apilb must run there, on the interface that this node reaches")
            }
            Self::Failed(PathTest::ClientSourceDropped, _) => format!(
                "the network drops packets that this node passes on with a client's address, most likely by {FILTER}"
            ),
            Self::Failed(PathTest::FrontendSourceDropped, _) => format!(
                "the network drops packets that its node sends from {}, most likely by {FILTER}",
                frontend.ip()
            ),
            Self::Failed(PathTest::ClientsFail, _) => "clients' handshakes fail; most likely its host has a strict reverse-path filter, a firewall that does not admit them, or no route back to them".to_owned(),
            Self::Failed(_, port) => format!(
                "its node does not answer on port {port}; firewalls between the nodes must pass TCP ports {first}-{last} both ways, with no check of state"
            ),
        }
    }
}
