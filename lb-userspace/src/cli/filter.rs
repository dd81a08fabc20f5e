//! Which connections, or packets, a command is about.

use std::{
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use anyhow::{Result, ensure};
use clap::Args;
use ipnet::IpNet;

use crate::{
    config::{Name, Port},
    model::status::Status,
};

/// An address, a prefix, `ADDR:PORT` or `:PORT`.
#[derive(Clone, Copy)]
pub(super) struct Pattern {
    network: Option<IpNet>,
    port: Option<u16>,
}

impl FromStr for Pattern {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let host = |address: IpAddr| Some(address.to_canonical().into());
        let (network, port) = if let Ok(both) = text.parse::<SocketAddr>() {
            (host(both.ip()), Some(both.port()))
        } else if let Ok(address) = text.trim_matches(['[', ']']).parse() {
            (host(address), None)
        } else if let Ok(Port(port)) = text.strip_prefix(':').unwrap_or(text).parse() {
            (None, Some(port))
        } else {
            (
                Some(
                    text.parse()
                        .map_err(|_| "expected an address, a prefix, ADDR:PORT or :PORT")?,
                ),
                None,
            )
        };
        Ok(Self { network, port })
    }
}

impl Pattern {
    fn fits(self, address: SocketAddr) -> bool {
        self.network.is_none_or(|network| network.contains(&address.ip()))
            && self.port.is_none_or(|port| port == address.port())
    }
}

#[derive(Args)]
#[command(next_help_heading = "Filters, each an address, a prefix, ADDR:PORT or :PORT")]
pub(super) struct Filter {
    /// Where the client connects from
    #[arg(long, value_name = "ADDR")]
    client: Option<Pattern>,
    /// Where it connects to
    #[arg(long, value_name = "ADDR")]
    frontend: Option<Pattern>,
    /// Where the backend sees it come from, as in an audit log
    #[arg(long, value_name = "ADDR")]
    nat: Option<Pattern>,
    /// The backend
    #[arg(long, value_name = "ADDR")]
    backend: Option<Pattern>,
    /// Only this service
    #[arg(long, value_name = "NAME", help_heading = "Options")]
    service: Option<Name>,
}

/// The client, the frontend, the NAT address and the backend.
pub(super) type Parts = [SocketAddr; 4];

impl Filter {
    /// Fails if it names a service that does not exist.
    pub(super) fn check(&self, status: &Status) -> Result<()> {
        self.service.iter().try_for_each(|name| {
            ensure!(
                status.services.iter().any(|service| service.name == *name),
                "there is no service `{name}`"
            );
            Ok(())
        })
    }

    pub(super) fn admits(&self, parts: Parts, status: &Status) -> bool {
        let patterns = [self.client, self.frontend, self.nat, self.backend];
        patterns
            .iter()
            .zip(parts)
            .all(|(pattern, part)| pattern.is_none_or(|pattern| pattern.fits(part)))
            && (self.service.is_none() || status.service_of(parts[1]) == self.service.as_ref())
    }
}
