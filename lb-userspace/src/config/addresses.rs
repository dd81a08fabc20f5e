//! Frontends, backends and prefixes as they are written.

use std::{
    fmt::{self, Display},
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use ipnet::IpNet;

use super::values::{Port, as_text, wrapper};

/// Takes a URL, as a kubeconfig has it, for its host and port.
fn without_scheme(text: &str) -> String {
    let schemes = [("https", ":443"), ("http", ":80"), ("tcp", "")];
    let split = text.split_once("://").and_then(|(scheme, rest)| {
        Some((
            rest.strip_suffix('/').unwrap_or(rest),
            schemes.iter().find(|(known, _)| scheme.eq_ignore_ascii_case(known))?.1,
        ))
    });
    match split {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => format!("{host}{port}"),
        Some((address, _)) => address.to_owned(),
        None => text.to_owned(),
    }
}

/// Parses `ADDRESS:PORT`, where the address must name one host.
fn unicast(text: &str) -> Result<SocketAddr, String> {
    let written: SocketAddr = text.parse().map_err(|_| match text.rsplit_once(':').map(|(_, port)| port.parse::<Port>()) {
        Some(Err(bad_port)) if text.parse::<IpAddr>().is_err() && !text.ends_with(']') => format!("{text:?}: {bad_port}"),
        _ => format!("{text:?} is not an IP address and a port, such as 192.0.2.1:6443 or [2001:db8::1]:6443"),
    })?;
    let address = SocketAddr::new(written.ip().to_canonical(), written.port());
    let problem = match address.ip() {
        _ if address.port() == 0 => "has port 0",
        ip if ip.is_unspecified() => "names no host; as a frontend, \":PORT\" means every address",
        ip if ip.is_multicast() => "is a multicast address",
        IpAddr::V4(ip) if matches!(ip.octets(), [127 | 255, 255, 255, 255]) => {
            "is the broadcast address"
        }
        IpAddr::V6(ip) if ip.is_unicast_link_local() => {
            "is link-local, and so ambiguous between interfaces"
        }
        _ => return Ok(address),
    };
    Err(format!("{text:?} {problem}"))
}

/// Where a backend listens.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(crate) enum BackendAddress {
    Ip(SocketAddr),
    /// A port at each address of a DNS name.
    Named(String, u16),
}
as_text!(BackendAddress);

impl BackendAddress {
    /// Joins an address without brackets, or a name, and a port.
    pub(crate) fn new(host: &str, port: u16) -> Result<Self, String> {
        authority(host.trim(), port).parse()
    }

    pub(crate) fn port(&self) -> u16 {
        match self {
            Self::Ip(address) => address.port(),
            Self::Named(_, port) => *port,
        }
    }
}

/// `HOST:PORT`, with an IPv6 address in brackets.
pub(crate) fn authority(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// A name's last label is never a number, which tells it from a mistyped IPv4 address.
fn is_host_name(text: &str) -> bool {
    let name = text.strip_suffix('.').unwrap_or(text);
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let ends_in_number = name
        .rsplit('.')
        .next()
        .is_some_and(|last| last.starts_with(|first: char| first.is_ascii_digit()));
    name.len() <= 253 && name.split('.').all(is_label) && !ends_in_number
}

impl FromStr for BackendAddress {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let text = &*without_scheme(text);
        match text.rsplit_once(':') {
            Some((name, port)) if is_host_name(name) => {
                Ok(Self::Named(name.to_ascii_lowercase(), port.parse::<Port>()?.0))
            }
            None if is_host_name(text) => Err(format!("{text:?} lacks a port, as in {text}:6443")),
            _ => match unicast(text)? {
                address if address.ip().is_loopback() => Err(format!(
                    "{text:?} is a loopback address, which no packet from outside may have; use the host's own address"
                )),
                address => Ok(Self::Ip(address)),
            },
        }
    }
}

impl Display for BackendAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(formatter),
            Self::Named(name, port) => write!(formatter, "{name}:{port}"),
        }
    }
}

/// Where clients connect.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) enum Frontend {
    Exact(SocketAddr),
    /// This port on every global address of the interfaces.
    Everywhere(u16),
}
as_text!(Frontend);

impl Frontend {
    /// Whether the two could claim one packet, now or after the host gains an address.
    pub(crate) fn overlaps(self, other: Self) -> bool {
        match (self, other) {
            (Self::Exact(one), Self::Exact(other)) => one == other,
            _ => self.port() == other.port() && !self.is_loopback() && !other.is_loopback(),
        }
    }

    /// Whether it is for this host's own processes alone.
    pub(crate) fn is_loopback(self) -> bool {
        matches!(self, Self::Exact(address) if address.ip().is_loopback())
    }

    /// Whether it takes a port of this global address, once the host has that.
    pub(crate) fn takes(self, address: IpAddr) -> bool {
        self.overlaps(Self::Exact(SocketAddr::new(address, self.port())))
    }

    pub(crate) fn port(self) -> u16 {
        match self {
            Self::Exact(address) => address.port(),
            Self::Everywhere(port) => port,
        }
    }
}

impl FromStr for Frontend {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let text = &*without_scheme(text);
        match text.strip_prefix(':') {
            Some(port) if !port.contains(':') => {
                port.parse().map(|Port(port)| Self::Everywhere(port))
            }
            _ if text.to_ascii_lowercase().starts_with("localhost:") => Err(format!(
                "{text:?} is a name; write 127.0.0.1 in its place, or [::1] for IPv6 backends"
            )),
            _ => unicast(text).map(Self::Exact),
        }
    }
}

impl Display for Frontend {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Exact(address) => address.fmt(formatter),
            Self::Everywhere(port) => write!(formatter, ":{port}"),
        }
    }
}

/// A network, or a single address.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Prefix(pub IpNet);
wrapper!(Prefix);

impl FromStr for Prefix {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        let network = network
            .map_err(|_| format!("{text:?} is not an address or a prefix, such as 192.0.2.0/24"))?;
        Ok(Self(network.trunc()))
    }
}
