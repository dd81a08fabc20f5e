//! Probes one backend, for as long as it is watched.
//!
//! A probe asks on a kept-alive connection. If the answer is overdue, it also tries new connections,
//! and takes the first answer on any. That rides out a lost packet, and tells a hung server, whose
//! kernel still shakes hands, from a silent host.

use std::{
    mem,
    time::{Duration, Instant},
};

use futures_util::{StreamExt as _, stream::FuturesUnordered};
use tokio::{
    sync::mpsc,
    time::{Interval, MissedTickBehavior, interval_at},
};

use super::{
    Health, Report, State, Target,
    attempt::{self, LATE_ANSWER_TIMEOUT, Outcome},
    dialer::Dialer,
    hysteresis::Hysteresis,
    liveness::{Liveness, RETRY_INTERVAL, SharedLiveness},
};
use crate::{config::Period, https::Connection};

/// How often a waiting probe looks at the time.
const STEP: Duration = Duration::from_millis(50);
/// The pause between new connections to a server that accepts them and is slow, perhaps from overload.
const OVERLOAD_RETRY_INTERVAL: Duration = Duration::from_millis(500);

pub struct Probe {
    pub target: Target,
    pub hysteresis: Hysteresis,
    pub liveness: SharedLiveness,
    pub dialer: Dialer,
    pub reports: mpsc::UnboundedSender<Report>,
}

impl Probe {
    pub async fn run(mut self) {
        let mut turns = ticks(self.target.check.interval.0);
        let mut is_early = false;
        let mut kept = None;
        loop {
            kept = self.once(kept).await;
            // Never twice in a row, since a server may close every connection after its answer.
            is_early = match &mut kept {
                Some(connection) if !is_early => tokio::select! {
                    _ = turns.tick() => false,
                    () = connection.closed() => true,
                },
                _ => {
                    turns.tick().await;
                    false
                }
            };
            kept = kept.filter(|_| !is_early);
        }
    }

    /// Goes on until something answers. Returns a connection for the next time.
    async fn once(&mut self, kept: Option<Connection>) -> Option<Connection> {
        let Self { target, hysteresis, liveness, dialer, reports } = self;
        let (target, liveness, dialer, check) = (&*target, &*liveness, &*dialer, &target.check);
        let report = |health: Option<Health>| {
            if let Some(health) = health {
                // The receiver outlives this task.
                let _ = reports.send(Report(target.clone(), health));
            }
        };
        let start = |kept: Option<Connection>, began: Duration| {
            if kept.is_none() {
                liveness.lock().knock();
            }
            async move { (attempt::run(target, kept, liveness, dialer).await, began) }
        };
        let mut broke = false;
        let step = STEP.min(check.timeout.0);
        let (mut waited, mut latest, mut cause) = (Duration::ZERO, Duration::ZERO, None);
        let (mut attempts, mut steps) =
            (FuturesUnordered::from_iter([start(kept, waited)]), ticks(step));
        loop {
            tokio::select! {
                biased;
                Some((outcome, began)) = attempts.next() => match outcome {
                    // A dying server may still accept one connection.
                    Outcome::Answer(health, _) if health.state == State::Hung && !mem::replace(&mut broke, true) => {
                        attempts.push(start(None, waited));
                    }
                    Outcome::Answer(health, connection) => {
                        liveness.lock().answer();
                        let is_slow = health.state == State::Up && waited > began + check.fall_timeout();
                        report(hysteresis.observe(if is_slow { late(check.fall_timeout()) } else { health }));
                        return connection;
                    }
                    Outcome::OwnFault(health) => {
                        liveness.lock().give_up();
                        report(hysteresis.observe(health));
                        return None;
                    }
                    Outcome::Closed => attempts.push(start(None, waited)),
                    Outcome::Nothing(why) => cause = why.or(cause),
                },
                _ = steps.tick() => {
                    waited += step;
                    liveness.lock().wait(step);
                    let now = *liveness.lock();
                    let failure = failure(target, hysteresis.state(), &now, waited, cause.as_deref());
                    report(failure.and_then(|failure| hysteresis.force(failure)));
                    if waited >= latest + pace(target, hysteresis.state(), &now) {
                        latest = waited;
                        attempts.push(start(None, waited));
                    }
                }
            }
        }
    }
}

/// After a pause of the agent it ticks once, and does not catch up.
fn ticks(period: Duration) -> Interval {
    let mut ticks = interval_at(tokio::time::Instant::now() + period, period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

fn late(timeout: Duration) -> Health {
    Health::new(State::Hung, format_args!("no answer within {}", Period(timeout)))
}

/// What follows from a probe that has `waited` in vain so far.
fn failure(
    Target { check, .. }: &Target,
    state: State,
    liveness: &Liveness,
    waited: Duration,
    cause: Option<&str>,
) -> Option<Health> {
    let is_overdue = waited >= check.fall_timeout();
    let is_deaf = liveness.handshakes > 0
        && (liveness.http_wait.is_none() || liveness.silence >= check.timeout.0);
    let is_silent =
        check.silence_limit().is_some_and(|limit| liveness.is_silent(limit, Instant::now()));
    if is_silent || (is_overdue && is_deaf) {
        Some(Health::new(State::Down, cause.unwrap_or("no TCP handshake")))
    } else {
        // One that is slow to say that it is unready would otherwise flap between the two states.
        (is_overdue && (state != State::Unready || waited >= LATE_ANSWER_TIMEOUT))
            .then(|| late(check.fall_timeout()))
    }
}

/// How long after the last attempt the next one starts.
fn pace(Target { check, .. }: &Target, state: State, liveness: &Liveness) -> Duration {
    if liveness.handshakes == 0 && liveness.http_wait.is_some() {
        OVERLOAD_RETRY_INTERVAL.max(check.interval.0)
    } else if state == State::Down && liveness.silence > LATE_ANSWER_TIMEOUT {
        RETRY_INTERVAL.max(check.interval.0)
    } else {
        RETRY_INTERVAL
    }
}
