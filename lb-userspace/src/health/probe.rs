//! Probes one backend, for as long as it is watched.
//!
//! A probe asks on a kept-alive connection. If the answer is overdue, it also tries new connections,
//! and takes the first answer on any, which rides out a lost packet.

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
    attempt::{self, Kept, Outcome, Question},
    dialer::Dialer,
    hysteresis::{Denials, Hysteresis},
    judge::is_troubled,
    liveness::{Liveness, ProbeHandle, ROUND},
};
use crate::config::{HealthCheck, Period};

/// How often a waiting probe looks at the time.
const STEP: Duration = Duration::from_millis(25);
/// How old the credentials may get while a probe keeps its connection, so that the next has current ones.
const CREDENTIALS_MAX_AGE: Duration = Duration::from_secs(10);
/// How long a connection is kept. One that another node balanced before it knew us is on the wrong backend.
const CONNECTION_MAX_AGE: Duration = Duration::from_mins(1);

pub(super) struct Probe {
    pub target: Target,
    pub hysteresis: Hysteresis,
    denials: Denials,
    /// How long the last answer took.
    last_time: Duration,
    pub handle: ProbeHandle,
    dialer: Dialer,
    reports: mpsc::UnboundedSender<Report>,
}

impl Probe {
    pub(super) fn new(
        target: Target,
        state: State,
        handle: ProbeHandle,
        dialer: Dialer,
        reports: mpsc::UnboundedSender<Report>,
    ) -> Self {
        let hysteresis = Hysteresis::new(state, target.check.rise.0, target.check.fall.0);
        Self {
            target,
            hysteresis,
            denials: Denials::default(),
            last_time: Duration::ZERO,
            handle,
            dialer,
            reports,
        }
    }

    pub(super) async fn run(mut self) {
        let mut turns = ticks(self.target.cadence.interval);
        let (mut is_early, mut is_hurried, mut kept) = (false, false, None);
        loop {
            self.await_credentials().await;
            kept = self.once(kept, Question::Readiness, is_hurried).await;
            // Never twice in a row, since a server may close every connection after its answer.
            let watched = kept.as_mut().filter(|_| !is_early);
            (is_early, is_hurried) = tokio::select! {
                _ = turns.tick() => (false, false),
                () = self.handle.hurried() => (false, true),
                Some(was_reset) = closed(watched) => {
                    if was_reset {
                        self.handle.disturb();
                    }
                    (true, false)
                }
            };
            let is_given_up = self.handle.take_reconnect() || is_early;
            kept = kept.filter(|kept| !is_given_up && kept.opened.elapsed() < CONNECTION_MAX_AGE);
        }
    }

    /// Waits for the first reading of the credentials, at a time that does not count against the backend.
    pub(super) async fn await_credentials(&self) {
        let _ = self.target.credentials.get(CREDENTIALS_MAX_AGE).await;
    }

    /// Goes on until something answers. Returns a connection for the next time.
    pub(super) async fn once(
        &mut self,
        kept: Option<Kept>,
        question: Question,
        is_hurried: bool,
    ) -> Option<Kept> {
        let Self { target, hysteresis, denials, last_time, handle, dialer, reports } = self;
        let (target, handle, dialer, check) = (&*target, &*handle, &*dialer, &target.check);
        let report = |health: Option<Health>| {
            if let Some(health) = health {
                // The receiver outlives this task.
                let _ =
                    reports.send(Report { target: target.clone(), health, sent: Instant::now() });
            }
        };
        let start = |kept, began: Duration| async move {
            (attempt::run(target, question, kept, handle, dialer).await, began)
        };
        let mut awaits_kept = kept.is_some();
        let (started, step, mut broke) = (Instant::now(), STEP.min(check.timeout.0), false);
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
                    Outcome::Answer(mut health, connection) => {
                        handle.liveness().on_answer();
                        if awaits_kept && !began.is_zero() {
                            // A new connection has answered first, so the host may have lost the old one.
                            handle.disturb();
                        }
                        *last_time = waited.saturating_sub(began);
                        if question == Question::Ping && health.state == State::Up {
                            return connection;
                        }
                        if health.state != State::Down {
                            handle.times().observe(started.elapsed());
                        }
                        if !check.accept_denial {
                            health = denials.interpret(health, hysteresis.state(), Instant::now());
                        }
                        if health.state == State::Up && *last_time > check.fall_timeout() {
                            health = late(check.fall_timeout());
                        }
                        // `rise` and `fall` count probes at the check's own interval.
                        if !is_hurried || *last_time >= target.cadence.interval {
                            report(hysteresis.observe(health));
                        }
                        return connection;
                    }
                    Outcome::OwnFault(health) => {
                        handle.liveness().on_own_fault();
                        report(hysteresis.observe(health));
                        return None;
                    }
                    Outcome::Closed => {
                        awaits_kept = false;
                        attempts.push(start(None, waited));
                    }
                    Outcome::Nothing(why) => cause = why.or(cause),
                },
                _ = steps.tick() => {
                    waited += step;
                    handle.liveness().on_tick(step);
                    let (seen, state) = (*handle.liveness(), hysteresis.state());
                    if is_troubled(&seen) {
                        handle.alarm().ring();
                    }
                    // One that is slow to say that it is unready would otherwise flap between the two states.
                    let allowance = if state == State::Unready { *last_time * 2 } else { Duration::ZERO };
                    let failure = failure(check, &seen, waited, allowance, cause.as_deref(), Instant::now());
                    report(failure.and_then(|failure| hysteresis.force(failure)));
                    if waited >= latest + target.cadence.retry_pause(&seen) {
                        latest = waited;
                        attempts.push(start(None, waited));
                    }
                }
                () = handle.hurried(), if waited >= latest + ROUND / 2 => {
                    // A fleet's new connections would only slow down a process that is slow already.
                    if !target.cadence.is_worker || handle.liveness().starving.is_none() {
                        latest = waited;
                        attempts.push(start(None, waited));
                    }
                }
            }
        }
    }
}

/// Waits until the server ends the connection, and says whether by a RST.
async fn closed(kept: Option<&mut Kept>) -> Option<bool> {
    let kept = kept?;
    kept.connection.closed().await;
    Some(kept.meter.read().was_reset)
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

/// What follows from a probe that has `waited` in vain so far. The answer may take `allowance`.
pub(super) fn failure(
    check: &HealthCheck,
    liveness: &Liveness,
    waited: Duration,
    allowance: Duration,
    cause: Option<&str>,
    now: Instant,
) -> Option<Health> {
    let is_overdue = waited >= check.fall_timeout();
    let has_no_handshake = liveness.asked.is_some()
        && (liveness.starving.is_none()
            || liveness.silence >= check.timeout.0.max(liveness.patience()));
    let is_silent = check.silence_limit().is_some_and(|limit| liveness.is_silent(limit, now));
    if is_silent || (is_overdue && has_no_handshake) {
        Some(Health::new(State::Down, cause.unwrap_or("no TCP handshake")))
    } else {
        (is_overdue && waited >= allowance).then(|| late(check.fall_timeout()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When a probe that gets no answer first fails, and how. `connects` if the backend accepts it.
    fn first_failure(connects: bool, allowance: Duration) -> Option<(u128, State)> {
        let (check, start) = (HealthCheck::default(), Instant::now());
        let mut liveness = Liveness::new(start);
        liveness.on_question(start);
        if connects {
            liveness.on_heard(start, None, start);
            liveness.on_delivered();
        }
        (1..400).map(|steps| STEP * steps).find_map(|waited| {
            liveness.on_tick(STEP);
            let failure = failure(&check, &liveness, waited, allowance, None, start + waited)?;
            Some((waited.as_millis(), failure.state))
        })
    }

    #[test]
    fn silence_means_down_without_a_handshake_and_hung_with_one() {
        assert_eq!(first_failure(false, Duration::ZERO), Some((600, State::Down)));
        assert_eq!(first_failure(true, Duration::ZERO), Some((600, State::Hung)));
    }

    #[test]
    fn an_allowance_is_for_the_process_and_not_for_its_host() {
        assert_eq!(first_failure(true, Duration::from_secs(4)), Some((4000, State::Hung)));
        assert_eq!(first_failure(false, Duration::from_secs(4)), Some((600, State::Down)));
    }
}
