//! Samples, their medians and ratios, and targets.

use std::fmt;

/// One quantity on one path: a sample from each round.
#[derive(Clone)]
pub(super) struct Series {
    pub name: String,
    pub samples: Vec<f64>,
}

impl Series {
    pub(super) fn median(&self) -> f64 {
        median(self.samples.iter().copied())
    }

    pub(super) fn range(&self) -> (f64, f64) {
        let extreme = |pick| self.samples.iter().copied().fold(f64::NAN, pick);
        (extreme(f64::min as fn(f64, f64) -> f64), extreme(f64::max))
    }

    /// Each round's difference.
    pub(super) fn less(&self, other: &Self) -> Self {
        let samples =
            self.samples.iter().zip(&other.samples).map(|(own, other)| own - other).collect();
        Self { name: self.name.clone(), samples }
    }

    /// The median of the rounds' ratios, from which the machine's slow drift cancels.
    pub(super) fn over(&self, other: &Self) -> f64 {
        median(self.samples.iter().zip(&other.samples).map(|(own, other)| own / other))
    }
}

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    f64::midpoint(values[(values.len() - 1) / 2], values[values.len() / 2])
}

/// Measures each subject once in each round. One measurement gives `N` quantities.
pub(super) fn interleave<T: fmt::Display, const N: usize>(
    rounds: u8,
    subjects: &[T],
    mut measure: impl FnMut(&T) -> [f64; N],
) -> [Vec<Series>; N] {
    let blank = |subject: &T| Series { name: subject.to_string(), samples: Vec::new() };
    let mut all = [(); N].map(|()| subjects.iter().map(blank).collect::<Vec<_>>());
    for round in 0..usize::from(rounds) {
        // Each round starts with another, so that none is always the first.
        for index in (round..round + subjects.len()).map(|turn| turn % subjects.len()) {
            let values = measure(&subjects[index]);
            eprintln!(
                "  round {}, {}: {}",
                round + 1,
                subjects[index],
                values.map(number).join(", ")
            );
            for (series, value) in all.iter_mut().zip(values) {
                series[index].samples.push(value);
            }
        }
    }
    all
}

/// Three significant digits or more, with thousands set apart.
pub(crate) fn number(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&limit| value.abs() < limit).count();
    let mut text = format!("{value:.decimals$}");
    if decimals == 0 {
        let first_digit = usize::from(value < 0.0);
        for at in (first_digit + 1..text.len().saturating_sub(2)).rev().step_by(3) {
            text.insert(at, ',');
        }
    }
    text
}

/// One quantity on several paths.
pub(super) struct Table {
    pub title: String,
    pub unit: &'static str,
    pub rows: Vec<Series>,
    /// The rows to which each has a ratio.
    pub baselines: Vec<Series>,
    pub is_charted: bool,
}

impl Table {
    pub(super) fn new(title: impl Into<String>, unit: &'static str, rows: Vec<Series>) -> Self {
        Self { title: title.into(), unit, rows, baselines: Vec::new(), is_charted: false }
    }

    pub(super) fn against<'a>(self, baselines: impl IntoIterator<Item = &'a Series>) -> Self {
        Self { baselines: baselines.into_iter().cloned().collect(), ..self }
    }

    pub(super) fn charted(self, is_charted: bool) -> Self {
        Self { is_charted, ..self }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

impl fmt::Display for Bound {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::AtLeast(limit) => write!(out, "at least {limit}"),
            Self::AtMost(limit) => write!(out, "at most {limit}"),
        }
    }
}

pub(super) struct Target {
    pub what: String,
    pub bound: Bound,
    pub measured: f64,
}

impl Target {
    pub(super) fn is_met(&self) -> bool {
        match self.bound {
            Bound::AtLeast(limit) => self.measured >= limit,
            Bound::AtMost(limit) => self.measured <= limit,
        }
    }
}

/// All that a run has found.
#[derive(Default)]
pub(super) struct Findings {
    pub tables: Vec<Table>,
    pub targets: Vec<Target>,
    pub notes: Vec<String>,
}

impl Findings {
    pub(super) fn target(&mut self, what: impl Into<String>, bound: Bound, measured: f64) {
        self.targets.push(Target { what: what.into(), bound, measured });
    }
}
