//! Samples, their medians and ratios, and targets.

use std::fmt;

use super::{
    estimate::{Bound, Estimate},
    names::label,
};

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

    pub(super) fn estimate(&self) -> Estimate {
        Estimate::of(self.samples.iter().copied())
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
    pub(super) fn over(&self, other: &Self) -> Estimate {
        Estimate::of(self.samples.iter().zip(&other.samples).map(|(own, other)| own / other))
    }
}

pub(super) fn named<'a>(rows: &'a [Series], name: &str) -> Option<&'a Series> {
    rows.iter().find(|row| row.name == name)
}

/// Of the rows with these names, the one with the highest median.
pub(super) fn highest<'a, const N: usize>(
    rows: &'a [Series],
    names: [&str; N],
) -> Option<&'a Series> {
    let found = names.into_iter().filter_map(|name| named(rows, name));
    found.max_by(|one, other| one.median().total_cmp(&other.median()))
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
    let mut order: Vec<_> = (0..subjects.len()).collect();
    let mut random = fastrand::Rng::with_seed(6443);
    for round in 1..=rounds {
        // A turn leaves work behind, such as closing connections. No subject always inherits the same.
        random.shuffle(&mut order);
        for &index in &order {
            let values = measure(&subjects[index]);
            let name = subjects[index].to_string();
            eprintln!("  round {round}, {}: {}", label(&name), values.map(number).join(", "));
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

pub(super) struct Target {
    pub what: String,
    pub bound: Bound,
    pub measured: Estimate,
}

/// All that a run has found.
#[derive(Default)]
pub(super) struct Findings {
    pub tables: Vec<Table>,
    pub targets: Vec<Target>,
    pub notes: Vec<String>,
}

impl Findings {
    pub(super) fn target(
        &mut self,
        what: impl Into<String>,
        bound: Bound,
        measured: impl Into<Estimate>,
    ) {
        self.targets.push(Target { what: what.into(), bound, measured: measured.into() });
    }
}
