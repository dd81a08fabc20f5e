//! The agent's state as others see it. The loop publishes a snapshot after each event, and a reader
//! adds the datapath's counters as they are at that moment.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use lb_common::{
    counters::{DropReason, Path},
    layout::{BackendFlags, Load, SynCounts, guard_limit},
};
use tokio::sync::watch;

use super::{context::Contexts, resets::Resets, view::View};
use crate::{
    config::{Forwarding, Mode},
    datapath::{Attachment, Conntrack, Counters, HookReport, Installed},
    model::{
        BackendKey,
        sources::Owned,
        status::{self, RefusedReload, Status},
    },
    plan::{Reach, Role, VipRole},
    replication::PeerStatus,
    worker,
};

/// The loop publishes more often than this, so a snapshot of this age means that it has stopped.
const STALE_AFTER: Duration = Duration::from_secs(3);
/// How long a reader waits for a new snapshot in place of a stale one. The whole process may just
/// have woken from a pause.
const WAKE_UP_TIMEOUT: Duration = Duration::from_millis(500);
/// A wait is listed in the status after the first of these, and is a warning after the second.
const LISTED_WAIT: Duration = Duration::from_secs(1);
const ALARMING_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct Snapshot {
    pub view: Arc<View>,
    pub hooks: Arc<HookReport>,
    pub installed: Arc<Installed>,
    /// Why the datapath lags behind.
    pub failures: Vec<String>,
    pub taken: Instant,
    pub longest_pause: Duration,
}

impl Snapshot {
    /// Everything that is not as the operator asked.
    pub(super) fn warnings(&self) -> impl Iterator<Item = &String> {
        self.failures.iter().chain(&self.view.warnings).chain(&self.hooks.warnings)
    }
}

/// The loop's end of the snapshots.
pub(super) struct Publisher {
    snapshots: watch::Sender<Option<Snapshot>>,
    /// The warnings that have been logged and still hold.
    logged: BTreeSet<String>,
    longest_pause: Duration,
}

impl Publisher {
    pub(super) fn channel() -> (Self, watch::Receiver<Option<Snapshot>>) {
        let (snapshots, receiver) = watch::channel(None);
        (Self { snapshots, logged: BTreeSet::new(), longest_pause: Duration::ZERO }, receiver)
    }

    /// Notes how long an event waited, from being due until the loop had finished with it.
    pub(super) fn note_pause(&mut self, pause: Duration) {
        self.longest_pause = self.longest_pause.max(pause);
    }

    /// Also logs each warning that is new.
    pub(super) fn publish(
        &mut self,
        view: Arc<View>,
        hooks: Arc<HookReport>,
        installed: Arc<Installed>,
        failures: Vec<String>,
        taken: Instant,
    ) {
        let is_same =
            |last: &Snapshot| Arc::ptr_eq(&last.view, &view) && Arc::ptr_eq(&last.hooks, &hooks);
        if !self.snapshots.borrow().as_ref().is_some_and(is_same) {
            let warnings: BTreeSet<_> =
                view.warnings.iter().chain(&hooks.warnings).cloned().collect();
            for warning in warnings.difference(&self.logged) {
                log::warn!("{warning}");
            }
            self.logged = warnings;
        }
        let longest_pause = self.longest_pause;
        self.snapshots.send_replace(Some(Snapshot {
            view,
            hooks,
            installed,
            failures,
            taken,
            longest_pause,
        }));
    }
}

/// Makes the status, on any thread but the loop's.
pub(super) struct Reader {
    pub snapshots: watch::Receiver<Option<Snapshot>>,
    pub conntrack: Conntrack,
    pub counters: Counters,
    pub contexts: Contexts,
    pub resets: Resets,
    pub peers: PeerStatus,
    /// Lines that the connection log has lost.
    pub lost_lines: Arc<AtomicU64>,
    pub pin_dir: PathBuf,
}

impl Reader {
    /// The latest snapshot, however old.
    pub(super) fn snapshot(&self) -> Result<Snapshot> {
        self.snapshots.borrow().clone().context("the agent is starting")
    }

    pub(super) async fn status(&self, refused_reload: Option<RefusedReload>) -> Result<Status> {
        let is_fresh = |snapshot: &Snapshot| snapshot.taken.elapsed() < STALE_AFTER;
        let mut snapshots = self.snapshots.clone();
        let fresh = snapshots.wait_for(|latest| latest.as_ref().is_none_or(is_fresh));
        drop(tokio::time::timeout(WAKE_UP_TIMEOUT, fresh).await);
        let snapshot = self.snapshot()?;
        let Snapshot { view, hooks, installed, .. } = &snapshot;
        let (desired, table) = (&view.basis.resolved.desired, self.conntrack.read());

        let counts = |index| anyhow::Ok((table.load(index)?, table.syn_counts(index)?));
        let loads = installed.iter().map(|(&key, backend)| Ok((key, counts(backend.index)?)));
        let loads: BTreeMap<_, _> = loads.collect::<Result<_>>()?;
        let uplink = |Attachment { interface, xdp, note, .. }: &Attachment| status::Interface {
            name: interface.name.clone(),
            datapath: if *xdp { Mode::Xdp } else { Mode::Tc },
            note: note.clone(),
            other_programs: hooks.other_programs.get(&interface.index).cloned().unwrap_or_default(),
        };
        let attachments =
            |role| hooks.attachments.iter().filter(move |it| it.interface.role == role);
        let names = |role| attachments(role).map(|it| it.interface.name.clone()).collect();
        let reasons = |refusals| {
            self.counters(
                DropReason::ALL.iter().filter(|(reason, _)| reason.is_refusal() == refusals),
            )
        };
        let (replication, catching_up) = self.peers.read(Instant::now());
        let vip = view.vip_status(replication.as_ref().map_or(&[], |it| &it.peers));
        let stale = !is_fresh(&snapshot);
        let max_connections = desired.settings.max_connections.min(table.capacity());
        let lacks_room_to_guard =
            !view.plan.guarded.is_empty() && table.established()? >= guard_limit(max_connections);
        let warnings = (stale.then(|| status::stale_warning(snapshot.taken.elapsed())).into_iter())
            .chain(refused_reload.iter().map(RefusedReload::warning))
            .chain(snapshot.warnings().cloned())
            .chain(lacks_room_to_guard.then(|| status::NO_ROOM_TO_GUARD.to_owned()))
            .chain(
                worker::waits_longer_than(ALARMING_WAIT)
                    .iter()
                    .map(|what| format!("still waiting for {what}")),
            )
            .chain(replication.iter().flat_map(status::Replication::warnings))
            .chain(vip.as_ref().and_then(|vip| vip.warning(replication.is_some())))
            .collect();
        Ok(Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            interfaces: attachments(Role::Uplink).map(uplink).collect(),
            local_interfaces: names(Role::Local),
            transit_interfaces: names(Role::Transit),
            pin_dir: self.pin_dir.clone(),
            services: view
                .basis
                .resolved
                .sources
                .iter()
                .map(|owned| self.service(owned, view, &loads))
                .collect(),
            connections: loads.values().map(|(load, _)| u64::from(load.balanced())).sum(),
            max_connections,
            profile: desired.settings.profile,
            packets: self.counters(Path::ALL.iter())?,
            refused: reasons(true)?,
            dropped: reasons(false)?,
            resets: status::by_cause(|cause| self.resets.counts.get(None, cause)),
            programs: hooks.program_ids.clone(),
            peers: view.plan.peers.keys().copied().collect(),
            vip,
            replication,
            catching_up,
            lost_events: u64::from(table.lost_events()?) + self.lost_lines.load(Ordering::Relaxed),
            stale,
            longest_pause_seconds: snapshot.longest_pause.as_secs_f64(),
            waiting_for: worker::waits_longer_than(LISTED_WAIT),
            refused_reload,
            not_understood: desired.not_understood(),
            warnings,
        })
    }

    fn counters<T: Copy + Into<u32> + 'static>(
        &self,
        counters: impl Iterator<Item = &'static (T, &'static str)>,
    ) -> Result<BTreeMap<String, u64>> {
        counters
            .map(|&(counter, name)| Ok((name.to_owned(), self.counters.get(counter)?)))
            .collect()
    }

    fn service(
        &self,
        owned: Owned,
        view: &View,
        loads: &BTreeMap<BackendKey, (Load, SynCounts)>,
    ) -> status::Service {
        let (applied, context) = (&view.basis.resolved.desired.applied, self.contexts.latest());
        let (id, service, plan) = (owned.id(), owned.service, &view.plan);
        let counts = |key| loads.get(&key).copied().unwrap_or_default();
        let load = |key| counts(key).0;
        let backend = |(address, weight)| {
            let key = BackendKey { service: id, address };
            let found = &view.findings[&key];
            status::Backend {
                address,
                state: found.health.state,
                reason: found.health.reason.clone(),
                since: humantime::format_rfc3339_millis(found.since).to_string(),
                readiness_unknown: found.health.readiness_unknown,
                draining: weight == 0 || applied.drained.contains(&address),
                weight,
                local: plan.backends.get(&key).is_some_and(|backend| backend.reach == Reach::Local),
                connections: load(key).balanced(),
                guarded: load(key).guarded(),
                connections_total: load(key).total,
                backup: service.is_backup(address),
                in_pool: plan.backends.get(&key).is_some_and(|backend| backend.eligible),
                client_path: view.paths.get(&key).map(|path| path.found).unwrap_or_default(),
                forwarding: match plan.backends.get(&key) {
                    Some(it) if it.flags.contains(BackendFlags::DIRECT) => Forwarding::Direct,
                    _ => Forwarding::Nat,
                },
                forwarding_reason: plan.direct.obstacles.get(&key).cloned(),
                drain_deadline: (applied.drain_deadlines.get(&address))
                    .map(|&time| humantime::format_rfc3339_millis(time).to_string()),
                retried_syns: counts(key).1.retried,
                unanswered_syns: counts(key).1.unanswered,
                resets: status::by_cause(|cause| self.resets.counts.get(Some(key), cause)),
                probe_times: (context.as_ref())
                    .and_then(|context| Some(*context.probes.get(&key)?.handle.times()))
                    .unwrap_or_default(),
            }
        };
        let removed =
            plan.backends.iter().filter(|(key, backend)| key.service == id && !backend.listed);
        let removed = removed.map(|(&key, _)| status::RemovedBackend {
            address: key.address,
            connections: load(key).balanced(),
            guarded: load(key).guarded(),
        });
        let frontends = plan.frontends.iter().filter(|(_, frontend)| frontend.service == id);
        let standby =
            frontends.clone().filter(|(_, frontend)| frontend.vip_role == VipRole::Standby);
        status::Service {
            name: service.name.clone(),
            source: owned.source.clone(),
            frontends: frontends.clone().map(|(&address, _)| address).collect(),
            standby_frontends: standby.map(|(&address, _)| address).collect(),
            held_frontends: frontends
                .clone()
                .filter(|(_, it)| it.is_held)
                .map(|(&address, _)| address)
                .collect(),
            unattached_frontends: (frontends.clone().map(|(&address, _)| address))
                .filter(|address| plan.unattached.contains(address))
                .collect(),
            serving: if service.frontends.is_empty() {
                plan.backends.iter().any(|(key, backend)| key.service == id && backend.eligible)
            } else {
                frontends.clone().any(|(_, frontend)| !frontend.candidates.is_empty())
            },
            guard: service.guard,
            blocked: view.is_blocked(id),
            algorithm: service.algorithm,
            sticky: service.sticky,
            backends: service.weighted().map(backend).collect(),
            removed_backends: removed
                .filter(|removed| removed.connections + removed.guarded > 0)
                .collect(),
        }
    }
}
