//! An address or a DNS name, as consumers are given it.

use std::{
    cmp::Ordering,
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use serde::{Deserialize, Serialize};

use crate::config::BackendAddress;

/// It keeps the spelling that it was written in, and equals its other spellings.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Host(pub String);

/// Where a consumer connects.
pub(super) type Endpoint = (Host, u16);

impl Host {
    pub(super) fn ip(&self) -> Option<IpAddr> {
        self.0.parse().ok()
    }

    pub(super) fn with_port(&self, port: u16) -> String {
        self.ip().map_or(format!("{self}:{port}"), |ip| SocketAddr::new(ip, port).to_string())
    }

    fn canonical(&self) -> Result<IpAddr, String> {
        self.ip().ok_or_else(|| self.0.trim_end_matches('.').to_ascii_lowercase())
    }
}

/// The hosts as a list for the operator.
pub(super) fn join<'a>(hosts: impl IntoIterator<Item = &'a Host>) -> String {
    hosts.into_iter().map(|host| &*host.0).collect::<Vec<_>>().join(", ")
}

impl From<IpAddr> for Host {
    fn from(address: IpAddr) -> Self {
        Self(address.to_string())
    }
}

impl FromStr for Host {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        BackendAddress::new(text, 1)
            .map(|_| Self(text.trim().to_owned()))
            .map_err(|_| format!("{text:?} is not a usable address"))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl Ord for Host {
    fn cmp(&self, other: &Self) -> Ordering {
        self.canonical().cmp(&other.canonical())
    }
}

impl PartialOrd for Host {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Host {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Host {}
