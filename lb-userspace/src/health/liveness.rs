//! The signs of life that a probe has seen, moment by moment.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

/// Handshakes that must go unanswered before a backend counts as silent.
const MIN_UNANSWERED_SYNS: u32 = 3;
/// An answer that takes longer than this is a reason to try a fresh handshake.
pub const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// The durations grow by the probe's timer ticks, so the time in which the agent was paused does not count.
#[derive(Clone, Copy, Debug)]
pub struct Liveness {
    /// When the backend's host last answered anything.
    pub heard: Instant,
    /// When the first fresh handshake since then began.
    pub asked: Option<Instant>,
    /// How many have begun since then.
    pub handshakes: u32,
    /// How long the first has been unanswered.
    pub silence: Duration,
    /// When a handshake was last overdue.
    pub lapsed: Option<Instant>,
    /// How long HTTP has been silent since TCP answered.
    pub http_wait: Option<Duration>,
}

impl Liveness {
    pub fn new(now: Instant) -> Self {
        Self {
            heard: now,
            asked: None,
            handshakes: 0,
            silence: Duration::ZERO,
            lapsed: None,
            http_wait: None,
        }
    }

    /// A fresh handshake begins.
    pub fn knock(&mut self) {
        self.asked.get_or_insert_with(Instant::now);
        self.handshakes = self.handshakes.saturating_add(1);
    }

    /// A handshake has succeeded.
    pub fn hear(&mut self) {
        let http_wait = self.http_wait.or(Some(Duration::ZERO));
        *self = Self { lapsed: self.lapsed, http_wait, ..Self::new(Instant::now()) };
    }

    /// A probe has its answer, of whatever kind.
    pub fn answer(&mut self) {
        *self = Self { lapsed: self.lapsed, ..Self::new(Instant::now()) };
    }

    /// A probe has failed by our own fault, so its silence means nothing.
    pub fn give_up(&mut self) {
        *self = Self { lapsed: Some(Instant::now()), ..Self::new(self.heard) };
    }

    /// A probe has waited for another `step`.
    pub fn wait(&mut self, step: Duration) {
        self.http_wait = self.http_wait.map(|http_wait| http_wait + step);
        if self.handshakes > 0 {
            self.silence += step;
            if self.silence >= RETRY_INTERVAL {
                self.lapsed = Some(Instant::now());
            }
        }
    }

    /// Whether nothing was heard for `limit`, though we asked for at least half of that time.
    pub fn is_silent(&self, limit: Duration, now: Instant) -> bool {
        self.handshakes >= MIN_UNANSWERED_SYNS
            && self.silence >= limit / 2
            && now - self.heard >= limit
    }
}

/// Written by a probe's task, and read by the agent's.
#[derive(Clone)]
pub struct SharedLiveness(Arc<Mutex<Liveness>>);

impl SharedLiveness {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Liveness::new(Instant::now()))))
    }

    pub fn lock(&self) -> MutexGuard<'_, Liveness> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
