//! A backend's state, and how single probes add up to it.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The numbers are stored in the pinned backend table.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// Not probed yet, or the probe itself cannot work.
    Unknown = 0,
    Up = 1,
    /// It answers that it is not ready.
    Unready = 2,
    /// TCP answers and HTTP does not.
    Hung = 3,
    /// It refuses, or is silent.
    Down = 4,
}

impl State {
    /// Orders the states from best to worst.
    pub fn severity(self) -> u8 {
        if self == Self::Up { 0 } else { self as u8 + 1 }
    }

    /// Whether it gives no answer that a client could use.
    pub fn has_failed(self) -> bool {
        matches!(self, Self::Hung | Self::Down)
    }

    /// The inverse of `as u8`.
    pub fn from_stored(number: u8) -> Self {
        let known = [Self::Up, Self::Unready, Self::Hung, Self::Down];
        known.into_iter().find(|&state| state as u8 == number).unwrap_or(Self::Unknown)
    }
}

impl fmt::Display for State {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// A state and its cause.
#[derive(Clone, Debug, PartialEq)]
pub struct Health {
    pub state: State,
    pub reason: String,
    /// Whether it counts as up only because it denied an anonymous probe.
    pub readiness_unknown: bool,
}

impl Health {
    pub fn new(state: State, reason: impl fmt::Display) -> Self {
        Self { state, reason: format!("{reason:#}"), readiness_unknown: false }
    }
}

/// Lets a backend become, or cease to be, up only after enough probes in a row agree.
pub struct Judge {
    current: Health,
    contrary: u32,
    rise: u32,
    fall: u32,
}

impl Judge {
    pub fn new(initial: State, rise: u32, fall: u32) -> Self {
        Self { current: Health::new(initial, ""), contrary: 0, rise, fall }
    }

    /// Takes one probe's result, and returns the backend's health if that changed.
    pub fn observe(&mut self, seen: Health) -> Option<Health> {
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

    pub fn state(&self) -> State {
        self.current.state
    }

    /// Like [`observe`](Self::observe), for a finding that needs no second opinion.
    pub fn force(&mut self, seen: Health) -> Option<Health> {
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
        let mut judge = Judge::new(initial, 3, 2);
        let change = |(index, &state)| {
            judge.observe(Health::new(state, "")).map(|health| (index, health.state))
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
