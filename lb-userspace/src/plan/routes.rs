//! The host's routing decisions, as the datapath needs them for replies to clients.

use std::{collections::BTreeMap, net::IpAddr};

use bytemuck::Zeroable as _;
use ipnet::IpNet;
use lb_common::{
    layout::{MAX_ROUTES, Route, RouteKey},
    net::{Hop, Mac},
};

use super::Plan;
use crate::host::{FibEntry, Host, Neighbour, NextHop};

/// By source and destination. A source of `None` stands for each that has no routes of its own.
pub(crate) type Routes = BTreeMap<(Option<IpAddr>, IpNet), Route>;

/// The routes for the plan's frontends and interfaces, or else a warning.
pub(super) fn choose(host: &Host, plan: &Plan) -> Result<Routes, String> {
    let entries = host.fib.as_deref().ok_or_else(|| {
        format!(
            "this host has more than {MAX_ROUTES} routes, so replies go back the way that their clients' packets came"
        )
    })?;
    let is_frontend = |address| plan.frontends.keys().any(|frontend| frontend.ip() == address);
    let mut routes = Routes::new();
    for entries in entries.chunk_by(|one, next| one.source == next.source) {
        if entries[0].source.is_some_and(|source| !is_frontend(source)) {
            continue;
        }
        // The prefixes that contain the next one, from the shortest.
        let mut around: Vec<(IpNet, Route)> = Vec::new();
        for entry @ &FibEntry { source, destination, .. } in entries {
            let Some(route) = route(host, plan, entry) else { continue };
            while around.pop_if(|(other, _)| !other.contains(&destination)).is_some() {}
            if around.last().is_none_or(|&(_, inherited)| inherited != route) {
                routes.insert((source, destination), route);
                around.push((destination, route));
            }
        }
    }
    for &interface in &host.conditional_links {
        let RouteKey { source, destination } = RouteKey::way_in(interface);
        routes.insert((Some(source.into()), IpAddr::from(destination).into()), Route::zeroed());
    }
    Ok(routes)
}

/// `None` for the route to a pod, whose client is local, and which would only outdate every hop.
fn route(host: &Host, plan: &Plan, entry: &FibEntry) -> Option<Route> {
    let Some(NextHop { interface, gateway }) = entry.next_hop else { return Some(Route::zeroed()) };
    let Some(found) = plan.interfaces.routed().find(|it| it.index == interface) else {
        let is_single = entry.destination.prefix_len() == entry.destination.max_prefix_len();
        return (!is_single || gateway.is_some()).then(Route::zeroed);
    };
    let followed = gateway.map(|address| Neighbour { interface, address });
    let followed = followed.filter(|gateway| host.gateways.contains(gateway));
    let mac = followed.and_then(|gateway| host.neighbours.get(&gateway));
    let hop =
        Hop { interface, neighbour: mac.map_or(Mac::UNKNOWN, |&mac| mac.into()), own: found.mac };
    Some(Route { hop, has_gateway: gateway.is_some().into() })
}
