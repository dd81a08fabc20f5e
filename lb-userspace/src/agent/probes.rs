//! Which backends are probed, and with which check.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use tokio::sync::mpsc;

use super::{services::Resolved, view::Findings};
use crate::{
    config::HealthCheck,
    datapath::{Conntrack, Installed},
    health::{Monitor, ProbeHandle, Report, Targets},
    host::Host,
    model::{BackendKey, health::State, sources::Sources},
    plan::{self, Plan},
};

/// A backend's main probe, and the limits of its check.
#[derive(Clone)]
pub(super) struct Probed {
    pub handle: ProbeHandle,
    pub reset_after: Option<Duration>,
    pub evict_after: Option<Duration>,
}

pub(super) struct Probes {
    monitor: Monitor,
    /// The main check of each service by its id, removed ones that still have connections included.
    checks: HashMap<u64, HealthCheck>,
    conntrack: Conntrack,
    has_changed: bool,
}

impl Probes {
    /// Pass what the receiver yields to [`record`](Self::record).
    pub(super) fn new(conntrack: Conntrack) -> (Self, mpsc::UnboundedReceiver<Report>) {
        let (monitor, reports) = Monitor::new();
        (Self { monitor, checks: HashMap::new(), conntrack, has_changed: false }, reports)
    }

    /// Probes the backends of `state`, and the removed ones that still have connections, since those
    /// can die too. A backend starts from the health that the datapath has for it.
    pub(super) fn aim(&mut self, state: &Resolved, installed: &Installed) {
        let mut targets = Targets::new();
        let in_table: BTreeSet<_> = installed.keys().map(|key| key.service).collect();
        self.checks.retain(|service, _| in_table.contains(service));
        for owned in state.sources.iter() {
            let service = owned.id();
            self.checks.insert(service, owned.service.health.clone());
            let with_state = |address| {
                let known = installed.get(&BackendKey { service, address });
                (address, known.map_or(State::Unknown, |backend| backend.health))
            };
            for check in owned.service.checks() {
                targets
                    .entry(check.clone())
                    .or_default()
                    .extend(owned.service.addresses().map(with_state));
            }
        }
        let table = self.conntrack.read();
        for (key, backend) in installed {
            // What an earlier agent checked for a service that is gone is not known.
            let check = self.checks.entry(key.service).or_insert_with(HealthCheck::tcp);
            if !targets.get(check).is_some_and(|backends| backends.contains_key(&key.address))
                && table
                    .load(backend.index)
                    .is_ok_and(|load| load.established > 0 || load.opening > 0)
            {
                targets.entry(check.clone()).or_default().insert(key.address, backend.health);
            }
        }
        self.monitor.watch(targets, state.desired.settings.profile);
        self.has_changed = true;
    }

    /// Sets the addresses and ports that probes come from.
    pub(super) fn set_origins(&self, state: &Resolved, host: &Host) {
        let sources = plan::probe_sources(&state.sources, &state.desired.peers(), host);
        self.monitor
            .dialer()
            .set_origins(plan::probe_ports(state.desired.settings.nat_ports), sources);
    }

    /// Whether probes may have begun or ended since this was last asked.
    pub(super) fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    pub(super) fn record(&mut self, report: Report) {
        self.monitor.record(report);
    }

    pub(super) fn monitor(&self) -> &Monitor {
        &self.monitor
    }

    pub(super) fn findings(&self, sources: &Sources) -> Findings {
        let mut findings = Findings::new();
        for owned in sources.iter() {
            let service = owned.id();
            findings.extend(owned.service.addresses().map(|address| {
                (BackendKey { service, address }, self.monitor.finding(address, owned.service))
            }));
        }
        findings
    }

    /// Those of the plan's backends that are probed.
    pub(super) fn of(&self, plan: &Plan) -> BTreeMap<BackendKey, Probed> {
        let probed = |&key: &BackendKey| {
            let check = self.checks.get(&key.service)?;
            let handle = self.monitor.handle(key.address, check)?.clone();
            Some((
                key,
                Probed {
                    handle,
                    reset_after: self.monitor.silence_limit(check),
                    evict_after: check.eviction_limit(),
                },
            ))
        };
        plan.backends.keys().filter_map(probed).collect()
    }
}
