//! Whether clients' packets come here, and whom a frontend takes them from.

use std::net::SocketAddr;

use super::{Finding, Survey};
use crate::{
    config::Service,
    host::{Route, machine::Machine},
};

pub(super) fn check(survey: &Survey, machine: &Machine) -> Vec<Finding> {
    let mut findings = Vec::new();
    for owned in survey.sources.iter() {
        for (frontend, is_local) in survey.frontends(owned) {
            findings.push(address(survey, frontend, is_local));
            findings.extend(shadow(survey, machine, owned.service, frontend, is_local));
        }
    }
    findings
}

fn address(survey: &Survey, frontend: SocketAddr, is_local: bool) -> Finding {
    const CHECK: &str = "frontend";
    if is_local {
        return Finding::ok(CHECK, format!("{frontend} is on an address of this host"));
    }
    let address = frontend.ip();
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
    Some(Finding::warning(
        CHECK,
        format!("{frontend} takes its new connections from {user}"),
        format!(
            "if apilb replaces it, stop it once its connections have ended; else list it as a backend, or move the frontend (`ss -ltnp sport = :{}` names a server)",
            frontend.port()
        ),
    ))
}
