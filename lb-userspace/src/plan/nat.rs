//! The addresses and ports for SNAT, and how nodes share them.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use lb_common::{layout::RoleFlags, ports::Ports};

use super::{Inputs, Plan, Reach, VipRole, exact_frontends};
use crate::{
    config::{Forwarding, NatSource, OwnAddress, PortRange},
    host::{Host, Neighbour, Route},
    model::sources::Sources,
};

/// Probes come from the last NAT ports, so that another apilb delivers them and does not balance them.
const PROBE_PORTS: u16 = 64;
/// A smaller range has none to spare.
const SMALLEST_WITH_PROBES: u16 = 1024;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Nat {
    /// All of `nat-ports`.
    pub all_ports: Ports,
    /// The ports for SNAT to the node's addresses: those that probes do not use.
    pub node_ports: Ports,
    /// The ports for SNAT to a VIP: this node's slice of `node_ports`.
    pub vip_ports: Ports,
    pub addresses: Vec<IpAddr>,
}

/// The ports that probes come from, unless they are left to the kernel.
pub(crate) fn probe_ports(all: PortRange) -> Option<PortRange> {
    (all.count() >= SMALLEST_WITH_PROBES)
        .then(|| PortRange { first: all.last - (PROBE_PORTS - 1), last: all.last })
}

/// The address that each remote backend is to be probed from.
///
/// Another apilb knows a probe by its source, which must be a backend's or a peer's address. The
/// kernel may prefer a VIP, a temporary address or just another one of the same subnet.
pub(crate) fn probe_sources(
    sources: &Sources,
    peers: &BTreeSet<IpAddr>,
    host: &Host,
) -> BTreeMap<IpAddr, IpAddr> {
    let backends = sources.iter().flat_map(|owned| owned.service.addresses());
    let known: BTreeSet<_> =
        backends.map(|backend| backend.ip()).chain(peers.iter().copied()).collect();
    let vips = vips(sources);
    let source = |&address: &IpAddr| {
        let Route::Remote { next_hop, source } = host.route(address)? else { return None };
        let steady = steady_source(host, &vips, next_hop, source);
        let nets = host.links.get(&next_hop.interface)?.addresses.iter();
        let beside = nets.filter(|net| net.contains(&steady) || net.contains(&next_hop.address));
        let mut choices = [steady].into_iter().chain(beside.map(IpNet::addr));
        Some((address, choices.find(|own| known.contains(own)).unwrap_or(steady)))
    };
    known.iter().filter_map(source).collect()
}

/// The frontends' addresses that may move to another node.
pub(super) fn vips(sources: &Sources) -> BTreeSet<IpAddr> {
    let services = sources.iter().map(|owned| owned.service);
    let floating = services.filter(|service| service.nat_source == NatSource::Frontend);
    let addresses = floating.flat_map(exact_frontends).map(|frontend| frontend.ip());
    addresses.filter(|address| !address.is_loopback()).collect()
}

/// The source of a route. IPv6 may choose a VIP, with which our own connections would move away.
pub(super) fn steady_source(
    host: &Host,
    vips: &BTreeSet<IpAddr>,
    next_hop: Neighbour,
    source: IpAddr,
) -> IpAddr {
    let others = host.links.get(&next_hop.interface).into_iter().flat_map(|link| &link.addresses);
    let others = others.map(IpNet::addr).filter(|other| other.is_ipv4() == source.is_ipv4());
    [source].into_iter().chain(others).find(|address| !vips.contains(address)).unwrap_or(source)
}

fn is_own(inputs: &Inputs, address: IpAddr) -> bool {
    inputs.host.route(address) == Some(Route::Local)
}

/// The other nodes, each with the address by which it knows this one, if there is a way to it.
pub(super) fn other_nodes(
    inputs: &Inputs,
    vips: &BTreeSet<IpAddr>,
) -> BTreeMap<IpAddr, Option<IpAddr>> {
    let (own, others): (Vec<IpAddr>, _) =
        inputs.peers.iter().partition(|&&peer| is_own(inputs, peer));
    let known_as = |peer: IpAddr| {
        let Route::Remote { next_hop, source } = inputs.host.route(peer)? else { return None };
        let source = steady_source(inputs.host, vips, next_hop, source);
        let listed = own.iter().copied().find(|own| own.is_ipv4() == peer.is_ipv4());
        Some(listed.filter(|_| !own.contains(&source)).unwrap_or(source))
    };
    others.into_iter().map(|peer| (peer, known_as(peer))).collect()
}

pub(super) fn choose(inputs: &Inputs, peers: &BTreeMap<IpAddr, Option<IpAddr>>) -> Nat {
    let all = inputs.settings.nat_ports;
    let node_ports = Ports {
        first: all.first,
        count: all.count() - probe_ports(all).map_or(0, PortRange::count),
    };
    let (place, nodes) = place_among_peers(inputs, peers);
    let share = node_ports.count / nodes;
    Nat {
        all_ports: Ports { first: all.first, count: all.count() },
        node_ports,
        vip_ports: Ports { first: all.first + place * share, count: share },
        addresses: inputs.settings.nat_addresses.clone(),
    }
}

/// Every node sorts the same addresses, whether or not its own is in its list.
fn place_among_peers(inputs: &Inputs, peers: &BTreeMap<IpAddr, Option<IpAddr>>) -> (u16, u16) {
    let listed = inputs.peers.iter().copied().filter(|&peer| is_own(inputs, peer));
    let own: BTreeSet<_> = listed.chain(peers.values().flatten().copied()).collect();
    let all: Vec<_> = own.union(inputs.peers).collect();
    let place = all.iter().position(|address| own.contains(address)).unwrap_or(0);
    let narrow = |number| u16::try_from(number).unwrap_or(u16::MAX);
    (narrow(place), narrow(all.len().max(1)))
}

/// What each endpoint is to the datapath, and with port 0, each address.
pub(super) fn roles(plan: &Plan) -> BTreeMap<SocketAddr, RoleFlags> {
    let mut roles = BTreeMap::<_, RoleFlags>::new();
    let mut add =
        |address, port, role| roles.entry(SocketAddr::new(address, port)).or_default().insert(role);
    for (key, backend) in &plan.backends {
        add(key.address.ip(), key.address.port(), RoleFlags::BACKEND);
        add(key.address.ip(), 0, RoleFlags::PEER_SOURCE);
        if let Reach::Remote { source, .. } = backend.reach {
            add(source, 0, RoleFlags::SNAT_SOURCE);
        }
    }
    for (address, frontend) in &plan.frontends {
        if frontend.own_address == OwnAddress::Strict {
            add(address.ip(), address.port(), RoleFlags::STRICT);
        }
        if frontend.forwarding == Forwarding::Direct {
            add(address.ip(), address.port(), RoleFlags::DIRECT);
        }
        let (role, of_address) = match frontend.vip_role {
            VipRole::None => continue,
            VipRole::Active => {
                (RoleFlags::SNAT_TO_VIP, RoleFlags::PEER_SOURCE | RoleFlags::SNAT_SOURCE)
            }
            VipRole::Standby => (RoleFlags::STANDBY, RoleFlags::PEER_SOURCE),
        };
        add(address.ip(), address.port(), role);
        add(address.ip(), 0, of_address);
    }
    for &peer in plan.peers.keys() {
        add(peer, 0, RoleFlags::PEER_SOURCE);
    }
    for &address in &plan.nat.addresses {
        add(address, 0, RoleFlags::SNAT_SOURCE);
    }
    roles
}

pub(super) fn warnings(inputs: &Inputs, plan: &Plan) -> Vec<String> {
    let (mut warnings, nat) = (Vec::new(), inputs.settings.nat_ports);
    if let Some(own) =
        inputs.host.ephemeral_ports.filter(|own| own.first <= nat.last && nat.first <= own.last)
    {
        warnings.push(format!(
            "nat-ports {nat} overlaps net.ipv4.ip_local_port_range {own}, so another apilb may take this host's clients for balanced connections"
        ));
    }
    if probe_ports(nat).is_none()
        && let Some(key) =
            plan.backends.keys().find(|key| plan.frontends.contains_key(&key.address))
    {
        warnings.push(format!(
            "nat-ports {nat} has fewer than {SMALLEST_WITH_PROBES} ports and so none for probes, which {} may balance to another backend",
            key.address
        ));
    }
    warnings
}
