//! The config file: its shape, and every check that needs no look at the host.

mod addresses;
mod health;
pub(crate) mod input;
pub(crate) mod print;
#[cfg(test)]
mod schema;
mod service;
mod settings;
mod slices;
#[cfg(test)]
mod tests;
mod values;
mod vip;

use std::{
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
};

pub(crate) use addresses::{BackendAddress, Frontend, Prefix, authority};
use anyhow::{Context as _, Result, bail};
pub(crate) use health::{HealthCheck, ProbeKind};
use input::Input;
use serde::Deserialize;
use serde_saphyr::Spanned;
pub(crate) use service::{Algorithm, Backend, Forwarding, NatSource, OwnAddress, Service};
pub(crate) use settings::{Mode, Profile, Settings};
pub(crate) use slices::EndpointSlices;
use values::Trimmed;
pub(crate) use values::{Bounded, Name, Period, Port, PortRange};
pub(crate) use vip::{HostAddress, Vip};

use crate::error;

pub(crate) const APISERVER_PORT: u16 = 6443;

/// A valid config.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Config {
    pub settings: Settings,
    /// `None` if the file does not have the key.
    pub services: Option<Vec<Service>>,
    /// About settings that are valid but will not do what their author expects.
    pub warnings: Vec<String>,
}

/// The config of apilb, a load balancer for Kubernetes apiservers.
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(title = "apilb"))]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Document {
    /// `worker` is for a node that is one of many: it probes rarely, and uses little memory. Default: `standard`.
    profile: Option<Profile>,
    /// The interfaces that take clients, by name or by pattern. By default the agent chooses.
    #[cfg_attr(test, schemars(with = "Option<Vec<String>>"))]
    interfaces: Option<Spanned<Vec<Trimmed<String>>>>,
    /// The hook that balances. Default: `auto`.
    datapath: Option<Mode>,
    /// How many connections all services together may have. Default: 65536, or 8192 on a worker.
    max_connections: Option<Bounded<1, { 1 << 24 }>>,
    /// The source ports of connections to backends. Default: 1024-29999.
    nat_ports: Option<PortRange>,
    /// The source addresses of connections to remote backends. By default, those of the routes.
    nat_addresses: Option<Vec<Trimmed<IpAddr>>>,
    /// Whether this host's own processes and pods are balanced too. Default: true.
    #[cfg_attr(test, schemars(with = "Option<bool>"))]
    local_clients: Option<Flag>,
    /// The addresses that `apilb vip` floats between the peers.
    #[cfg_attr(test, schemars(with = "Option<schema::AnyVip>"))]
    vip: Option<Vip>,
    /// The addresses of the other apilb nodes. This node's own may be among them.
    peers: Option<Vec<Trimmed<IpAddr>>>,
    /// The TCP port on which peers replicate their connections. Default: 9644.
    peer_port: Option<Port>,
    /// The file with the secret that all peers share.
    peer_key_file: Option<Trimmed<PathBuf>>,
    /// The address and port on which to serve /metrics, /livez and /readyz.
    metrics: Option<Trimmed<SocketAddr>>,
    /// A file that gets a line when a connection starts or ends.
    connection_log: Option<Trimmed<PathBuf>>,
    /// What to balance.
    #[serde(default, deserialize_with = "values::list")]
    #[cfg_attr(test, schemars(with = "Vec<Service>", skip_serializing_if = "Option::is_none"))]
    services: Option<Vec<Spanned<Service>>>,
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Flag(#[serde(deserialize_with = "values::flag")] bool);

impl Config {
    /// Reads a file, or standard input for `-`.
    pub(crate) fn load(path: &Path) -> Result<Self> {
        Self::read(&Input::read(path)?)
    }

    /// Paths in the file are relative to its directory.
    pub(crate) fn read(input: &Input) -> Result<Self> {
        Self::parse(&input.text, &input.directory).with_context(|| input.name.clone())
    }

    pub(crate) fn parse(text: &str, directory: &Path) -> Result<Self> {
        let Some(document) = input::yaml::<Option<Document>>(text)? else {
            // More likely a file caught while it is written than a wish to remove every service.
            return Err(error::with_help(
                "it is empty",
                "to have no services, write `services: []`",
            ));
        };

        if let Some(interfaces) =
            document.interfaces.as_ref().filter(|interfaces| interfaces.value.is_empty())
        {
            bail!(
                "line {}: `interfaces` is empty; leave it out to let apilb choose",
                interfaces.referenced.line()
            );
        }
        let defaults = Settings::of(document.profile.unwrap_or_default());
        let settings = Settings {
            profile: defaults.profile,
            interfaces: document.interfaces.map(|interfaces| values(interfaces.value)),
            datapath: document.datapath.unwrap_or_default(),
            max_connections: document
                .max_connections
                .map_or(defaults.max_connections, |limit| limit.0),
            nat_ports: document.nat_ports.unwrap_or(defaults.nat_ports),
            nat_addresses: values(document.nat_addresses.unwrap_or_default()),
            local_clients: document.local_clients.map_or(defaults.local_clients, |flag| flag.0),
            vip: document.vip,
            peers: values(document.peers.unwrap_or_default()),
            peer_port: document.peer_port.map_or(defaults.peer_port, |port| port.0),
            peer_key_file: document.peer_key_file.map(|path| directory.join(path.0)),
            metrics: document.metrics.map(|address| address.0),
            connection_log: document.connection_log.map(|path| directory.join(path.0)),
        };
        settings.validate()?;
        let services = document.services.map(|services| accept(services, directory)).transpose()?;
        // Without `services`, they are applied later.
        let is_unserved = |address: &&IpAddr| {
            let mut frontends = services.iter().flatten().flat_map(|service| &service.frontends);
            services.as_ref().is_some_and(|all| !all.is_empty())
                && !frontends.any(|it| it.takes(**address))
        };
        let unserved = settings.vip.iter().flat_map(|vip| &vip.addresses).filter(is_unserved);
        let warning = |address| {
            format!("the VIP {address} is no frontend of any service, so nobody is balanced there")
        };
        Ok(Self { warnings: unserved.map(warning).collect(), settings, services })
    }

    /// The config that `run --frontend --backend` stands for.
    pub(crate) fn single(frontends: Vec<Frontend>, backends: Vec<BackendAddress>) -> Result<Self> {
        let service = Service::new(Name::fixed("api"), frontends, backends);
        service.validate(&[])?;
        Ok(Self { services: Some(vec![service]), ..Self::default() })
    }

    /// The warnings about the settings and about each service.
    pub(crate) fn all_warnings(&self) -> Vec<String> {
        let services = || self.services.iter().flatten();
        let is_alone = self.settings.peers.is_empty() || self.settings.peer_key_file.is_none();
        let with_nat = services().filter(|it| is_alone && it.forwarding == Forwarding::Direct);
        let with_nat = with_nat.map(|Service { name, .. }| {
            format!("service `{name}` uses NAT: {}", Forwarding::NEEDS_PEERS)
        });
        let own = self.warnings.iter().cloned();
        own.chain(services().flat_map(Service::warnings)).chain(with_nat).collect()
    }
}

fn values<T>(list: Vec<Trimmed<T>>) -> Vec<T> {
    list.into_iter().map(|Trimmed(value)| value).collect()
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
