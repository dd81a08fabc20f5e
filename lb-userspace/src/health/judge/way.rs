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

/// The recent proofs of one way. A proof is the time at which a question was sent that got its answer.
#[derive(Default)]
pub(super) struct Proofs {
    sent: BTreeSet<Instant>,
    /// The first round that no proof has followed.
    unproven_since: Option<Instant>,
    /// When the hold-down after the last failure ends.
    doubted_until: Option<Instant>,
}

impl Proofs {
    pub(super) fn on_round(&mut self, now: Instant) {
        self.unproven_since.get_or_insert(now);
        self.sent.retain(|&sent| now - sent < 2 * PROOF_WINDOW);
    }

    pub(super) fn add(&mut self, sent: Instant) {
        if self
            .unproven_since
            .take_if(|since| *since <= sent)
            .is_some_and(|since| sent - since >= LONGEST_GAP)
        {
            self.doubted_until = Some(sent + HOLD_DOWN);
        }
        self.sent.insert(sent);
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

    /// Whether a witness answered in the round that began then, and was to be believed.
    pub(super) fn cover(&self, round: Instant) -> bool {
        !self.is_doubted(round) && self.sent.range(round..round + ROUND).next().is_some()
    }
}
