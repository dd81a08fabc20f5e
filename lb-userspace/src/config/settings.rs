//! Everything in a config but the services.

use std::{
    collections::HashSet,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use anyhow::{Result, anyhow, ensure};
use glob::Pattern;
use lb_common::layout::{COMPACT_HANDSHAKES, MAX_NAT_ADDRESSES, is_compact};
use serde::{Deserialize, Serialize};

use super::{PortRange, Vip, values::keywords};

/// Each peer costs a connection, and a slice of the NAT ports.
const MAX_PEERS: usize = 64;

keywords! {
    /// Which hook balances.
    pub enum Mode {
        #[default]
        Auto = "auto",
        Xdp = "xdp",
        Tc = "tc",
    }
}

keywords! {
    /// What kind of node this is.
    pub enum Profile {
        #[default]
        Standard = "standard",
        // One of thousands, which must spare the apiservers and its own memory.
        Worker = "worker",
    }
}

/// Its serde form is for the control socket. A file is read as a `Document`.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Settings {
    pub profile: Profile,
    /// Names and patterns. `None` lets the agent choose.
    pub interfaces: Option<Vec<String>>,
    pub datapath: Mode,
    pub max_connections: u32,
    pub nat_ports: PortRange,
    /// A family that has none here uses the source address of the route to each backend.
    pub nat_addresses: Vec<IpAddr>,
    pub local_clients: bool,
    pub vip: Option<Vip>,
    pub peers: Vec<IpAddr>,
    pub peer_port: u16,
    pub peer_key_file: Option<PathBuf>,
    pub metrics: Option<SocketAddr>,
    pub connection_log: Option<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        Self::of(Profile::default())
    }
}

impl Settings {
    /// The defaults of a profile.
    pub(crate) fn of(profile: Profile) -> Self {
        Self {
            profile,
            interfaces: None,
            datapath: Mode::default(),
            max_connections: if profile == Profile::Worker { 8192 } else { 65_536 },
            nat_ports: PortRange { first: 1024, last: 29_999 },
            nat_addresses: Vec::new(),
            local_clients: true,
            vip: None,
            peers: Vec::new(),
            peer_port: 9644,
            peer_key_file: None,
            metrics: None,
            connection_log: None,
        }
    }

    /// Whether the maps should be the compact ones.
    pub(crate) fn wants_compact_maps(&self) -> bool {
        self.profile == Profile::Worker && is_compact(self.max_connections + COMPACT_HANDSHAKES)
    }

    /// The entries of `interfaces` that are plain names.
    pub(crate) fn interface_names(&self) -> impl Iterator<Item = &String> {
        self.interfaces.iter().flatten().filter(|entry| !is_pattern(entry))
    }

    pub(crate) fn interface_patterns(&self) -> impl Iterator<Item = Pattern> {
        let patterns = self.interfaces.iter().flatten().filter(|entry| is_pattern(entry));
        patterns.filter_map(|entry| entry.parse().ok())
    }

    pub(super) fn validate(&self) -> Result<()> {
        for entry in self.interfaces.iter().flatten().filter(|entry| is_pattern(entry)) {
            Pattern::new(entry).map_err(|error| {
                anyhow!("`interfaces` has the pattern {entry:?}: {}", error.msg)
            })?;
        }
        let lists = [
            ("nat-addresses", &self.nat_addresses, MAX_NAT_ADDRESSES),
            ("peers", &self.peers, MAX_PEERS),
        ];
        for (key, addresses, limit) in lists {
            let count = addresses.len();
            ensure!(count <= limit, "`{key}` has {count} addresses, and the limit is {limit}");
            let mut seen = HashSet::new();
            for address in addresses {
                ensure!(seen.insert(address), "`{key}` lists {address} twice");
                ensure!(
                    !(address.is_unspecified() || address.is_loopback() || address.is_multicast()),
                    "`{key}` lists {address}, which other hosts cannot send to"
                );
            }
        }
        self.vip.iter().try_for_each(|vip| vip.validate(&self.peers))
    }
}

fn is_pattern(entry: &str) -> bool {
    entry.contains(['*', '?', '['])
}
