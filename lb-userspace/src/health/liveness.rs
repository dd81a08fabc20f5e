//! The signs of life that a probe has seen, moment by moment.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use crate::worker;

/// Handshakes that must go unanswered before a backend counts as silent.
const MIN_UNANSWERED_SYNS: u32 = 3;
/// An answer that takes longer than this is a reason to try a fresh handshake.
pub(super) const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// The durations grow by the probe's timer ticks, so the time in which the agent was paused does not count.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Liveness {
    /// When the backend's host last answered anything.
    pub last_heard: Instant,
    /// When the first SYN since then was sent.
    pub first_syn: Option<Instant>,
    /// How many connections have been begun since then.
    pub unanswered_syns: u32,
    /// How long the first SYN has been unanswered.
    pub silence: Duration,
    /// When a SYN was last found overdue.
    pub last_timeout: Option<Instant>,
    /// How long HTTP has been silent since TCP answered.
    pub http_wait: Option<Duration>,
}

impl Liveness {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            last_heard: now,
            first_syn: None,
            unanswered_syns: 0,
            silence: Duration::ZERO,
            last_timeout: None,
            http_wait: None,
        }
    }

    /// A new connection is begun.
    pub(crate) fn on_syn_sent(&mut self, now: Instant) {
        self.first_syn.get_or_insert(now);
        self.unanswered_syns = self.unanswered_syns.saturating_add(1);
    }

    /// A handshake has succeeded.
    pub(crate) fn on_connected(&mut self, now: Instant) {
        let http_wait = self.http_wait.or(Some(Duration::ZERO));
        *self = Self { last_timeout: self.last_timeout, http_wait, ..Self::new(now) };
    }

    /// A probe has its answer, of whatever kind.
    pub(crate) fn on_answer(&mut self, now: Instant) {
        *self = Self { last_timeout: self.last_timeout, ..Self::new(now) };
    }

    /// A probe has failed by our own fault, so its silence means nothing.
    pub(crate) fn on_own_fault(&mut self, now: Instant) {
        *self = Self { last_timeout: Some(now), ..Self::new(self.last_heard) };
    }

    /// A probe has waited for another `step`.
    pub(crate) fn on_tick(&mut self, step: Duration, now: Instant) {
        self.http_wait = self.http_wait.map(|http_wait| http_wait + step);
        if self.unanswered_syns > 0 {
            self.silence += step;
            if self.silence >= RETRY_INTERVAL {
                self.last_timeout = Some(now);
            }
        }
    }

    /// Whether a probe has waited beyond its first try.
    pub(crate) fn is_waiting(&self) -> bool {
        self.http_wait.is_some() || self.unanswered_syns > 1
    }

    /// Whether nothing was heard for `limit`, though we asked for at least half of that time.
    pub(crate) fn is_silent(&self, limit: Duration, now: Instant) -> bool {
        self.unanswered_syns >= MIN_UNANSWERED_SYNS
            && self.silence >= limit / 2
            && now - self.last_heard >= limit
    }
}

/// Written by a probe's task, and read by the agent's.
#[derive(Clone)]
pub(super) struct SharedLiveness(Arc<Mutex<Liveness>>);

impl SharedLiveness {
    pub(super) fn new(now: Instant) -> Self {
        Self(Arc::new(Mutex::new(Liveness::new(now))))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Liveness> {
        worker::lock(&self.0)
    }
}
