//! A plan, with all that it was made from.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use anyhow::Result;

use super::services::Resolved;
use crate::{
    datapath::Installed,
    health::Finding,
    host::Host,
    model::{BackendKey, health::State},
    plan::{self, Attached, Inputs, Interfaces, Plan, VipRole},
};

/// A desired state, and a host that has its routes.
#[derive(Clone)]
pub(super) struct Basis {
    pub resolved: Resolved,
    pub host: Arc<Host>,
}

/// The health of each listed backend.
pub(super) type Findings = BTreeMap<BackendKey, Finding>;

impl Basis {
    pub(super) fn interfaces(&self, attached: &Attached) -> Interfaces {
        let Resolved { desired, sources, .. } = &self.resolved;
        Interfaces::choose(&desired.settings, sources, &self.host, attached).0
    }

    pub(super) fn plan(
        &self,
        findings: &Findings,
        installed: &Installed,
        attached: &Attached,
        now: Instant,
    ) -> Plan {
        let Resolved { desired, sources, .. } = &self.resolved;
        plan::plan(&Inputs {
            settings: &desired.settings,
            sources,
            host: &self.host,
            health: &|key| findings.get(&key).map_or(State::Unknown, |found| found.health.state),
            recovered: &|key| Some(now - findings.get(&key)?.recovered?),
            installed: &installed.keys().copied().collect(),
            attached,
            peers: &desired.peers(),
            drained: &desired.applied.drained,
        })
    }
}

/// What the maps hold, or are about to.
pub(super) struct View {
    pub basis: Basis,
    pub findings: Findings,
    pub plan: Arc<Plan>,
    /// Everything in it that is not as the operator asked.
    pub warnings: Vec<String>,
}

impl View {
    /// `look_ups` are the warnings of discovery.
    pub(super) fn new(
        basis: Basis,
        findings: Findings,
        plan: Plan,
        look_ups: impl IntoIterator<Item = String>,
    ) -> Self {
        let Resolved { desired, sources, .. } = &basis.resolved;
        let denied = sources.iter().filter(|owned| {
            let service = owned.id();
            let is_denied = |address| {
                findings
                    .get(&BackendKey { service, address })
                    .is_some_and(|it| it.health.readiness_unknown)
            };
            !owned.service.health.accept_denial && owned.service.addresses().any(is_denied)
        });
        let denied = denied.map(|owned| {
            format!(
                "service `{}`: probes are denied, which shows that a backend is alive but not whether it is ready; give `health` a client certificate",
                owned.service.name
            )
        });
        let has_vip = plan.frontends.values().any(|frontend| frontend.vip_role != VipRole::None);
        let replication =
            match (desired.settings.peer_key_file.is_some(), !plan.peers.is_empty(), has_vip) {
                (true, false, _) => Some("`peer-key-file` is set, but `peers` names no other node"),
                (true, true, false) => {
                    Some("no service has `nat-source: frontend`, so no connection is replicated")
                }
                (false, true, true) if desired.peer_key.is_none() => Some(
                    "there is no `peer-key-file`, so no connection survives a move of its frontend",
                ),
                _ => None,
            };
        let warnings = (desired.warnings.iter().chain(&plan.warnings).cloned())
            .chain(desired.not_understood())
            .chain(look_ups)
            .chain(sources.iter().flat_map(|owned| owned.service.warnings()))
            .chain(denied)
            .chain(replication.map(str::to_owned))
            .collect();
        Self { basis, findings, plan: Arc::new(plan), warnings }
    }
}

/// Why a part of the datapath lags behind, while it does.
#[derive(Default)]
pub(super) struct Failure(Option<String>);

impl Failure {
    /// Takes in the outcome of a try. A failure is logged once, however often it repeats.
    pub(super) fn record<T>(&mut self, outcome: Result<T>) -> Option<T> {
        let failure = outcome.as_ref().err().map(|error| format!("{error:#}"));
        if failure != self.0 {
            self.0 = failure;
            self.warning().inspect(|warning| log::error!("{warning}"));
        }
        outcome.ok()
    }

    pub(super) fn cause(&self) -> Option<&str> {
        self.0.as_deref()
    }

    pub(super) fn warning(&self) -> Option<String> {
        self.cause().map(|cause| format!("cannot update the datapath: {cause}"))
    }
}
