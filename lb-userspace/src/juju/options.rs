//! The charm's options, as in `deploy/charm/config.yaml`.

use std::{fmt::Display, str::FromStr};

use anyhow::{Result, anyhow, bail};
use serde_json::{Map, Value};

use super::{host::Host, model::Model};
use crate::config::{Forwarding, Port, Prefix};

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
    pub forwarding: Forwarding,
    pub open_ports: OpenPorts,
    /// Whether an apiserver's own address may be made strict.
    pub strict_own_address: bool,
    /// The further names that nginx's certificate had. A wildcard is kept as it was written.
    pub extra_sans: Vec<Host>,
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
            forwarding: match list(config, "forwarding")?[..] {
                [] => Forwarding::default(),
                [forwarding] => forwarding,
                _ => bail!("invalid option forwarding: it takes one of nat, direct"),
            },
            strict_own_address: list(config, "strict-own-address")?.first() != Some(&false),
            extra_sans: list(config, "extra_sans")?.into_iter().map(Host).collect(),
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

    /// What hacluster is to float, if it is related. It takes addresses or names, and not both.
    pub(super) fn floated(&self, model: &Model) -> &[Host] {
        match (model.has_hacluster(), self.vips.is_empty()) {
            (false, _) => &[],
            (true, false) => &self.vips,
            (true, true) => &self.dns,
        }
    }

    /// All that the options put in front of the units. Consumers are to get the first.
    pub(super) fn shared(&self, model: &Model) -> impl Iterator<Item = &Host> {
        self.loadbalancer_ips.iter().chain(self.floated(model))
    }
}

/// The words of a space-separated or comma-separated option.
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
