//! Whether clients' packets come here, and whom a frontend takes them from.

use std::net::SocketAddr;

use super::{Finding, Survey};
use crate::{
    config::{OwnAddress, Service},
    host::{Route, machine::Machine},
    model::sources::Owned,
    plan::Conflict,
};

pub(super) fn check(survey: &Survey, machine: &Machine) -> Vec<Finding> {
    let conflict = |it: &Conflict| Finding::error("frontend", it.to_string(), Conflict::HELP);
    let mut findings: Vec<_> = survey.plan.conflicts.values().map(conflict).collect();
    for owned in survey.sources.iter() {
        for (frontend, is_local) in survey.frontends(owned) {
            findings.push(address(survey, frontend, is_local));
            findings.extend(shadow(survey, machine, owned.service, frontend, is_local));
            if is_local && survey.settings.local_clients {
                findings.extend(own_address(survey, owned, frontend));
            }
        }
    }
    findings
}

fn address(survey: &Survey, frontend: SocketAddr, is_local: bool) -> Finding {
    const CHECK: &str = "frontend";
    if is_local && frontend.ip().is_loopback() {
        return Finding::ok(CHECK, format!("{frontend} serves this host's own processes"));
    }
    if is_local {
        return Finding::ok(CHECK, format!("{frontend} is on an address of this host"));
    }
    let address = frontend.ip();
    if survey.settings.vip.as_ref().is_some_and(|vip| vip.addresses.contains(&address)) {
        return Finding::ok(CHECK, format!("{frontend} is on the VIP, which `apilb vip` floats"));
    }
    let mut networks = survey.host.links.values().flat_map(|link| &link.addresses);
    let fix = if networks.any(|network| network.contains(&address)) {
        format!(
            "unless keepalived or Pacemaker floats it here, run `ip address add {address} dev INTERFACE`"
        )
    } else {
        format!("route {address} to this host")
    };
    Finding::note(
        CHECK,
        format!("this host does not have the address of {frontend}, and apilb adds none"),
        fix,
    )
}

/// Explains the choice for a frontend that is also the address and port of a backend on this host.
fn own_address(survey: &Survey, owned: Owned, frontend: SocketAddr) -> Option<Finding> {
    const CHECK: &str = "own-address";
    let is_backend = |address| owned.service.addresses().any(|backend| backend == address);
    if !is_backend(frontend) {
        return None;
    }
    // Any service with that backend leads to the same API.
    let same_api =
        survey.sources.iter().filter(|other| other.service.addresses().any(|it| it == frontend));
    let mut others = same_api.flat_map(|other| survey.frontends(other)).map(|(address, _)| address);
    let another = others.find(|&other| other.is_ipv4() == frontend.is_ipv4() && !is_backend(other));
    let hidden = format!(
        "while the backend at {frontend} is down, another answers this host's checks of it, such as the kubelet's"
    );
    Some(match (owned.service.own_address, another) {
        (OwnAddress::Strict, Some(other)) => Finding::ok(
            CHECK,
            format!(
                "this host's checks of {frontend} reach only its own backend, and {other} leads to all"
            ),
        ),
        (OwnAddress::Strict, None) => Finding::note(
            CHECK,
            format!(
                "this host's clients of {frontend} fail while its own backend is down, and it has no other frontend"
            ),
            "if the kubelet uses that address, add a frontend for it, or set `own-address: fallback`",
        ),
        (OwnAddress::Fallback, Some(other)) => Finding::warning(
            CHECK,
            hidden,
            format!("point this host's clients at {other}, and set `own-address: strict`"),
        ),
        (OwnAddress::Fallback, None) => Finding::note(
            CHECK,
            hidden,
            "that keeps its kubelet connected; with a second frontend for the kubelet, set `own-address: strict`",
        ),
    })
}

fn shadow(
    survey: &Survey,
    machine: &Machine,
    service: &Service,
    frontend: SocketAddr,
    is_local: bool,
) -> Option<Finding> {
    const CHECK: &str = "shadow";
    // A server on all addresses that is also a backend loses nothing.
    let is_backend = |listener: &SocketAddr| {
        service.addresses().any(|backend| {
            backend.port() == listener.port()
                && survey.host.route(backend.ip()) == Some(Route::Local)
                && (listener.ip().is_unspecified() || listener.ip() == backend.ip())
        })
    };
    let strangers = Machine {
        listeners: machine.listeners.iter().copied().filter(|it| !is_backend(it)).collect(),
        redirects: machine.redirects.clone(),
        ..Machine::default()
    };
    let user = strangers.user_of(frontend, is_local)?;
    let otherwise = if frontend.ip().is_loopback() { "" } else { "list it as a backend, or " };
    Some(Finding::warning(
        CHECK,
        format!("{frontend} takes its new connections from {user}"),
        format!(
            "if apilb replaces it, stop it once its connections have ended; else {otherwise}move the frontend (`ss -ltnp sport = :{}` names a server)",
            frontend.port()
        ),
    ))
}
