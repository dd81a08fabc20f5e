//! What the agent knows of the host's network. It only ever reads it.

pub mod machine;
mod netlink;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    fs,
    net::IpAddr,
    os::unix::fs::MetadataExt as _,
    path::Path,
};

use anyhow::{Context as _, Result};
use ipnet::IpNet;
pub use netlink::{Change, NeighbourState, Netlink};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};

use crate::{config::PortRange, error};

/// A network interface.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Link {
    pub name: String,
    /// `None` unless it carries Ethernet frames.
    pub mac: Option<[u8; 6]>,
    pub kind: LinkKind,
    pub mtu: u32,
    /// The bridge or bond whose port it is.
    pub master: Option<u32>,
    /// Whether it is up and has a carrier.
    pub is_running: bool,
    /// Its addresses of global scope.
    pub addresses: Vec<IpNet>,
}

/// What sort of device a link is, as far as that matters to us.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum LinkKind {
    Veth,
    Bond,
    /// A VLAN or macvlan device, on the link with this index.
    StackedOn(u32),
    #[default]
    Other,
}

/// How the host reaches an address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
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
pub struct Neighbour {
    pub interface: u32,
    pub address: IpAddr,
}

/// A snapshot.
#[derive(Clone, Debug, Default)]
pub struct Host {
    /// By index.
    pub links: BTreeMap<u32, Link>,
    /// The links that have a default route.
    pub default_links: BTreeSet<u32>,
    /// Each route that goes through a gateway, by its destination.
    pub gateway_routes: HashSet<(Option<IpNet>, Neighbour)>,
    /// The answers for the addresses that were asked about; `None` where there is no route.
    pub routes: HashMap<IpAddr, Option<Route>>,
    pub neighbours: HashMap<Neighbour, [u8; 6]>,
    /// The ports that its own connections come from.
    pub ephemeral_ports: Option<PortRange>,
}

impl Host {
    pub fn route(&self, address: IpAddr) -> Option<Route> {
        self.routes.get(&address).copied().flatten()
    }

    /// The index of the link with this name.
    pub fn link_index(&self, name: &str) -> Option<u32> {
        self.links.iter().find(|(_, link)| link.name == name).map(|(&index, _)| index)
    }

    /// The links that have `address` in one of their subnets.
    pub fn links_with_subnet(&self, address: IpAddr) -> impl Iterator<Item = u32> {
        let has = move |link: &Link| link.addresses.iter().any(|net| net.contains(&address));
        self.links.iter().filter(move |(_, link)| has(link)).map(|(&index, _)| index)
    }

    /// Whether a VLAN or macvlan device is stacked on the link.
    pub fn is_parent(&self, index: u32) -> bool {
        self.links.values().any(|link| link.kind == LinkKind::StackedOn(index))
    }

    /// Whether one of the known routes leads through `neighbour`.
    pub fn is_next_hop(&self, neighbour: Neighbour) -> bool {
        self.routes.values().any(
            |route| matches!(route, Some(Route::Remote { next_hop, .. }) if *next_hop == neighbour),
        )
    }
}

/// The number by which the programs know a cgroup, or 0 for the root, which has every socket.
pub fn cgroup_id(directory: &Path) -> Result<u64> {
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

fn ephemeral_ports() -> Option<PortRange> {
    let range = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
    range.split_whitespace().collect::<Vec<_>>().join("-").parse().ok()
}
