//! A plan, with all that it was made from.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use anyhow::Result;
use lb_common::tcp::Mode;

use super::services::Resolved;
use crate::{
    config::Profile,
    datapath::Installed,
    health::Finding,
    host::Host,
    model::{
        BackendKey,
        health::{ClientPath, State},
        status::Peer,
        vip::VipStatus,
    },
    plan::{self, Attached, Conflicts, Inputs, Interfaces, Plan, VipRole, direct::Knowledge},
    replication::Setup,
};

/// A desired state, and a host that has its routes.
#[derive(Clone)]
pub(super) struct Basis {
    pub resolved: Resolved,
    pub host: Arc<Host>,
}

/// The health of each listed backend.
pub(super) type Findings = BTreeMap<BackendKey, Finding>;

/// The backends to which clients do not get through the usual way.
pub(super) type PathFindings = BTreeMap<BackendKey, PathFinding>;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct PathFinding {
    pub found: ClientPath,
    /// `Open` while the usual way is tried again.
    pub in_effect: ClientPath,
    /// The usual way.
    pub mode: Mode,
    /// Whether a handshake of the agent's own from the VIP has failed.
    pub is_vip_dropped: bool,
}

impl PathFinding {
    fn warning(self, key: BackendKey) -> String {
        let (source, cause) = match self.mode {
            Mode::SnatToVip => {
                ("the VIP", "a firewall, or a cloud's anti-spoofing, drops the VIP as a source")
            }
            Mode::LocalBackend | Mode::DirectLocal => (
                "their own addresses",
                "this host's firewall does not open the backend's port to them",
            ),
            _ if self.is_vip_dropped => (
                "this node's address",
                "a firewall, or a cloud's anti-spoofing, drops the answers to them, which come from the VIP",
            ),
            _ => (
                "`nat-addresses` or `nat-ports`",
                "a firewall drops those, or the backend has no route back to them",
            ),
        };
        let outcome = match (self.found, self.mode) {
            (ClientPath::Detour, Mode::SnatToVip) => {
                "They come from this node's address instead, and would not survive a move of the VIP"
            }
            (ClientPath::Detour, _) => "They come from this node's address instead",
            _ => "It gets connections only for want of another backend",
        };
        format!(
            "backend {} answers probes, but clients do not get through from {source}; most likely {cause}. {outcome}",
            key.address
        )
    }
}

impl Basis {
    pub(super) fn interfaces(&self, attached: &Attached) -> Interfaces {
        let Resolved { desired, sources, .. } = &self.resolved;
        Interfaces::choose(&desired.settings, sources, &self.host, attached).0
    }

    pub(super) fn plan(
        &self,
        findings: &Findings,
        paths: &PathFindings,
        (direct, conflicts): (&Knowledge, &Conflicts),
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
            client_path: &|key| paths.get(&key).map_or(ClientPath::Open, |path| path.in_effect),
            recovered: &|key| Some(now - findings.get(&key)?.recovered?),
            installed: &installed.keys().copied().collect(),
            attached,
            peers: &desired.peers(),
            has_key: desired.peer_key.is_some(),
            drained: &desired.applied.drained,
            direct,
            conflicts,
        })
    }
}

/// What the maps hold, or are about to.
pub(super) struct View {
    pub basis: Basis,
    pub findings: Findings,
    pub paths: PathFindings,
    pub plan: Arc<Plan>,
    /// Everything in it that is not as the operator asked.
    pub warnings: Vec<String>,
}

impl View {
    /// `others` are the warnings of discovery and of the probes.
    pub(super) fn new(
        basis: Basis,
        findings: Findings,
        mut paths: PathFindings,
        plan: Plan,
        others: impl IntoIterator<Item = String>,
    ) -> Self {
        let Resolved { desired, sources, .. } = &basis.resolved;
        paths.retain(|key, _| findings.contains_key(key));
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
        let is_replicated = !plan.replicated_frontends().is_empty();
        let replication = match (
            desired.settings.peer_key_file.is_some(),
            !plan.peers.is_empty(),
            has_vip,
        ) {
            (true, false, _) => Some("`peer-key-file` is set, but `peers` names no other node"),
            (true, true, false) if !is_replicated => Some(
                "no service has `nat-source: frontend` or `forwarding: direct`, so no connection is replicated",
            ),
            (false, true, true) if desired.peer_key.is_none() => Some(
                "there is no `peer-key-file`, so no connection survives a move of its frontend",
            ),
            _ => None,
        };
        let warnings = (desired.warnings.iter().chain(&plan.warnings).cloned())
            .chain(desired.not_understood())
            .chain(others)
            .chain(sources.iter().flat_map(|owned| owned.service.warnings()))
            .chain(denied)
            .chain(paths.iter().map(|(&key, path)| path.warning(key)))
            .chain(replication.map(str::to_owned))
            .collect();
        Self { basis, findings, paths, plan: Arc::new(plan), warnings }
    }

    /// Whether the node has `profile: worker`.
    pub(super) fn is_worker(&self) -> bool {
        self.basis.resolved.desired.settings.profile == Profile::Worker
    }

    /// Whether this host has an address of `vip`, unless the config has none.
    pub(super) fn holds_vip(&self) -> Option<bool> {
        let vip = self.basis.resolved.desired.settings.vip.as_ref()?;
        Some(vip.addresses.iter().any(|&address| self.basis.host.has_address(address)))
    }

    /// Who holds the VIP, by this host's addresses and by what `peers` have said.
    pub(super) fn vip_status(&self, peers: &[Peer]) -> Option<VipStatus> {
        let settings = &self.basis.resolved.desired.settings;
        let vip = settings.vip.as_ref()?;
        let is_v4 = vip.is_vrrp_v4(&settings.peers);
        let others: Vec<_> =
            self.plan.peers.keys().copied().filter(|it| it.is_ipv4() == is_v4).collect();
        let has_address = |address| self.basis.host.has_address(address);
        Some(VipStatus::new(vip.addresses.clone(), has_address, &others, peers))
    }

    /// Whom to replicate with, unless replication is off.
    pub(super) fn replication(&self) -> Option<Setup> {
        let (plan, desired) = (&self.plan, &self.basis.resolved.desired);
        desired.peer_key.clone().filter(|_| !plan.peers.is_empty()).map(|key| Setup {
            peers: plan.peers.clone(),
            port: desired.settings.peer_port,
            key,
            ports: plan.nat.vip_ports,
            frontends: plan.replicated_frontends(),
        })
    }

    /// Whether the service has backends for new connections, and remote clients get through to none.
    pub(super) fn is_blocked(&self, service: u64) -> bool {
        let is_blocked =
            |key| self.paths.get(key).is_some_and(|path| path.in_effect == ClientPath::Blocked);
        let pool = || {
            self.plan
                .backends
                .iter()
                .filter(|(key, backend)| key.service == service && backend.eligible)
        };
        !self.paths.is_empty() && pool().next().is_some() && pool().all(|(key, _)| is_blocked(key))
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
