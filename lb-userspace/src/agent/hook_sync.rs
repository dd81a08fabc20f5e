//! Keeps the programs on the right interfaces, through the worker that owns the hooks.

use std::{sync::Arc, thread::ThreadId};

use anyhow::Result;

use super::{
    MainThread,
    event::{Event, Events},
    view::Failure,
};
use crate::{
    datapath::{Effort, HookReport},
    plan::{Attached, Interfaces},
    worker::Worker,
};

pub(super) enum Job {
    Attach(Interfaces, Effort),
    /// Detaches from all but these.
    Detach(Interfaces),
    /// Gives the table room for this many connections.
    Resize(u32),
    Check,
}

pub(super) struct HookResult {
    job: Job,
    outcome: Result<()>,
    /// Whether a check found a program missing.
    is_damaged: bool,
    report: HookReport,
}

impl HookResult {
    /// Whether the job was the periodic check, which rarely changes anything.
    pub(super) fn is_check(&self) -> bool {
        matches!(self.job, Job::Check)
    }
}

/// The jobs that are called for, besides an attach to other interfaces.
#[derive(Default)]
struct Due {
    attach: bool,
    detach: bool,
    check: bool,
}

pub(super) struct HookSync {
    worker: Worker<MainThread>,
    events: Events,
    report: Arc<HookReport>,
    /// The interfaces of the last attach that took effect, though perhaps not on all of them.
    tried: Interfaces,
    is_busy: bool,
    due: Due,
    failure: Failure,
}

impl HookSync {
    pub(super) fn new(worker: Worker<MainThread>, events: Events, report: HookReport) -> Self {
        let (report, tried) = (Arc::new(report), Interfaces::default());
        Self {
            worker,
            events,
            report,
            tried,
            is_busy: false,
            due: Due::default(),
            failure: Failure::default(),
        }
    }

    pub(super) fn report(&self) -> &Arc<HookReport> {
        &self.report
    }

    pub(super) fn attached(&self) -> &Attached {
        &self.report.attached
    }

    pub(super) fn failure(&self) -> &Failure {
        &self.failure
    }

    pub(super) fn thread(&self) -> ThreadId {
        self.worker.thread()
    }

    /// Whether each routed interface in `wanted` has our programs, or has been found not to take them.
    pub(super) fn has_tried(&self, wanted: &Interfaces) -> bool {
        let is_attached =
            |index| self.report.attachments.iter().any(|it| it.interface.index == index);
        wanted.routed().all(|it| self.tried.contains(it.index) || is_attached(it.index))
    }

    /// Whether the last attach knew the routed interfaces as they are in `wanted`, with their MTUs and MACs.
    pub(super) fn is_up_to_date(&self, wanted: &Interfaces) -> bool {
        self.tried.routed().eq(wanted.routed())
    }

    /// Whether the programs are still on interfaces that the last attach did not ask for.
    pub(super) fn is_detach_due(&self) -> bool {
        self.due.detach
    }

    /// Has the hooks checked, and a failed attach tried again.
    pub(super) fn on_tick(&mut self) {
        self.due.check = true;
        self.due.attach |= self.failure.cause().is_some() || self.report.is_unfinished;
    }

    /// Starts whichever job is most needed. `written` are the interfaces that the maps use, unless a
    /// change is about to use others.
    pub(super) fn reconcile(&mut self, wanted: Option<&Interfaces>, written: Option<&Interfaces>) {
        if self.is_busy {
            return;
        }
        if let Some(wanted) = wanted.filter(|&wanted| self.due.attach || *wanted != self.tried) {
            self.start(Job::Attach(wanted.clone(), Effort::Best));
        } else if self.due.detach && written == Some(&self.tried) {
            self.start(Job::Detach(self.tried.clone()));
        } else if std::mem::take(&mut self.due.check) {
            self.start(Job::Check);
        }
    }

    /// Starts a job unless another is under way, and says whether it did.
    pub(super) fn start(&mut self, job: Job) -> bool {
        if std::mem::replace(&mut self.is_busy, true) {
            return false;
        }
        let events = self.events.clone();
        self.worker.submit(move |MainThread { hooks, .. }| {
            let (outcome, is_damaged) = match &job {
                Job::Attach(interfaces, effort) => (hooks.attach(interfaces, *effort), false),
                Job::Detach(interfaces) => (hooks.detach_others(interfaces), false),
                Job::Resize(max_connections) => (hooks.resize(*max_connections), false),
                Job::Check => (Ok(()), hooks.check()),
            };
            events.send(Event::Hooks(HookResult {
                job,
                outcome,
                is_damaged,
                report: hooks.report(),
            }));
        });
        true
    }

    /// Takes in a job's result. Returns its outcome if a change had asked for it.
    pub(super) fn record(
        &mut self,
        HookResult { job, outcome, is_damaged, report }: HookResult,
    ) -> Option<Result<()>> {
        (self.is_busy, self.report) = (false, Arc::new(report));
        self.due.attach |= is_damaged;
        match job {
            Job::Attach(interfaces, Effort::AllOrNothing) => {
                if outcome.is_ok() {
                    self.note_attach(interfaces, Ok(()));
                }
                return Some(outcome);
            }
            Job::Resize(_) => return Some(outcome),
            Job::Attach(interfaces, Effort::Best) => self.note_attach(interfaces, outcome),
            Job::Detach(_) => {
                self.due.detach = false;
                if outcome.is_err() {
                    self.failure.record(outcome);
                }
            }
            Job::Check => {}
        }
        None
    }

    fn note_attach(&mut self, interfaces: Interfaces, outcome: Result<()>) {
        (self.tried, self.due.attach, self.due.detach) = (interfaces, false, true);
        self.failure.record(outcome);
    }
}
