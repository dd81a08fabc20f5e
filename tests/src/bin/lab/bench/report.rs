//! The findings as Markdown and as JSON.

use std::{fs, thread};

use serde_json::{Map, Value, json};

use super::{
    estimate::{Estimate, Verdict},
    figures::{Findings, Series, Table, Target, number},
    names::label,
};

/// What the figures were taken on.
pub(super) fn machine() -> String {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let processors = read("/proc/cpuinfo");
    let model =
        processors.lines().find_map(|line| line.strip_prefix("model name")?.split(": ").nth(1));
    format!(
        "{} cores of {}, Linux {}{}",
        thread::available_parallelism().map_or(1, usize::from),
        model.unwrap_or(std::env::consts::ARCH),
        read("/proc/sys/kernel/osrelease").trim(),
        if cfg!(debug_assertions) { ", debug build" } else { "" }
    )
}

pub(super) fn markdown(findings: &Findings, setting: &str) -> String {
    let mut parts = vec![format!(
        "{setting} A ratio is the median of the rounds' ratios. In brackets is a median's 95% interval.\n"
    )];
    parts.extend(findings.tables.iter().map(table));
    parts.extend(findings.notes.iter().map(|note| format!("{note}\n")));
    if !findings.targets.is_empty() {
        let row = |target: &Target| {
            let Target { what, bound, measured } = target;
            let verdict = match bound.judge(*measured) {
                Verdict::Missed => "MISSED",
                other => other.name(),
            };
            format!("| {what} | {bound} | {measured} | {verdict} |\n")
        };
        let rows: String = findings.targets.iter().map(row).collect();
        parts.push(format!("| Measure | Target | Measured | Verdict |\n|---|---|--:|---|\n{rows}"));
    }
    parts.join("\n")
}

fn table(table: &Table) -> String {
    let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
    let mut head = vec![table.title.clone(), format!("Median, {}", table.unit), "Range".to_owned()];
    head.extend(table.baselines.iter().map(|baseline| format!("Of {}", label(&baseline.name))));
    let rule = format!("|---|{}\n", "--:|".repeat(head.len() - 1));
    let row = |row: &Series| {
        let (low, high) = row.range();
        let range = format!("{} to {}", number(low), number(high));
        let mut cells = vec![label(&row.name).to_owned(), row.estimate().to_string(), range];
        cells.extend(table.baselines.iter().map(|baseline| row.over(baseline).to_string()));
        line(cells)
    };
    [line(head), rule].into_iter().chain(table.rows.iter().map(row)).collect()
}

pub(super) fn json(findings: &Findings, setting: &str) -> String {
    let table = |table: &Table| {
        let row = |row: &Series| {
            let ratios = |part: fn(Estimate) -> Value| -> Map<_, _> {
                let ratio = |baseline: &Series| (baseline.name.clone(), part(row.over(baseline)));
                table.baselines.iter().map(ratio).collect()
            };
            let (min, max) = row.range();
            json!({"name": row.name, "median": row.median(), "min": min, "max": max,
                   "interval": row.estimate().interval(), "samples": row.samples,
                   "ratios": ratios(|ratio| json!(ratio.value)),
                   "ratio_intervals": ratios(|ratio| json!(ratio.interval()))})
        };
        let rows: Vec<_> = table.rows.iter().map(row).collect();
        json!({"title": table.title, "unit": table.unit, "rows": rows})
    };
    // `met` looks at the median alone, and `verdict` at its interval.
    let target = |Target { what, bound, measured }: &Target| {
        json!({"measure": what, "target": bound.to_string(), "measured": measured.value,
               "interval": measured.interval(), "met": bound.admits(measured.value),
               "verdict": bound.judge(*measured).name()})
    };
    let tables: Vec<_> = findings.tables.iter().map(table).collect();
    let targets: Vec<_> = findings.targets.iter().map(target).collect();
    let all =
        json!({"setting": setting, "tables": tables, "targets": targets, "notes": findings.notes});
    format!("{all:#}\n")
}
