//! Follows the addresses of a DNS name.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs as _, UdpSocket},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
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
    let (mut is_failing, is_confirmed) = (false, Arc::new(AtomicBool::new(false)));
    loop {
        // The resolver cannot be cancelled, so a slow look-up is awaited and not begun again.
        let question = (name.to_owned(), siblings.to_vec(), last.clone(), is_confirmed.clone());
        let mut look_up = tokio::task::spawn_blocking(move || {
            let (name, siblings, last, is_confirmed) = question;
            resolve(&name, &siblings, &last, &is_confirmed)
        });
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
/// It stands for the address of each family by which the other backends know the host.
fn resolve(
    name: &str,
    siblings: &[BackendAddress],
    last: &[SocketAddr],
    is_confirmed: &AtomicBool,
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
    let kept: Vec<_> = last.iter().copied().filter(is_own).collect();
    // Once the other backends have borne the choice out, it stands for as long as the host has the address.
    if !kept.is_empty() && is_confirmed.load(Ordering::Relaxed) {
        return Ok([found, kept].concat());
    }
    let siblings =
        siblings.iter().flat_map(|it| it.to_string().to_socket_addrs().into_iter().flatten());
    let others = found.iter().copied().chain(siblings);
    let mut chosen: Vec<_> = others.filter_map(|it| source_towards(it.ip())).collect();
    is_confirmed.store(!chosen.is_empty(), Ordering::Relaxed);
    if !kept.is_empty() && (chosen.is_empty() || kept.iter().all(|it| chosen.contains(it))) {
        return Ok([found, kept].concat());
    }
    chosen.sort_by_key(SocketAddr::is_ipv6);
    chosen.dedup_by_key(|source| source.is_ipv6());
    if chosen.is_empty() {
        // An apiserver advertises the address of the default route.
        chosen.push(FAR_AWAY.into_iter().find_map(source_towards).context(
            "it stands for this host, but no route shows by which address; list the backend by its address",
        )?);
    }
    log::info!("the name {name} has a loopback address, so it means this host: {}", chosen[0].ip());
    Ok([found, chosen].concat())
}

/// Connecting a UDP socket sends nothing.
fn source_towards(address: IpAddr) -> Option<SocketAddr> {
    let any = if address.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0_u8; 16]) };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((address, 1)).ok()?;
    let source = socket.local_addr().ok()?.ip();
    (!address.is_loopback()).then_some(SocketAddr::new(source, 0))
}
