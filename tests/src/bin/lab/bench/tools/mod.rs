//! The load generators, and what they report. A single failed request voids the run.

pub(super) mod h2load;
pub(super) mod iperf3;
pub(super) mod wrk;

use super::processor;

/// What a generator has done in one turn.
pub(super) struct Work {
    /// Requests, or bytes.
    pub amount: f64,
    pub seconds: f64,
}

impl Work {
    pub(super) fn rate(&self) -> f64 {
        self.amount / self.seconds
    }
}

/// The rate of a turn, and the machine's processor time for each unit of its work, in microseconds.
pub(super) fn rate_and_cost(turn: impl FnOnce() -> Work) -> [f64; 2] {
    let (work, busy) = processor::spent_on(turn);
    [work.rate(), busy * 1e6 / work.amount]
}

/// The same for bytes, in MB/s and nanoseconds.
pub(super) fn byte_rate_and_cost(turn: impl FnOnce() -> Work) -> [f64; 2] {
    let [rate, cost] = rate_and_cost(turn);
    [rate / 1e6, cost * 1e3]
}

/// The word after `label`, at the start of a line.
fn after<'a>(report: &'a str, label: &str) -> &'a str {
    let found =
        report.lines().find_map(|line| line.trim().strip_prefix(label)?.split_whitespace().next());
    found.unwrap_or_else(|| panic!("there is no {label:?} in:\n{report}"))
}

fn number(text: &str) -> f64 {
    text.parse().unwrap_or_else(|_| panic!("{text:?} is no number"))
}

/// A time such as `38.00us`, in seconds.
fn seconds(time: &str) -> f64 {
    let units = [("us", 1e-6), ("ms", 1e-3), ("s", 1.0)];
    let read = |(unit, factor)| Some(number(time.strip_suffix(unit)?) * factor);
    units.into_iter().find_map(read).unwrap_or_else(|| panic!("{time:?} has an unknown unit"))
}
