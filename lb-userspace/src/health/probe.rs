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
    attempt::{self, LATE, Outcome},
    dialer::Dialer,
    pulse::{OVERDUE, Pulse, SharedPulse},
    verdict::Judge,
};
use crate::{config::Period, https::Connection};

/// How often a waiting probe looks at the time.
const STEP: Duration = Duration::from_millis(50);
/// The pause between new connections to a server that accepts them and is slow, perhaps from overload.
const GENTLE_PACE: Duration = Duration::from_millis(500);

pub struct Probe {
    pub target: Target,
    pub judge: Judge,
    pub pulse: SharedPulse,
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
        let Self { target, judge, pulse, dialer, reports } = self;
        let (target, pulse, dialer, check) = (&*target, &*pulse, &*dialer, &target.check);
        let report = |health: Option<Health>| {
            if let Some(health) = health {
                // The receiver outlives this task.
                let _ = reports.send(Report(target.clone(), health));
            }
        };
        let start = |kept: Option<Connection>, began: Duration| {
            if kept.is_none() {
                pulse.lock().knock();
            }
            async move { (attempt::run(target, kept, pulse, dialer).await, began) }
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
                        pulse.lock().answer();
                        let is_slow = health.state == State::Up && waited > began + check.patience();
                        report(judge.observe(if is_slow { late(check.patience()) } else { health }));
                        return connection;
                    }
                    Outcome::OwnFault(health) => {
                        pulse.lock().give_up();
                        report(judge.observe(health));
                        return None;
                    }
                    Outcome::Closed => attempts.push(start(None, waited)),
                    Outcome::Nothing(why) => cause = why.or(cause),
                },
                _ = steps.tick() => {
                    waited += step;
                    pulse.lock().wait(step);
                    let now = *pulse.lock();
                    let failure = failure(target, judge.state(), &now, waited, cause.as_deref());
                    report(failure.and_then(|failure| judge.force(failure)));
                    if waited >= latest + pace(target, judge.state(), &now) {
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

fn late(patience: Duration) -> Health {
    Health::new(State::Hung, format_args!("no answer within {}", Period(patience)))
}

/// What follows from a probe that has `waited` in vain so far.
fn failure(
    Target { check, .. }: &Target,
    state: State,
    pulse: &Pulse,
    waited: Duration,
    cause: Option<&str>,
) -> Option<Health> {
    let is_overdue = waited >= check.patience();
    let is_deaf =
        pulse.handshakes > 0 && (pulse.muteness.is_none() || pulse.silence >= check.timeout.0);
    let is_silent =
        check.silence_limit().is_some_and(|limit| pulse.is_silent(limit, Instant::now()));
    if is_silent || (is_overdue && is_deaf) {
        Some(Health::new(State::Down, cause.unwrap_or("no TCP handshake")))
    } else {
        // One that is slow to say that it is unready would otherwise flap between the two states.
        (is_overdue && (state != State::Unready || waited >= LATE)).then(|| late(check.patience()))
    }
}

/// How long after the last attempt the next one starts.
fn pace(Target { check, .. }: &Target, state: State, pulse: &Pulse) -> Duration {
    if pulse.handshakes == 0 && pulse.muteness.is_some() {
        GENTLE_PACE.max(check.interval.0)
    } else if state == State::Down && pulse.silence > LATE {
        OVERDUE.max(check.interval.0)
    } else {
        OVERDUE
    }
}
