//! What the traffic measures must show. A target is left out if one of its paths was not measured.

use std::fmt;

use super::{
    estimate::Bound::{AtLeast, AtMost},
    figures::{Findings, Series, highest, named},
    names::{APILB_AND_BARE, HAPROXY, NGINX, NO_BALANCER, TC, TC_DIRECT, XDP, XDP_DIRECT, label},
};

/// Whether the veths leave checksums and segmentation undone. Only bulk has targets for when they do.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Offloads {
    Off,
    On,
    /// The hosts are real ones.
    Unknown,
}

/// The end of a title.
impl fmt::Display for Offloads {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Off => ", offloads off",
            Self::On => ", offloads on",
            Self::Unknown => "",
        })
    }
}

const BEST_PROXY: &str = "the best proxy";

/// The proxy with the higher median.
pub(super) fn best_proxy(rows: &[Series]) -> Option<&Series> {
    highest(rows, [HAPROXY, NGINX])
}

/// One measure's rates.
struct Rates<'a> {
    findings: &'a mut Findings,
    title: String,
    rows: &'a [Series],
}

impl Rates<'_> {
    /// `baseline` is a path's name, or [`BEST_PROXY`].
    fn require(&mut self, ours: &str, least: f64, baseline: &str) {
        let rows = self.rows;
        let theirs = if baseline == BEST_PROXY { best_proxy(rows) } else { named(rows, baseline) };
        if let Some((row, theirs)) = named(rows, ours).zip(theirs) {
            let what = format!("{}: {ours}, of {}", self.title, label(baseline));
            self.findings.target(what, AtLeast(least), row.over(theirs));
        }
    }
}

pub(super) fn requests(findings: &mut Findings, offloads: Offloads, rows: &[Series]) {
    if offloads == Offloads::On {
        return;
    }
    let mut rates = Rates { findings, title: format!("Requests, kept alive{offloads}"), rows };
    for (ours, bare) in APILB_AND_BARE {
        rates.require(ours, 0.95, bare);
    }
    if let Some(best) = highest(rows, APILB_AND_BARE.map(|(ours, _)| ours)) {
        rates.require(&best.name, 1.7, BEST_PROXY);
    }
}

pub(super) fn connections(findings: &mut Findings, offloads: Offloads, rows: &[Series]) {
    if offloads == Offloads::On {
        return;
    }
    let mut rates = Rates { findings, title: format!("New connections{offloads}"), rows };
    for ours in [XDP_DIRECT, TC_DIRECT] {
        rates.require(ours, 0.85, NO_BALANCER);
    }
    rates.require(XDP, 1.2, BEST_PROXY);
}

pub(super) fn bulk(findings: &mut Findings, offloads: Offloads, rows: &[Series]) {
    let mut rates = Rates { findings, title: format!("Bulk{offloads}"), rows };
    for ours in [XDP_DIRECT, TC_DIRECT] {
        rates.require(ours, 0.9, NO_BALANCER);
    }
    if offloads == Offloads::On {
        rates.require(TC, 1.0, BEST_PROXY);
    }
}

pub(super) fn latency(findings: &mut Findings, offloads: Offloads, medians: &[Series]) {
    if offloads == Offloads::On {
        return;
    }
    let added = |name| Some(named(medians, name)?.less(named(medians, NO_BALANCER)?));
    let share = |name| Some(added(name)?.over(&added(HAPROXY)?));
    for (ours, bare) in APILB_AND_BARE {
        if let Some(share) = share(ours) {
            let what = format!("Added median latency{offloads}: {ours}, of HAProxy's");
            findings.target(what, AtMost(0.2), share);
        }
        let note = |share| format!("The {bare} adds {share} of HAProxy's latency.");
        findings.notes.extend(share(bare).map(note));
    }
}
