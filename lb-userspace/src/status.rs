//! What `apilb status` shows. The JSON is a contract: add fields, but change none.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use comfy_table::{Table, presets};
use serde::{Deserialize, Serialize};

use crate::{
    config::{Algorithm, Mode, Name},
    health::State,
};

#[derive(Deserialize, Serialize)]
pub struct Status {
    pub version: String,
    pub interfaces: Vec<Interface>,
    /// The loopback interface and pods' veths, through which local clients are balanced.
    #[serde(default)]
    pub local_interfaces: Vec<String>,
    #[serde(default)]
    pub pin_dir: PathBuf,
    pub services: Vec<Service>,
    /// Established, those of removed services included.
    pub connections: u64,
    pub max_connections: u32,
    /// By the way they went.
    pub packets: BTreeMap<String, u64>,
    /// Answered with a RST, by reason.
    pub refused: BTreeMap<String, u64>,
    /// By reason.
    pub dropped: BTreeMap<String, u64>,
    /// Ids in the kernel, by name.
    pub programs: BTreeMap<String, u32>,
    /// The other apilb nodes.
    pub peers: BTreeSet<IpAddr>,
    pub warnings: Vec<String>,
}

#[derive(Deserialize, Serialize)]
pub struct Interface {
    pub name: String,
    /// Never `auto`.
    pub datapath: Mode,
    /// Why it is not XDP.
    pub note: Option<String>,
    /// Absent from an older agent's answer.
    #[serde(default)]
    pub other_programs: Vec<OtherProgram>,
}

/// Somebody else's program or tc filter on one of our interfaces.
#[derive(Deserialize, Serialize)]
pub struct OtherProgram {
    /// `xdp`, `ingress` or `egress`.
    pub hook: String,
    pub name: String,
    /// Its id in the kernel, if it is eBPF.
    pub id: Option<u32>,
    /// Whether it sees packets before we do.
    pub ahead: bool,
}

impl fmt::Display for OtherProgram {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let id = self.id.map(|id| format!(" (id {id})")).unwrap_or_default();
        let place = if self.ahead { "before" } else { "after" };
        write!(out, "{}{id} at {}, {place} apilb", self.name, self.hook)
    }
}

#[derive(Deserialize, Serialize)]
pub struct Service {
    pub name: Name,
    pub source: Name,
    /// With `:PORT` expanded.
    pub frontends: Vec<SocketAddr>,
    pub algorithm: Algorithm,
    pub sticky: bool,
    pub backends: Vec<Backend>,
    /// No longer listed, but still with connections.
    pub removed_backends: Vec<RemovedBackend>,
}

#[derive(Deserialize, Serialize)]
pub struct Backend {
    pub address: SocketAddr,
    pub state: State,
    pub reason: String,
    /// Whether it counts as up only because it denied an anonymous probe.
    pub readiness_unknown: bool,
    /// Whether the operator has stopped its new connections.
    pub draining: bool,
    pub weight: u32,
    /// Whether it is on this host.
    pub local: bool,
    pub connections: u32,
    pub connections_total: u64,
}

#[derive(Deserialize, Serialize)]
pub struct RemovedBackend {
    pub address: SocketAddr,
    pub connections: u32,
}

impl Status {
    /// The connections to a backend, over all services.
    pub fn connections_to(&self, address: SocketAddr) -> u32 {
        let of_service = |service: &Service| {
            let listed =
                service.backends.iter().map(|backend| (backend.address, backend.connections));
            let removed = service
                .removed_backends
                .iter()
                .map(|backend| (backend.address, backend.connections));
            listed
                .chain(removed)
                .filter(|(backend, _)| *backend == address)
                .map(|(_, count)| count)
                .sum::<u32>()
        };
        self.services.iter().map(of_service).sum()
    }
}

fn list(items: impl Iterator<Item = String>) -> String {
    let items: Vec<_> = items.collect();
    if items.is_empty() { "none".to_owned() } else { items.join(", ") }
}

impl fmt::Display for Status {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let interfaces =
            self.interfaces.iter().map(|Interface { name, datapath, note, .. }| match note {
                Some(note) => format!("{name} ({datapath}; {note})"),
                None => format!("{name} ({datapath})"),
            });
        writeln!(out, "interfaces:   {}", list(interfaces))?;
        for Interface { name, other_programs, .. } in &self.interfaces {
            for program in other_programs {
                writeln!(out, "shared:       {name} with {program}")?;
            }
        }
        writeln!(out, "connections:  {} of {}", self.connections, self.max_connections)?;
        for (title, counters) in
            [("packets:", &self.packets), ("refused:", &self.refused), ("dropped:", &self.dropped)]
        {
            let counted = counters
                .iter()
                .filter(|(_, count)| **count > 0)
                .map(|(name, count)| format!("{name} {count}"));
            writeln!(out, "{title:14}{}", list(counted))?;
        }
        if self.services.is_empty() {
            writeln!(out, "services:     none")?;
        }
        self.warnings.iter().try_for_each(|warning| writeln!(out, "warning:      {warning}"))?;
        self.services.iter().try_for_each(|service| write!(out, "\n{service}"))
    }
}

impl fmt::Display for Service {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let policy = if self.sticky { "sticky".to_owned() } else { self.algorithm.to_string() };
        let frontends = list(self.frontends.iter().map(ToString::to_string));
        writeln!(out, "{} (from {}, {policy}): {frontends}", self.name, self.source)?;
        let mut table = Table::new();
        table
            .load_style(presets::NOTHING)
            .set_header(["BACKEND", "STATE", "WEIGHT", "OPEN", "TOTAL", "REASON"]);
        for backend in &self.backends {
            table.add_row([
                format!("{}{}", backend.address, if backend.local { " (local)" } else { "" }),
                format!("{}{}", backend.state, if backend.draining { ", draining" } else { "" }),
                backend.weight.to_string(),
                backend.connections.to_string(),
                backend.connections_total.to_string(),
                backend.reason.clone(),
            ]);
        }
        for RemovedBackend { address, connections } in &self.removed_backends {
            table.add_row([&address.to_string(), "removed", "", &connections.to_string()]);
        }
        writeln!(out, "{}", table.trim_fmt())
    }
}
