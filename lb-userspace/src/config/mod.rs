//! The config file: its shape, and every check that needs no look at the host.

mod health;
mod service;
#[cfg(test)]
mod tests;
mod values;

use std::{
    fs::File,
    io::{self, Read},
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
pub use health::{HealthCheck, ProbeKind};
use serde::Deserialize;
use serde_saphyr::Spanned;
pub use service::{Algorithm, Service};
use values::Bounded;
pub use values::{BackendAddress, Frontend, Name, PortRange};

use crate::help;

/// Several times the largest config that fits the maps.
pub const MAX_BYTES: u64 = 16 << 20;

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
    /// Reads a file, or standard input for `-`. Paths in a file are relative to its directory.
    pub fn load(path: &Path) -> Result<Self> {
        let (name, source, directory): (_, io::Result<Box<dyn Read>>, _) = if path == Path::new("-")
        {
            ("standard input".to_owned(), Ok(Box::new(io::stdin())), std::env::current_dir()?)
        } else {
            let directory =
                std::path::absolute(path)?.parent().map(Path::to_owned).unwrap_or_default();
            (
                path.display().to_string(),
                File::open(path).map(|file| Box::new(file) as _),
                directory,
            )
        };
        let mut bytes = Vec::new();
        source
            .and_then(|source| source.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {name}"))?;
        Self::parse(&bytes, &directory).context(name)
    }

    fn parse(bytes: &[u8], directory: &Path) -> Result<Self> {
        ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than {} MiB", MAX_BYTES >> 20);
        let text = str::from_utf8(bytes).map_err(|error| {
            let line = bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count();
            help::error(format!("line {line}: the text is not UTF-8"), "save the file as UTF-8")
        })?;
        let Some(document) =
            serde_saphyr::from_str::<Option<Document>>(text).map_err(|error| describe(&error))?
        else {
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
        let service = Service::plain(frontends, backends);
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
        service.health.anchor_paths(directory);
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

/// Puts the line first, and leaves out the parser's excerpt, which could quote a secret into a log.
fn describe(error: &serde_saphyr::Error) -> anyhow::Error {
    let message =
        error.without_snippet().render_with_formatter(&serde_saphyr::UserMessageFormatter);
    let message = message
        .replace("expected sequence start", "expected a list, such as [a, b] or []")
        .replace("expected mapping start", "expected keys and values, such as {key: value}");
    let Some(location) = error.location() else { return anyhow!(message) };
    let place = format!(" at line {}, column {}", location.line(), location.column());
    anyhow!("line {}: {}", location.line(), message.replace(&place, ""))
}
