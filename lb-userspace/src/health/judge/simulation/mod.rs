//! Drives the verdicts through random histories, and holds them to the bounds in `docs/reliability.md`.
//!
//! `APILB_HISTORIES` sets how many there are, and `APILB_SEED` plays just one.

mod history;
mod world;

use std::{collections::BTreeMap, env, thread};

use history::{Backend, FOR_EVER, Fault, History, OwnFault, Site};
use world::{Outcome, STEP, World};

use super::Verdict;
use crate::model::health::Cause;

const DEFAULT_HISTORIES: u64 = 300;
const LONG_WAIT: u64 = 10_000;
/// From the end of a fault of ours until evidence counts again: ARP's lag and the hold-down.
const RECOVERY: u64 = 4000;

/// What a verdict on this backend, at this time, has against it.
fn objection(
    history: &History,
    backend: &Backend,
    time: u64,
    verdict: &Verdict,
) -> Option<&'static str> {
    // What changed within the last round trips could not be known yet.
    let lag = 3 * backend.rtt + 250;
    let own = backend
        .fault
        .as_ref()
        .filter(|(_, when)| when.start < time && time <= when.end + lag + 1000);
    let lasted = |start: u64, end: u64| end.min(time).saturating_sub(start) + 2 * STEP;
    if verdict.cause == Cause::Hung {
        let is_hung = own.is_some_and(|(fault, when)| match *fault {
            Fault::Paused { .. } => lasted(when.start, when.end) + lag >= LONG_WAIT,
            Fault::Slow { delay, is_busy } => !is_busy && delay + lag >= LONG_WAIT,
            Fault::Silent | Fault::Reboot => false,
        });
        return (!is_hung).then_some("its process was serving");
    }
    let cut_off = history.cut_off(backend);
    if lasted(cut_off.start, cut_off.end) + lag >= LONG_WAIT {
        let is_own_link = matches!(history.own_fault, Some((OwnFault::Link { .. }, _)));
        let is_silent = matches!(own, Some((Fault::Silent | Fault::Reboot, _)));
        return (is_own_link && !is_silent && verdict.spared_interface.is_none())
            .then_some("our own link had failed");
    }
    let Some((Fault::Silent | Fault::Reboot, _)) = backend.fault else {
        return Some("its host was never silent");
    };
    let unreachable = (time.saturating_sub(history.limit + lag)..time)
        .filter(|&time| !history.is_reachable(backend, time));
    // Each lost packet stretches the silence by a round.
    let chance = if history.loss > 0.0 { 200 } else { 0 };
    (unreachable.count() as u64 + chance < history.limit / 2)
        .then_some("it was reachable within the bound")
}

/// When a backend that is lost for good must have its verdict, and when one that has booted must be asked.
fn deadline(history: &History, backend: &Backend) -> Option<u64> {
    let (fault, when) = backend.fault.as_ref()?;
    let is_healthy = |other: &&Backend| other.fault.is_none();
    let settled = history.own_fault.as_ref().map_or(0, |(_, own)| own.end + RECOVERY);
    let slowest = history.backends.iter().map(|other| other.rtt).max()?;
    let slack = 400 + 6 * slowest + if history.loss > 0.0 { 1000 } else { 0 };
    let start = when.start.max(settled) + slack;
    let is_witness = |other: &Backend| {
        other.site == backend.site || (backend.site, other.site) == (Site::OnLink, Site::Routed)
    };
    // A host that comes back may be the lone witness, and so start the hold-down. Any return is allowed for.
    let returns = history.backends.iter().filter_map(|other| match &other.fault {
        Some((Fault::Silent | Fault::Reboot, when)) if when.end < FOR_EVER => Some(when.end),
        _ => None,
    });
    let unwitnessed = returns.fold(start + LONG_WAIT, |time, end| time.max(end + RECOVERY + slack));
    let mut healthy = history.backends.iter().filter(is_healthy);
    match fault {
        Fault::Reboot => Some(when.end.max(settled) + slack),
        _ if when.end < FOR_EVER => None,
        Fault::Silent
            if healthy.clone().any(is_witness)
                || (backend.site == Site::OnLink && history.has_neighbour) =>
        {
            Some(start + history.limit)
        }
        Fault::Silent
            if history.has_neighbour || healthy.clone().any(|other| other.site == Site::OnLink) =>
        {
            Some(unwitnessed)
        }
        // The last remote backend, beside a local one.
        Fault::Silent => (history.backends.len() == 2
            && healthy.any(|other| other.site == Site::Local))
        .then_some(start + LONG_WAIT),
        // Unless a request gets through, it cannot be told from a firewall that drops only probes.
        Fault::Paused { queue_is_full: true }
            if !history.cut_off(backend).is_empty() || history.loss > 0.0 =>
        {
            None
        }
        Fault::Paused { .. } => healthy.any(|other| other.rtt < 100).then_some(start + LONG_WAIT),
        Fault::Slow { .. } => None,
    }
}

/// Returns the kinds of things that it has shown, or what went wrong.
fn check(seed: u64) -> Result<Vec<&'static str>, String> {
    let history = History::new(seed);
    let deadlines: Vec<_> =
        history.backends.iter().map(|backend| deadline(&history, backend)).collect();
    let ends = history.backends.iter().flat_map(|it| &it.fault).map(|(fault, when)| match fault {
        Fault::Silent if when.end >= FOR_EVER => 0,
        _ => when.end.min(when.start + LONG_WAIT + 3000) + 2000,
    });
    let own_end = history.own_fault.iter().map(|(_, when)| when.end + RECOVERY);
    let length =
        ends.chain(own_end).chain(deadlines.iter().flatten().copied()).max().unwrap_or(5000);
    let Outcome { verdicts, disturbed } = World::play(&history, seed, length);
    let mut shown = Vec::new();
    for (number, (backend, deadline)) in history.backends.iter().zip(deadlines).enumerate() {
        let verdict = verdicts.get(&number);
        let fail = |why: &str| {
            panic!(
                "APILB_SEED={seed}: backend {number}: {why}\n{verdict:?}\n{backend:?}\n{history:?}"
            )
        };
        if let Some(why) =
            verdict.and_then(|(time, verdict)| objection(&history, backend, *time, verdict))
        {
            return Err(fail(&format!("it was reset, though {why}")));
        }
        let rebooted = backend
            .fault
            .as_ref()
            .filter(|(fault, _)| *fault == Fault::Reboot)
            .map(|(_, when)| when.end);
        let asked =
            disturbed.get(&number).copied().filter(|&time| rebooted.is_some_and(|end| time >= end));
        let has_ended = verdict.is_some_and(|&(time, _)| Some(time) <= deadline) || asked.is_some();
        if deadline.is_some() && !has_ended {
            return Err(fail(&format!("its clients were not reset by {deadline:?}")));
        }
        shown.push(match (verdict, &backend.fault) {
            (Some((_, verdict)), _) if verdict.cause == Cause::Hung => "hung",
            (Some(_), _) => "silent",
            (None, _) if asked.is_some() => "asked",
            (None, Some(_)) => "spared",
            (None, None) => "healthy",
        });
    }
    Ok(shown)
}

#[test]
fn no_history_has_a_false_reset_or_a_missed_one() {
    let variable =
        |name| env::var(name).ok().map(|value| value.parse::<u64>().expect("it is no number"));
    if let Some(seed) = variable("APILB_SEED") {
        return drop(check(seed).unwrap_or_else(|failure| panic!("{failure}")));
    }
    let count = variable("APILB_HISTORIES").unwrap_or(DEFAULT_HISTORIES);
    let outcomes = thread::scope(|scope| {
        let part =
            |first| scope.spawn(move || (first..count).step_by(2).map(check).collect::<Vec<_>>());
        [0, 1].map(part).map(|part| part.join().unwrap()).concat()
    });
    let failures: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.clone().err()).collect();
    assert!(
        failures.is_empty(),
        "{} failed:\n{}",
        failures.len(),
        failures[..failures.len().min(8)].join("\n")
    );
    let mut shown = BTreeMap::<_, u64>::new();
    for kind in outcomes.into_iter().flatten().flatten() {
        *shown.entry(kind).or_default() += 1;
    }
    assert!(
        shown.len() == 5 && shown.values().all(|&times| times >= count / 50),
        "too few of a kind: {shown:?}"
    );
}
