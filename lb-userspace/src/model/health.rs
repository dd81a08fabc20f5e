//! A backend's health state.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The numbers are stored in the pinned backend table.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum State {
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
    pub(crate) fn severity(self) -> u8 {
        if self == Self::Up { 0 } else { self as u8 + 1 }
    }

    /// Whether it gives no answer that a client could use.
    pub(crate) fn has_failed(self) -> bool {
        matches!(self, Self::Hung | Self::Down)
    }

    /// The inverse of `as u8`.
    pub(crate) fn from_stored(number: u8) -> Self {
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
pub(crate) struct Health {
    pub state: State,
    pub reason: String,
    /// Whether it counts as up only because it denied an anonymous probe.
    pub readiness_unknown: bool,
}

impl Health {
    pub(crate) fn new(state: State, reason: impl fmt::Display) -> Self {
        Self { state, reason: format!("{reason:#}"), readiness_unknown: false }
    }
}

/// Why a backend is lost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Loss {
    /// The backend answers no SYN. That counts only if its connections are silent too.
    Silent,
    /// The backend accepts connections, and answers no request.
    Hung,
}

impl fmt::Display for Loss {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(if *self == Self::Hung { "hung" } else { "silent" })
    }
}
