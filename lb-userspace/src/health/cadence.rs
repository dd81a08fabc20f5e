//! When a probe asks what. Pure, but for the jitter.

use std::time::Duration;

use super::{Liveness, ROUND, State};
use crate::{
    config::{HealthCheck, Profile},
    model::health::Health,
};

/// How soon a worker asks again after an answer that is against a backend's state.
const SECOND_OPINION_PAUSE: Duration = Duration::from_millis(250);
/// The pause between new connections to a server that takes requests and is slow, perhaps from overload.
const OVERLOAD_RETRY_INTERVAL: Duration = Duration::from_millis(500);
const WORKER_OVERLOAD_RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// A host that is silent for longer is no longer asked in every round.
const LASTING_SILENCE: Duration = Duration::from_secs(5);

/// How often a worker's kernel sends a keep-alive. It is the least that Linux takes.
pub(super) const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(1);
/// How often a worker pings a process, and asks one that does not listen.
pub(super) const PING_INTERVAL: Duration = Duration::from_secs(5);
/// The time over which the workers spread their first probes of a backend that all have just heard of.
const FIRST_PROBE_SPREAD: Duration = Duration::from_secs(10);
/// Upper bound on what a worker adds to its limit of silence.
const SILENCE_SPREAD: Duration = Duration::from_secs(1);

/// The timing of one check on this kind of node.
#[derive(Clone, Copy)]
pub(super) struct Cadence {
    pub interval: Duration,
    pub is_worker: bool,
}

impl Cadence {
    pub(super) fn of(check: &HealthCheck, profile: Profile) -> Self {
        Self { interval: check.interval_on(profile), is_worker: profile == Profile::Worker }
    }

    /// How long after the last attempt of an unanswered probe the next one starts.
    pub(super) fn retry_pause(self, liveness: &Liveness) -> Duration {
        let at_most = |limit| if self.is_worker { self.interval.min(limit) } else { self.interval };
        if liveness.asked.is_none() && liveness.starving.is_some() {
            OVERLOAD_RETRY_INTERVAL.max(at_most(WORKER_OVERLOAD_RETRY_INTERVAL))
        } else if liveness.silence > LASTING_SILENCE {
            ROUND.max(at_most(KEEP_ALIVE_INTERVAL))
        } else if liveness.is_lapsing() {
            ROUND
        } else {
            liveness.patience()
        }
    }

    /// A worker's pause before its first probe. It hurries only if no other backend is up.
    pub(super) fn first_pause(self, is_any_up: bool) -> Duration {
        let spread = if is_any_up { FIRST_PROBE_SPREAD.min(self.interval) } else { Duration::ZERO };
        spread.mul_f64(fastrand::f64())
    }

    /// A worker's pause before it asks for readiness again, of a backend that has been in its state for
    /// `age`. `is_doubted` if the last answer was against that state, and did not change it yet.
    pub(super) fn readiness_pause(
        self,
        health: &Health,
        age: Duration,
        is_doubted: bool,
        is_any_up: bool,
    ) -> Duration {
        let mean = match health.state {
            _ if is_doubted => SECOND_OPINION_PAUSE,
            State::Down | State::Unknown if is_any_up => PING_INTERVAL,
            State::Down | State::Unknown => KEEP_ALIVE_INTERVAL,
            State::Up if !health.readiness_unknown => self.interval,
            // Most such trouble is brief. A starting apiserver first denies probes, and then is unready.
            State::Up | State::Unready | State::Hung => age.max(PING_INTERVAL),
        };
        jittered(mean.min(self.interval))
    }
}

/// A worker's limit of silence in place of `reset_after`, by its `draw` from 0 to 1.
///
/// The judge asks for half of a limit, and a worker may begin a second after it last heard anything.
/// So it asks for all of `reset_after`. The draw spreads a fleet's resets.
pub(super) fn workers_silence_limit(reset_after: Duration, draw: f64) -> Duration {
    2 * reset_after + SILENCE_SPREAD.mul_f64(draw)
}

/// From a half to one and a half times `mean`.
fn jittered(mean: Duration) -> Duration {
    mean.mul_f64(0.5 + fastrand::f64())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Period;

    /// The least and the most of many pauses, in seconds.
    fn range(pause: impl Fn() -> Duration) -> (f64, f64) {
        let pauses: Vec<_> = (0..2000).map(|_| pause()).collect();
        let round = |pause: Option<&Duration>| (pause.unwrap().as_secs_f64() * 2.0).round() / 2.0;
        (round(pauses.iter().min()), round(pauses.iter().max()))
    }

    #[test]
    fn a_worker_asks_rarely_unless_its_answer_is_needed() {
        fastrand::seed(1);
        let worker = Cadence::of(&HealthCheck::default(), Profile::Worker);
        let pause = |state, is_doubted, is_any_up| {
            let health = Health::new(state, "");
            range(|| worker.readiness_pause(&health, Duration::from_mins(1), is_doubted, is_any_up))
        };
        let denial = Health { readiness_unknown: true, ..Health::new(State::Up, "") };
        for (age, expected) in [(0, (2.5, 7.5)), (10, (5.0, 15.0)), (60, (15.0, 45.0))] {
            let age = Duration::from_secs(age);
            for health in [&Health::new(State::Hung, ""), &denial] {
                assert_eq!(range(|| worker.readiness_pause(health, age, false, true)), expected);
            }
        }
        assert_eq!(pause(State::Up, false, true), (15.0, 45.0));
        assert_eq!(pause(State::Unready, false, false), (15.0, 45.0), "as when etcd stalls");
        assert_eq!(pause(State::Up, true, true), (0.0, 0.5));
        assert_eq!(pause(State::Down, false, true), (2.5, 7.5));
        assert_eq!(pause(State::Down, false, false), (0.5, 1.5));
        assert_eq!(range(|| worker.first_pause(true)), (0.0, 10.0));
        assert_eq!(worker.first_pause(false), Duration::ZERO);
    }

    #[test]
    fn an_interval_that_is_written_wins_over_the_profile() {
        let check = HealthCheck { interval: Some(Period(ROUND)), ..HealthCheck::default() };
        assert_eq!(Cadence::of(&check, Profile::Worker).interval, ROUND);
    }
}
