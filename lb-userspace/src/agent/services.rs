//! The desired services, with the backends that discovery has found for them.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::Instant,
};

use super::desired::Desired;
use crate::{
    config::{Backend, BackendAddress, Service},
    datapath::Installed,
    discovery::Discovery,
    model::{
        Answers,
        sources::{Owned, Sources},
    },
    plan,
    store::StateDir,
    worker::Worker,
};

/// A desired state whose services have every backend by its IP address.
#[derive(Clone)]
pub(super) struct Resolved {
    pub desired: Arc<Desired>,
    pub sources: Arc<Sources>,
    /// The addresses whose routes a plan for it needs.
    pub addresses: Arc<BTreeSet<IpAddr>>,
}

pub(super) struct Services {
    /// `None` until the start has gone through.
    current: Option<Resolved>,
    /// What a change that is under way asks for.
    proposed: Option<Resolved>,
    discovery: Discovery,
    /// If the stored answers were lost: by id, each service that the agent started with, and the
    /// backends that the datapath had for it. They stand in until its look-ups have answered.
    adopted: BTreeMap<u64, (Service, Vec<Backend>)>,
    store: Worker<StateDir>,
    has_changed: bool,
}

impl Services {
    pub(super) fn new(
        first: &Desired,
        answers: Option<Answers>,
        installed: &Installed,
        store: Worker<StateDir>,
    ) -> Self {
        let adopt = |owned: Owned| {
            let id = owned.id();
            let own =
                installed.iter().filter(|(key, backend)| key.service == id && backend.was_listed());
            let backends = own.map(|(key, _)| BackendAddress::Ip(key.address).into()).collect();
            (id, (owned.service.clone(), backends))
        };
        let looked_up = first.applied.sources.iter().filter(|owned| owned.service.has_look_ups());
        let adopted = looked_up.filter(|_| answers.is_none()).map(adopt).collect();
        Self {
            current: None,
            proposed: None,
            discovery: Discovery::new(answers.unwrap_or_default()),
            adopted,
            store,
            has_changed: false,
        }
    }

    pub(super) fn current(&self) -> Option<&Resolved> {
        self.current.as_ref()
    }

    pub(super) fn proposed(&self) -> Option<&Resolved> {
        self.proposed.as_ref()
    }

    /// Starts the look-ups that `desired` needs, beside those of the current state.
    pub(super) fn propose(&mut self, desired: Arc<Desired>) {
        self.follow(self.current.as_ref().map(|current| current.desired.clone()), Some(desired));
    }

    /// Makes the proposed state the current one.
    pub(super) fn accept(&mut self) {
        let accepted = self.proposed.take().map(|proposed| proposed.desired);
        self.follow(accepted, None);
    }

    /// Forgets the proposed state, if there is one.
    pub(super) fn withdraw(&mut self) {
        if self.proposed.is_some() {
            self.follow(self.current.as_ref().map(|current| current.desired.clone()), None);
        }
    }

    /// Whether the current or the proposed state has changed since this was last asked.
    pub(super) fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    /// Waits for a look-up's finding, and takes it in. Returns when it came. Safe to cancel.
    pub(super) async fn next_finding(&mut self) -> Instant {
        self.discovery.next().await;
        let came = Instant::now();
        let desired = |resolved: &Option<Resolved>| resolved.as_ref().map(|it| it.desired.clone());
        self.follow(desired(&self.current), desired(&self.proposed));
        came
    }

    /// A name of the proposed state whose first answer is still worth waiting for.
    pub(super) fn pending_name(&self) -> Option<&str> {
        self.discovery.pending_name(&self.proposed.as_ref()?.desired.applied.sources)
    }

    pub(super) fn warnings(&self) -> BTreeSet<String> {
        self.discovery.warnings()
    }

    fn follow(&mut self, current: Option<Arc<Desired>>, proposed: Option<Arc<Desired>>) {
        let services = || {
            let states = current.iter().chain(&proposed);
            states.flat_map(|desired| desired.applied.sources.iter()).map(|owned| owned.service)
        };
        let latest = proposed.as_ref().or(current.as_ref());
        self.discovery.watch(services(), latest.map(|it| it.settings.profile).unwrap_or_default());
        self.adopted.retain(|_, (service, _)| {
            services().any(|wanted| wanted == service) && !self.discovery.has_answered(service)
        });
        self.current = current.map(|desired| self.resolve(desired));
        self.proposed = proposed.map(|desired| self.resolve(desired));
        self.has_changed = true;
        // A start that fails must leave the stored answers to the next.
        if self.current.is_some()
            && let Some(answers) = self.discovery.changed_answers()
        {
            self.store.submit(move |state_dir| {
                state_dir.save_answers(&answers).unwrap_or_else(|error| log::error!("{error:#}"));
            });
        }
    }

    fn resolve(&self, desired: Arc<Desired>) -> Resolved {
        let sources = desired.applied.sources.with_backends(|owned| {
            let adopted =
                self.adopted.get(&owned.id()).filter(|(service, _)| service == owned.service);
            self.discovery.backends(owned.service, adopted.map_or(&[], |(_, backends)| backends))
        });
        let addresses = Arc::new(plan::routes_needed(&sources, &desired.peers()));
        Resolved { desired, sources: Arc::new(sources), addresses }
    }
}
