//! One way from a client to a server.

use std::{
    fmt, fs,
    net::{IpAddr, SocketAddr},
    process::Command,
};

use testbed::{Host, Output};

pub(super) const HTTP: u16 = 6443;
pub(super) const IPERF: u16 = 5201;
/// The number of the host of the server that runs no agent.
pub(super) const SERVER: u8 = 11;

/// Where a balancer's program runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Hook {
    Xdp,
    Tc,
}

impl Hook {
    /// Its name in the config and among the counters.
    pub(super) fn key(self) -> &'static str {
        match self {
            Self::Xdp => "xdp",
            Self::Tc => "tc",
        }
    }

    /// A name for a host with this hook. The lab prepares a host for XDP if its name starts with `lb`.
    pub(super) fn host_name(self, number: u8) -> String {
        format!("{}{number}", if self == Self::Xdp { "lb" } else { "tc" })
    }
}

pub(super) struct Path {
    pub name: String,
    /// `None` is this machine.
    pub client: Option<Host>,
    pub address: IpAddr,
}

impl fmt::Display for Path {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.name)
    }
}

impl Path {
    pub(super) fn new(name: &str, client: &Host, address: IpAddr) -> Self {
        Self { name: name.to_owned(), client: Some(client.clone()), address }
    }

    /// Does something on the client.
    pub(super) fn on_client<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        match &self.client {
            Some(host) => host.inside(work),
            None => work(),
        }
    }

    /// Runs a load generator on the client.
    pub(super) fn run(&self, program: &str, arguments: &[&str]) -> String {
        self.on_client(|| Output::of(Command::new(program).args(arguments))).expect_success()
    }

    pub(super) fn frontend(&self) -> SocketAddr {
        SocketAddr::new(self.address, HTTP)
    }

    pub(super) fn url(&self, scheme: &str) -> String {
        format!("{scheme}://{}", self.frontend())
    }
}

/// The packets that an interface has received, and those that it has sent.
pub(super) fn packet_counts(host: &Host, interface: &str) -> [f64; 2] {
    let table = host.inside(|| fs::read_to_string("/proc/thread-self/net/dev"));
    let (table, label) = (table.expect("cannot read the interfaces"), format!("{interface}:"));
    let row = table.lines().find_map(|line| line.trim().strip_prefix(&label));
    let row = row.unwrap_or_else(|| panic!("{} has no {interface}", host.name));
    let counts: Vec<f64> = row.split_whitespace().flat_map(str::parse).collect();
    [counts[1], counts[9]]
}
