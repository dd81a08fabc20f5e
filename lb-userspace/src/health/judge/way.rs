//! Whether our own way to a backend and back is sound.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    time::{Duration, Instant},
};

use crate::{
    health::ROUND,
    host::{Host, Route},
    plan::Reach,
};

/// How long a way is in doubt after it has failed. ARP then finds one host a second before another,
/// and a switch may block a port that has just got its carrier.
pub(super) const HOLD_DOWN: Duration = Duration::from_secs(3);
/// A way that is asked about for this long without a proof has failed.
const LONGEST_GAP: Duration = Duration::from_millis(500);
/// A question whose answer takes longer has waited somewhere, and left that much later.
const LONGEST_ROUND_TRIP: Duration = Duration::from_millis(500);
/// How long a proof may take to come.
pub(super) const PROOF_WINDOW: Duration = Duration::from_secs(2);

/// How a remote host is reached.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct Way {
    pub interface: u32,
    /// `None` for a host on the interface's own link.
    pub gateway: Option<IpAddr>,
}

impl Way {
    /// The way to an address whose route the host has been asked for.
    pub(crate) fn to(address: IpAddr, host: &Host) -> Option<Self> {
        let Route::Remote { next_hop, .. } = host.route(address)? else { return None };
        let gateway = Some(next_hop.address).filter(|&next| next != address);
        Some(Self { interface: next_hop.interface, gateway })
    }

    /// The way's first part, which any answer through its interface proves.
    pub(crate) fn link(self) -> Self {
        Self { gateway: None, ..self }
    }

    /// Whether an answer that came this way proves `other`.
    pub(super) fn proves(self, other: Self) -> bool {
        other == self || other == self.link()
    }
}

/// Where a backend is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Place {
    Local,
    Remote(Way),
    /// It has no route, or the interface has no carrier or has only just got it.
    CutOff,
}

impl Place {
    pub(crate) fn of(address: IpAddr, reach: Reach, host: &Host, now: Instant) -> Self {
        let is_steady = |way: &Way| {
            host.links.get(&way.interface).is_some_and(|link| {
                link.is_running && link.carrier_since.is_none_or(|since| now - since > HOLD_DOWN)
            })
        };
        match reach {
            Reach::Local => Self::Local,
            Reach::Remote { .. } => {
                Way::to(address, host).filter(is_steady).map_or(Self::CutOff, Self::Remote)
            }
            Reach::Unreachable => Self::CutOff,
        }
    }

    pub(crate) fn way(self) -> Option<Way> {
        if let Self::Remote(way) = self { Some(way) } else { None }
    }
}

/// The recent proofs of one way. A proof is a question that got its answer.
///
/// It shows that the way was sound at some time between the two, and not that it was when the
/// question was sent: ARP holds packets back until it finds their host, and TCP repeats them.
#[derive(Default)]
pub(super) struct Proofs {
    /// When the questions were sent, and when the answers came.
    sent: BTreeSet<Instant>,
    heard: BTreeSet<Instant>,
    /// The first round that no proof has followed.
    unproven_since: Option<Instant>,
    /// When the hold-down after the last failure ends.
    doubted_until: Option<Instant>,
}

impl Proofs {
    pub(super) fn on_round(&mut self, now: Instant) {
        self.unproven_since.get_or_insert(now);
        for times in [&mut self.sent, &mut self.heard] {
            times.retain(|&time| now - time < 2 * PROOF_WINDOW);
        }
    }

    pub(super) fn add(&mut self, sent: Instant, heard: Instant) {
        let left = sent + (heard - sent).saturating_sub(LONGEST_ROUND_TRIP);
        if self
            .unproven_since
            .take_if(|since| *since <= left)
            .is_some_and(|since| left - since >= LONGEST_GAP)
        {
            self.doubted_until = Some(heard + HOLD_DOWN);
        }
        self.sent.insert(sent);
        self.heard.insert(heard);
    }

    /// Whether the last round, and perhaps more, found no witness.
    pub(super) fn is_unproven(&self) -> bool {
        self.unproven_since.is_some()
    }

    /// Forgets the rounds that nobody could answer, since the agent was paused.
    pub(super) fn on_pause(&mut self) {
        self.unproven_since = None;
    }

    pub(super) fn is_doubted(&self, now: Instant) -> bool {
        self.doubted_until.is_some_and(|until| now < until)
    }

    /// Whether the way carried a question out and an answer back in the round that began then, and
    /// was to be believed.
    pub(super) fn cover(&self, round: Instant) -> bool {
        let has_one =
            |times: &BTreeSet<Instant>| times.range(round..round + ROUND).next().is_some();
        !self.is_doubted(round) && has_one(&self.sent) && has_one(&self.heard)
    }
}
