//! The line in `juju status`.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    decision::Decision,
    facts::Facts,
    host::{self, Host},
    source,
};
use crate::model::{
    health::State,
    status::{Service, Status},
};

/// The unit's state, and its message.
pub(super) type Line = (&'static str, String);

/// A unit is `active` only while its clients are served, at the address that the options name.
pub(super) fn describe(facts: Facts, decision: &Decision, agent: &Status) -> Line {
    let services: Vec<_> = agent.services.iter().filter(|it| it.source == source()).collect();
    let mut faults = decision.memory.lacks.clone();
    faults.extend(agent.check_live().err().map(|error| error.to_string()));
    faults.extend(services.iter().filter(|service| service.blocked).map(|service| {
        format!("clients get through to no backend of {}; run the doctor action", service.name)
    }));
    if !services.is_empty() && agent.interfaces.is_empty() {
        faults.push("the agent is on no interface".to_owned());
    }
    let is_down = |service: &&Service| {
        !service.serving || service.backends.iter().all(|backend| backend.state != State::Up)
    };
    let state = if !faults.is_empty() || (!decision.has_endpoints && !decision.problems.is_empty())
    {
        "blocked"
    } else if !decision.has_endpoints
        || !decision.awaited.is_empty()
        || services.iter().any(is_down)
    {
        "waiting"
    } else {
        "active"
    };

    let mut parts = faults;
    parts.extend(decision.awaited.iter().cloned());
    if decision.has_endpoints {
        parts.extend(summary(decision, &services));
    } else if decision.problems.is_empty() {
        parts.push("waiting for a relation that supplies endpoints".to_owned());
    }
    for problem in decision.problems.iter().chain(&decision.notes) {
        log::warn!("{problem}");
        parts.push(problem.clone());
    }
    parts.extend(advice(facts, decision));
    if services.iter().flat_map(|service| &service.backends).any(|it| it.readiness_unknown) {
        parts.push("readiness unknown without a certificate that they accept".to_owned());
    }
    parts.extend(agent.warnings.first().cloned().filter(|_| decision.has_endpoints));
    let mut said = BTreeSet::new();
    parts.retain(|part| said.insert(part.clone()));
    (state, parts.join("; "))
}

/// The backends, and the addresses at which the unit serves them.
fn summary(decision: &Decision, services: &[&Service]) -> Vec<String> {
    if services.is_empty() {
        let is_fine = decision.memory.lacks.is_empty();
        return Vec::from_iter(
            is_fine.then(|| "standing by: the local apiserver keeps its port".to_owned()),
        );
    }
    // Both requests of a control plane list the same backends.
    let mut backends = BTreeMap::new();
    for backend in services.iter().flat_map(|service| &service.backends) {
        *backends.entry(backend.address).or_insert(true) &= backend.state == State::Up;
    }
    let up = backends.values().filter(|up| **up).count();
    let draining = services.iter().flat_map(|service| &service.backends).filter(|it| it.draining);
    let draining = match draining.map(|backend| backend.address).collect::<BTreeSet<_>>().len() {
        0 => String::new(),
        count => format!(", {count} draining"),
    };

    // A service that is kept for a lost relation is in no report.
    let (report, ports) = (&decision.fleet.report, decision.ports());
    let is_here = |host: &Host| report.serves.iter().any(|(served, _)| served == host);
    let answered = decision.in_use.iter().filter(|endpoint| {
        is_here(&endpoint.0) && ports.contains(&endpoint.1) && !report.lacks.contains(endpoint)
    });
    let mut served: Vec<_> = answered.map(|(host, port)| host.with_port(*port)).collect();
    if served.is_empty() {
        let frontends = services.iter().flat_map(|service| &service.frontends);
        served = frontends.collect::<BTreeSet<_>>().into_iter().map(ToString::to_string).collect();
    }
    vec![
        format!("{up}/{} backends up{draining}", backends.len()),
        format!("serving {}", served.join(", ")),
    ]
}

/// What the operator may want to put right, though all is served.
fn advice(facts: Facts, decision: &Decision) -> impl Iterator<Item = String> {
    let Facts { model, options, .. } = facts;
    let retired = decision.retired(facts);
    let retired = (!retired.is_empty())
        .then(|| format!("also {}, until release-address", host::join(retired)));
    let unfloated: Vec<&Host> = options.vips.iter().chain(&options.dns).collect();
    let unfloated = (!unfloated.is_empty() && !model.has_hacluster())
        .then(|| format!("{} is not used without hacluster", host::join(unfloated)));
    retired.into_iter().chain(unfloated)
}
