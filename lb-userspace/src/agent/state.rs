//! The agent's state, and the steps that bring the kernel in line with it.

use std::{
    collections::{BTreeSet, HashMap, hash_map::Entry},
    mem,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Instant,
};

use anyhow::{Result, ensure};
use tokio::sync::mpsc;

use super::{desired::Desired, losses::Lookout, replicas::Ledger};
use crate::{
    agent::connection_log::Log,
    api::web::{Question, Web},
    config::{Config, HealthCheck, Name, ProbeKind, Service},
    datapath::{Datapath, Effort},
    discovery::Discovery,
    error,
    health::{Monitor, Target},
    host::{Host, Neighbour, NeighbourState, Netlink},
    model::{
        BackendKey,
        sources::{self, Sources},
    },
    plan::{self, Inputs, Plan},
    replication::Peers,
    store::StateDir,
};

pub struct Agent {
    pub desired: Desired,
    pub config_path: Option<PathBuf>,
    pub state_dir: StateDir,
    pub netlink: Netlink,
    pub host: Host,
    pub monitor: Monitor,
    pub discovery: Discovery,
    /// The desired services, with the backends that discovery found.
    pub resolved: Sources,
    pub datapath: Datapath,
    /// The last plan that went through.
    pub plan: Plan,
    /// Why the datapath lags behind, while it does.
    pub failure: Option<String>,
    /// The warnings that have been logged and still hold.
    pub logged: BTreeSet<String>,
    /// The main check of each service, removed ones that still have connections included.
    pub checks: HashMap<u64, HealthCheck>,
    pub lookout: Lookout,
    pub peers: Peers,
    pub ledger: Ledger,
    pub log: Log,
    pub web: Option<Web>,
    /// From the command line.
    pub default_metrics: Option<SocketAddr>,
    /// Where that asks for the status.
    pub questions: mpsc::Sender<Question>,
}

impl Agent {
    /// Reads the config file again. Returns the warnings.
    pub async fn reload(&mut self) -> Result<Vec<String>> {
        let result = self.try_reload().await;
        match &result {
            Ok(()) => log::info!("reloaded the config"),
            Err(error) => log::error!("keeping the running config: {error:#}"),
        }
        result.map(|()| self.warnings())
    }

    async fn try_reload(&mut self) -> Result<()> {
        let no_file = || {
            error::with_help(
                "the agent was started without a config file",
                "use `apilb apply`, or restart it with --config",
            )
        };
        let config = Config::load(self.config_path.as_ref().ok_or_else(no_file)?)?;
        if config.services.is_none()
            && !self.desired.supplied.sources.of(&sources::config()).is_empty()
        {
            // More likely a file caught while it is written.
            return Err(error::with_help(
                "the config file has no `services`",
                "to remove them all, write `services: []`",
            ));
        }
        // The file may name an interface that was made a moment ago.
        self.catch_up(true).await;
        plan::check_names(&config.settings, &self.host)?;
        let mut desired = self.desired.clone();
        desired.set_config(config, self.state_dir.path())?;
        let before = self.desired.settings.metrics;
        let mut result = self.serve_metrics(desired.settings.metrics).await;
        if result.is_ok() {
            result = self.change(desired, |_| Ok(())).await;
        }
        if result.is_err() {
            self.serve_metrics(before).await?;
        }
        result
    }

    pub async fn serve_metrics(&mut self, address: Option<SocketAddr>) -> Result<()> {
        let address = address.or(self.default_metrics);
        if self.web.as_ref().map(|web| web.address) != address {
            // The old one may have the same port.
            if let Some(old) = self.web.take() {
                old.stop().await;
            }
            if let Some(address) = address {
                self.web = Some(Web::start(address, self.questions.clone()).await?);
            }
        }
        Ok(())
    }

    /// Replaces the services of `source`. Returns the warnings.
    pub async fn apply(
        &mut self,
        source: &Name,
        services: Vec<Service>,
        peers: Vec<IpAddr>,
    ) -> Result<Vec<String>> {
        ensure!(
            *source != sources::config(),
            "the source name `config` is reserved for the config file"
        );
        let mut desired = self.desired.clone();
        desired.set_source(source, services, peers)?;
        desired.read_default_key(self.state_dir.path())?;
        self.change(desired, |agent| agent.state_dir.save(&agent.desired.supplied)).await?;
        log::info!(source:% = source; "applied the services of source `{source}`");
        Ok(self.warnings())
    }

    /// Stops, or resumes, giving a backend new connections, in every service. Returns the warnings.
    pub async fn drain(&mut self, backend: SocketAddr, draining: bool) -> Result<Vec<String>> {
        let mut desired = self.desired.clone();
        let was_drained = desired.supplied.drained.remove(&backend);
        let is_listed = self
            .resolved
            .iter()
            .any(|owned| owned.service.addresses().any(|listed| listed == backend));
        ensure!(was_drained || is_listed, "no service has the backend {backend}");
        desired.supplied.drained.extend(draining.then_some(backend));
        self.change(desired, |agent| agent.state_dir.save(&agent.desired.supplied)).await?;
        log::info!(
            "backend {backend} is {}",
            if draining { "draining" } else { "no longer draining" }
        );
        Ok(self.warnings())
    }

    /// Moves to `desired` and commits, or else goes back.
    async fn change(
        &mut self,
        desired: Desired,
        commit: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        let previous = mem::replace(&mut self.desired, desired);
        self.follow().await;
        let result = self.converge(Effort::AllOrNothing).await.and_then(|()| commit(self));
        if result.is_err() {
            self.desired = previous;
            self.follow().await;
            self.catch_up(false).await;
        }
        self.store_answers();
        result
    }

    /// Follows the desired services' names, and probes their backends.
    pub async fn follow(&mut self) {
        self.discovery.watch(&self.desired.supplied.sources).await;
        self.resolve();
    }

    /// Takes in what discovery has found. A new backend starts from the health that the datapath has for it.
    pub fn resolve(&mut self) {
        self.resolved =
            self.desired.supplied.sources.with_backends(|service| self.discovery.backends(service));
        self.aim_probes();
    }

    fn aim_probes(&mut self) {
        let (mut targets, held) = (HashMap::new(), self.datapath.held());
        self.checks.retain(|&service, _| held.iter().any(|key| key.service == service));
        for owned in self.resolved.iter() {
            self.checks.insert(owned.id(), owned.service.health.clone());
            for address in owned.service.addresses() {
                let state = self.datapath.last_health(BackendKey { service: owned.id(), address });
                targets.extend(
                    owned
                        .service
                        .checks()
                        .map(|check| (Target { backend: address, check: check.clone() }, state)),
                );
            }
        }
        // A removed backend can still die under its connections.
        for key in held {
            // What an earlier agent checked for a service that is gone is not known.
            let handshake = || HealthCheck { kind: ProbeKind::Tcp, ..HealthCheck::default() };
            let check = self.checks.entry(key.service).or_insert_with(handshake).clone();
            if let Entry::Vacant(unlisted) = targets.entry(Target { backend: key.address, check })
                && self
                    .datapath
                    .load_of(key)
                    .is_ok_and(|load| load.established > 0 || load.opening > 0)
            {
                unlisted.insert(self.datapath.last_health(key));
            }
        }
        self.monitor.watch(targets, plan::probe_ports(self.desired.settings.nat_ports));
    }

    /// Also forgets the answers that no service needs, so it must wait until a change stands or is undone.
    pub fn store_answers(&mut self) {
        if let Some(answers) = self.discovery.changed_answers()
            && let Err(error) = self.state_dir.save_answers(answers)
        {
            log::error!("{error:#}");
        }
    }

    pub async fn read_host(&mut self) -> Result<()> {
        let before = mem::replace(&mut self.host, self.netlink.snapshot().await?);
        let attached = self.datapath.attached();
        self.lookout.carriers.retain(|index, _| self.host.links.contains_key(index));
        for (&index, link) in &self.host.links {
            if link.is_running && !before.links.get(&index).is_some_and(|link| link.is_running) {
                self.lookout.carriers.insert(index, Instant::now());
            }
        }
        if before
            .gateway_routes
            .symmetric_difference(&self.host.gateway_routes)
            .any(|(_, gateway)| attached.uplinks.contains(&gateway.interface))
        {
            self.datapath.outdate_client_hops()?;
        }
        Ok(())
    }

    /// Takes in news of a neighbour, and says whether the way to a backend changed.
    pub fn note_neighbour(&mut self, neighbour: Neighbour, news: NeighbourState) -> bool {
        let mac = if let NeighbourState::Reachable(mac) = news { Some(mac) } else { None };
        let before = match mac {
            Some(mac) => self.host.neighbours.insert(neighbour, mac),
            None => self.host.neighbours.remove(&neighbour),
        };
        let moved = before.is_some() && before != mac && news != NeighbourState::Deleted;
        if moved
            && self.datapath.attached().uplinks.contains(&neighbour.interface)
            && let Err(error) = self.datapath.outdate_client_hops()
        {
            log::error!("{error:#}");
        }
        before != mac && self.host.is_next_hop(neighbour)
    }

    /// Plans, and makes the datapath follow.
    pub async fn converge(&mut self, effort: Effort) -> Result<()> {
        let (settings, sources) = (&self.desired.settings, &self.resolved);
        let (held, peers) = (self.datapath.held(), self.desired.peers());
        let needed = plan::routes_needed(sources, &held, &peers);
        self.host.routes.retain(|address, _| needed.contains(address));
        for address in needed {
            if !self.host.routes.contains_key(&address) {
                self.host.routes.insert(address, self.netlink.route(address).await?);
            }
        }
        let health = |backend, service: &_| self.monitor.health(backend, service).state;
        let attached = self.datapath.attached();
        let plan = plan::plan(&Inputs {
            settings,
            sources,
            host: &self.host,
            health: &health,
            recovered: &|backend, service| self.monitor.recovered(backend, service),
            held: &held,
            attached,
            peers: &peers,
            drained: &self.desired.supplied.drained,
        });
        self.datapath.apply(settings, &plan, effort)?;
        (self.plan, self.failure) = (plan, None);
        self.follow_peers()?;

        let warnings: BTreeSet<_> = self.warnings().into_iter().collect();
        for warning in warnings.difference(&self.logged) {
            log::warn!("{warning}");
        }
        self.logged = warnings;
        Ok(())
    }

    /// Converges when nobody waits for the result. A failure is logged once, and tried again later.
    pub async fn catch_up(&mut self, host_changed: bool) {
        let result = async {
            if host_changed || self.failure.is_some() {
                self.read_host().await?;
            }
            self.converge(Effort::Best).await
        };
        if let Err(error) = result.await {
            let failure = format!("cannot update the datapath: {error:#}");
            if self.failure.as_ref() != Some(&failure) {
                log::error!("{failure}");
            }
            self.failure = Some(failure);
        }
    }

    pub async fn keep_house(&mut self) {
        if let Err(error) = self.datapath.tidy().and_then(|()| self.sweep_replicas()) {
            log::error!("{error:#}");
        }
        if self.plan.backends.values().any(|backend| !backend.listed) {
            self.aim_probes();
        }
        if self.datapath.check_for_damage() || self.failure.is_some() {
            self.catch_up(true).await;
        } else if self.plan.is_ramping {
            self.catch_up(false).await;
        }
    }

    /// Removes the datapath if this process made it, and says whether it did.
    pub fn withdraw(self) -> Result<bool> {
        if self.datapath.was_adopted() { Ok(false) } else { self.datapath.remove().map(|()| true) }
    }
}
