//! Who is connected to the proxy that apilb replaces, and would be lost with it.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    net::{IpAddr, SocketAddr},
};

use anyhow::Result;

use super::{
    Finding, Survey, list,
    processes::{PROXIES, Process},
};
use crate::host::{
    Netlink, Route,
    machine::{Machine, Socket, accepts},
};

const CHECK: &str = "clients";

/// Why a client would not be served.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct Obstacle {
    cause: String,
    fix: String,
}

pub(super) async fn check(
    survey: &Survey,
    machine: &Machine,
    processes: &[Process],
) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for program in PROXIES {
        let own = processes.iter().filter(|process| process.program == program);
        let replaced = own.filter(|it| it.sockets(machine).any(|it| is_replaced(survey, it)));
        let sockets: Vec<_> = replaced.flat_map(|process| process.sockets(machine)).collect();
        if !sockets.is_empty() {
            findings.extend(examine(survey, program, &sockets).await?);
        }
    }
    Ok(findings)
}

/// Whether the socket's owner does what apilb is to do. An ingress controller is an nginx too.
fn is_replaced(survey: &Survey, socket: &Socket) -> bool {
    survey.sources.iter().any(|owned| match socket.remote {
        Some(remote) => owned.service.addresses().any(|backend| backend == remote),
        None => owned.service.frontends.iter().any(|it| it.port() == socket.local.port()),
    })
}

async fn examine(survey: &Survey, proxy: &str, sockets: &[&Socket]) -> Result<Vec<Finding>> {
    let listeners: BTreeSet<_> = sockets.iter().filter_map(|socket| socket.listener()).collect();
    let is_accepted = |local: SocketAddr| listeners.iter().any(|&it| accepts(it, local));
    let connections: BTreeSet<_> = sockets
        .iter()
        .filter_map(|socket| Some((socket.local, socket.remote?.ip())))
        .filter(|&(local, _)| is_accepted(local))
        .collect();

    let (netlink, _changes) = Netlink::open()?;
    let (mut routes, mut lost) = (BTreeMap::new(), BTreeMap::<_, BTreeSet<_>>::new());
    for &(address, client) in &connections {
        if let Entry::Vacant(entry) = routes.entry(client) {
            entry.insert(netlink.route(client).await?);
        }
        if let Some(obstacle) = obstacle(survey, address, client, routes[&client]) {
            lost.entry(obstacle).or_default().insert(client);
        }
    }
    let mut findings = Vec::new();
    if lost.is_empty() {
        let count = routes.len();
        let message =
            format!("apilb serves every client that is connected to {proxy} ({count} now)");
        findings.push(Finding::ok(CHECK, message));
    }
    for (Obstacle { cause, fix }, clients) in lost {
        let message = format!("{proxy} serves {}, whom apilb does not: {cause}", list(clients));
        findings.push(Finding::warning(CHECK, message, fix));
    }
    let has_frontend =
        |&listener: &SocketAddr| survey.plan.frontends.keys().any(|&it| accepts(listener, it));
    let others: Vec<_> = listeners.iter().filter(|listener| !has_frontend(listener)).collect();
    if !others.is_empty() {
        findings.push(Finding::note(
            CHECK,
            format!("{proxy} also listens on {}, where apilb has no frontend", list(others)),
            format!("if anyone needs that, add a frontend, or leave {proxy} running for it"),
        ));
    }
    Ok(findings)
}

/// What keeps apilb from serving `client` at `address`. `route` is the way back to the client.
pub(super) fn obstacle(
    survey: &Survey,
    address: SocketAddr,
    client: IpAddr,
    route: Option<Route>,
) -> Option<Obstacle> {
    let because = |cause: String, fix: &str| Some(Obstacle { cause, fix: fix.to_owned() });
    let Some(frontend) = survey.plan.frontends.get(&address) else {
        let fix = "add it to a service's `frontends`, or point those clients at a frontend";
        return because(format!("{address} is no frontend"), fix);
    };
    if frontend.candidates.is_empty() {
        let fix = "list a backend of that family that this host reaches, or point those clients at another frontend";
        return because(format!("{address} has no usable backend of its address family"), fix);
    }
    let is_on_host = client.is_loopback() || route == Some(Route::Local);
    if is_on_host {
        let is_served = survey.settings.local_clients || address.ip().is_loopback();
        let cause = "`local-clients` is off".to_owned();
        return because(cause, "set `local-clients: true`").filter(|_| !is_served);
    }
    // The kernel does not keep the interface that a connection came in by, and most come the way back.
    if let Some(Route::Remote { next_hop, .. }) = route
        && !takes_clients(survey, next_hop.interface)
        && let Some(link) = survey.host.links.get(&next_hop.interface)
    {
        let fix = if survey.settings.local_clients {
            "add it to `interfaces`, or set that to ['*']"
        } else {
            "add it to `interfaces`; for pods, set `local-clients: true`"
        };
        return because(format!("apilb takes no clients on {}", link.name), fix);
    }
    let is_allowed =
        frontend.allow.as_ref().is_none_or(|allow| allow.iter().any(|it| it.contains(&client)));
    because(format!("the `allow` of {address} does not admit them"), "add them to `allow`")
        .filter(|_| !is_allowed)
}

/// Pods on a bridge are served at its ports.
fn takes_clients(survey: &Survey, link: u32) -> bool {
    let interfaces = &survey.plan.interfaces;
    let master = |port| survey.host.links.get(&port).and_then(|port| port.master);
    interfaces.uplinks.iter().any(|uplink| uplink.index == link)
        || interfaces.local.iter().any(|it| it.index == link || master(it.index) == Some(link))
}
