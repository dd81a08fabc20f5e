//! From a draft to a service that serves, or to the reason why there is none.

use std::net::SocketAddr;

use anyhow::Result;

use super::{clients::Clients, draft::Draft, frontends, notes::Notes};
use crate::{
    config::{APISERVER_PORT, HealthCheck, Name, Port, Prefix, ProbeKind, Service},
    error,
};

const MAX_WEIGHT: u32 = 1000;
const USE_OWN_ADDRESS: &str =
    "write this node's own address in its place, and see that the server listens there";

/// `bound` has the addresses that any part of the file binds.
pub(super) fn finish(
    mut draft: Draft,
    bound: &[SocketAddr],
    earlier: &[Service],
    notes: &mut Notes,
) -> Result<Option<Service>> {
    if draft.tls[0] != draft.tls[1] {
        draft.leave_out("only one side of it uses TLS, and apilb passes bytes through");
    }
    if let Some((place, port)) = draft.loopback_backend.take() {
        let cause = format!("{place}: a backend cannot be on a loopback address");
        // A local web application is no reason to refuse the rest of the file.
        if draft.backends.is_empty() && port != APISERVER_PORT {
            draft.leave_out(format!("{cause}; {USE_OWN_ADDRESS}"));
        }
        draft.fail(cause, USE_OWN_ADDRESS);
    }
    let service = match (draft.left_out.take(), draft.failure.take()) {
        (Some(reason), _) => Err(reason),
        (None, Some(failure)) => {
            return Err(error::with_help(error::printable(&failure.cause), failure.advice));
        }
        (None, None) => build(&mut draft, bound, earlier),
    };
    let Draft { place, name, .. } = &draft;
    match service {
        Ok(service) => {
            advise(&mut draft, &service);
            notes.append(draft.notes);
            Ok(Some(service))
        }
        Err(reason) => {
            let port = draft.listeners.first().map(|it| format!(" on port {}", it.port()));
            let port = port.unwrap_or_default();
            notes.add(place, format_args!("`{name}`{port} is left out: {reason}"));
            Ok(None)
        }
    }
}

fn build(draft: &mut Draft, bound: &[SocketAddr], earlier: &[Service]) -> Result<Service, String> {
    let heaviest = draft.backends.iter().map(|backend| backend.weight.0).max();
    let heaviest = heaviest.ok_or("it has no backend")?;
    if heaviest == 0 {
        return Err("all its servers are disabled".to_owned());
    }
    let mut name: Name = draft.name.trim().parse()?;
    if earlier.iter().any(|other| other.name == name) {
        name = format!("{name}-{}", earlier.len() + 1).parse()?;
    }
    draft.name = name.to_string();
    let frontends = frontends::choose(draft, bound)?;
    let mut checks = checks(draft);
    let mut service = Service {
        backends: draft.backends.clone(),
        algorithm: draft.algorithm,
        sticky: draft.sticky,
        slow_start: draft.slow_start.map(|period| period.to_string().parse()).transpose()?,
        allow: (draft.allow != Clients::everyone())
            .then(|| draft.allow.networks().iter().copied().map(Prefix).collect()),
        health: checks.remove(0),
        extra_health: checks,
        ..Service::new(name, frontends, Vec::new())
    };
    for backend in &mut service.backends {
        backend.weight.0 = backend.weight.0.div_ceil(heaviest.div_ceil(MAX_WEIGHT));
    }
    service.validate(earlier).map_err(|error| error.root_cause().to_string()).map(|()| service)
}

/// The proxy's checks, but for an apiserver our own. There is at least one.
fn checks(draft: &mut Draft) -> Vec<HealthCheck> {
    let Draft { place, name, backends, notes, .. } = draft;
    let all_use = |wanted| backends.iter().all(|backend| backend.address.port() == wanted);
    let mut checks = draft.checks.clone();
    for check in &mut checks {
        check.port.take_if(|&mut Port(port)| all_use(port));
    }
    let readyz = checks.iter().find(|check| {
        check.port.is_none() && check.kind == ProbeKind::Https && check.path.starts_with("/readyz")
    });
    let is_plain_http = checks.iter().any(|it| it.port.is_none() && it.kind == ProbeKind::Http);
    let is_apiserver = (all_use(APISERVER_PORT) && !is_plain_http) || readyz.is_some();
    let is_quick_by_choice = draft.asks_for_tcp_check && checks == [HealthCheck::tcp()];
    if is_quick_by_choice || !is_apiserver {
        if draft.accepts_redirects && checks.iter().any(|it| it.kind != ProbeKind::Tcp) {
            notes.add(place, format_args!("unlike HAProxy's, the check of `{name}` fails on a redirect; see that its `path` answers with 2xx"));
        }
        if is_apiserver || checks[0].kind == ProbeKind::Https {
            notes.add(place, format_args!("if `{name}` leads to apiservers, remove its `health`: the default asks /readyz, and so notices a shutdown in time"));
        }
        return checks;
    }
    notes.add(place, format_args!("`{name}` leads to apiservers, so it gets the quick default check of /readyz in place of the proxy's"));
    let mut default = HealthCheck::default();
    if let Some(readyz) = readyz {
        // Its query may exclude some of the apiserver's checks.
        default.path.clone_from(&readyz.path);
    }
    // A check of another port asks about something else, such as the node's maintenance.
    checks.retain(|check| check.port.is_some());
    checks.insert(0, default);
    checks
}

fn advise(Draft { place, tls, notes, .. }: &mut Draft, service: &Service) {
    if tls[0] {
        notes.add(
            place,
            "TLS now passes through, so each backend's certificate must name the frontends",
        );
    }
    if service.slow_start.is_some() && service.ramp().is_none() {
        notes.add(place, "`slow-start` takes effect only with `algorithm: least-connections`");
    }
    if !service.is_exposed() {
        notes.add(place, "if every node of a cluster gets this config, add `profile: worker`");
    }
    // Its own notes say why a service admits nobody.
    for warning in (Service { allow: None, ..service.clone() }).warnings() {
        notes.add(place, warning);
    }
}
