//! The loop. It takes an event, notes what that has made stale, and calls [`Agent::reconcile`].
//! Nothing here waits: each part hands its slow work to a worker, whose result is another event.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_common::net::Hop;
use tokio::{
    sync::mpsc,
    time::{Interval, MissedTickBehavior},
};

use super::{
    MainThread,
    change::{Change, Parts, Refusal},
    connection_log::Log,
    context::{Context, Contexts},
    desired::Desired,
    direct::{self, DirectState},
    event::{Event, Events},
    half_open,
    hook_sync::HookSync,
    map_sync::MapSync,
    network::Network,
    probes::Probes,
    replicas::SyncState,
    resets::Resets,
    services::Services,
    snapshot::{Publisher, Reader},
    survey,
    verdicts::{self, Tools},
    view::{Basis, Failure, PathFindings, View},
};
use crate::{
    datapath::{self, Conntrack, Datapath, HookReport, Installed, Sender},
    health::Report,
    model::Answers,
    plan::Interfaces,
    replication::{PeerEvent, Requests},
    store::StateDir,
    worker::Worker,
};

/// How often a change that is under way looks at the time.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How often the table is swept, the hooks are checked, and a failed update is tried again.
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(1);
/// The same on a worker. It must stay below the age at which the status counts as stale.
const WORKER_HOUSEKEEPING_INTERVAL: Duration = Duration::from_millis(2500);

/// What must be worked out anew.
#[derive(Default)]
struct Stale {
    /// The services, the host, the attachments or the installed backends have changed.
    basis: bool,
    plan: bool,
}

/// What the loop listens to.
struct Inbox {
    events: mpsc::UnboundedReceiver<(Instant, Event)>,
    reports: mpsc::UnboundedReceiver<Report>,
    connections: datapath::Events,
    peers: mpsc::Receiver<PeerEvent>,
}

pub(super) struct Agent {
    services: Services,
    network: Network,
    probes: Probes,
    hooks: HookSync,
    maps: MapSync,
    /// What the threads that judge and reset go by.
    contexts: Contexts,
    client_paths: PathFindings,
    /// What the probes warn of.
    missing_files: BTreeSet<String>,
    direct: DirectState,
    replicas: SyncState,
    log: Log,
    conntrack: Conntrack,
    store: Worker<StateDir>,
    change: Option<Change>,
    /// What plans are made from: the latest services and host whose routes and uplinks are in place.
    basis: Option<Basis>,
    /// The interfaces that the latest services need, once their routes are known.
    wanted: Option<Interfaces>,
    stale: Stale,
    publisher: Publisher,
    events: Events,
    inbox: Inbox,
}

impl Agent {
    /// Also returns the way to read its status, and the peers' commands.
    pub(super) fn new(
        datapath: Datapath,
        hooks: HookReport,
        hook_worker: Worker<MainThread>,
        store: Worker<StateDir>,
        first: &Desired,
        answers: Option<Answers>,
    ) -> Result<(Self, Reader, Requests)> {
        let Datapath {
            maps,
            conntrack,
            counters,
            events: connections,
            half_open,
            pin_dir,
            was_adopted,
        } = datapath;
        let (events, inbox) = Events::channel();
        let (probes, reports) = Probes::new(conntrack.clone());
        let (contexts, sender) = (Contexts::default(), Arc::new(Sender::open()?));
        half_open::start(half_open, conntrack.clone(), contexts.clone(), sender.clone());
        let resets = Resets::start(conntrack.clone(), contexts.clone(), sender.clone());
        let inquiries =
            survey::start(conntrack.clone(), contexts.clone(), sender.clone(), resets.clone());
        let (replicas, peers, requests) = SyncState::new(
            conntrack.clone(),
            inquiries.clone(),
            resets.counts.clone(),
            events.clone(),
            !was_adopted,
        );
        direct::start_tester(
            conntrack.clone(),
            contexts.clone(),
            sender.clone(),
            resets.clone(),
            events.clone(),
        );
        let direct = DirectState::new(maps.direct_knowledge()?);
        let dialer = probes.monitor().dialer().clone();
        let tools = Tools {
            conntrack: conntrack.clone(),
            sender,
            dialer,
            resets: resets.clone(),
            inquiries,
            events: events.clone(),
        };
        verdicts::start(tools, contexts.clone())?;
        let (maps, log) = (MapSync::new(maps, events.clone()), Log::start());
        let (publisher, snapshots) = Publisher::channel();
        let reader = Reader {
            snapshots,
            conntrack: conntrack.clone(),
            counters,
            contexts: contexts.clone(),
            resets,
            peers: replicas.status(),
            lost_lines: log.lost(),
            pin_dir,
        };
        let this = Self {
            services: Services::new(first, answers, maps.installed(), store.clone()),
            network: Network::start(events.clone())?,
            hooks: HookSync::new(hook_worker, events.clone(), hooks),
            contexts,
            client_paths: PathFindings::new(),
            missing_files: BTreeSet::new(),
            direct,
            probes,
            maps,
            replicas,
            log,
            conntrack,
            store,
            change: None,
            basis: None,
            wanted: None,
            stale: Stale::default(),
            publisher,
            events,
            inbox: Inbox { events: inbox, reports, connections, peers },
        };
        Ok((this, reader, requests))
    }

    pub(super) fn events(&self) -> Events {
        self.events.clone()
    }

    /// Runs until the process ends.
    pub(super) async fn run(mut self) {
        let (mut poll, mut housekeeping) =
            (interval(POLL_INTERVAL), interval(HOUSEKEEPING_INTERVAL));
        let mut was_polling = false;
        loop {
            let is_started = self.maps.written().is_some();
            let is_polling = self.change.is_some();
            if !std::mem::replace(&mut was_polling, is_polling) {
                poll.reset();
            }
            let due = tokio::select! {
                Some((sent, event)) = self.inbox.events.recv() => {
                    self.on_event(event);
                    sent
                }
                Some(report) = self.inbox.reports.recv() => self.on_reports(report),
                began = self.services.next_finding() => began,
                entries = self.inbox.connections.next(), if is_started => {
                    let (view, began) = (self.maps.written().expect("it has started"), Instant::now());
                    self.replicas.tell_peers(&view.plan, &entries);
                    self.log.write(view, &entries);
                    began
                }
                Some(event) = self.inbox.peers.recv(), if !self.replicas.is_merging() => {
                    self.replicas.on_peer_event(event, &self.maps);
                    Instant::now()
                }
                tick = poll.tick(), if is_polling => tick.into_std(),
                tick = housekeeping.tick() => {
                    self.keep_house(Instant::now());
                    if self.maps.written().is_some_and(|view| view.is_worker()) {
                        housekeeping.reset_after(WORKER_HOUSEKEEPING_INTERVAL);
                    }
                    tick.into_std()
                }
            };
            self.reconcile(Instant::now());
            if is_started {
                self.publisher.note_pause(due.elapsed());
            }
        }
    }

    fn on_event(&mut self, event: Event) {
        match event {
            Event::Change(change) => self.change = Some(change),
            Event::Host(reading) => {
                if self.network.record(reading, self.hooks.attached()) {
                    self.maps.outdate_client_hops();
                }
                self.stale.basis = true;
            }
            Event::Hooks(result) => {
                let (before, is_check) = (self.hooks.attached().clone(), result.is_check());
                if let Some((outcome, change)) = self.hooks.record(result).zip(self.change.as_mut())
                {
                    change.record(outcome);
                }
                self.stale.basis |= !is_check || before != *self.hooks.attached();
            }
            Event::Written(outcome, installed) => {
                self.maps.record_write(outcome);
                self.on_installed(Some(installed));
            }
            Event::Tidied(installed) => {
                self.maps.record_tidy();
                self.on_installed(installed);
            }
            Event::Stored(outcome) => {
                if let Some(change) = &mut self.change {
                    change.record(outcome);
                }
            }
            Event::ClientPaths(findings) => (self.client_paths, self.stale.plan) = (findings, true),
            Event::Announced(peer, announcement) => {
                self.direct.record_announcement(peer, announcement);
                self.stale.plan = true;
            }
            Event::Direct(findings) => {
                self.direct.record_findings(findings);
                self.stale.plan = true;
            }
            Event::Merged(merged) => {
                // A peer may use a backend that we do not list, and that needs its route.
                let installed = self.replicas.record(merged, &self.maps, Instant::now());
                self.on_installed(installed);
            }
        }
    }

    fn on_installed(&mut self, installed: Option<Installed>) {
        self.stale.basis |=
            installed.is_some_and(|installed| self.maps.record_installed(installed));
    }

    /// Takes in a report and all that wait behind it. Returns when the first was sent.
    fn on_reports(&mut self, first: Report) -> Instant {
        let sent = first.sent;
        for report in std::iter::successors(Some(first), |_| self.inbox.reports.try_recv().ok()) {
            self.probes.record(report);
        }
        self.stale.plan = true;
        sent
    }

    fn keep_house(&mut self, now: Instant) {
        let Some((view, basis)) = self.maps.written().cloned().zip(self.basis.as_ref()) else {
            return;
        };
        if view.plan.backends.values().any(|backend| !backend.listed) {
            // A removed backend's last connection may have ended.
            self.probes.aim(&basis.resolved, self.maps.installed());
        }
        self.stale.plan |= view.plan.is_ramping || self.maps.failure().cause().is_some();
        self.stale.plan |= self.probes.monitor().warnings() != self.missing_files;
        self.hooks.on_tick();
        self.maps.tidy(now);
        self.replicas.sweep(&view.plan, now);
        self.replicas.refetch(now);
        self.replicas.regain(&view.plan);
    }

    /// Brings everything in line with what the events have changed, as far as that can be done now.
    fn reconcile(&mut self, now: Instant) {
        let mut outcome = None;
        // A change alters the services, and then waits for the plan that follows from them.
        for _ in 0..2 {
            outcome = outcome.or_else(|| self.advance_change(now));
            self.stale.basis |= self.services.take_changed();
            if std::mem::take(&mut self.stale.basis) {
                self.choose_basis();
            }
            if self.stale.plan && !self.maps.is_writing() {
                self.write_plan(now);
            }
        }
        let is_ahead = self.change.as_ref().is_some_and(Change::is_ahead_of_maps);
        let in_use = self.maps.written().filter(|_| !is_ahead).map(|view| &view.plan.interfaces);
        self.hooks.reconcile(self.wanted.as_ref(), in_use);
        if let Some(view) = self.maps.written().cloned() {
            self.act_on(view, now);
        }
        // Last, so that whoever hears of the change also sees it in the status.
        if let Some(outcome) = outcome
            && let Some(change) = self.change.take()
        {
            change.finish(outcome);
        }
    }

    /// Does what must wait until the maps hold `view`: replication, verdicts and the status.
    fn act_on(&mut self, view: Arc<View>, now: Instant) {
        self.replicas.follow(&view, now);
        let installed = self.maps.installed();
        let is_current = |last: Arc<Context>| {
            Arc::ptr_eq(&last.view, &view) && Arc::ptr_eq(&last.installed, installed)
        };
        if self.probes.take_changed() || !self.contexts.latest().is_some_and(is_current) {
            self.contexts.publish(Context::new(
                view.clone(),
                installed.clone(),
                self.probes.of(&view.plan),
            ));
        }
        let failures = [self.maps.failure(), self.hooks.failure(), self.network.failure()];
        let failures = failures.into_iter().filter_map(Failure::warning).collect();
        self.publisher.publish(
            view,
            self.hooks.report().clone(),
            self.maps.installed().clone(),
            failures,
            now,
        );
    }

    fn advance_change(&mut self, now: Instant) -> Option<Result<(), Refusal>> {
        let Self { services, network, probes, hooks, maps, conntrack, store, events, .. } = self;
        let mut parts = Parts { services, network, probes, hooks, maps, conntrack, store, events };
        self.change.as_mut()?.advance(&mut parts, now)
    }

    /// Plans from the latest services and host only once their routes are known and their uplinks
    /// have our programs. Until then the last basis stays, so that health still reaches the pools.
    fn choose_basis(&mut self) {
        let (services, installed) = (&self.services, self.maps.installed());
        self.network.track(services.current().into_iter().chain(services.proposed()), installed);
        self.stale.plan = true;
        let routed =
            services.current().filter(|current| self.network.has_routes_for(current, installed));
        let latest = routed.map(|resolved| Basis {
            resolved: resolved.clone(),
            host: self.network.host().clone(),
        });
        self.wanted = latest.as_ref().map(|latest| latest.interfaces(self.hooks.attached()));
        if let Some(latest) = latest
            .filter(|_| self.wanted.as_ref().is_some_and(|wanted| self.hooks.has_tried(wanted)))
        {
            let same_backends =
                |old: &Basis| Arc::ptr_eq(&old.resolved.sources, &latest.resolved.sources);
            self.probes.set_origins(&latest.resolved, &latest.host);
            if !self.basis.as_ref().is_some_and(same_backends) {
                self.probes.aim(&latest.resolved, installed);
            }
            self.basis = Some(latest);
        }
    }

    fn write_plan(&mut self, now: Instant) {
        self.stale.plan = false;
        let Some(basis) = self.basis.clone() else { return };
        let (findings, attached) =
            (self.probes.findings(&basis.resolved.sources), self.hooks.attached());
        let (installed, direct) = (self.maps.installed(), self.direct.knowledge());
        let conflicts = self.maps.written().map(|view| view.plan.conflicts.clone());
        let known = (direct, &conflicts.unwrap_or_default());
        let plan = basis.plan(&findings, &self.client_paths, known, installed, attached, now);
        self.stale.plan |= self.direct.follow(&plan);
        self.missing_files = self.probes.monitor().warnings();
        let warnings = self.services.warnings().into_iter().chain(self.missing_files.clone());
        let view = View::new(basis, findings, self.client_paths.clone(), plan, warnings);
        self.maps.write(
            view,
            attached.local.contains(&Hop::LOOPBACK.interface),
            self.conntrack.read().capacity(),
        );
    }
}

/// After a pause of the agent it ticks once, and does not catch up.
fn interval(period: Duration) -> Interval {
    let mut interval = tokio::time::interval(period);
    interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
    interval
}
