//! From a request to services: one for each pair of ports, on every address.

use std::{collections::HashSet, path::Path, time::Duration};

use super::{
    model::Relation,
    request::{Check, Protocol, Request},
    response::Refusal,
};
use crate::config::{
    APISERVER_PORT, Algorithm, BackendAddress, Bounded, Frontend, HealthCheck, Name, NatSource,
    Period, Port, ProbeKind, Service,
};

const MAX_PORTS: usize = 256;
const VIP_SUFFIX: &str = "/vip";
const OWN_SUFFIX: &str = "/own";
const APISERVER_PATHS: [&str; 3] = ["/livez", "/readyz", "/healthz"];
/// A consumer's check has no timeout of its own.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(5);

fn unsupported(field: &'static str) -> impl Fn(String) -> Refusal {
    move |message| Refusal::Unsupported { field, message }
}

/// `certificate` is a file with a client certificate and its key, for probing apiservers.
pub(super) fn services(
    request: &Request,
    relation: &Relation,
    certificate: Option<&Path>,
) -> Result<Vec<Service>, Refusal> {
    if request.protocol == Protocol::Udp {
        return Err(unsupported("protocol")("apilb balances only TCP".to_owned()));
    }
    if request.tls_termination {
        return Err(unsupported("tls_termination")(
            "apilb passes TLS through, and cannot terminate it".to_owned(),
        ));
    }
    if !(1..=MAX_PORTS).contains(&request.port_mapping.len()) {
        return Err(unsupported("port_mapping")(format!("it must have 1 to {MAX_PORTS} ports")));
    }
    let mut services = Vec::new();
    for (front, back) in &request.port_mapping {
        let (front, back) = front
            .port()
            .and_then(|front| Ok((front, back.port()?)))
            .map_err(unsupported("port_mapping"))?;
        let mut service =
            service(&request.name, relation, front, backends(request, relation, back)?);
        (service.algorithm, service.sticky) = policy(request);
        let mut checks =
            checks(request, back, certificate).map_err(unsupported("health_checks"))?;
        (service.health, service.extra_health) = (checks.remove(0), checks);
        service.validate(&[]).map_err(|error| Refusal::Obstacle(format!("{error:#}")))?;
        services.push(service);
    }
    Ok(services)
}

/// A service named `NAME:PORT@RELATION`, since names are unique only within a relation.
pub(super) fn service(
    name: &str,
    relation: &Relation,
    front: u16,
    mut backends: Vec<BackendAddress>,
) -> Service {
    let printable: String =
        name.trim().chars().filter(|letter| !letter.is_control()).take(100).collect();
    let name: Name = format!("{}:{front}@{}", printable.trim_start(), relation.id)
        .parse()
        .expect("it is short and printable");
    let mut seen = HashSet::new();
    backends.retain(|backend| seen.insert(backend.clone()));
    Service::new(name, vec![Frontend::Everywhere(front)], backends)
}

/// The port that all frontends of such a service have, wherever they are placed.
pub(super) fn front_port(service: &Service) -> u16 {
    service.frontends[0].port()
}

/// The name for the part of a service that has this NAT source, beside the parts `placed` so far.
///
/// The datapath knows a service by its name, so a part that is `served` keeps the one that it has.
/// The first part gets the plain name, and the other `/vip` or `/own` after it.
pub(super) fn placed_name(
    plain: &Name,
    nat_source: NatSource,
    served: &[Service],
    placed: &[Service],
) -> Name {
    let parts = || served.iter().chain(placed).filter(|part| plain_name(part) == *plain);
    if let Some(part) = parts().find(|part| part.nat_source == nat_source) {
        return part.name.clone();
    }
    if parts().all(|part| part.name != *plain) {
        return plain.clone();
    }
    let suffix = if nat_source == NatSource::Frontend { VIP_SUFFIX } else { OWN_SUFFIX };
    format!("{plain}{suffix}").parse().expect("it is short and printable")
}

/// The name that [`service`] gave, before [`placed_name`].
pub(super) fn plain_name(service: &Service) -> Name {
    let name = service.name.to_string();
    let plain = name.strip_suffix(VIP_SUFFIX).or(name.strip_suffix(OWN_SUFFIX));
    plain.and_then(|plain| plain.parse().ok()).unwrap_or_else(|| service.name.clone())
}

/// Whether such a service came from the relation with this id.
pub(super) fn is_from(service: &Service, relation: u32) -> bool {
    plain_name(service).to_string().ends_with(&format!("@{relation}"))
}

/// Whether two services have the same front port and a backend in common.
pub(super) fn is_same_cluster(one: &Service, other: &Service) -> bool {
    front_port(one) == front_port(other)
        && one.backends.iter().any(|backend| other.backends.contains(backend))
}

fn backends(
    request: &Request,
    relation: &Relation,
    port: u16,
) -> Result<Vec<BackendAddress>, Refusal> {
    if request.backends.is_empty() {
        // One unit's odd address must not take the others out of service.
        return Ok(relation
            .unit_values("ingress-address")
            .flat_map(|host| BackendAddress::new(host, port))
            .collect());
    }
    request
        .backends
        .iter()
        .map(|host| BackendAddress::new(host, port).map_err(unsupported("backends")))
        .collect()
}

/// The protocol has no vocabulary, so this takes the first of the usual words.
fn policy(request: &Request) -> (Algorithm, bool) {
    let known =
        |word: &String| match word.to_ascii_lowercase().replace(['-', '_', ' '], "").as_str() {
            "leastconn" | "leastconnection" | "leastconnections" => {
                Some((Algorithm::LeastConnections, false))
            }
            "roundrobin" => Some((Algorithm::RoundRobin, false)),
            "maglev" | "hash" | "consistenthash" | "sourceipport" => {
                Some((Algorithm::Maglev, false))
            }
            "source" | "sourceip" | "iphash" => Some((Algorithm::Maglev, true)),
            _ => None,
        };
    let (algorithm, by_address) = request.algorithm.iter().find_map(known).unwrap_or_default();
    (algorithm, by_address || request.sticky)
}

/// At least one check for the backends' port `back`: those on it, and those on no mapped port.
fn checks(
    request: &Request,
    back: u16,
    certificate: Option<&Path>,
) -> Result<Vec<HealthCheck>, String> {
    let mut checks = Vec::new();
    for check in &request.health_checks {
        let port = check.port.port()?;
        if port != back && request.port_mapping.values().any(|mapped| *mapped == check.port) {
            continue;
        }
        let mut translated =
            if is_for_apiserver(check) { apiserver_check(certificate) } else { as_asked(check)? };
        translated.port = (port != back).then_some(Port(port));
        if !checks.contains(&translated) {
            checks.push(translated);
        }
    }
    if checks.is_empty() {
        checks.push(HealthCheck {
            kind: ProbeKind::Tcp,
            interval: Some(Period(Duration::from_secs(1))),
            ..HealthCheck::default()
        });
    }
    Ok(checks)
}

/// The control plane asks for plain HTTP on its TLS port, every 30 s, which could never pass.
fn is_for_apiserver(check: &Check) -> bool {
    let path = check.path.as_deref().and_then(|path| path.split('?').next());
    matches!(check.protocol, Protocol::Http | Protocol::Https)
        && check.port.port() == Ok(APISERVER_PORT)
        && path.is_some_and(|path| APISERVER_PATHS.contains(&path))
}

/// `/readyz` over TLS, at our own pace. The consumer may well have another CA than the certificate.
pub(super) fn apiserver_check(certificate: Option<&Path>) -> HealthCheck {
    let file = certificate.map(Path::to_owned);
    HealthCheck { cert: file.clone(), key: file, accept_denial: true, ..HealthCheck::default() }
}

fn as_asked(check: &Check) -> Result<HealthCheck, String> {
    let interval = Duration::from_secs(check.interval.0.clamp(1, 86_400).unsigned_abs());
    let path = check.path.as_deref().unwrap_or_default();
    Ok(HealthCheck {
        kind: match check.protocol {
            Protocol::Tcp => ProbeKind::Tcp,
            Protocol::Http => ProbeKind::Http,
            Protocol::Https => ProbeKind::Https,
            Protocol::Udp => return Err("apilb cannot check over UDP".to_owned()),
        },
        path: format!("/{}", path.strip_prefix('/').unwrap_or(path)),
        interval: Some(Period(interval)),
        timeout: Period(interval.min(LONGEST_TIMEOUT)),
        rise: Bounded(1),
        fall: Bounded(u32::try_from(check.retries.0.clamp(1, 100)).unwrap_or(1)),
        ..HealthCheck::default()
    })
}
