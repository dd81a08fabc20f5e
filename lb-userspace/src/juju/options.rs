//! The charm's options, as in `deploy/charm/config.yaml`.

use std::{fmt::Display, net::IpAddr, str::FromStr};

use anyhow::{Result, anyhow, bail};
use serde_json::{Map, Value};

use super::model::Model;
use crate::config::{BackendAddress, Port, Prefix};

#[derive(Clone, Copy)]
pub(super) enum OpenPorts {
    Auto,
    Always,
    Never,
}

pub(super) struct Options {
    pub loadbalancer_ips: Vec<Host>,
    pub vips: Vec<Host>,
    pub dns: Vec<Host>,
    /// The front port of the `apiserver` relation.
    pub port: u16,
    pub frontend_addresses: Vec<Host>,
    pub allow: Vec<Prefix>,
    pub open_ports: OpenPorts,
}

/// An address that others can reach, or a DNS name, as it was written.
pub(super) struct Host(pub String);

impl Host {
    pub(super) fn ip(&self) -> Option<IpAddr> {
        self.0.parse().ok()
    }
}

impl FromStr for Host {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        BackendAddress::new(text, 1)
            .map(|_| Self(text.to_owned()))
            .map_err(|_| format!("{text:?} is not a usable address"))
    }
}

impl Options {
    pub(super) fn read(config: &Map<String, Value>) -> Result<Self> {
        let addresses = |name| {
            let hosts: Vec<Host> = list(config, name)?;
            match hosts.iter().find(|host| host.ip().is_none()) {
                Some(Host(text)) => bail!("invalid option {name}: {text:?} is not an IP address"),
                None => Ok(hosts),
            }
        };
        Ok(Self {
            loadbalancer_ips: list(config, "loadbalancer-ips")?,
            vips: addresses("ha-cluster-vip")?,
            dns: list(config, "ha-cluster-dns")?,
            port: list(config, "port")?.first().map_or(443, |Port(port)| *port),
            frontend_addresses: addresses("frontend-addresses")?,
            allow: list(config, "allow")?,
            open_ports: match &*list::<String>(config, "open-ports")?.join(" ").to_ascii_lowercase()
            {
                "" | "auto" => OpenPorts::Auto,
                "always" => OpenPorts::Always,
                "never" => OpenPorts::Never,
                other => {
                    bail!("invalid option open-ports: {other:?} is not one of auto, always, never")
                }
            },
        })
    }

    /// The address that the options put in front of all units, if any.
    pub(super) fn shared_address(&self, model: &Model) -> Option<&str> {
        let floated = self.vips.first().or(self.dns.first()).filter(|_| model.has_hacluster());
        self.loadbalancer_ips.first().or(floated).map(|host| &*host.0)
    }
}

/// The words of an option, apart by spaces or commas.
fn list<T: FromStr<Err: Display>>(config: &Map<String, Value>, name: &str) -> Result<Vec<T>> {
    let text = match config.get(name) {
        None | Some(Value::Null) => String::new(),
        Some(Value::String(text)) => text.replace(',', " "),
        Some(other) => other.to_string(),
    };
    text.split_whitespace()
        .map(|word| word.parse().map_err(|error| anyhow!("invalid option {name}: {error}")))
        .collect()
}
