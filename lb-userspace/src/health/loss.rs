//! Whether a backend is lost, so that its connections should be reset. Pure.
//!
//! A false reset is worse than a late one, so silence counts only if it cannot be our own link's.

use std::time::{Duration, Instant};

use super::{
    State,
    pulse::{OVERDUE, Pulse},
};
use crate::plan::BackendKey;

/// How long a backend may be hung, or silent with no witness.
const LONG_WAIT: Duration = Duration::from_secs(10);
/// How long a lapse disqualifies a witness. After our link returns, ARP finds one host a second before another.
const SETTLING: Duration = Duration::from_secs(3);

/// What is known of one backend of one service.
#[derive(Clone, Copy, Debug)]
pub struct Sign {
    pub key: BackendKey,
    pub listed: bool,
    pub way: Way,
    pub state: State,
    pub pulse: Pulse,
}

/// How the host reaches a backend.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Local,
    /// Through the interface with this index.
    Link(u32),
    /// It has no route, or the interface has no carrier or has only just got it.
    Doubtful,
}

/// Why a backend is lost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    /// It answers no handshake. That counts only if its connections are silent too.
    Silent,
    /// It shakes hands, and says no more.
    Hung,
}

/// Judges `suspect`, which may be silent for `limit`, among `all` the backends.
pub fn judge(suspect: &Sign, limit: Duration, all: &[Sign], now: Instant) -> Option<Loss> {
    let others = || {
        let is_kin = |other: &&Sign| other.key.service == suspect.key.service || !suspect.listed;
        all.iter().filter(is_kin).filter(|other| other.key.address != suspect.key.address)
    };
    let beside = || others().filter(|other| other.way == suspect.way);
    let another_is_up = others().any(|other| {
        other.listed
            && other.state == State::Up
            && other.key.address.is_ipv4() == suspect.key.address.is_ipv4()
    });
    let is_witness = |other: &Sign| {
        suspect.pulse.asked.is_some_and(|asked| other.pulse.heard > asked + OVERDUE.min(limit / 4))
            && other.pulse.lapsed.is_none_or(|lapsed| now - lapsed > SETTLING)
    };
    let long_wait = LONG_WAIT.max(limit);
    let is_silent = suspect.pulse.is_silent(limit, now);
    let link_works = match suspect.way {
        Way::Doubtful => false,
        Way::Local => true,
        Way::Link(_) if beside().next().is_none() => {
            another_is_up && suspect.pulse.silence >= long_wait
        }
        Way::Link(_) => beside().any(is_witness),
    };
    let is_mute = suspect.pulse.muteness.is_some_and(|muteness| muteness >= long_wait);
    if is_mute && another_is_up && (link_works || suspect.pulse.silence < OVERDUE) {
        Some(Loss::Hung)
    } else {
        // On this host, only a full accept queue leaves a handshake unanswered.
        (is_silent && link_works && suspect.way != Way::Local).then_some(Loss::Silent)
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

        fn up(&self, number: u8, heard: u64) -> Sign {
            let key = BackendKey { service: 1, address: ([192, 0, 2, number], 6443).into() };
            Sign {
                key,
                listed: true,
                way: Way::Link(2),
                state: State::Up,
                pulse: Pulse::new(self.ago(heard)),
            }
        }

        fn silent(&self, number: u8, asked: u64) -> Sign {
            let mut sign = Sign { state: State::Down, ..self.up(number, asked + 350) };
            (sign.pulse.asked, sign.pulse.lapsed) = (Some(self.ago(asked)), Some(self.now));
            (sign.pulse.silence, sign.pulse.handshakes) = (Duration::from_millis(asked), 4);
            sign
        }

        fn judge(&self, all: &[Sign]) -> Option<Loss> {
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
            witness.pulse.lapsed = Some(scene.ago(lapsed));
            assert_eq!(scene.judge(&[scene.silent(1, 9000), witness]), loss);
        }
    }

    #[test]
    fn a_local_backend_says_nothing_about_the_link() {
        let scene = Scene::new();
        let local = Sign { way: Way::Local, ..scene.up(2, 0) };
        assert_eq!(scene.judge(&[scene.silent(1, 9000), local]), None);
        assert_eq!(scene.judge(&[scene.silent(1, 10_000), local]), Some(Loss::Silent));
        assert_eq!(scene.judge(&[scene.silent(1, 60_000), local, scene.silent(3, 60_000)]), None);
        assert_eq!(
            scene.judge(&[Sign { way: Way::Doubtful, ..scene.silent(1, 60_000) }, local]),
            None
        );
    }

    #[test]
    fn a_hung_backend_is_lost_after_ten_seconds_if_another_is_up() {
        let scene = Scene::new();
        let hung = |number, seconds| {
            let mut sign = Sign { state: State::Hung, ..scene.up(number, 0) };
            sign.pulse.muteness = Some(Duration::from_secs(seconds));
            sign
        };
        assert_eq!(scene.judge(&[hung(1, 9), scene.up(2, 0)]), None);
        assert_eq!(scene.judge(&[hung(1, 10), scene.up(2, 0)]), Some(Loss::Hung));
        assert_eq!(scene.judge(&[hung(1, 60), hung(2, 60)]), None);
    }
}
