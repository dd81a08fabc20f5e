//! Counts frames by their path, or by the reason for their drop.

use lb_common::{counters::Path, layout::Capture};

use crate::sys::{Outcome, Verdict, maps};

/// Counts a frame under its verdict. Returns the counter's number, or [`Capture::PASSED`] for a
/// foreign frame, which has no counter. `forwarded` is the hook's own path.
#[inline(always)]
pub(crate) fn count_verdict(verdict: Verdict, forwarded: Path) -> u32 {
    let counter = match verdict {
        Ok(Outcome::Foreign) => Capture::PASSED,
        Ok(Outcome::Deferred) => Path::Deferred.into(),
        Ok(Outcome::Looped) => Path::Looped.into(),
        Ok(Outcome::Relayed) => Path::Icmp.into(),
        Ok(Outcome::Retried) => Path::Retried.into(),
        Ok(Outcome::Asked) => Path::PolicyAsked.into(),
        Ok(Outcome::Admitted) => Path::PolicyAdmitted.into(),
        Ok(Outcome::Reporting | Outcome::Consumed) => Path::Report.into(),
        Ok(Outcome::Guarded) => Path::Guarded.into(),
        Ok(Outcome::Unguarded) => Path::Unguarded.into(),
        Ok(Outcome::Local) => Path::Local.into(),
        Ok(Outcome::Forwarded) => forwarded.into(),
        Err(reason) => reason.into(),
    };
    if counter != Capture::PASSED {
        increment(counter);
    }
    counter
}

/// Counts a frame under a path, in addition to its verdict.
#[inline(always)]
pub(crate) fn count(path: Path) {
    increment(path.into());
}

#[inline(always)]
fn increment(index: u32) {
    // Each CPU has its own counter.
    if let Some(counter) = maps::counter(index) {
        counter.set(counter.get() + 1);
    }
}
