//! What apilb knows of the host's network. The agent configures none of it.

pub(crate) mod cni;
pub(crate) mod driver;
mod fib;
pub(crate) mod machine;
mod netlink;
mod ping;
mod routes;
mod watcher;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    fs,
    net::IpAddr,
    os::unix::fs::MetadataExt as _,
    path::Path,
    sync::Arc,
    time::Instant,
};

use anyhow::{Context as _, Result};
pub(crate) use fib::{FibEntry, NextHop};
use ipnet::IpNet;
use netlink::NeighbourState;
pub(crate) use netlink::Netlink;
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
pub(crate) use ping::Pinger;
pub(crate) use watcher::Watcher;

use crate::{config::PortRange, error};

/// What is waited for while the host is read.
pub(crate) const NETLINK_WAIT: &str = "netlink, to read the host's interfaces and routes";

/// Upper bound on the gateways whose MAC addresses are followed. A CNI may route through every node.
const MAX_GATEWAYS: usize = 64;

/// A network interface.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Link {
    pub name: String,
    /// `None` unless it carries Ethernet frames.
    pub mac: Option<[u8; 6]>,
    /// Whether it carries IP packets with no header before them, as `tun`, `wireguard` and `ipip` do.
    pub is_tunnel: bool,
    pub kind: LinkKind,
    /// Whether its driver's XDP may be unable to redirect.
    pub lacks_redirect: bool,
    pub mtu: u32,
    /// The bridge or bond whose port it is.
    pub master: Option<u32>,
    /// Whether it is up and has a carrier.
    pub is_running: bool,
    /// When it was seen to get its carrier, unless it had one from the start.
    pub carrier_since: Option<Instant>,
    /// Its addresses of global scope.
    pub addresses: Vec<IpNet>,
}

impl Link {
    /// Whether its packets have a form that the datapath reads.
    pub(crate) fn is_usable(&self) -> bool {
        self.mac.is_some() || self.is_tunnel
    }

    pub(crate) fn has_address(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|net| net.addr() == address)
    }
}

/// What sort of device a link is, as far as that matters to us.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum LinkKind {
    Veth,
    Bond,
    Bridge,
    Vrf,
    /// A VLAN or macvlan device, on the link with this index.
    StackedOn(u32),
    #[default]
    Other,
}

/// How the host reaches an address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Route {
    /// The address is its own.
    Local,
    Remote {
        next_hop: Neighbour,
        /// The address that its own connections would come from.
        source: IpAddr,
    },
}

/// An address on one link.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct Neighbour {
    pub interface: u32,
    pub address: IpAddr,
}

/// A snapshot.
#[derive(Clone, Debug, Default)]
pub(crate) struct Host {
    /// By index.
    pub links: BTreeMap<u32, Link>,
    /// The addresses of Kubernetes' Services, which the stack takes for its own. No link lists them.
    pub service_addresses: HashSet<IpAddr>,
    /// The links that have a default route.
    pub default_links: BTreeSet<u32>,
    /// The links that have a route to more than a pod.
    pub routed_links: BTreeSet<u32>,
    /// The links that a route may lead through by a packet's mark, port, user or VRF. The
    /// [`fib`](Self::fib) knows nothing of those.
    pub conditional_links: BTreeSet<u32>,
    /// Each route that goes through a gateway, by its destination.
    pub gateway_routes: HashSet<(IpNet, Neighbour)>,
    /// The kernel's routing decisions. `None` if there are too many.
    pub fib: Option<Arc<[FibEntry]>>,
    /// The gateways of its shortest prefixes, whose MAC addresses are kept up to date.
    pub gateways: HashSet<Neighbour>,
    /// The answers for the addresses that were asked about; `None` where there is no route.
    pub routes: HashMap<IpAddr, Option<Route>>,
    /// Those of its addresses that were the source of such a route. The route may go before the address.
    pub earlier_sources: BTreeSet<IpAddr>,
    pub neighbours: HashMap<Neighbour, [u8; 6]>,
    /// Those of them that the kernel would check if it used them.
    pub stale_neighbours: HashSet<Neighbour>,
    /// Whether Calico has been seen on it.
    pub has_calico: bool,
    /// The ports that its own connections come from.
    pub ephemeral_ports: Option<PortRange>,
    /// For each link, how often a neighbour's MAC address has changed on it.
    pub hop_changes: BTreeMap<u32, u32>,
    /// How many calls of [`Watcher::refresh`] came before it was read.
    pub refreshes: u64,
}

impl Host {
    pub(crate) fn route(&self, address: IpAddr) -> Option<Route> {
        self.routes.get(&address).copied().flatten()
    }

    /// The index of the link with this name.
    pub(crate) fn link_index(&self, name: &str) -> Option<u32> {
        self.links.iter().find(|(_, link)| link.name == name).map(|(&index, _)| index)
    }

    /// The addresses that `before` had, and that have been taken from a link which is still running.
    /// One that the host's own connections came from is no VIP, and may well come back.
    pub(crate) fn departed_since(&self, before: &Self) -> BTreeSet<IpAddr> {
        let is_running = |index: &u32| self.links.get(index).is_some_and(|link| link.is_running);
        let earlier = before.links.iter().filter(|(index, _)| is_running(index));
        let earlier = earlier.flat_map(|(_, link)| &link.addresses).map(IpNet::addr);
        let was_source = |address| before.sources().any(|source| source == address);
        earlier.filter(|&address| !self.has_address(address) && !was_source(address)).collect()
    }

    /// The addresses that its own connections come from, or have come from.
    fn sources(&self) -> impl Iterator<Item = IpAddr> {
        let present = self.routes.values().flatten().filter_map(|route| match route {
            Route::Remote { source, .. } => Some(*source),
            Route::Local => None,
        });
        present.chain(self.earlier_sources.iter().copied())
    }

    /// Whether one of the links has this address.
    pub(crate) fn has_address(&self, address: IpAddr) -> bool {
        self.links.values().any(|link| link.has_address(address))
    }

    /// Whether the address is a Service's, and on no link. Every node has it so, and none holds it.
    pub(crate) fn has_only_for_a_service(&self, address: IpAddr) -> bool {
        self.service_addresses.contains(&address) && !self.has_address(address)
    }

    /// The links that have `address` in one of their subnets.
    pub(crate) fn links_with_subnet(&self, address: IpAddr) -> impl Iterator<Item = u32> {
        let has = move |link: &Link| link.addresses.iter().any(|net| net.contains(&address));
        self.links.iter().filter(move |(_, link)| has(link)).map(|(&index, _)| index)
    }

    /// Whether a VLAN or macvlan device is stacked on the link.
    pub(crate) fn is_parent(&self, index: u32) -> bool {
        self.links.values().any(|link| link.kind == LinkKind::StackedOn(index))
    }

    /// Takes over the history of the snapshot `before`, and adds what has changed since.
    fn note_changes_since(&mut self, before: &Self, now: Instant) {
        if before.links.is_empty() {
            return;
        }
        for (index, link) in self.links.iter_mut().filter(|(_, link)| link.is_running) {
            let running_before = before.links.get(index).filter(|link| link.is_running);
            link.carrier_since = running_before.map_or(Some(now), |link| link.carrier_since);
        }
        self.earlier_sources = before.sources().filter(|&it| self.has_address(it)).collect();
        self.hop_changes.clone_from(&before.hop_changes);
        // Felix outlives the last pod, and some NICs reset when XDP comes back.
        self.has_calico |= before.has_calico;
        self.hop_changes.retain(|index, _| self.links.contains_key(index));
    }

    /// Takes in a neighbour's new state, and says whether the way to a backend or to a client may have changed.
    fn note_neighbour(&mut self, neighbour: Neighbour, state: NeighbourState) -> bool {
        let mac = match state {
            NeighbourState::Reachable(mac) | NeighbourState::Stale(mac) => Some(mac),
            NeighbourState::Failed | NeighbourState::Deleted => None,
        };
        if matches!(state, NeighbourState::Stale(_)) {
            self.stale_neighbours.insert(neighbour);
        } else {
            self.stale_neighbours.remove(&neighbour);
        }
        let before = match mac {
            Some(mac) => self.neighbours.insert(neighbour, mac),
            None => self.neighbours.remove(&neighbour),
        };
        let has_moved = before.is_some() && before != mac && state != NeighbourState::Deleted;
        if has_moved {
            let count = self.hop_changes.entry(neighbour.interface).or_default();
            *count = count.wrapping_add(1);
        }
        has_moved || (before != mac && self.is_next_hop(neighbour))
    }

    /// Whether the datapath may send to `neighbour` by a MAC address that it has from us.
    fn is_next_hop(&self, neighbour: Neighbour) -> bool {
        self.gateways.contains(&neighbour) || self.next_hops().any(|hop| hop == neighbour)
    }

    /// Whether the kernel may turn to another gateway, or back to this one, when it fails or recovers.
    fn is_one_of_several_gateways(&self, neighbour: Neighbour) -> bool {
        let (own, others): (Vec<&(_, _)>, Vec<_>) =
            self.gateway_routes.iter().partition(|(_, gateway)| *gateway == neighbour);
        let own: HashSet<_> = own.into_iter().map(|(destination, _)| destination).collect();
        others.into_iter().any(|(destination, _)| own.contains(destination))
    }

    fn next_hops(&self) -> impl Iterator<Item = Neighbour> {
        self.routes.values().filter_map(|route| match (*route)? {
            Route::Remote { next_hop, .. } => Some(next_hop),
            Route::Local => None,
        })
    }

    /// The next hops that have gone stale since the last call.
    fn take_stale_next_hops(&mut self) -> Vec<Neighbour> {
        let mut used: Vec<_> = self.next_hops().chain(self.gateways.iter().copied()).collect();
        used.retain(|hop| self.stale_neighbours.remove(hop));
        used
    }

    fn set_fib(&mut self, entries: Option<Vec<FibEntry>>) {
        let through = |entry: &FibEntry| {
            let NextHop { interface, gateway } = entry.next_hop?;
            Some((entry.destination.prefix_len(), Neighbour { interface, address: gateway? }))
        };
        let mut gateways: Vec<_> = entries.iter().flatten().filter_map(through).collect();
        gateways.sort_by_key(|&(length, _)| length);
        self.gateways.clear();
        for (_, gateway) in gateways {
            if self.gateways.len() < MAX_GATEWAYS {
                self.gateways.insert(gateway);
            }
        }
        self.fib = entries.map(Arc::from);
    }
}

/// The number by which the programs know a cgroup, or 0 for the root, which has every socket.
pub(crate) fn cgroup_id(directory: &Path) -> Result<u64> {
    let context = || format!("cannot use --cgroup {}", directory.display());
    let metadata = fs::metadata(directory).with_context(context)?;
    if !metadata.is_dir()
        || statfs(directory).with_context(context)?.filesystem_type() != CGROUP2_SUPER_MAGIC
    {
        return Err(error::with_help(
            "it is not a cgroup2 directory",
            "name one below /sys/fs/cgroup",
        ))
        .with_context(context);
    }
    Ok(Some(metadata.ino()).filter(|&inode| inode != 1).unwrap_or(0))
}

/// Each address of the host with its prefix, those of every scope included.
pub(crate) fn subnets() -> Result<Vec<IpNet>> {
    let ip = |address: nix::sys::socket::SockaddrStorage| {
        let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
        v4.or(address.as_sockaddr_in6().map(|v6| v6.ip().into()))
    };
    let entries = nix::ifaddrs::getifaddrs().context("cannot list the addresses")?;
    Ok(entries
        .filter_map(|it| IpNet::with_netmask(ip(it.address?)?, ip(it.netmask?)?).ok())
        .collect())
}

fn ephemeral_ports() -> Option<PortRange> {
    let range = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
    range.split_whitespace().collect::<Vec<_>>().join("-").parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROUTER: Neighbour =
        Neighbour { interface: 2, address: IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 254)) };

    fn host(is_running: bool) -> Host {
        Host { links: [(2, Link { is_running, ..Link::default() })].into(), ..Host::default() }
    }

    #[test]
    fn only_a_neighbour_that_moves_or_fails_outdates_the_hops() {
        use NeighbourState::{Deleted, Failed, Reachable};
        let mut host = host(true);
        let states = [
            Reachable([1; 6]),
            Reachable([1; 6]),
            Reachable([2; 6]),
            Deleted,
            Reachable([3; 6]),
            Failed,
        ];
        assert_eq!(
            states.map(|state| host.note_neighbour(ROUTER, state)),
            [false, false, true, false, false, true]
        );
        assert_eq!(host.hop_changes[&2], 2);
    }

    #[test]
    fn a_stale_neighbour_is_used_once_and_only_if_it_is_a_next_hop() {
        let mut host = host(true);
        host.note_neighbour(ROUTER, NeighbourState::Stale([1; 6]));
        assert_eq!(host.take_stale_next_hops(), []);
        let next_hop = Some(NextHop { interface: 2, gateway: Some(ROUTER.address) });
        host.set_fib(Some(vec![FibEntry {
            source: None,
            destination: IpNet::default(),
            next_hop,
        }]));
        assert_eq!([(); 2].map(|()| host.take_stale_next_hops()), [vec![ROUTER], vec![]]);
    }

    #[test]
    fn a_carrier_counts_as_new_only_after_the_first_snapshot() {
        let (start, later) = (Instant::now(), Instant::now() + std::time::Duration::from_secs(1));
        let after = |before: &Host, now| {
            let mut next = host(true);
            next.note_changes_since(before, now);
            next
        };
        assert_eq!(after(&Host::default(), start).links[&2].carrier_since, None);
        assert_eq!(after(&after(&host(false), start), later).links[&2].carrier_since, Some(start));
    }
}
