//! Follows the addresses of a DNS name.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs as _, UdpSocket},
    time::Duration,
};

use anyhow::{Context as _, Result, anyhow};
use tokio::time::timeout;

use super::usable;
use crate::{
    config::{BackendAddress, Period},
    host, worker,
};

/// The system's resolver does not tell an answer's lifetime.
const INTERVAL: Duration = Duration::from_secs(5);
/// A look-up that takes longer is reported as failed until it ends. So this is also how long a change
/// waits for a new name, lest its service start empty.
const TIMEOUT: Duration = Duration::from_secs(2);
/// Addresses for documentation, which only a default route leads to.
const FAR_AWAY: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(203, 0, 113, 255)),
    IpAddr::V6(Ipv6Addr::new(0x3fff, 0, 0, 0, 0, 0, 0, 1)),
];

/// Reports each answer, and each failure to get one. `last` are the addresses that were found before,
/// and `siblings` the backends that are listed beside the name.
pub(super) async fn follow(
    name: &str,
    siblings: &[BackendAddress],
    mut last: Vec<SocketAddr>,
    mut report: impl FnMut(Result<Vec<SocketAddr>>),
) {
    let mut is_failing = false;
    loop {
        // The resolver cannot be cancelled, so a slow look-up is awaited and not begun again.
        let question = (name.to_owned(), siblings.to_vec(), last.clone());
        let mut look_up =
            tokio::task::spawn_blocking(move || resolve(&question.0, &question.1, &question.2));
        let found = if let Ok(found) = timeout(TIMEOUT, &mut look_up).await {
            found
        } else {
            if !is_failing {
                report(Err(anyhow!("DNS has not answered within {}", Period(TIMEOUT))));
            }
            look_up.await
        };
        let found = found.map_err(anyhow::Error::from).flatten().and_then(usable);
        is_failing = found.is_err();
        if let Ok(found) = &found {
            last.clone_from(found);
        }
        report(found);
        tokio::time::sleep(INTERVAL).await;
    }
}

/// A loopback address means this host, as in the line that Debian writes to `/etc/hosts` for its own name.
fn resolve(
    name: &str,
    siblings: &[BackendAddress],
    last: &[SocketAddr],
) -> Result<Vec<SocketAddr>> {
    let _waiting = worker::waiting_for(format!("DNS, to look up {name}"));
    let mut found: Vec<_> = (name, 0).to_socket_addrs()?.collect();
    if found.extract_if(.., |address| address.ip().is_loopback()).count() == 0 {
        return Ok(found);
    }
    let own = host::subnets()?;
    let is_own = |address: &SocketAddr| own.iter().any(|net| net.addr() == address.ip());
    if found.iter().any(is_own) {
        return Ok(found);
    }
    // The choice stands for as long as the host has the address.
    let mut chosen: Vec<_> = last.iter().copied().filter(is_own).collect();
    if chosen.is_empty() {
        chosen = own_addresses(found.iter().copied(), siblings).context(
            "it stands for this host, but no route shows by which address; list the backend by its address",
        )?;
        log::info!(
            "the name {name} has a loopback address, so it means this host: {}",
            chosen[0].ip()
        );
    }
    Ok([found, chosen].concat())
}

/// The address of each family by which the other backends know this host. With no way to any of them,
/// that of the default route, which an apiserver advertises.
fn own_addresses(
    others: impl Iterator<Item = SocketAddr>,
    siblings: &[BackendAddress],
) -> Option<Vec<SocketAddr>> {
    let siblings =
        siblings.iter().flat_map(|it| it.to_string().to_socket_addrs().into_iter().flatten());
    let mut sources: Vec<_> =
        others.chain(siblings).filter_map(|it| source_towards(it.ip())).collect();
    sources.sort_by_key(SocketAddr::is_ipv6);
    sources.dedup_by_key(|source| source.is_ipv6());
    if sources.is_empty() {
        sources.push(FAR_AWAY.into_iter().find_map(source_towards)?);
    }
    Some(sources)
}

/// Connecting a UDP socket sends nothing.
fn source_towards(address: IpAddr) -> Option<SocketAddr> {
    let any = if address.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0_u8; 16]) };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((address, 1)).ok()?;
    let source = socket.local_addr().ok()?.ip();
    (!address.is_loopback()).then_some(SocketAddr::new(source, 0))
}
