//! The line in `juju status`.

use std::collections::BTreeMap;

use super::{provider::Decision, source};
use crate::model::{health::State, status::Status};

/// The state and its message. A unit is blocked only while it can serve nothing.
pub(super) fn describe(decision: &Decision, agent: Option<&Status>) -> (&'static str, String) {
    for problem in &decision.problems {
        log::warn!("{problem}");
    }
    let Some(agent) = agent else {
        return ("blocked", "the agent is not running; see `journalctl -u apilb`".to_owned());
    };
    let mut problems = decision.problems.clone();
    if !decision.has_endpoints {
        return if problems.is_empty() {
            ("waiting", "waiting for a relation that supplies endpoints".to_owned())
        } else {
            ("blocked", problems.join("; "))
        };
    }

    // Both requests of a control plane list the same backends.
    let (mut backends, mut readiness_unknown) = (BTreeMap::new(), false);
    for backend in agent
        .services
        .iter()
        .filter(|service| service.source == source())
        .flat_map(|service| &service.backends)
    {
        *backends.entry(backend.address).or_insert(true) &= backend.state == State::Up;
        readiness_unknown |= backend.readiness_unknown;
    }
    let summary = if decision.services.is_empty() {
        "standing by: the local apiserver keeps its port".to_owned()
    } else {
        format!("{}/{} backends up", backends.values().filter(|up| **up).count(), backends.len())
    };
    problems.extend(
        readiness_unknown
            .then(|| "readiness unknown without a certificate that they accept".to_owned()),
    );
    problems.extend(agent.warnings.first().cloned());
    ("active", [vec![summary], problems].concat().join("; "))
}
