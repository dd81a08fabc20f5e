//! Which backends are probed, and with which check.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use tokio::sync::mpsc;

use super::{services::Resolved, view::Findings};
use crate::{
    config::HealthCheck,
    datapath::{Conntrack, Installed},
    health::{Monitor, Report, Targets},
    model::{BackendKey, health::State, sources::Sources},
    plan,
};

pub(super) struct Probes {
    monitor: Monitor,
    /// The main check of each service by its id, removed ones that still have connections included.
    checks: HashMap<u64, HealthCheck>,
    conntrack: Conntrack,
}

impl Probes {
    /// Pass what the receiver yields to [`record`](Self::record).
    pub(super) fn new(conntrack: Conntrack) -> (Self, mpsc::UnboundedReceiver<Report>) {
        let (monitor, reports) = Monitor::new();
        (Self { monitor, checks: HashMap::new(), conntrack }, reports)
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
        self.monitor.watch(targets, plan::probe_ports(state.desired.settings.nat_ports));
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

    /// The main check of the service with this id.
    pub(super) fn check(&self, service: u64) -> Option<&HealthCheck> {
        self.checks.get(&service)
    }

    /// How long a backend of that service may be silent, unless for ever.
    pub(super) fn silence_limit(&self, service: u64) -> Option<Duration> {
        self.check(service)?.silence_limit()
    }
}
