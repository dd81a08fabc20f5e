//! From services, health and the host's network to what the datapath should hold. Pure.

pub(crate) mod direct;
mod interfaces;
mod loopback;
mod nat;
pub(crate) mod rebalance;
pub(crate) mod replicas;
pub(crate) mod resets;
mod routes;
pub(crate) mod schedule;
pub(crate) mod survey;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Result, ensure};
pub(crate) use interfaces::{Attached, Interface, Interfaces, Role, check_names};
use ipnet::IpNet;
use lb_common::{
    layout::{
        BackendFlags, COMPACT_BACKENDS, MAX_ALLOWED, MAX_BACKENDS, MAX_FRONTENDS,
        MAX_GUARDED_BACKENDS, Policy, RoleFlags,
    },
    net::{Hop, Mac},
};
pub(crate) use loopback::{Conflict, Conflicts};
pub(crate) use nat::{Nat, probe_ports, probe_sources};
pub(crate) use routes::Routes;

use crate::{
    config::{self, Algorithm, Forwarding, NatSource, OwnAddress, Service, Settings},
    host::{Host, Route},
    model::{
        BackendKey,
        health::{ClientPath, State},
        sources::{Owned, Sources},
    },
};

/// A backend that is up again gains its weight in this many steps.
const RAMP_STEPS: u16 = 10;

/// Everything that a plan depends on.
pub(crate) struct Inputs<'a> {
    pub settings: &'a Settings,
    /// With names and `endpoint-slices` resolved.
    pub sources: &'a Sources,
    pub host: &'a Host,
    pub health: &'a dyn Fn(BackendKey) -> State,
    pub client_path: &'a dyn Fn(BackendKey) -> ClientPath,
    /// How long ago a backend came back up.
    pub recovered: &'a dyn Fn(BackendKey) -> Option<Duration>,
    /// The backends that the datapath holds now. Removed ones may still have connections.
    pub installed: &'a BTreeSet<BackendKey>,
    /// The interfaces that the datapath is on now.
    pub attached: &'a Attached,
    /// The apilb nodes that the config and the sources name, perhaps with this one.
    pub peers: &'a BTreeSet<IpAddr>,
    /// Whether this node has a key to talk with them.
    pub has_key: bool,
    pub drained: &'a BTreeSet<SocketAddr>,
    pub direct: &'a direct::Knowledge,
    /// Those of the last plan.
    pub conflicts: &'a Conflicts,
}

/// What the datapath should hold.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Plan {
    pub interfaces: Interfaces,
    /// The other apilb nodes, and the address by which each knows this one.
    pub peers: BTreeMap<IpAddr, Option<IpAddr>>,
    pub nat: Nat,
    pub roles: BTreeMap<SocketAddr, RoleFlags>,
    pub frontends: BTreeMap<SocketAddr, Frontend>,
    pub backends: BTreeMap<BackendKey, Backend>,
    /// The backends whose straight connections are tracked, each for the first service that asks.
    pub guarded: BTreeMap<SocketAddr, BackendKey>,
    /// The frontends that are left out.
    pub conflicts: Conflicts,
    pub routes: Routes,
    pub direct: direct::Direct,
    /// The frontends whose interface could not be attached to.
    pub unattached: BTreeSet<SocketAddr>,
    /// What keeps the host from doing as it is told.
    pub warnings: BTreeSet<String>,
    /// Whether a slow start is under way, so that time alone outdates the plan.
    pub is_ramping: bool,
}

/// One address and port that clients connect to.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Frontend {
    pub service: u64,
    pub policy: Policy,
    /// Whether the host's stack takes the address for its own.
    pub local: bool,
    /// Whether it does so not only for a Kubernetes Service.
    pub is_held: bool,
    pub vip_role: VipRole,
    pub forwarding: Forwarding,
    pub own_address: OwnAddress,
    pub allow: Option<Vec<IpNet>>,
    /// Those that get new connections, with their weights, in the order of their addresses.
    pub candidates: Vec<(SocketAddr, u16)>,
    /// The one of them that local clients get.
    pub preferred: Option<SocketAddr>,
}

/// What this node is for a frontend whose connections get SNAT to its own address, a VIP, so that
/// peers can take them over.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum VipRole {
    /// The frontend's connections get SNAT to the node's address instead.
    None,
    /// This node has the VIP.
    Active,
    /// Another node has it.
    Standby,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Backend {
    pub reach: Reach,
    pub health: State,
    /// Whether its service still lists it.
    pub listed: bool,
    /// Whether it gets new connections.
    pub eligible: bool,
    pub flags: BackendFlags,
    /// Its service's `max-connections-per-client`, or 0.
    pub client_limit: u32,
    /// The MTU of the path to its node's direct ports, or 0 if that is not known.
    pub direct_mtu: u16,
}

impl Backend {
    /// One that its service no longer lists.
    pub(crate) fn removed(reach: Reach) -> Self {
        let flags = BackendFlags::empty();
        Self {
            reach,
            health: State::Unknown,
            listed: false,
            eligible: false,
            flags,
            client_limit: 0,
            direct_mtu: 0,
        }
    }
}

/// How packets get to a backend.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Reach {
    Unreachable,
    Local,
    Remote { hop: Hop, source: IpAddr },
}

/// The addresses whose routes [`plan`] needs in [`Host::routes`], besides those of installed backends.
pub(crate) fn routes_needed(sources: &Sources, peers: &BTreeSet<IpAddr>) -> BTreeSet<IpAddr> {
    let of_services = sources
        .iter()
        .flat_map(|owned| exact_frontends(owned.service).chain(owned.service.addresses()));
    of_services.map(|address| address.ip()).chain(peers.iter().copied()).collect()
}

pub(crate) fn plan(inputs: &Inputs) -> Plan {
    let (interfaces, warnings) =
        Interfaces::choose(inputs.settings, inputs.sources, inputs.host, inputs.attached);
    let vips = nat::vips(inputs.sources);
    let peers = nat::other_nodes(inputs, &vips);
    let mut plan =
        Plan { interfaces, warnings, nat: nat::choose(inputs, &peers), peers, ..Plan::default() };
    plan.conflicts = Conflict::find(inputs.sources, inputs.host, inputs.conflicts);
    plan.warnings.extend(
        plan.conflicts.values().map(|it| format!("{it}, so it is left out; {}", Conflict::HELP)),
    );
    for owned in inputs.sources.iter() {
        plan.add_service(inputs, &vips, owned);
    }
    let limits: BTreeMap<_, _> =
        inputs.sources.iter().map(|owned| (owned.id(), client_limit(owned.service))).collect();
    for key in inputs.installed {
        if !plan.backends.contains_key(key) {
            let reach = plan.reach(inputs, &vips, key.address.ip()).unwrap_or(Reach::Unreachable);
            // Its connections still count for their clients.
            let client_limit = limits.get(&key.service).copied().unwrap_or(0);
            plan.backends.insert(*key, Backend { client_limit, ..Backend::removed(reach) });
        }
    }
    plan.add_direct_return(inputs.direct, inputs.has_key);
    plan.roles = nat::roles(&plan);
    match routes::choose(inputs.host, &plan) {
        Ok(routes) => plan.routes = routes,
        Err(warning) => drop(plan.warnings.insert(warning)),
    }
    let has_failed = |index| inputs.attached.failed.contains(&index);
    let lacks_loopback = !inputs.attached.local.contains(&Hop::LOOPBACK.interface);
    let is_unattached = |address: &SocketAddr| {
        (address.ip().is_loopback() && lacks_loopback)
            || inputs.host.links_with_subnet(address.ip()).any(has_failed)
    };
    plan.unattached = plan.frontends.keys().copied().filter(is_unattached).collect();
    plan.warnings.extend(nat::warnings(inputs, &plan));
    plan
}

impl Plan {
    /// Checks that the plan fits the maps.
    pub(crate) fn check_limits(&self, settings: &Settings) -> Result<()> {
        let frontends = self.frontends.len();
        ensure!(
            frontends <= MAX_FRONTENDS as usize,
            "that makes {frontends} frontends, and the limit is {MAX_FRONTENDS}"
        );
        let prefixes =
            self.frontends.values().flat_map(|frontend| &frontend.allow).flatten().count();
        ensure!(
            prefixes <= MAX_ALLOWED as usize,
            "that makes {prefixes} `allow` entries over all frontends, and the limit is {MAX_ALLOWED}"
        );
        let limit = if settings.wants_compact_maps() { COMPACT_BACKENDS } else { MAX_BACKENDS };
        ensure!(
            self.backends.len() <= limit as usize,
            "that makes {} backends, and the limit is {limit}; a removed backend counts until its connections end",
            self.backends.len()
        );
        ensure!(
            self.guarded.len() <= MAX_GUARDED_BACKENDS as usize,
            "that makes {} backends with `guard`, and the limit is {MAX_GUARDED_BACKENDS}",
            self.guarded.len()
        );
        Ok(())
    }

    /// The other backends that are up and take new connections, to which the clients of `key` could
    /// go. Those of a service that is gone could go to any.
    pub(crate) fn alternatives_to(&self, key: BackendKey) -> impl Iterator<Item = &BackendKey> {
        let is_service = self.frontends.values().any(|frontend| frontend.service == key.service)
            || self.guarded.values().any(|other| other.service == key.service);
        let alternatives = self.backends.iter().filter(move |(other, backend)| {
            (other.service == key.service || !is_service)
                && other.address != key.address
                && other.address.is_ipv4() == key.address.is_ipv4()
                && backend.eligible
                && backend.health == State::Up
        });
        alternatives.map(|(other, _)| other)
    }

    /// Whether all clients of the service are this host's own processes.
    pub(crate) fn is_loopback_only(&self, service: u64) -> bool {
        let mut own = self.frontends.iter().filter(|(_, frontend)| frontend.service == service);
        own.all(|(address, _)| address.ip().is_loopback())
    }

    pub(crate) fn has_alternative_to(&self, key: BackendKey) -> bool {
        self.alternatives_to(key).next().is_some()
    }

    /// Adds the service's backends. Returns those that could take connections, with weight and rank.
    fn add_backends(
        &mut self,
        inputs: &Inputs,
        vips: &BTreeSet<IpAddr>,
        owned: Owned,
    ) -> Vec<(SocketAddr, u16, u8)> {
        let (id, service) = (owned.id(), owned.service);
        let step = |address| {
            ramp_step(service.ramp()?, (inputs.recovered)(BackendKey { service: id, address })?)
        };
        let is_ramping = service.addresses().any(|address| step(address).is_some());
        self.is_ramping |= is_ramping;
        let mut usable = Vec::new();
        for (address, weight) in service.weighted() {
            let scale = if is_ramping { step(address).unwrap_or(RAMP_STEPS) } else { 1 };
            let weight = u16::try_from(weight).unwrap_or(u16::MAX).saturating_mul(scale);
            let reach = self.reach(inputs, vips, address.ip()).unwrap_or_else(|why| {
                self.warnings.insert(format!("backend {address} gets no connections: {why}"));
                Reach::Unreachable
            });
            let key = BackendKey { service: id, address };
            let (health, path) = ((inputs.health)(key), (inputs.client_path)(key));
            let is_wanted = weight > 0 && !inputs.drained.contains(&address);
            let is_usable = is_wanted && reach != Reach::Unreachable && health != State::Down;
            let mut flags = BackendFlags::empty();
            flags.set(BackendFlags::SNAT_TO_NODE, path == ClientPath::Detour);
            flags.set(BackendFlags::BACKUP, service.is_backup(address));
            flags.set(BackendFlags::OUTRANKED, is_usable);
            flags.set(BackendFlags::GUARD, service.guard);
            flags.set(BackendFlags::PREFER_LOCAL, service.prefer_local);
            if service.guard && reach != Reach::Local {
                self.guarded.entry(address).or_insert(key);
            }
            let client_limit = client_limit(service);
            self.backends.insert(
                key,
                Backend { health, listed: true, flags, client_limit, ..Backend::removed(reach) },
            );
            if is_usable {
                usable.push((
                    address,
                    weight,
                    rank(health, path, flags.contains(BackendFlags::BACKUP)),
                ));
            }
        }
        usable.sort_by_key(|&(address, ..)| address);
        usable
    }

    fn add_service(&mut self, inputs: &Inputs, vips: &BTreeSet<IpAddr>, owned: Owned) {
        let (id, service, usable) =
            (owned.id(), owned.service, self.add_backends(inputs, vips, owned));
        if service.guard {
            // Its clients choose for themselves, but whether they have a better choice still counts.
            for is_ipv4 in [true, false] {
                self.choose_candidates(id, &usable, is_ipv4);
            }
        }
        for (address, local) in self.expand(inputs.host, service) {
            if self.conflicts.contains_key(&address) {
                continue;
            }
            let candidates = self.choose_candidates(id, &usable, address.is_ipv4());
            let preferred = candidates.iter().map(|&(address, _)| address).find(|&address| {
                let backend = self.backends[&BackendKey { service: id, address }];
                service.prefer_local && backend.reach == Reach::Local && backend.health == State::Up
            });
            // Its clients are this host's own, and never move to a peer.
            let is_loopback = address.ip().is_loopback();
            let allow = service.allow.as_ref().map(|allow| {
                allow
                    .iter()
                    .map(|prefix| prefix.0)
                    .filter(|prefix| prefix.addr().is_ipv4() == address.is_ipv4())
                    .collect()
            });
            // With no peer to float to, an address off our links can only be one that is routed here.
            let is_routed = || {
                self.peers.is_empty()
                    && inputs.host.links_with_subnet(address.ip()).next().is_none()
            };
            let is_held = local && !inputs.host.has_only_for_a_service(address.ip());
            let vip_role = match service.nat_source {
                _ if is_loopback => VipRole::None,
                NatSource::Node => VipRole::None,
                NatSource::Frontend if is_held || is_routed() => VipRole::Active,
                NatSource::Frontend => VipRole::Standby,
            };
            self.frontends.insert(
                address,
                Frontend {
                    service: id,
                    policy: policy(service),
                    local,
                    is_held,
                    vip_role,
                    forwarding: if is_loopback { Forwarding::Nat } else { service.forwarding },
                    own_address: service.own_address,
                    allow,
                    candidates,
                    preferred,
                },
            );
        }
    }

    /// Makes eligible, and returns, those of `usable` that have the best rank in one address family.
    fn choose_candidates(
        &mut self,
        service: u64,
        usable: &[(SocketAddr, u16, u8)],
        is_ipv4: bool,
    ) -> Vec<(SocketAddr, u16)> {
        let family = || usable.iter().filter(|(backend, ..)| backend.is_ipv4() == is_ipv4);
        let best = family().map(|&(.., rank)| rank).min();
        let chosen = family().filter(|&&(.., rank)| Some(rank) == best);
        let candidates: Vec<_> = chosen.map(|&(backend, weight, _)| (backend, weight)).collect();
        for &(address, _) in &candidates {
            self.backends.entry(BackendKey { service, address }).and_modify(|backend| {
                (backend.eligible, backend.flags) = (true, backend.flags - BackendFlags::OUTRANKED);
            });
        }
        candidates
    }

    /// Each address of the service's frontends, and whether the host has it.
    fn expand(&self, host: &Host, service: &Service) -> Vec<(SocketAddr, bool)> {
        let own = || self.interfaces.wildcard.iter().flat_map(|index| &host.links[index].addresses);
        let expand = |frontend: &config::Frontend| match *frontend {
            config::Frontend::Exact(address) => {
                vec![(address, host.route(address.ip()) == Some(Route::Local))]
            }
            config::Frontend::Everywhere(port) => {
                own().map(|own| (SocketAddr::new(own.addr(), port), true)).collect()
            }
        };
        service.frontends.iter().flat_map(expand).collect()
    }

    fn reach(
        &self,
        Inputs { host, settings, attached, .. }: &Inputs,
        vips: &BTreeSet<IpAddr>,
        address: IpAddr,
    ) -> Result<Reach, String> {
        let Route::Remote { next_hop, source } =
            host.route(address).ok_or("the host has no route to it")?
        else {
            return Ok(Reach::Local);
        };
        let link = host.links.get(&next_hop.interface).ok_or("the host has no route to it")?;
        let behind = |problem| format!("it is behind {}, which {problem}", link.name);
        let found = self.interfaces.routed().find(|it| it.index == next_hop.interface);
        let interface = match found {
            Some(found) if attached.failed.contains(&found.index) => Err("is not attached to"),
            Some(found) if found.role == Role::Uplink || settings.interfaces.is_none() => Ok(found),
            _ if link.is_usable() => Err("is not in `interfaces`"),
            _ => Err("is not an Ethernet interface or an IP tunnel"),
        };
        let interface = interface.map_err(behind)?;
        let neighbour = host.neighbours.get(&next_hop).map_or(Mac::UNKNOWN, |&mac| mac.into());
        Ok(Reach::Remote {
            hop: Hop { interface: interface.index, neighbour, own: interface.mac },
            source: nat::steady_source(host, vips, next_hop, source),
        })
    }
}

/// Only the backends with the lowest rank get new connections.
///
/// When etcd stalls, all apiservers are unready at once, and still serve reads and watches. So one
/// that is not up is better than none.
fn rank(health: State, path: ClientPath, is_backup: bool) -> u8 {
    let blocked = if path == ClientPath::Blocked { 4 } else { 0 };
    let state = match health {
        State::Up => 0,
        State::Unready => 1,
        State::Unknown => 2,
        State::Hung | State::Down => 3,
    };
    2 * (blocked + state) + u8::from(is_backup)
}

fn client_limit(service: &Service) -> u32 {
    service.max_connections_per_client.map_or(0, |limit| limit.0)
}

/// From 1 up, until the ramp is over.
fn ramp_step(ramp: Duration, recovered: Duration) -> Option<u16> {
    (1..RAMP_STEPS).find(|&step| recovered < ramp * u32::from(step) / u32::from(RAMP_STEPS - 1))
}

fn exact_frontends(service: &Service) -> impl Iterator<Item = SocketAddr> {
    service.frontends.iter().filter_map(|frontend| match frontend {
        config::Frontend::Exact(address) => Some(*address),
        config::Frontend::Everywhere(_) => None,
    })
}

fn policy(service: &Service) -> Policy {
    match service.algorithm {
        _ if service.sticky => Policy::STICKY,
        Algorithm::LeastConnections => Policy::LEAST_CONNECTIONS,
        Algorithm::RoundRobin => Policy::ROUND_ROBIN,
        Algorithm::Maglev => Policy::MAGLEV,
    }
}
