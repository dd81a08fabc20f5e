//! The signs of life that a probe has seen, moment by moment.

use std::{
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use tokio::sync::Notify;

use crate::{
    model::health::ProbeTimes,
    worker::{self, Alarm},
};

/// The pause between two questions to a host that has not answered.
pub(crate) const ROUND: Duration = Duration::from_millis(100);
/// Questions that must go unanswered before a host counts as silent.
pub(super) const MIN_UNANSWERED: u32 = 3;
/// Taken for the round trip until one is measured.
const ASSUMED_RTT: Duration = Duration::from_millis(150);

/// A question is a SYN or a request, and the host's kernel answers it with any segment. The durations
/// grow by the probe's timer ticks, so the time in which the agent was paused does not count.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Liveness {
    /// When the backend's host last answered anything.
    pub last_heard: Instant,
    /// When the first question since then was sent.
    pub asked: Option<Instant>,
    /// How many questions have been sent since then.
    pub unanswered: u32,
    /// How long the first has been unanswered.
    pub silence: Duration,
    /// When the latest question that has an answer was sent.
    pub proof: Option<Instant>,
    /// How long the process has left a request unanswered that its kernel has taken.
    pub starving: Option<Duration>,
    /// How often the host may have lost its sockets: it was silent, or it reset a probe.
    pub disturbances: u32,
    rtt: Option<Duration>,
}

impl Liveness {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            last_heard: now,
            asked: None,
            unanswered: 0,
            silence: Duration::ZERO,
            proof: None,
            starving: None,
            disturbances: 0,
            rtt: None,
        }
    }

    /// How long an answer may take before it is overdue.
    pub(crate) fn patience(&self) -> Duration {
        ROUND + self.rtt.unwrap_or(ASSUMED_RTT) * 3 / 2
    }

    /// Whether a client's SYN of this age is overdue.
    pub(crate) fn is_syn_overdue(&self, age: Duration) -> bool {
        age >= ROUND + self.patience()
    }

    /// Whether a question is overdue.
    pub(crate) fn is_lapsing(&self) -> bool {
        self.silence >= self.patience()
    }

    pub(super) fn on_question(&mut self, now: Instant) {
        self.asked.get_or_insert(now);
        self.unanswered = self.unanswered.saturating_add(1);
    }

    /// The host has answered the question that was `sent` then.
    pub(super) fn on_heard(&mut self, sent: Instant, rtt: Option<Duration>, now: Instant) {
        if self.is_lapsing() {
            self.on_disturbance();
        }
        (self.last_heard, self.proof, self.rtt) =
            (now, self.proof.max(Some(sent)), rtt.or(self.rtt));
        self.forget_questions();
    }

    /// The host answered a keep-alive of the kernel's then. When that was sent is not known.
    pub(super) fn on_keep_alive(&mut self, heard: Instant) {
        self.last_heard = self.last_heard.max(heard);
    }

    /// The host's kernel has taken a request, or a connection for one.
    pub(super) fn on_delivered(&mut self) {
        self.starving.get_or_insert_default();
    }

    /// The process has answered in whatever way, or nothing listens.
    pub(super) fn on_answer(&mut self) {
        self.starving = None;
    }

    pub(super) fn on_disturbance(&mut self) {
        self.disturbances = self.disturbances.wrapping_add(1);
    }

    /// A probe has failed by our own fault, so its silence means nothing.
    pub(super) fn on_own_fault(&mut self) {
        self.starving = None;
        self.forget_questions();
    }

    fn forget_questions(&mut self) {
        (self.asked, self.unanswered, self.silence) = (None, 0, Duration::ZERO);
    }

    /// A probe has waited for another `step`.
    pub(super) fn on_tick(&mut self, step: Duration) {
        self.starving = self.starving.map(|starving| starving + step);
        if self.asked.is_some() {
            self.silence += step;
        }
    }

    /// Whether nothing was heard for `limit`, though we asked for at least half of that time.
    pub(super) fn is_silent(&self, limit: Duration, now: Instant) -> bool {
        self.unanswered >= MIN_UNANSWERED
            && self.silence >= (limit / 2).max(self.patience())
            && now - self.last_heard >= limit
    }
}

/// What any thread can see of a running probe, and ask of it.
#[derive(Clone)]
pub(crate) struct ProbeHandle(Arc<Shared>);

struct Shared {
    liveness: Mutex<Liveness>,
    times: Mutex<ProbeTimes>,
    hurry: Notify,
    must_reconnect: AtomicBool,
    alarm: Alarm,
}

impl ProbeHandle {
    pub(super) fn new(now: Instant) -> Self {
        let liveness = Mutex::new(Liveness::new(now));
        Self(Arc::new(Shared {
            liveness,
            times: Mutex::default(),
            hurry: Notify::new(),
            must_reconnect: AtomicBool::new(false),
            alarm: Alarm::default(),
        }))
    }

    pub(crate) fn liveness(&self) -> MutexGuard<'_, Liveness> {
        worker::lock(&self.0.liveness)
    }

    /// Rings at each disturbance, and for as long as the backend is in trouble.
    pub(crate) fn alarm(&self) -> &Alarm {
        &self.0.alarm
    }

    /// Notes that the host may have lost its sockets.
    pub(super) fn disturb(&self) {
        self.liveness().on_disturbance();
        self.0.alarm.ring();
    }

    pub(crate) fn times(&self) -> MutexGuard<'_, ProbeTimes> {
        worker::lock(&self.0.times)
    }

    /// Has the probe ask at once, as a witness for the way to another backend.
    pub(crate) fn hurry(&self) {
        self.0.hurry.notify_one();
    }

    /// A client has had no answer for `time`. Has the probe ask, unless it has heard the host since.
    pub(crate) fn suspect(&self, time: Duration, now: Instant) {
        let liveness = *self.liveness();
        let is_unheard = now.saturating_duration_since(liveness.last_heard) >= time;
        if is_unheard && liveness.asked.is_none() {
            self.hurry();
        }
    }

    /// Has the probe give up its kept connection, which says nothing about new ones.
    pub(crate) fn reconnect(&self) {
        self.0.must_reconnect.store(true, Ordering::Relaxed);
    }

    pub(super) fn take_reconnect(&self) -> bool {
        self.0.must_reconnect.swap(false, Ordering::Relaxed)
    }

    pub(super) async fn hurried(&self) {
        self.0.hurry.notified().await;
    }
}
