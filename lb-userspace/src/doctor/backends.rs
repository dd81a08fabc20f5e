//! The way to each backend and back, and its certificate.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use futures_util::{StreamExt as _, stream};
use tokio::{
    net::{TcpSocket, TcpStream},
    time::timeout,
};

use super::{Finding, Survey, list};
use crate::{
    config::{Frontend, NatSource, ProbeKind, Service},
    host::Route,
    https::ServerCertificate,
    model::{sources::Owned, vip::VipStatus},
    plan::{Interface, Role},
};

/// Enough for a lost SYN to be sent again.
const TIMEOUT: Duration = Duration::from_secs(3);
const AT_ONCE: usize = 64;

pub(super) async fn check(survey: &Survey) -> Vec<Finding> {
    let all = survey.sources.iter().flat_map(|owned| {
        owned.service.addresses().map(move |backend| examine(survey, owned, backend))
    });
    stream::iter(all).buffered(AT_ONCE).concat().await
}

async fn examine(survey: &Survey, owned: Owned<'_>, backend: SocketAddr) -> Vec<Finding> {
    const CHECK: &str = "route";
    let service = owned.service;
    let way = match way(survey, backend.ip()) {
        Ok(way) => way,
        Err((problem, fix)) => {
            return vec![Finding::error(CHECK, format!("backend {backend} {problem}"), fix)];
        }
    };
    let stream = match connect(None, backend).await {
        Ok(stream) => stream,
        Err(error) => {
            return vec![Finding::warning(
                CHECK,
                format!("backend {backend} is {way}, but accepts no connection: {error}"),
                "start its server, or open its firewall to this host; until then it gets no clients",
            )];
        }
    };
    let mut findings =
        vec![Finding::ok(CHECK, format!("backend {backend} is {way}, and accepts connections"))];
    let mut frontends = survey.frontends(owned);
    frontends.retain(|(frontend, _)| frontend.is_ipv4() == backend.is_ipv4());
    findings.extend(certificate(service, backend, stream, &frontends).await);
    // While several nodes hold the VIP, a backend's answer to it may go to another of them.
    let is_split = survey.status.iter().flat_map(|status| &status.vip).any(VipStatus::is_split);
    if service.nat_source == NatSource::Frontend
        && !is_split
        && survey.host.route(backend.ip()) != Some(Route::Local)
    {
        frontends.dedup_by_key(|(frontend, _)| frontend.ip());
        for (frontend, is_local) in frontends {
            findings.push(way_back(survey, backend, frontend.ip(), is_local).await);
        }
    }
    findings
}

/// Where a backend is, or else the problem and its fix.
fn way(survey: &Survey, backend: IpAddr) -> Result<String, (String, String)> {
    let next_hop = match survey.host.route(backend) {
        Some(Route::Local) => return Ok("on this host".to_owned()),
        Some(Route::Remote { next_hop, .. }) => next_hop,
        None => {
            return Err((
                "has no route".to_owned(),
                format!("run `ip route add {backend} via GATEWAY`, or correct the address"),
            ));
        }
    };
    let link = survey.host.links.get(&next_hop.interface).cloned().unwrap_or_default();
    let name = &link.name;
    let interfaces = &survey.plan.interfaces;
    let is_allowed =
        |it: &&Interface| it.role == Role::Uplink || survey.settings.interfaces.is_none();
    if interfaces.routed().filter(is_allowed).any(|it| it.index == next_hop.interface) {
        Ok(if next_hop.address == backend {
            format!("on the link of {name}")
        } else {
            format!("behind {} on {name}", next_hop.address)
        })
    } else if link.is_usable() {
        Err((
            format!("is behind {name}, which is not in `interfaces`"),
            format!("add {name} to `interfaces`"),
        ))
    } else {
        Err((
            format!("is behind {name}, which is not an Ethernet interface or an IP tunnel"),
            "use an address that the backend has on an Ethernet network".to_owned(),
        ))
    }
}

async fn connect(from: Option<IpAddr>, to: SocketAddr) -> io::Result<TcpStream> {
    let socket = if to.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if let Some(from) = from {
        socket.bind(SocketAddr::new(from, 0))?;
    }
    timeout(TIMEOUT, socket.connect(to)).await?
}

async fn certificate(
    service: &Service,
    backend: SocketAddr,
    stream: TcpStream,
    frontends: &[(SocketAddr, bool)],
) -> Option<Finding> {
    const CHECK: &str = "certificate";
    let probed = service
        .health
        .port
        .is_none_or(|port| port.0 == backend.port())
        .then_some(service.health.kind);
    if frontends.is_empty() || probed == Some(ProbeKind::Http) {
        return None;
    }
    let is_tls = probed == Some(ProbeKind::Https);
    let certificate =
        match async { timeout(TIMEOUT, ServerCertificate::fetch(stream)).await? }.await {
            Ok(certificate) => certificate,
            Err(error) => {
                return is_tls.then(|| {
                    Finding::warning(
                        CHECK,
                        format!("backend {backend} shows no certificate: {error:#}"),
                        "if it does not speak TLS, set `health: {kind: http}` or `{kind: tcp}`",
                    )
                });
            }
        };
    let unnamed = frontends
        .iter()
        .map(|(frontend, _)| *frontend)
        .filter(|frontend| !certificate.names(frontend.ip()));
    let unnamed: Vec<_> = unnamed.collect();
    if unnamed.is_empty() {
        return Some(Finding::ok(
            CHECK,
            format!("the certificate of {backend} names each frontend"),
        ));
    }
    let message = format!(
        "the certificate of {backend} does not name {}",
        list(unnamed.iter().map(SocketAddr::ip))
    );
    let fix = "issue it again with these addresses (kubeadm: `apiServer.certSANs`; Charmed Kubernetes: `extra_sans`), or clients must connect by a name that it has";
    // An imported wildcard brings a loopback frontend along, which may have no client.
    let is_incidental = |frontend: &SocketAddr| service.is_exposed() && frontend.ip().is_loopback();
    if unnamed.iter().all(is_incidental) {
        return Some(Finding::note(
            CHECK,
            message,
            format!("only if a client verifies that address, {fix}"),
        ));
    }
    // `:PORT` takes in addresses that no client may use.
    let is_certain = is_tls
        && unnamed.iter().any(|&frontend| {
            service.frontends.contains(&Frontend::Exact(frontend)) && !is_incidental(&frontend)
        });
    Some(if is_certain {
        Finding::error(CHECK, message, fix)
    } else {
        Finding::warning(CHECK, message, fix)
    })
}

/// Whether a backend can answer `vip`. Only its holder may send from it.
async fn way_back(survey: &Survey, backend: SocketAddr, vip: IpAddr, is_local: bool) -> Finding {
    const CHECK: &str = "nat-source";
    if is_local {
        return match connect(Some(vip), backend).await {
            Ok(_) => Finding::ok(CHECK, format!("backend {backend} answers {vip}")),
            Err(error) => Finding::error(
                CHECK,
                format!("backend {backend} answers this host, but not {vip}: {error}"),
                format!(
                    "give it a route to {vip} and admit that address in its firewall, or set `nat-source: node`"
                ),
            ),
        };
    }
    let mut networks = survey.host.links.values().flat_map(|link| &link.addresses);
    let known = if networks.any(|network| network.contains(&vip) && network.contains(&backend.ip()))
    {
        "is on its link, so it needs no route"
    } else {
        "is not known to be on its link, so it needs a route"
    };
    Finding::note(
        CHECK,
        format!(
            "backend {backend} must answer {vip}, which {known}; this host does not hold the address, and cannot try"
        ),
        format!("run `apilb doctor` on the host that holds {vip}"),
    )
}
