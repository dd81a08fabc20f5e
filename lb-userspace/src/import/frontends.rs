//! From the addresses that a proxy binds to frontends that serve the same clients.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::draft::Draft;
use crate::config::{BackendAddress, Frontend};

/// Joins the drafts that share a port and are alike, and leaves out each that would take the clients
/// of another. A proxy tells those apart by the closest address or by a host name, and we cannot.
pub(super) fn settle_shared_ports(drafts: Vec<Draft>) -> Vec<Draft> {
    let mut settled = Vec::<Draft>::new();
    for draft in drafts {
        let is_twin = |other: &&mut Draft| {
            draft.left_out.is_none()
                && (taken(other, &draft).or(taken(&draft, other))).is_some()
                && other.is_like(&draft)
        };
        match settled.iter_mut().find(is_twin) {
            Some(twin) => twin.absorb(draft),
            None => settled.push(draft),
        }
    }
    for index in 0..settled.len() {
        let mut others = settled.iter().enumerate().filter(|(other, _)| *other != index);
        let reason = others.find_map(|(_, other)| {
            let (port, place) = (taken(&settled[index], other)?, &other.place);
            Some(format!(
                "it would take the clients of {place} on port {port}; give each its own address"
            ))
        });
        if let Some(reason) = reason {
            settled[index].leave_out(reason);
        }
    }
    settled
}

/// A port on which the frontends of `draft` would claim an address of `other`.
fn taken(draft: &Draft, other: &Draft) -> Option<u16> {
    let is_claimed = |theirs: &&SocketAddr| {
        let has = |address: IpAddr| draft.listeners.contains(&(address, theirs.port()).into());
        let is_everywhere = has(Ipv4Addr::UNSPECIFIED.into()) || has(Ipv6Addr::UNSPECIFIED.into());
        has(theirs.ip()) || (is_everywhere && !theirs.ip().is_loopback())
    };
    other.listeners.iter().find(is_claimed).map(SocketAddr::port)
}

/// The draft's frontends, or why it can have none. `bound` has what any part of the file binds.
pub(super) fn choose(draft: &mut Draft, bound: &[SocketAddr]) -> Result<Vec<Frontend>, String> {
    if !draft.listeners.iter().any(|listener| may_have_backend(draft, listener.is_ipv4())) {
        return Err("its clients and its backends are of different address families, which apilb does not translate".to_owned());
    }
    let (mut frontends, place) = (Vec::<Frontend>::new(), draft.place.clone());
    let has_family = |is_ipv4| {
        let mut addresses = draft.backends.iter().map(|backend| &backend.address);
        addresses.any(|it| matches!(it, BackendAddress::Ip(it) if it.is_ipv4() == is_ipv4))
    };
    if has_family(true) && has_family(false) {
        draft.notes.add(&place, "each client gets only the backends of its own address family");
    }
    for listener in draft.listeners.clone() {
        let wanted = if listener.ip().is_unspecified() {
            let localhost = wildcard_localhost(draft, listener).filter(|it| !bound.contains(it));
            [Some(Frontend::Everywhere(listener.port())), localhost.map(Frontend::Exact)]
        } else {
            let exact = listener.to_string().parse().inspect_err(|problem| {
                draft.notes.add(&place, format_args!("an address is not carried over: {problem}"));
            });
            [exact.ok(), None]
        };
        for new in wanted.into_iter().flatten() {
            match new {
                // `allow` does not apply to the host's own processes.
                Frontend::Exact(it) if new.is_loopback() && !draft.allow.contains(it.ip()) => {
                    draft.notes.add(
                        &place,
                        format_args!("{it} is no frontend, since the access rules do not admit it"),
                    );
                }
                _ if frontends.iter().any(|old| *old == new || is_within(new, *old)) => {}
                _ => {
                    frontends.retain(|old| !is_within(*old, new));
                    frontends.push(new);
                }
            }
        }
    }
    if frontends.is_empty() {
        return Err("none of its addresses can be a frontend with the same access rules".to_owned());
    }
    frontends.sort_by_key(|frontend| frontend.is_loopback());
    Ok(frontends)
}

fn is_within(inner: Frontend, outer: Frontend) -> bool {
    matches!(outer, Frontend::Everywhere(_)) && outer.overlaps(inner)
}

/// The loopback address that a wildcard served, if we can. Notes where `":PORT"` differs from it.
///
/// No backend on the proxy's host can have this port, so the frontend cannot conflict with one.
fn wildcard_localhost(draft: &mut Draft, wildcard: SocketAddr) -> Option<SocketAddr> {
    let (place, name, port) = (draft.place.clone(), draft.name.clone(), wildcard.port());
    let (family, other_family, localhost, other_wildcard): (_, _, IpAddr, IpAddr) =
        if wildcard.is_ipv4() {
            ("IPv4", "IPv6", Ipv4Addr::LOCALHOST.into(), Ipv6Addr::UNSPECIFIED.into())
        } else {
            ("IPv6", "IPv4", Ipv6Addr::LOCALHOST.into(), Ipv4Addr::UNSPECIFIED.into())
        };
    draft.notes.add(&place, "unlike a wildcard bind, apilb does not serve link-local addresses, or loopback addresses other than those in `frontends`");
    if !may_have_backend(draft, wildcard.is_ipv4()) {
        draft.notes.add(&place, format_args!("`{name}` has no {family} backend, so it refuses the {family} clients that the proxy served; add the backends' {family} addresses"));
        return None;
    }
    let has_names = draft.backends.iter().any(|it| matches!(it.address, BackendAddress::Named(..)));
    let is_dual_stack = draft.listeners.contains(&(other_wildcard, port).into());
    if is_dual_stack && has_names {
        draft.notes.add(&place, format_args!("`{name}` serves a family's clients only if its backends' names have addresses of that family"));
    } else if !is_dual_stack && may_have_backend(draft, !wildcard.is_ipv4()) {
        draft.notes.add(&place, format_args!("`{name}` now also serves {other_family} clients, if a backend has an {other_family} address"));
    }
    Some(SocketAddr::new(localhost, port))
}

/// A name may have addresses of either family.
fn may_have_backend(draft: &Draft, is_ipv4: bool) -> bool {
    draft.backends.iter().any(|backend| match backend.address {
        BackendAddress::Ip(address) => address.is_ipv4() == is_ipv4,
        BackendAddress::Named(..) => true,
    })
}
