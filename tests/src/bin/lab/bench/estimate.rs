//! A median with its confidence interval, and what that says about a target.

use std::fmt;

use super::figures::{median, number};

/// The chance that an interval may miss the true median on each side.
const TAIL: f64 = 0.025;
/// The fewest samples that give an interval. All of five lie on one side of the median once in 16 times.
pub(super) const MIN_ROUNDS: u8 = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Estimate {
    pub value: f64,
    pub spread: Spread,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Spread {
    /// The true median is between these two, with a confidence of at least 95%.
    Interval(f64, f64),
    /// There are fewer than [`MIN_ROUNDS`] samples.
    Unknown,
    /// The measure has no rounds, and its one reading is taken as it is.
    OneReading,
}

impl Estimate {
    /// The median, with the sign test's interval. That assumes independent samples, and no distribution.
    pub(super) fn of(samples: impl IntoIterator<Item = f64>) -> Self {
        let mut sorted: Vec<_> = samples.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        let interval = |rank| Spread::Interval(sorted[rank - 1], sorted[sorted.len() - rank]);
        let spread = lower_rank(sorted.len()).map_or(Spread::Unknown, interval);
        Self { value: median(sorted), spread }
    }

    pub(super) fn interval(self) -> Option<(f64, f64)> {
        match self.spread {
            Spread::Interval(low, high) => Some((low, high)),
            Spread::Unknown | Spread::OneReading => None,
        }
    }
}

impl From<f64> for Estimate {
    fn from(value: f64) -> Self {
        Self { value, spread: Spread::OneReading }
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&number(self.value))?;
        let Some((low, high)) = self.interval() else { return Ok(()) };
        write!(out, " ({} to {})", number(low), number(high))
    }
}

/// The highest rank, from 1, whose sample is above the true median with a chance of at most [`TAIL`].
/// The number of samples below the median is binomial.
fn lower_rank(count: usize) -> Option<usize> {
    let count = u8::try_from(count).expect("the rounds are counted in a byte");
    let (mut exactly, mut at_most) = (0.5_f64.powi(count.into()), 0.0);
    let is_unlikely = |&below: &u8| {
        at_most += exactly;
        exactly *= f64::from(count - below) / f64::from(below + 1);
        at_most <= TAIL
    };
    Some((0..count).take_while(is_unlikely).count()).filter(|&rank| rank > 0)
}

#[derive(Clone, Copy)]
pub(super) enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

impl Bound {
    pub(super) fn admits(self, value: f64) -> bool {
        match self {
            Self::AtLeast(limit) => value >= limit,
            Self::AtMost(limit) => value <= limit,
        }
    }

    pub(super) fn judge(self, measured: Estimate) -> Verdict {
        let ends = match measured.spread {
            Spread::Interval(low, high) => [low, high],
            Spread::OneReading => [measured.value; 2],
            Spread::Unknown => return Verdict::Unresolved,
        };
        match ends.map(|end| self.admits(end)) {
            [true, true] => Verdict::Met,
            [false, false] => Verdict::Missed,
            _ => Verdict::Unresolved,
        }
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let rounded = |limit: f64| (limit * 1e3).round() / 1e3;
        match *self {
            Self::AtLeast(limit) => write!(out, "at least {}", rounded(limit)),
            Self::AtMost(limit) => write!(out, "at most {}", rounded(limit)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Verdict {
    Met,
    Missed,
    /// The interval spans the target, or there is none.
    Unresolved,
}

impl Verdict {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Met => "met",
            Self::Missed => "missed",
            Self::Unresolved => "unresolved",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one_to(last: u8) -> Estimate {
        Estimate::of((1..=last).rev().map(f64::from))
    }

    #[test]
    fn the_ranks_are_those_of_the_sign_test() {
        for (count, low, high) in
            [(MIN_ROUNDS, 1, 6), (9, 2, 8), (12, 3, 10), (25, 8, 18), (100, 40, 61)]
        {
            assert_eq!(one_to(count).interval(), Some((low.into(), high.into())), "{count}");
        }
        for count in 1..MIN_ROUNDS {
            assert_eq!(one_to(count).spread, Spread::Unknown);
        }
    }

    #[test]
    fn the_interval_covers_the_median_of_a_skewed_distribution() {
        let mut random = fastrand::Rng::with_seed(1);
        let covers = |_: &u32| {
            let exponential = (0..25).map(|_| -random.f64().ln());
            let (low, high) = Estimate::of(exponential).interval().unwrap();
            (low..=high).contains(&std::f64::consts::LN_2)
        };
        let covered = (0..10_000).filter(covers).count();
        assert!((9500..9650).contains(&covered), "{covered}");
    }

    #[test]
    fn a_verdict_needs_the_whole_interval_on_one_side() {
        use Bound::{AtLeast, AtMost};
        use Verdict::{Met, Missed, Unresolved};
        let from_8_to_18 = one_to(25);
        for (bound, verdict) in [
            (AtLeast(8.0), Met),
            (AtLeast(9.0), Unresolved),
            (AtLeast(18.0), Unresolved),
            (AtLeast(19.0), Missed),
            (AtMost(18.0), Met),
            (AtMost(17.0), Unresolved),
            (AtMost(7.0), Missed),
        ] {
            assert_eq!(bound.judge(from_8_to_18), verdict, "{bound}");
        }
        assert_eq!(AtMost(100.0).judge(one_to(5)), Unresolved);
        assert_eq!([49.0, 51.0].map(|mib| AtMost(50.0).judge(mib.into())), [Met, Missed]);
    }
}
