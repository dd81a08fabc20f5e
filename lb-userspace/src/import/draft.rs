//! A service as either reader understood it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use anyhow::{Result, ensure};
use lb_common::layout::{MAX_CANDIDATES, MAX_FRONTENDS};

use super::{clients::Clients, notes::Notes};
use crate::config::{Algorithm, Backend, BackendAddress, Bounded, HealthCheck, Period, Port};

pub(super) const BY_CONNECTION: &str = "HTTP is now balanced by connection, not by request";
pub(super) const NOT_TCP: &str = "UDP and UNIX sockets are not carried over";
pub(super) const SENDS_PROXY_HEADER: &str =
    "its backends wait for a PROXY header, and apilb sends none";

/// What the operator must settle before the file can be imported.
#[derive(Clone, PartialEq)]
pub(super) struct Failure {
    pub cause: String,
    pub advice: &'static str,
}

/// The options of a `bind` or a `listen`.
#[derive(Clone, Copy, Default)]
pub(super) struct Listener {
    /// Whether IPv6's wildcard takes IPv4 clients too.
    pub is_dual_stack: bool,
    pub has_tls: bool,
}

#[derive(Clone)]
pub(super) struct Draft {
    pub place: String,
    pub name: String,
    /// As the proxy binds them. A wildcard stands for one family.
    pub listeners: BTreeSet<SocketAddr>,
    /// Those of them on which the proxy itself spoke TLS.
    tls_listeners: BTreeSet<SocketAddr>,
    /// Their weights may still be above our limit.
    pub backends: Vec<Backend>,
    /// The place and the port of a server on a loopback address.
    pub loopback_backend: Option<(String, u16)>,
    pub algorithm: Algorithm,
    pub sticky: bool,
    pub slow_start: Option<Period>,
    pub allow: Clients,
    /// All that a backend had to pass. There is at least one.
    pub checks: Vec<HealthCheck>,
    /// Whether the config asks for a TCP check in so many words.
    pub asks_for_tcp_check: bool,
    /// Whether a backend passed an HTTP check with a status of 3xx too.
    pub accepts_redirects: bool,
    /// Whether the proxy itself spoke TLS with clients, and with backends.
    pub tls: [bool; 2],
    /// Why apilb cannot take its place. Then its failure and its notes do not matter.
    pub left_out: Option<String>,
    pub failure: Option<Failure>,
    pub notes: Notes,
}

impl Draft {
    /// Both proxies go round robin unless told otherwise.
    pub(super) fn new(place: &str, name: &str) -> Self {
        Self {
            place: place.to_owned(),
            name: name.to_owned(),
            listeners: BTreeSet::new(),
            tls_listeners: BTreeSet::new(),
            backends: Vec::new(),
            loopback_backend: None,
            algorithm: Algorithm::RoundRobin,
            sticky: false,
            slow_start: None,
            allow: Clients::everyone(),
            checks: vec![HealthCheck::tcp()],
            asks_for_tcp_check: false,
            accepts_redirects: false,
            tls: [false; 2],
            left_out: None,
            failure: None,
            notes: Notes::default(),
        }
    }

    pub(super) fn leave_out(&mut self, reason: impl Display) {
        self.left_out.get_or_insert_with(|| reason.to_string());
    }

    pub(super) fn fail(&mut self, cause: String, advice: &'static str) {
        self.failure.get_or_insert(Failure { cause, advice });
    }

    pub(super) fn fail_for_srv(&mut self, place: &str) {
        self.fail(
            format!("{place}: the servers come from SRV records, which apilb does not read"),
            "write a name that has their addresses, and their port",
        );
    }

    fn fail_for_address(&mut self, place: &str, written: [&str; 2], problem: &str) {
        match written.iter().find(|part| part.contains(['$', '{', '<', '%'])) {
            Some(part) => self.fail(
                format!("{place}: {part:?} has a placeholder, or a variable with no value"),
                "import the file that the proxy runs, and pass its variables as in `NAME=VALUE apilb import FILE`",
            ),
            None => self.fail(format!("{place}: {problem}"), "correct the address"),
        }
    }

    /// Passes a keyword's value on, and takes a note if it could not be read.
    pub(super) fn value<T>(&mut self, place: &str, keyword: &str, value: Option<T>) -> Option<T> {
        if value.is_none() {
            self.notes.not_carried(place, keyword);
        }
        value
    }

    /// `host` has no brackets, and may be a wildcard. `ports` may be a range.
    pub(super) fn listen(
        &mut self,
        place: &str,
        host: &str,
        ports: &str,
        Listener { is_dual_stack, has_tls }: Listener,
    ) {
        let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
        let range = match (first.parse(), last.parse()) {
            (Ok(Port(first)), Ok(Port(last))) if first <= last => first..=last,
            _ => {
                let problem = format!("{ports:?} is not a port or a range of ports");
                return self.fail_for_address(place, [host, ports], &problem);
            }
        };
        let address = match (host, host.parse::<IpAddr>()) {
            ("" | "*", _) => Ipv4Addr::UNSPECIFIED.into(),
            (_, Ok(address)) => address.to_canonical(),
            _ if is_localhost(host) => Ipv4Addr::LOCALHOST.into(),
            _ if BackendAddress::new(host, *range.start()).is_ok() => {
                return self.fail(
                    format!(
                        "{place}: it listens on the name {host}, and a frontend needs an address"
                    ),
                    "write the address that the name stands for in its place",
                );
            }
            _ => {
                let problem = format!("{host:?} is not an IP address");
                return self.fail_for_address(place, [host, ports], &problem);
            }
        };
        if self.listeners.len() + range.len() > MAX_FRONTENDS as usize {
            return self.leave_out(format!("it has more ports than the limit of {MAX_FRONTENDS}"));
        }
        let also =
            (is_dual_stack && address.is_unspecified()).then_some(Ipv4Addr::UNSPECIFIED.into());
        for address in [address].into_iter().chain(also) {
            let listeners = range.clone().map(|port| SocketAddr::new(address, port));
            self.tls_listeners.extend(listeners.clone().filter(|_| has_tls));
            self.listeners.extend(listeners);
        }
    }

    pub(super) fn serve(
        &mut self,
        place: &str,
        host: &str,
        port: &str,
        (weight, backup): (u32, bool),
    ) {
        let address = match port.parse() {
            Ok(Port(port)) if is_localhost(host) => {
                if weight > 0 {
                    self.loopback_backend.get_or_insert((place.to_owned(), port));
                }
                return;
            }
            parsed => parsed.and_then(|Port(port)| BackendAddress::new(host, port)),
        };
        let new = match address {
            Ok(address) => Backend { address, weight: Bounded(weight), backup },
            Err(problem) => return self.fail_for_address(place, [host, port], &problem),
        };
        let has_room = self.backends.len() <= MAX_CANDIDATES;
        match self.backends.iter_mut().find(|known| known.address == new.address) {
            Some(known) if known.backup == backup => {
                known.weight.0 = known.weight.0.saturating_add(weight);
            }
            // A server that is in use anyway gains nothing by being a backup too.
            Some(known) if weight > 0 && (known.backup || known.weight.0 == 0) => *known = new,
            None if has_room => self.backends.push(new),
            _ => {}
        }
    }

    /// Narrows `allow`. `None` stands for a rule that it cannot express.
    pub(super) fn restrict(&mut self, place: &str, keyword: &str, admitted: Option<Clients>) {
        self.allow = admitted.and_then(|admitted| self.allow.and(&admitted)).unwrap_or_else(|| {
            self.notes.add(place, format_args!("the access rule `{keyword}` is not carried over, so the service of {} admits nobody until you fill in `allow`", self.place));
            Clients::default()
        });
    }

    /// Has `read` complete a copy for each port, since the port may decide on the backends. Those
    /// that come out alike are one service again.
    pub(super) fn for_each_port(mut self, mut read: impl FnMut(&mut Self, u16)) -> Vec<Self> {
        let listeners = std::mem::take(&mut self.listeners);
        let kind = |listener: &SocketAddr| (listener.port(), self.tls_listeners.contains(listener));
        let mut ports = BTreeMap::<_, Vec<_>>::new();
        for listener in listeners {
            ports.entry(kind(&listener)).or_default().push(listener);
        }
        if ports.is_empty() {
            if self.failure.is_none() {
                self.leave_out("it listens on no TCP port");
            }
            // The rest must still say whether it is a balancer at all.
            ports.insert((0, false), Vec::new());
        }
        let mut drafts = Vec::<Self>::new();
        for ((port, has_tls), listeners) in ports {
            let mut draft = self.clone();
            draft.listeners.extend(listeners);
            draft.tls[0] |= has_tls;
            read(&mut draft, port);
            match drafts.iter_mut().find(|other| other.is_like(&draft)) {
                Some(other) => other.absorb(draft),
                None => drafts.push(draft),
            }
        }
        let is_split = drafts.len() > 1;
        for draft in drafts.iter_mut().filter(|draft| is_split && draft.name == self.name) {
            let port = draft.listeners.first().map_or(0, SocketAddr::port);
            draft.name = format!("{}-{port}", self.name);
        }
        drafts
    }

    /// Whether the two treat their clients the same.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        (&self.backends, &self.allow, &self.checks)
            == (&other.backends, &other.allow, &other.checks)
            && (self.algorithm, self.sticky, self.tls) == (other.algorithm, other.sticky, other.tls)
            && (&self.left_out, &self.failure) == (&other.left_out, &other.failure)
            && self.loopback_backend == other.loopback_backend
    }

    pub(super) fn absorb(&mut self, other: Self) {
        self.listeners.extend(other.listeners);
        self.notes.append(other.notes);
    }
}

fn is_localhost(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.parse::<IpAddr>().is_ok_and(|address| address.to_canonical().is_loopback())
}

/// Bounds the work on a file that could never fit.
pub(super) fn check_room(drafts: &[Draft]) -> Result<()> {
    let count: usize = drafts.iter().map(|draft| draft.listeners.len().max(1)).sum();
    ensure!(count <= 4 * MAX_FRONTENDS as usize, "it has more listeners than apilb has room for");
    Ok(())
}

/// Reads a time, which has `unit` if it names none.
pub(super) fn period(text: &str, unit: &str) -> Option<Period> {
    let is_bare = text.bytes().all(|byte| byte.is_ascii_digit());
    format!("{text}{}", if is_bare { unit } else { "" }).parse().ok()
}
