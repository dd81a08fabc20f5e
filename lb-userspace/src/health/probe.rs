//! Probes one backend, for as long as it is watched.
//!
//! A probe asks on a kept-alive connection. If the answer is overdue, it also tries new connections,
//! and takes the first answer on any. That rides out a lost packet, and tells a hung server, whose
//! kernel still accepts connections, from a silent host.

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
use crate::{
    config::{HealthCheck, Period},
    https::Connection,
};

/// How often a waiting probe looks at the time.
const STEP: Duration = Duration::from_millis(50);
/// The pause between new connections to a server that accepts them and is slow, perhaps from overload.
const OVERLOAD_RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// How old the credentials may get while a probe keeps its connection, so that the next has current ones.
const CREDENTIALS_MAX_AGE: Duration = Duration::from_secs(10);

pub(super) struct Probe {
    pub target: Target,
    pub hysteresis: Hysteresis,
    pub liveness: SharedLiveness,
    pub dialer: Dialer,
    pub reports: mpsc::UnboundedSender<Report>,
}

impl Probe {
    pub(super) async fn run(mut self) {
        let mut turns = ticks(self.target.check.interval.0);
        let mut is_early = false;
        let mut kept = None;
        loop {
            // The first reading is awaited here, where the wait does not count against the backend.
            let _ = self.target.credentials.get(CREDENTIALS_MAX_AGE).await;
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
                let _ =
                    reports.send(Report { target: target.clone(), health, sent: Instant::now() });
            }
        };
        let start = |kept: Option<Connection>, began: Duration| {
            if kept.is_none() {
                liveness.lock().on_syn_sent(Instant::now());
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
                        liveness.lock().on_answer(Instant::now());
                        let is_slow = health.state == State::Up && waited > began + check.fall_timeout();
                        report(hysteresis.observe(if is_slow { late(check.fall_timeout()) } else { health }));
                        return connection;
                    }
                    Outcome::OwnFault(health) => {
                        liveness.lock().on_own_fault(Instant::now());
                        report(hysteresis.observe(health));
                        return None;
                    }
                    Outcome::Closed => attempts.push(start(None, waited)),
                    Outcome::Nothing(why) => cause = why.or(cause),
                },
                _ = steps.tick() => {
                    waited += step;
                    liveness.lock().on_tick(step, Instant::now());
                    let seen = *liveness.lock();
                    let failure = failure(check, hysteresis.state(), &seen, waited, cause.as_deref(), Instant::now());
                    report(failure.and_then(|failure| hysteresis.force(failure)));
                    if waited >= latest + pace(check, hysteresis.state(), &seen) {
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
    check: &HealthCheck,
    state: State,
    liveness: &Liveness,
    waited: Duration,
    cause: Option<&str>,
    now: Instant,
) -> Option<Health> {
    let is_overdue = waited >= check.fall_timeout();
    let has_no_handshake = liveness.unanswered_syns > 0
        && (liveness.http_wait.is_none() || liveness.silence >= check.timeout.0);
    let is_silent = check.silence_limit().is_some_and(|limit| liveness.is_silent(limit, now));
    if is_silent || (is_overdue && has_no_handshake) {
        Some(Health::new(State::Down, cause.unwrap_or("no TCP handshake")))
    } else {
        // One that is slow to say that it is unready would otherwise flap between the two states.
        (is_overdue && (state != State::Unready || waited >= LATE_ANSWER_TIMEOUT))
            .then(|| late(check.fall_timeout()))
    }
}

/// How long after the last attempt the next one starts.
fn pace(check: &HealthCheck, state: State, liveness: &Liveness) -> Duration {
    if liveness.unanswered_syns == 0 && liveness.http_wait.is_some() {
        OVERLOAD_RETRY_INTERVAL.max(check.interval.0)
    } else if state == State::Down && liveness.silence > LATE_ANSWER_TIMEOUT {
        RETRY_INTERVAL.max(check.interval.0)
    } else {
        RETRY_INTERVAL
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When a probe that gets no answer first fails, and how. `connects` if the backend accepts it.
    fn first_failure(state: State, connects: bool) -> Option<(u128, State)> {
        let (check, start) = (HealthCheck::default(), Instant::now());
        let mut liveness = Liveness::new(start);
        liveness.on_syn_sent(start);
        if connects {
            liveness.on_connected(start);
        }
        (1..200).map(|steps| STEP * steps).find_map(|waited| {
            liveness.on_tick(STEP, start + waited);
            let failure = failure(&check, state, &liveness, waited, None, start + waited)?;
            Some((waited.as_millis(), failure.state))
        })
    }

    #[test]
    fn silence_means_down_without_a_handshake_and_hung_with_one() {
        assert_eq!(first_failure(State::Up, false), Some((600, State::Down)));
        assert_eq!(first_failure(State::Up, true), Some((600, State::Hung)));
    }

    #[test]
    fn an_unready_backend_gets_longer_to_say_so_again() {
        assert_eq!(first_failure(State::Unready, true), Some((5000, State::Hung)));
    }
}
