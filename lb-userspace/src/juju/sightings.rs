//! Asks the network for the [`Sightings`].

use std::{
    collections::BTreeSet,
    io::ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut},
    net::{IpAddr, TcpStream, ToSocketAddrs as _},
    thread,
    time::Duration,
};

use super::{
    facts::Sightings,
    host::Host,
    ledger::Ledger,
    model::{Model, PEERS},
    options::Options,
};
use crate::{config::Settings, host::machine::Machine};

/// Enough for a SYN to be sent three times.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// A living machine refuses it, whatever `allow` says, and no server logs that.
const DISCARD_PORT: u16 = 9;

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
    let port_of = |is_meant: &dyn Fn(&Host) -> bool| {
        let answer = ledger.answers.iter().find(|(host, _)| is_meant(host));
        answer.map_or(Settings::default().peer_port, |&(_, port)| port)
    };

    // A public address may not be reachable from within its cloud.
    let peers = model.relations(PEERS).flat_map(|relation| &relation.units);
    let peers = peers.filter_map(|(unit, databag)| {
        let port = port_of(&|host| ledger.owners.get(host) == Some(unit));
        Some((unit.clone(), databag.get("ingress-address")?.parse().ok()?, port))
    });
    let movable = ledger.floated.iter().chain(&options.frontend_addresses).filter_map(|host| {
        let address = host.ip().filter(|address| !machine.addresses.contains(address))?;
        Some((host.clone(), address, port_of(&|answer| answer == host)))
    });
    Sightings {
        silent: silent_among(peers),
        unheld: silent_among(movable),
        names_here: names.filter(leads_here).cloned().collect(),
        ..Sightings::default()
    }
}

/// Each comes with its address, and a port that a firewall must let through.
fn silent_among<T: Ord>(asked: impl Iterator<Item = (T, IpAddr, u16)>) -> BTreeSet<T> {
    let ask = |(name, address, open_port)| {
        let is_silent = move |port| {
            TcpStream::connect_timeout(&(address, port).into(), CONNECT_TIMEOUT).is_err_and(
                |error| matches!(error.kind(), TimedOut | HostUnreachable | NetworkUnreachable),
            )
        };
        (name, thread::spawn(move || [DISCARD_PORT, open_port].into_iter().all(is_silent)))
    };
    let questions: Vec<_> = asked.map(ask).collect();
    questions.into_iter().filter_map(|(name, answer)| answer.join().ok()?.then_some(name)).collect()
}
