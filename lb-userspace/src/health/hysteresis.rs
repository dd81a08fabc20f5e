//! How single probes add up to a backend's state: `rise` and `fall`.

use std::time::{Duration, Instant};

use crate::model::health::{Health, State};

/// How long a starting apiserver may deny every probe, while it loads its RBAC rules.
const STARTING_DENIAL: Duration = Duration::from_secs(5);

/// Tells a starting apiserver's denials from those of one that never tells a stranger more.
#[derive(Default)]
pub(super) struct Denials {
    has_told_readiness: bool,
    /// When the present run of denials began.
    since: Option<Instant>,
}

impl Denials {
    /// Takes an answer from a backend in this `state`, and returns what it means.
    pub(super) fn interpret(&mut self, seen: Health, state: State, now: Instant) -> Health {
        if !seen.readiness_unknown {
            self.has_told_readiness |= matches!(seen.state, State::Up | State::Unready);
            self.since = None;
            return seen;
        }
        let is_recent = now - *self.since.get_or_insert(now) < STARTING_DENIAL;
        if self.has_told_readiness && is_recent && !matches!(state, State::Up | State::Unknown) {
            return Health::new(
                State::Unready,
                "it denies the probe, as an apiserver does while it starts",
            );
        }
        seen
    }
}

/// Lets a backend become, or cease to be, up only after enough probes in a row agree.
pub(super) struct Hysteresis {
    current: Health,
    contrary: u32,
    rise: u32,
    fall: u32,
}

impl Hysteresis {
    pub(super) fn new(initial: State, rise: u32, fall: u32) -> Self {
        Self { current: Health::new(initial, ""), contrary: 0, rise, fall }
    }

    /// Takes one probe's result, and returns the backend's health if that changed.
    pub(super) fn observe(&mut self, seen: Health) -> Option<Health> {
        let needed = match (self.current.state, seen.state) {
            (State::Unknown, _) | (State::Up, State::Up) => 1,
            (State::Up, _) => self.fall,
            (_, State::Up) => self.rise,
            _ => 1,
        };
        self.contrary += 1;
        if self.contrary < needed {
            return None;
        }
        self.force(seen)
    }

    pub(super) fn health(&self) -> &Health {
        &self.current
    }

    pub(super) fn state(&self) -> State {
        self.current.state
    }

    /// Whether the last result was against the state, and more are needed to change it.
    pub(super) fn is_doubted(&self) -> bool {
        self.contrary > 0
    }

    /// Like [`observe`](Self::observe), for a finding that needs no second opinion.
    pub(super) fn force(&mut self, seen: Health) -> Option<Health> {
        self.contrary = 0;
        (seen != self.current).then(|| {
            self.current = seen.clone();
            seen
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{State::*, *};

    fn changes(initial: State, seen: &[State]) -> Vec<(usize, State)> {
        let mut hysteresis = Hysteresis::new(initial, 3, 2);
        let change = |(index, &state)| {
            hysteresis.observe(Health::new(state, "")).map(|health| (index, health.state))
        };
        seen.iter().enumerate().filter_map(change).collect()
    }

    #[test]
    fn the_first_probe_decides_at_once() {
        assert_eq!(changes(Unknown, &[Up]), [(0, Up)]);
        assert_eq!(changes(Unknown, &[Down]), [(0, Down)]);
    }

    #[test]
    fn a_denial_holds_back_only_a_returning_backend_that_used_to_answer_and_not_for_long() {
        let (mut denials, start) = (Denials::default(), Instant::now());
        let denial = Health { readiness_unknown: true, ..Health::new(Up, "") };
        let mut meaning = |seen: &Health, state, seconds| {
            denials.interpret(seen.clone(), state, start + Duration::from_secs(seconds)).state
        };
        assert_eq!(meaning(&denial, Down, 0), Up, "it has never said more");
        assert_eq!(meaning(&Health::new(Up, ""), Up, 1), Up);
        assert_eq!(meaning(&denial, Up, 2), Up, "it was not away");
        assert_eq!(meaning(&Health::new(Down, ""), Up, 10), Down);
        assert_eq!(meaning(&denial, Down, 20), Unready);
        assert_eq!(meaning(&denial, Unready, 24), Unready);
        assert_eq!(meaning(&denial, Unready, 25), Up);
    }

    #[test]
    fn single_failures_change_nothing() {
        assert_eq!(changes(Up, &[Down, Up, Hung, Up, Unready]), []);
    }

    #[test]
    fn falls_and_rises_after_enough_in_a_row() {
        assert_eq!(
            changes(Up, &[Hung, Down, Up, Up, Unready, Up, Up, Up]),
            [(1, Down), (4, Unready), (7, Up)]
        );
    }
}
