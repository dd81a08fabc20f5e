//! The config file: its shape, and every check that needs no look at the host.

mod addresses;
mod health;
mod service;
mod slices;
#[cfg(test)]
mod tests;
mod values;

use std::{
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
};

pub use addresses::{BackendAddress, Frontend, Prefix};
use anyhow::{Context as _, Result, bail};
pub use health::{HealthCheck, ProbeKind};
use serde::Deserialize;
use serde_saphyr::Spanned;
pub use service::{Algorithm, Backend, Service};
pub use slices::EndpointSlices;
pub use values::{Bounded, Name, Period, Port, PortRange};

use crate::{
    help,
    input::{self, Input},
};

values::keywords! {
    /// Which hook balances.
    pub enum Mode {
        #[default]
        Auto = "auto",
        Xdp = "xdp",
        Tc = "tc",
    }
}

/// Everything but the services.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// `None` lets the agent choose.
    pub interfaces: Option<Vec<String>>,
    pub datapath: Mode,
    pub max_connections: u32,
    pub nat_ports: PortRange,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            interfaces: None,
            datapath: Mode::default(),
            max_connections: 65_536,
            nat_ports: PortRange { first: 1024, last: 29_999 },
        }
    }
}

/// A valid config.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    pub settings: Settings,
    /// `None` if the file does not have the key.
    pub services: Option<Vec<Service>>,
    /// About settings that are valid but will not do what their author expects.
    pub warnings: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Document {
    interfaces: Option<Spanned<Vec<String>>>,
    datapath: Option<Mode>,
    max_connections: Option<Bounded<1, { 1 << 24 }>>,
    nat_ports: Option<PortRange>,
    local_clients: Option<bool>,
    peers: Option<Vec<IpAddr>>,
    peer_key_file: Option<PathBuf>,
    metrics: Option<SocketAddr>,
    #[serde(default, deserialize_with = "values::list")]
    services: Option<Vec<Spanned<Service>>>,
}

impl Config {
    /// Reads a file, or standard input for `-`.
    pub fn load(path: &Path) -> Result<Self> {
        Self::read(&Input::read(path)?)
    }

    /// Paths in the file are relative to its directory.
    pub fn read(input: &Input) -> Result<Self> {
        Self::parse(&input.text, &input.directory).with_context(|| input.name.clone())
    }

    fn parse(text: &str, directory: &Path) -> Result<Self> {
        let Some(document) = input::yaml::<Option<Document>>(text)? else {
            // More likely a file caught while it is written than a wish to remove every service.
            return Err(help::error("it is empty", "to have no services, write `services: []`"));
        };

        let unsupported = [
            ("local-clients", document.local_clients == Some(true)),
            ("peers", document.peers.is_some_and(|peers| !peers.is_empty())),
            ("peer-key-file", document.peer_key_file.is_some()),
            ("metrics", document.metrics.is_some()),
        ];
        if let Some(interfaces) =
            document.interfaces.as_ref().filter(|interfaces| interfaces.value.is_empty())
        {
            bail!(
                "line {}: `interfaces` is empty; leave it out to let apilb choose",
                interfaces.referenced.line()
            );
        }
        let defaults = Settings::default();
        Ok(Self {
            settings: Settings {
                interfaces: document.interfaces.map(|interfaces| interfaces.value),
                datapath: document.datapath.unwrap_or_default(),
                max_connections: document
                    .max_connections
                    .map_or(defaults.max_connections, |limit| limit.0),
                nat_ports: document.nat_ports.unwrap_or(defaults.nat_ports),
            },
            services: document.services.map(|services| accept(services, directory)).transpose()?,
            warnings: no_effect(unsupported).collect(),
        })
    }

    /// The config that `run --frontend --backend` stands for.
    pub fn single(frontends: Vec<Frontend>, backends: Vec<BackendAddress>) -> Result<Self> {
        let service = Service::new(Name::fixed("api"), frontends, backends);
        service.validate(&[])?;
        Ok(Self { services: Some(vec![service]), ..Self::default() })
    }

    /// The warnings about the settings and about each service.
    pub fn all_warnings(&self) -> Vec<String> {
        self.warnings
            .iter()
            .cloned()
            .chain(self.services.iter().flatten().flat_map(Service::warnings))
            .collect()
    }
}

fn accept(written: Vec<Spanned<Service>>, directory: &Path) -> Result<Vec<Service>> {
    let mut services = Vec::new();
    for Spanned { value: mut service, referenced, .. } in written {
        service.validate(&services).with_context(|| format!("line {}", referenced.line()))?;
        service.anchor_paths(directory);
        services.push(service);
    }
    Ok(services)
}

/// Warns of each of these keys that is in use.
fn no_effect<const N: usize>(keys: [(&'static str, bool); N]) -> impl Iterator<Item = String> {
    keys.into_iter()
        .filter(|(_, used)| *used)
        .map(|(key, _)| format!("`{key}` has no effect in this version"))
}
