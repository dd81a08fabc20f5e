//! The steps from one desired state to the next. The old state stays in effect, and follows health
//! and the network, until every step that can fail or wait is behind.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use tokio::sync::oneshot;

use super::{
    desired::Desired,
    event::{Event, Events},
    hook_sync::{HookSync, Job},
    map_sync::MapSync,
    network::Network,
    probes::Probes,
    services::{Resolved, Services},
    view::{Basis, Findings, PathFindings},
};
use crate::{
    api::control::Progress,
    datapath::{Conntrack, Effort},
    error,
    host::{Host, NETLINK_WAIT},
    model::sources,
    plan::{self, Conflict, Conflicts, Interfaces, direct::Knowledge},
    store::StateDir,
    worker::{self, Worker},
};

/// How long the start waits for first probes, so that first connections go to backends that work.
const FIRST_PROBES_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Start,
    Reload,
    /// An apply or a drain, which must be stored.
    Apply,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Step {
    /// Starts the look-ups, and asks for a new reading of the host.
    Begin,
    /// Waits a little for new names, so that their services do not start empty.
    LookUp,
    /// Waits for the routes, and checks that a plan can be made.
    Check,
    /// At the start, waits a little for the first probes.
    Probe,
    Attach,
    Resize,
    Store,
    /// The new state is the current one. Waits until the maps hold it.
    Write,
    /// Waits until the programs are off the interfaces that it has left.
    Detach,
    Done,
}

/// Why a change did not go through.
pub(super) enum Refusal {
    /// Nothing has changed.
    Unchanged(anyhow::Error),
    /// The new state is stored and current, but the maps did not take it.
    Unwritten(anyhow::Error),
}

/// The parts of the agent that a change works on.
pub(super) struct Parts<'a> {
    pub services: &'a mut Services,
    pub network: &'a Network,
    pub probes: &'a mut Probes,
    pub hooks: &'a mut HookSync,
    pub maps: &'a MapSync,
    pub conntrack: &'a Conntrack,
    pub store: &'a Worker<StateDir>,
    pub events: &'a Events,
}

/// What a step has asked of a worker.
enum Request {
    None,
    Sent,
    Answered(Result<()>),
}

pub(super) struct Change {
    desired: Arc<Desired>,
    kind: Kind,
    progress: Progress,
    reply: oneshot::Sender<Result<(), Refusal>>,
    step: Step,
    /// When the step began.
    since: Instant,
    request: Request,
    /// The [`refreshes`](crate::host::Host::refreshes) of a host that is new enough.
    refreshes: u64,
    /// The interfaces to attach to, if the current state does not have them.
    interfaces: Option<Interfaces>,
}

impl Change {
    pub(super) fn new(
        desired: Arc<Desired>,
        kind: Kind,
        progress: Progress,
    ) -> (Self, oneshot::Receiver<Result<(), Refusal>>) {
        let (reply, outcome) = oneshot::channel();
        progress.set("the agent's loop");
        let (step, since, request) = (Step::Begin, Instant::now(), Request::None);
        (
            Self {
                desired,
                kind,
                progress,
                reply,
                step,
                since,
                request,
                refreshes: 0,
                interfaces: None,
            },
            outcome,
        )
    }

    /// Whether it may have attached to interfaces that the maps do not use yet.
    pub(super) fn is_ahead_of_maps(&self) -> bool {
        self.interfaces.is_some() && self.step < Step::Detach
    }

    /// Takes in the outcome of the job that the present step has started.
    pub(super) fn record(&mut self, outcome: Result<()>) {
        self.request = Request::Answered(outcome);
    }

    /// Takes every step that can be taken now. Returns the outcome once there is one.
    pub(super) fn advance(
        &mut self,
        parts: &mut Parts,
        now: Instant,
    ) -> Option<Result<(), Refusal>> {
        while self.step != Step::Done {
            match self.take_step(parts, now) {
                Ok(None) => return None,
                Ok(Some(next)) => {
                    (self.step, self.since, self.request) = (next, now, Request::None);
                }
                Err(error) if self.step == Step::Write => {
                    return Some(Err(Refusal::Unwritten(error)));
                }
                Err(error) => {
                    parts.services.withdraw();
                    return Some(Err(Refusal::Unchanged(error)));
                }
            }
        }
        Some(Ok(()))
    }

    pub(super) fn finish(self, outcome: Result<(), Refusal>) {
        // The agent may be stopping.
        let _ = self.reply.send(outcome);
    }

    /// Returns the next step, or `None` while this one waits.
    fn take_step(&mut self, parts: &mut Parts, now: Instant) -> Result<Option<Step>> {
        let (is_done, next) = match self.step {
            Step::Begin => {
                parts.services.propose(self.desired.clone());
                if self.kind == Kind::Reload {
                    // The file may name an interface that was made a moment ago.
                    self.refreshes = parts.network.refresh();
                }
                (true, Step::LookUp)
            }
            Step::LookUp => {
                let name = parts.services.pending_name();
                name.inspect(|name| self.progress.set(format!("DNS, to look up {name}")));
                (name.is_none(), Step::Check)
            }
            Step::Check => (self.check(parts, now)?, Step::Probe),
            Step::Probe => {
                let is_waiting = self.kind == Kind::Start
                    && !parts.probes.monitor().is_settled()
                    && now < self.since + FIRST_PROBES_TIMEOUT;
                (!is_waiting, Step::Attach)
            }
            Step::Attach => {
                let job =
                    self.interfaces.clone().map(|wanted| Job::Attach(wanted, Effort::AllOrNothing));
                (self.run_on_hooks(parts.hooks, job)?, Step::Resize)
            }
            Step::Resize => {
                let wanted = self.desired.settings.max_connections;
                // The new table is in service before its job ends.
                let is_needed = !matches!(self.request, Request::None)
                    || (self.kind != Kind::Apply && wanted != parts.conntrack.read().capacity());
                (
                    self.run_on_hooks(parts.hooks, is_needed.then_some(Job::Resize(wanted)))?,
                    Step::Store,
                )
            }
            Step::Store => {
                let is_stored = self.kind != Kind::Apply || self.store(parts)?;
                if is_stored {
                    parts.services.accept();
                }
                (is_stored, Step::Write)
            }
            Step::Write => (self.is_written(parts)?, Step::Detach),
            Step::Detach | Step::Done => {
                self.wait_for_hooks(parts.hooks);
                (self.interfaces.is_none() || !parts.hooks.is_detach_due(), Step::Done)
            }
        };
        Ok(is_done.then_some(next))
    }

    fn check(&mut self, parts: &mut Parts, now: Instant) -> Result<bool> {
        let (network, installed, attached) =
            (parts.network, parts.maps.installed(), parts.hooks.attached());
        let proposed = parts.services.proposed().expect("the first step proposed it");
        if network.host().refreshes < self.refreshes || !network.has_routes_for(proposed, installed)
        {
            self.progress.set(NETLINK_WAIT);
            return network.failure().cause().map_or(Ok(false), |cause| Err(anyhow!("{cause}")));
        }
        if self.kind != Kind::Apply {
            plan::check_names(&self.desired.settings, network.host())?;
        }
        let basis = |resolved: &Resolved| Basis {
            resolved: resolved.clone(),
            host: network.host().clone(),
        };
        let plan = basis(proposed).plan(
            &Findings::new(),
            &PathFindings::new(),
            (&Knowledge::default(), &Conflicts::new()),
            installed,
            attached,
            now,
        );
        plan.check_limits(&self.desired.settings)?;
        self.check_conflicts(parts.services.current(), network.host())?;
        // At a start, the interfaces may be yet to come.
        let is_listed = self.kind == Kind::Reload && self.desired.settings.interfaces.is_some();
        if is_listed && plan.interfaces.uplinks.is_empty() && !attached.uplinks.is_empty() {
            return Err(error::with_help(
                "`interfaces` matches no interface",
                "a pattern matches those that are running and have a global address",
            ));
        }
        let current = parts.services.current().map(|current| basis(current).interfaces(attached));
        let is_in_place = current.as_ref() == Some(&plan.interfaces)
            && parts.hooks.has_tried(&plan.interfaces)
            && (self.kind == Kind::Apply || parts.hooks.is_up_to_date(&plan.interfaces));
        self.interfaces = (!is_in_place).then_some(plan.interfaces);
        if self.kind == Kind::Start {
            parts.probes.set_origins(proposed, network.host());
            parts.probes.aim(proposed, installed);
        }
        Ok(true)
    }

    /// Refuses a conflict that this change writes down. One that the network or a look-up has brought
    /// about only has its frontend left out, lest it block a start or a drain.
    fn check_conflicts(&self, current: Option<&Resolved>, host: &Host) -> Result<()> {
        let of =
            |desired: &Desired| Conflict::find(&desired.applied.sources, host, &Conflicts::new());
        let known = current.map(|current| of(&current.desired));
        let is_new = |(frontend, conflict): &(SocketAddr, Conflict)| match &known {
            Some(known) => !known.contains_key(frontend),
            None => conflict.source == sources::config(),
        };
        let new = of(&self.desired).into_iter().find(is_new);
        new.map_or(Ok(()), |(_, it)| Err(error::with_help(it.to_string(), Conflict::HELP)))
    }

    /// Has the hooks' worker do `job`, if there is one, and says whether that is done.
    fn run_on_hooks(&mut self, hooks: &mut HookSync, job: Option<Job>) -> Result<bool> {
        let Some(job) = job else { return Ok(true) };
        self.wait_for_hooks(hooks);
        self.request(|| hooks.start(job))
    }

    fn wait_for_hooks(&self, hooks: &HookSync) {
        let thread = hooks.thread();
        self.progress.set_with(move || worker::wait_of(thread));
    }

    fn store(&mut self, parts: &Parts) -> Result<bool> {
        self.progress.set("the disk, to store the applied services");
        let (desired, events) = (self.desired.clone(), parts.events.clone());
        self.request(|| {
            parts.store.submit(move |state_dir| {
                events.send(Event::Stored(state_dir.save(&desired.applied)));
            });
            true
        })
    }

    /// Calls `send` until it says that it has sent the request, and says whether the answer has come.
    fn request(&mut self, send: impl FnOnce() -> bool) -> Result<bool> {
        match std::mem::replace(&mut self.request, Request::Sent) {
            Request::Answered(outcome) => return outcome.map(|()| true),
            Request::None if !send() => self.request = Request::None,
            Request::None | Request::Sent => {}
        }
        Ok(false)
    }

    fn is_written(&self, parts: &Parts) -> Result<bool> {
        let written = parts.maps.written().map(|view| &view.basis.resolved.desired);
        if !written.is_some_and(|written| Arc::ptr_eq(written, &self.desired)) {
            // An answer from DNS may have come meanwhile, whose routes or interfaces are awaited.
            let writer = parts.maps.is_writing().then(|| parts.maps.worker().thread());
            self.progress
                .set_with(move || writer.map_or(Some(NETLINK_WAIT.to_owned()), worker::wait_of));
            return Ok(false);
        }
        parts.maps.failure().cause().map_or(Ok(true), |cause| Err(anyhow!("{cause}")))
    }
}
