//! Whether a backend is lost, so that its connections should be reset. Pure.
//!
//! A false reset is worse than a late one, so silence counts only if it cannot be our own link's.

use std::time::{Duration, Instant};

use super::{
    State,
    liveness::{Liveness, RETRY_INTERVAL},
};
use crate::{
    host::Host,
    model::{BackendKey, health::Loss},
    plan::Reach,
};

/// How long a backend may be hung, or silent with no witness.
const UNWITNESSED_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a lapse disqualifies a witness. After our link returns, ARP finds one host a second before another.
const WITNESS_HOLD_DOWN: Duration = Duration::from_secs(3);
/// How long an interface is in doubt after it gets its carrier. A switch may block the port at first.
const CARRIER_HOLD_DOWN: Duration = Duration::from_secs(3);

/// What is known of one backend of one service.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Evidence {
    pub key: BackendKey,
    pub listed: bool,
    pub egress: Egress,
    pub state: State,
    pub liveness: Liveness,
}

/// How the host reaches a backend.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Egress {
    Local,
    /// Through the interface with this index.
    Interface(u32),
    /// It has no route, or the interface has no carrier or has only just got it.
    Unreliable,
}

impl Egress {
    pub(crate) fn of(reach: Reach, host: &Host, now: Instant) -> Self {
        let is_steady = |index| {
            host.links.get(&index).is_some_and(|link| {
                link.is_running
                    && link.carrier_since.is_none_or(|since| now - since > CARRIER_HOLD_DOWN)
            })
        };
        match reach {
            Reach::Local => Self::Local,
            Reach::Remote { hop, .. } if is_steady(hop.interface) => Self::Interface(hop.interface),
            _ => Self::Unreliable,
        }
    }
}

/// Judges `suspect`, which may be silent for `limit`, among `all` the backends.
pub(crate) fn judge(
    suspect: &Evidence,
    limit: Duration,
    all: &[Evidence],
    now: Instant,
) -> Option<Loss> {
    let others = || {
        let is_comparable =
            |other: &&Evidence| other.key.service == suspect.key.service || !suspect.listed;
        all.iter().filter(is_comparable).filter(|other| other.key.address != suspect.key.address)
    };
    let beside = || others().filter(|other| other.egress == suspect.egress);
    let another_is_up = others().any(|other| {
        other.listed
            && other.state == State::Up
            && other.key.address.is_ipv4() == suspect.key.address.is_ipv4()
    });
    let is_witness =
        |other: &Evidence| {
            suspect.liveness.first_syn.is_some_and(|asked| {
                other.liveness.last_heard > asked + RETRY_INTERVAL.min(limit / 4)
            }) && other.liveness.last_timeout.is_none_or(|lapsed| now - lapsed > WITNESS_HOLD_DOWN)
        };
    let long_wait = UNWITNESSED_TIMEOUT.max(limit);
    let is_silent = suspect.liveness.is_silent(limit, now);
    let link_works = match suspect.egress {
        Egress::Unreliable => false,
        Egress::Local => true,
        Egress::Interface(_) if beside().next().is_none() => {
            another_is_up && suspect.liveness.silence >= long_wait
        }
        Egress::Interface(_) => beside().any(is_witness),
    };
    let is_hung = suspect.liveness.http_wait.is_some_and(|http_wait| http_wait >= long_wait);
    if is_hung && another_is_up && (link_works || suspect.liveness.silence < RETRY_INTERVAL) {
        Some(Loss::Hung)
    } else {
        // On this host, only a full accept queue leaves a handshake unanswered.
        (is_silent && link_works && suspect.egress != Egress::Local).then_some(Loss::Silent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: Duration = Duration::from_millis(750);

    /// Times are in milliseconds before `now`.
    struct Scene {
        now: Instant,
    }

    impl Scene {
        fn new() -> Self {
            Self { now: Instant::now() + Duration::from_hours(1) }
        }

        fn ago(&self, milliseconds: u64) -> Instant {
            self.now.checked_sub(Duration::from_millis(milliseconds)).unwrap()
        }

        fn up(&self, number: u8, heard: u64) -> Evidence {
            let key = BackendKey { service: 1, address: ([192, 0, 2, number], 6443).into() };
            Evidence {
                key,
                listed: true,
                egress: Egress::Interface(2),
                state: State::Up,
                liveness: Liveness::new(self.ago(heard)),
            }
        }

        fn silent(&self, number: u8, asked: u64) -> Evidence {
            let mut evidence = Evidence { state: State::Down, ..self.up(number, asked + 350) };
            (evidence.liveness.first_syn, evidence.liveness.last_timeout) =
                (Some(self.ago(asked)), Some(self.now));
            (evidence.liveness.silence, evidence.liveness.unanswered_syns) =
                (Duration::from_millis(asked), 4);
            evidence
        }

        fn judge(&self, all: &[Evidence]) -> Option<Loss> {
            judge(&all[0], LIMIT, all, self.now)
        }
    }

    #[test]
    fn silence_needs_a_witness_that_answered_meanwhile() {
        let scene = Scene::new();
        assert_eq!(scene.judge(&[scene.silent(1, 400), scene.up(2, 200)]), Some(Loss::Silent));
        assert_eq!(scene.judge(&[scene.silent(1, 300), scene.up(2, 0)]), None, "too early");
        assert_eq!(scene.judge(&[scene.silent(1, 400), scene.up(2, 500)]), None);
        assert_eq!(scene.judge(&[scene.silent(1, 60_000), scene.silent(2, 60_000)]), None);
    }

    #[test]
    fn a_witness_that_has_only_just_returned_is_none() {
        let scene = Scene::new();
        let mut witness = scene.up(2, 0);
        for (lapsed, loss) in [(1000, None), (3100, Some(Loss::Silent))] {
            witness.liveness.last_timeout = Some(scene.ago(lapsed));
            assert_eq!(scene.judge(&[scene.silent(1, 9000), witness]), loss);
        }
    }

    #[test]
    fn a_local_backend_says_nothing_about_the_link() {
        let scene = Scene::new();
        let local = Evidence { egress: Egress::Local, ..scene.up(2, 0) };
        assert_eq!(scene.judge(&[scene.silent(1, 9000), local]), None);
        assert_eq!(scene.judge(&[scene.silent(1, 10_000), local]), Some(Loss::Silent));
        assert_eq!(scene.judge(&[scene.silent(1, 60_000), local, scene.silent(3, 60_000)]), None);
        assert_eq!(
            scene.judge(&[
                Evidence { egress: Egress::Unreliable, ..scene.silent(1, 60_000) },
                local
            ]),
            None
        );
    }

    #[test]
    fn a_hung_backend_is_lost_after_ten_seconds_if_another_is_up() {
        let scene = Scene::new();
        let hung = |number, seconds| {
            let mut evidence = Evidence { state: State::Hung, ..scene.up(number, 0) };
            evidence.liveness.http_wait = Some(Duration::from_secs(seconds));
            evidence
        };
        assert_eq!(scene.judge(&[hung(1, 9), scene.up(2, 0)]), None);
        assert_eq!(scene.judge(&[hung(1, 10), scene.up(2, 0)]), Some(Loss::Hung));
        assert_eq!(scene.judge(&[hung(1, 60), hung(2, 60)]), None);
    }
}
