//! How single probes add up to a backend's state: `rise` and `fall`.

use crate::model::health::{Health, State};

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

    pub(super) fn state(&self) -> State {
        self.current.state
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
