//! Keeps the maps true to the plan, through the worker that owns them.

use std::{sync::Arc, time::Instant};

use anyhow::Result;

use super::{
    event::{Event, Events},
    view::{Failure, View},
};
use crate::{
    config::Settings,
    datapath::{Installed, Maps},
    plan::Plan,
    worker::Worker,
};

/// All that the content of the maps depends on.
struct Target {
    view: Arc<View>,
    /// Whether our programs are on the loopback interface.
    on_loopback: bool,
    /// The connections that the table has room for.
    capacity: u32,
}

impl Target {
    fn content(&self) -> (&Settings, &Plan, bool, u32) {
        let settings = &self.view.basis.resolved.desired.settings;
        (settings, &self.view.plan, self.on_loopback, self.capacity)
    }
}

pub(super) struct MapSync {
    worker: Worker<Maps>,
    events: Events,
    installed: Arc<Installed>,
    /// What the worker is writing now.
    writing: Option<Target>,
    /// What it last wrote, or tried to.
    written: Option<Target>,
    is_tidying: bool,
    failure: Failure,
}

impl MapSync {
    pub(super) fn new(maps: Maps, events: Events) -> Self {
        Self {
            installed: Arc::new(maps.installed()),
            worker: Worker::spawn("maps", maps),
            events,
            writing: None,
            written: None,
            is_tidying: false,
            failure: Failure::default(),
        }
    }

    pub(super) fn worker(&self) -> &Worker<Maps> {
        &self.worker
    }

    pub(super) fn installed(&self) -> &Arc<Installed> {
        &self.installed
    }

    /// The view that the maps hold, unless [`failure`](Self::failure) says otherwise.
    pub(super) fn written(&self) -> Option<&Arc<View>> {
        self.written.as_ref().map(|target| &target.view)
    }

    /// The view that a job will find in the maps, if it is queued now.
    pub(super) fn latest(&self) -> Option<&Arc<View>> {
        self.writing.as_ref().or(self.written.as_ref()).map(|target| &target.view)
    }

    pub(super) fn is_writing(&self) -> bool {
        self.writing.is_some()
    }

    pub(super) fn failure(&self) -> &Failure {
        &self.failure
    }

    /// Has `view` written, unless the maps hold the same already. No write may be under way.
    pub(super) fn write(&mut self, view: View, on_loopback: bool, capacity: u32) {
        let target = Target { view: Arc::new(view), on_loopback, capacity };
        let is_same = |written: &Target| written.content() == target.content();
        if self.failure.cause().is_none() && self.written.as_ref().is_some_and(is_same) {
            self.written = Some(target);
            return;
        }
        let (view, events) = (target.view.clone(), self.events.clone());
        self.writing = Some(target);
        self.worker.submit(move |maps| {
            let outcome =
                maps.write(&view.basis.resolved.desired.settings, &view.plan, on_loopback);
            events.send(Event::Written(outcome, maps.installed()));
        });
    }

    pub(super) fn record_write(&mut self, outcome: Result<()>) {
        self.written = self.writing.take();
        self.failure.record(outcome);
    }

    /// Takes in the backends that the table has now, and says whether some came or went.
    pub(super) fn record_installed(&mut self, installed: Installed) -> bool {
        let before = std::mem::replace(&mut self.installed, Arc::new(installed));
        !before.keys().eq(self.installed.keys())
    }

    /// Has timed-out connections and unused backends freed.
    pub(super) fn tidy(&mut self, now: Instant) {
        if std::mem::replace(&mut self.is_tidying, true) {
            return;
        }
        let events = self.events.clone();
        self.worker.submit(move |maps| {
            let before = maps.backend_count();
            maps.tidy(now).unwrap_or_else(|error| log::error!("{error:#}"));
            events.send(Event::Tidied((maps.backend_count() != before).then(|| maps.installed())));
        });
    }

    pub(super) fn record_tidy(&mut self) {
        self.is_tidying = false;
    }

    /// Has replies routed by the kernel's tables until their client is heard from again.
    pub(super) fn outdate_client_hops(&self) {
        self.worker.submit(|maps| {
            maps.outdate_client_hops().unwrap_or_else(|error| log::error!("{error:#}"));
        });
    }
}
