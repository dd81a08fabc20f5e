//! What is concluded about a backend.

use std::{fmt, time::Duration};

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

/// Why connections were reset.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Cause {
    /// The backend's host answers nothing.
    Silent,
    /// The backend's host answers, and its process does not.
    Hung,
    /// The backend was asked about the connection, and has no such socket.
    Gone,
    /// The backend was unready for `evict-after`.
    Evicted,
    /// A drain's timeout has passed.
    Drained,
    Rebalanced,
    /// The client is on this host, and the address that it sends from has left.
    AddressLeft,
}

impl Cause {
    /// Whether it rests on this node's evidence that the backend is lost, and not on the operator's wish.
    pub(crate) fn is_loss(self) -> bool {
        matches!(self, Self::Silent | Self::Hung | Self::Gone)
    }

    pub(crate) const ALL: [Self; 7] = [
        Self::Silent,
        Self::Hung,
        Self::Gone,
        Self::Evicted,
        Self::Drained,
        Self::Rebalanced,
        Self::AddressLeft,
    ];
}

impl fmt::Display for Cause {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Whether remote clients get through to a backend whose probes do.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ClientPath {
    /// Nothing says that they do not.
    #[default]
    Open,
    /// Not from their usual source, so they get SNAT to the node's address.
    Detour,
    Blocked,
}

impl fmt::Display for ClientPath {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// How long a backend's probes took to be answered.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub(crate) struct ProbeTimes {
    /// For each of [`BOUNDS`](Self::BOUNDS), the probes that took no longer.
    pub buckets: [u64; 10],
    pub count: u64,
    pub sum_seconds: f64,
}

impl ProbeTimes {
    /// In seconds.
    pub(crate) const BOUNDS: [f64; 10] = [0.002, 0.005, 0.01, 0.025, 0.1, 0.3, 0.6, 1.0, 2.5, 10.0];

    pub(crate) fn observe(&mut self, time: Duration) {
        let seconds = time.as_secs_f64();
        for (bucket, bound) in self.buckets.iter_mut().zip(Self::BOUNDS) {
            *bucket += u64::from(seconds <= bound);
        }
        self.count += 1;
        self.sum_seconds += seconds;
    }
}
