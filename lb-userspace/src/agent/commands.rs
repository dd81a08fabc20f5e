//! The agent's side of each command. Each is a task on the API's thread, so one that waits holds up
//! neither the loop nor `status`.

use std::{
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use anyhow::{Context as _, Result, ensure};
use serde_json::Value;
use tokio::sync::{Mutex as AsyncMutex, MutexGuard};

use super::{
    Options,
    change::{Change, Kind, Refusal},
    desired::{self, CheckedConfig, Desired},
    event::{Event, Events},
    peer_commands,
    snapshot::Reader,
};
use crate::{
    api::{
        control::{Progress, Request},
        web::Web,
    },
    config::{Config, Name, Service},
    error,
    model::{
        BackendKey,
        health::Cause,
        sources,
        status::{RefusedReload, Status},
        vip::Standing,
    },
    plan::resets::Order,
    store, vip,
    worker::{self, lock},
};

/// How long a file may block. The next reload may then find another one in its place.
const READ_TIMEOUT: Duration = Duration::from_mins(1);

pub(super) struct Commands {
    agent: Events,
    reader: Reader,
    state_dir: PathBuf,
    config_path: Option<PathBuf>,
    default_metrics: Option<SocketAddr>,
    /// The state of the last change that went through.
    desired: Mutex<Arc<Desired>>,
    refused_reload: Mutex<Option<RefusedReload>>,
    /// Taken by a reload before it reads the file, so that an older file cannot overtake a newer one.
    reloads: Queue<()>,
    /// Taken by every change, with the server of the metrics, which a reload may move.
    changes: Queue<Option<Web>>,
}

/// A lock that tells those who wait for it what its holder waits for.
struct Queue<T> {
    lock: AsyncMutex<T>,
    holder: Progress,
}

impl<T> Queue<T> {
    fn new(value: T) -> Self {
        Self { lock: AsyncMutex::new(value), holder: Progress::default() }
    }

    async fn enter(&self, progress: &Progress) -> MutexGuard<'_, T> {
        let (holder, own) = (self.holder.clone(), progress.clone());
        progress.set_with(move || {
            Some(format!("an earlier command, which waits for {}", holder.get()?))
        });
        let guard = self.lock.lock().await;
        progress.set_with(|| None);
        self.holder.set_with(move || own.get());
        guard
    }
}

impl Commands {
    /// `desired` takes effect with [`start`](Self::start).
    pub(super) fn new(
        agent: Events,
        reader: Reader,
        desired: Desired,
        state_dir: PathBuf,
        options: Options,
    ) -> Self {
        Self {
            agent,
            reader,
            state_dir,
            config_path: options.config_path,
            default_metrics: options.default_metrics,
            desired: Mutex::new(Arc::new(desired)),
            refused_reload: Mutex::new(None),
            reloads: Queue::new(()),
            changes: Queue::new(None),
        }
    }

    pub(super) fn state_dir(&self) -> &Path {
        &self.state_dir
    }

    pub(super) async fn start(self: &Arc<Self>) -> Result<()> {
        let (progress, desired) = (Progress::default(), self.desired());
        let mut web = self.changes.enter(&progress).await;
        self.serve_metrics(&mut web, desired.settings.metrics).await?;
        match self.submit(desired, Kind::Start, &progress).await {
            Err(Refusal::Unchanged(error) | Refusal::Unwritten(error)) => Err(error),
            Ok(()) => Ok(()),
        }
    }

    pub(super) async fn respond(
        self: Arc<Self>,
        request: Request,
        progress: Progress,
    ) -> Result<Value> {
        match request {
            Request::Status => return Ok(serde_json::to_value(self.status().await?)?),
            Request::Settings => return Ok(serde_json::to_value(&self.desired().settings)?),
            Request::Standing { addresses } => {
                let (status, desired) = (self.status().await?, self.desired());
                return Ok(serde_json::to_value(Standing::new(
                    &status,
                    &desired.settings,
                    &desired.applied.sources,
                    &addresses,
                ))?);
            }
            Request::Sources => return Ok(serde_json::to_value(&self.desired().applied.sources)?),
            Request::Reload => self.reload(&progress).await?,
            Request::Apply { source, services, peers } => {
                self.apply(source, services, peers, &progress).await?;
            }
            Request::Drain { backend, draining } => {
                self.drain(backend, draining, None, &progress).await?;
            }
            Request::DrainWithin { backend, timeout } => {
                let deadline =
                    SystemTime::now().checked_add(timeout).context("the timeout is too long")?;
                self.drain(backend, true, Some(deadline), &progress).await?;
            }
            Request::Rebalance { source, service, backend, count } => {
                let key = BackendKey {
                    service: sources::service_id(&source, &service),
                    address: backend,
                };
                return Ok(self.rebalance(key, count).await?.into());
            }
            Request::Peers(request) => {
                progress.set("the peers");
                let answers =
                    peer_commands::ask_all(&self.reader.snapshot()?.view, &request).await?;
                return Ok(serde_json::to_value(answers)?);
            }
        }
        Ok(self.reader.snapshot()?.warnings().cloned().collect())
    }

    async fn status(&self) -> Result<Status> {
        let refused_reload = lock(&self.refused_reload).clone();
        self.reader.status(refused_reload).await
    }

    fn desired(&self) -> Arc<Desired> {
        lock(&self.desired).clone()
    }

    /// Reads the config file again.
    async fn reload(self: &Arc<Self>, progress: &Progress) -> Result<()> {
        // With no file there is nothing that the next start could stumble over, so `status` stays quiet.
        let path = self.config_path.clone().ok_or_else(|| {
            error::with_help(
                "the agent was started without a config file",
                "use `apilb apply`, or restart it with --config",
            )
        });
        let path =
            path.inspect_err(|error| log::error!("keeping the running config: {error:#}"))?;
        let _turn = self.reloads.enter(progress).await;
        let outcome = self.load_config(path, progress).await;
        let mut refused = lock(&self.refused_reload);
        *refused = outcome.as_ref().err().map(|error| RefusedReload {
            error: format!("{error:#}"),
            since: refused.take().map_or_else(
                || humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
                |earlier| earlier.since,
            ),
        });
        match &outcome {
            Ok(()) => log::info!("reloaded the config"),
            Err(error) => log::error!("keeping the running config: {error:#}"),
        }
        outcome
    }

    async fn load_config(self: &Arc<Self>, path: PathBuf, progress: &Progress) -> Result<()> {
        let what = format!("the config file {}, or a file that it names", path.display());
        let state_dir = self.state_dir.clone();
        let config =
            read(what, progress, move || CheckedConfig::new(Config::load(&path)?, &state_dir))
                .await?;
        let mut web = self.changes.enter(progress).await;
        let before = self.desired();
        if !config.has_services() && !before.applied.sources.of(&sources::config()).is_empty() {
            // More likely a file caught while it is written.
            return Err(error::with_help(
                "the config file has no `services`",
                "to remove them all, write `services: []`",
            ));
        }
        let mut desired = Desired::clone(&before);
        desired.set_config(config)?;
        if let Some(vip) = &desired.settings.vip
            && desired.settings.vip != before.settings.vip
        {
            // Otherwise `apilb vip` would keep the old addresses, while the frontends have moved on.
            vip::check_interfaces(vip).await?;
        }
        let mut outcome = self.serve_metrics(&mut web, desired.settings.metrics).await;
        if outcome.is_ok() {
            outcome = self.change(desired, Kind::Reload, progress).await;
        }
        if outcome.is_err() {
            self.serve_metrics(&mut web, before.settings.metrics).await?;
        }
        outcome
    }

    async fn serve_metrics(
        self: &Arc<Self>,
        web: &mut Option<Web>,
        address: Option<SocketAddr>,
    ) -> Result<()> {
        let address = address.or(self.default_metrics);
        if web.as_ref().map(Web::address) != address {
            // The old one may have the same port.
            if let Some(old) = web.take() {
                old.stop().await;
            }
            if let Some(address) = address {
                let this = self.clone();
                let status = move || {
                    let this = this.clone();
                    async move { this.status().await }
                };
                *web = Some(Web::start(address, status).await?);
            }
        }
        Ok(())
    }

    /// Replaces the services of `source`.
    async fn apply(
        &self,
        source: Name,
        services: Vec<Service>,
        peers: Vec<IpAddr>,
        progress: &Progress,
    ) -> Result<()> {
        ensure!(
            source != sources::config(),
            "the source name `config` is reserved for the config file"
        );
        // The charm leaves a key in the state directory before it applies its services.
        let (reads_key, state_dir) =
            (self.desired().settings.peer_key_file.is_none(), self.state_dir.clone());
        let what = "the files that the services name, or the peer key".to_owned();
        let (services, key, damage) = read(what, progress, move || {
            desired::check_files(&services)?;
            let key = reads_key.then(|| desired::default_key(&state_dir)).transpose()?;
            Ok((services, key, store::damaged_copies(&state_dir)))
        })
        .await?;
        let _turn = self.changes.enter(progress).await;
        let mut desired = Desired::clone(&self.desired());
        desired.applied.replace(&source, services, peers)?;
        desired.damage = damage;
        if let Some(key) = key.filter(|_| desired.settings.peer_key_file.is_none()) {
            desired.peer_key = key;
        }
        self.change(desired, Kind::Apply, progress).await?;
        log::info!(source:% = source; "applied the services of source `{source}`");
        Ok(())
    }

    /// Stops, or resumes, giving a backend new connections, in every service. A drain with no
    /// `deadline` keeps the one that it has.
    async fn drain(
        &self,
        backend: SocketAddr,
        draining: bool,
        deadline: Option<SystemTime>,
        progress: &Progress,
    ) -> Result<()> {
        let _turn = self.changes.enter(progress).await;
        let mut desired = Desired::clone(&self.desired());
        let was_drained = desired.applied.drained.remove(&backend);
        // One that was removed may still have connections.
        let is_listed =
            self.reader.snapshot()?.view.plan.backends.keys().any(|key| key.address == backend);
        ensure!(was_drained || is_listed, "no service has the backend {backend}");
        desired.applied.drained.extend(draining.then_some(backend));
        desired.applied.drain_deadlines.retain(|&other, _| draining || other != backend);
        desired.applied.drain_deadlines.extend(deadline.map(|deadline| (backend, deadline)));
        self.change(desired, Kind::Apply, progress).await?;
        log::info!(
            "backend {backend} is {}",
            if draining { "draining" } else { "no longer draining" }
        );
        Ok(())
    }

    /// Drops each drain's deadline once it has no connection left to reset, for as long as the agent
    /// runs. The first release refuses a file that has one.
    pub(super) async fn forget_deadlines(self: Arc<Self>) {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            if self.desired().applied.drain_deadlines.is_empty() {
                continue;
            }
            let (progress, table) = (Progress::default(), self.reader.conntrack.read());
            let _turn = self.changes.enter(&progress).await;
            let (before, Some(context)) = (self.desired(), self.reader.contexts.latest()) else {
                continue;
            };
            let mut desired = Desired::clone(&before);
            desired.applied.drain_deadlines.retain(|&backend, _| {
                let mut own = context.installed.iter().filter(|(key, _)| key.address == backend);
                own.any(|(_, it)| {
                    table.load(it.index).is_ok_and(|load| load.balanced() > 0 || load.opening > 0)
                })
            });
            if desired.applied.drain_deadlines != before.applied.drain_deadlines {
                // The next round tries again.
                let _ = self.change(desired, Kind::Apply, &progress).await;
            }
        }
    }

    /// Resets some of a backend's connections, and returns how many.
    async fn rebalance(&self, key: BackendKey, count: u32) -> Result<usize> {
        let context = self.reader.contexts.latest().context("the agent is starting")?;
        let index = context
            .index(key)
            .with_context(|| format!("the service has no backend {}", key.address))?;
        ensure!(
            context.view.plan.has_alternative_to(key),
            "no other backend than {} is up",
            key.address
        );
        let order =
            Order::new(key, index, Cause::Rebalanced, "`apilb rebalance` asked for it".to_owned());
        let receipt =
            self.reader.resets.order([Order { count: count as usize, ..order }]).remove(0);
        receipt.await.context("the resets failed; the agent's log says why")
    }

    /// Moves to `desired`, or else stays with, or goes back to, the state before. The caller has its turn.
    async fn change(&self, desired: Desired, kind: Kind, progress: &Progress) -> Result<()> {
        let before = self.desired();
        match self.submit(Arc::new(desired), kind, progress).await {
            Ok(()) => Ok(()),
            Err(Refusal::Unchanged(error)) => Err(error),
            Err(Refusal::Unwritten(error)) => {
                // If this fails too, the loop keeps trying, and the status says so.
                let _ = self.submit(before, kind, progress).await;
                Err(error)
            }
        }
    }

    async fn submit(
        &self,
        desired: Arc<Desired>,
        kind: Kind,
        progress: &Progress,
    ) -> Result<(), Refusal> {
        let (change, outcome) = Change::new(desired.clone(), kind, progress.clone());
        self.agent.send(Event::Change(change));
        let outcome = outcome.await.expect("the loop answers every change");
        if !matches!(outcome, Err(Refusal::Unchanged(_))) {
            *lock(&self.desired) = desired;
        }
        outcome
    }
}

/// Runs `read`, which may block on the files that `what` describes.
async fn read<T: Send + 'static>(
    what: String,
    progress: &Progress,
    read: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    progress.set(what.clone());
    let reading = tokio::time::timeout(READ_TIMEOUT, worker::read_files(what.clone(), read)).await;
    reading.ok().with_context(|| format!("gave up waiting for {what}"))?
}
