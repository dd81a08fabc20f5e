//! Asks the network for the [`Sightings`].

use std::{
    io::ErrorKind,
    net::{SocketAddr, TcpStream, ToSocketAddrs as _},
    time::Duration,
};

use super::{
    facts::Sightings,
    host::Host,
    ledger::Ledger,
    model::{Model, PEERS},
    options::Options,
};
use crate::host::machine::Machine;

/// Enough for a SYN to be sent three times.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);

pub(super) fn look(
    model: &Model,
    options: &Options,
    ledger: &Ledger,
    machine: &Machine,
) -> Sightings {
    let leads_here = |name: &&Host| {
        let mut found = (&*name.0, 0).to_socket_addrs().into_iter().flatten();
        found.any(|address| machine.addresses.contains(&address.ip()))
    };
    let names = options.shared(model).filter(|host| host.ip().is_none());
    let silent = (ledger.owners.iter())
        .filter(|(host, unit)| model.leader && is_silent(model, ledger, host, unit))
        .map(|(_, unit)| unit.clone());
    Sightings { silent: silent.collect(), names_here: names.filter(leads_here).cloned().collect() }
}

/// Juju keeps a unit whose machine has died until the operator removes it.
fn is_silent(model: &Model, ledger: &Ledger, host: &Host, unit: &str) -> bool {
    // A public address may not be reachable from within its cloud.
    let mut peers = model.relations(PEERS).filter_map(|relation| relation.units.get(unit));
    let address = peers.find_map(|databag| databag.get("ingress-address")?.parse().ok());
    let port = ledger.answers.iter().find(|(answer, _)| answer == host).map(|&(_, port)| port);
    address.zip(port).is_some_and(|(address, port)| {
        TcpStream::connect_timeout(&SocketAddr::new(address, port), CONNECT_TIMEOUT).is_err_and(
            |error| matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::HostUnreachable),
        )
    })
}
