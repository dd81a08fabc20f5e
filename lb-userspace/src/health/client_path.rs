//! Whether clients get through to a backend whose probes do. Pure.
//!
//! A strike is a handshake that provably failed while one of our own succeeded. Forged SYNs earn
//! none, and a single client that completes its handshake clears them all.

use std::time::{Duration, Instant};

use crate::model::health::ClientPath;

const STRIKES: u8 = 3;
/// How long a finding stands before clients try the usual way again. It doubles each time they fail.
const FIRST_TRIAL: Duration = Duration::from_mins(1);
const LAST_TRIAL: Duration = Duration::from_hours(1);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PathRecord {
    /// What was last found.
    found: ClientPath,
    strikes: u8,
    /// When the usual way is tried again. `None` while it is in use.
    trial_at: Option<Instant>,
    failed_trials: u32,
    /// Whether a client has got through by the detour.
    is_detour_proven: bool,
}

impl PathRecord {
    /// What was last found. It stands during a trial.
    pub(crate) fn found(&self) -> ClientPath {
        self.found
    }

    /// What the datapath is to go by.
    pub(crate) fn in_effect(&self) -> ClientPath {
        if self.trial_at.is_some() { self.found } else { ClientPath::Open }
    }

    pub(crate) fn is_detour_unproven(&self) -> bool {
        self.in_effect() == ClientPath::Detour && !self.is_detour_proven
    }

    /// Whether there is nothing to remember.
    pub(crate) fn is_clean(&self) -> bool {
        self.found == ClientPath::Open && self.strikes == 0
    }

    /// A remote client has completed a handshake.
    pub(crate) fn on_success(&mut self) {
        if self.in_effect() == ClientPath::Detour {
            (self.strikes, self.is_detour_proven) = (0, true);
        } else {
            *self = Self::default();
        }
    }

    /// `has_detour` if SNAT to the node's address would be another way than the usual one.
    pub(crate) fn on_strike(&mut self, has_detour: bool, now: Instant) {
        let is_trial = self.trial_at.is_none() && self.found != ClientPath::Open;
        self.strikes = self.strikes.saturating_add(1);
        if self.in_effect() == ClientPath::Blocked || (self.strikes < STRIKES && !is_trial) {
            return;
        }
        self.failed_trials += u32::from(is_trial);
        let takes_detour = has_detour && self.in_effect() == ClientPath::Open;
        self.found = if takes_detour { ClientPath::Detour } else { ClientPath::Blocked };
        self.is_detour_proven &= takes_detour;
        let wait = FIRST_TRIAL.saturating_mul(2_u32.saturating_pow(self.failed_trials));
        (self.strikes, self.trial_at) = (0, Some(now + wait.min(LAST_TRIAL)));
    }

    /// The backend itself is in trouble, so the strikes so far say nothing of the path.
    pub(crate) fn forgive(&mut self) {
        self.strikes = 0;
    }

    /// Begins a trial of the usual way if it is time, or if the config `is_reloaded`.
    pub(crate) fn advance(&mut self, is_reloaded: bool, now: Instant) {
        self.trial_at.take_if(|at| is_reloaded || now >= *at);
    }
}

#[cfg(test)]
mod tests {
    use super::{ClientPath::*, *};

    fn strike(record: &mut PathRecord, count: u8, has_detour: bool, now: Instant) -> ClientPath {
        (0..count).for_each(|_| record.on_strike(has_detour, now));
        record.in_effect()
    }

    #[test]
    fn strikes_lead_to_a_detour_and_then_out_of_the_pool_unless_a_client_gets_through() {
        let (mut record, now) = (PathRecord::default(), Instant::now());
        assert_eq!(strike(&mut record, 2, true, now), Open);
        record.on_success();
        assert_eq!(strike(&mut record, 2, true, now), Open);
        assert_eq!(strike(&mut record, 1, true, now), Detour);
        assert_eq!(strike(&mut record, 2, true, now), Detour);
        record.on_success();
        assert_eq!(strike(&mut record, 2, true, now), Detour);
        assert_eq!(strike(&mut record, 1, true, now), Blocked);
        record.on_success();
        assert!(record.is_clean());
        assert_eq!(strike(&mut record, 3, false, now), Blocked);
    }

    #[test]
    fn the_usual_way_is_tried_ever_less_often_and_the_finding_stands_until_it_works() {
        let (mut record, start) = (PathRecord::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        strike(&mut record, 3, true, start);
        let mut state_at = |seconds, strikes| {
            record.advance(false, at(seconds));
            (strike(&mut record, strikes, true, at(seconds)), record.found())
        };
        assert_eq!(state_at(59, 0), (Detour, Detour));
        assert_eq!(state_at(60, 0), (Open, Detour));
        assert_eq!(state_at(61, 1), (Detour, Detour));
        assert_eq!(state_at(180, 0), (Detour, Detour));
        record.advance(true, at(180));
        record.on_success();
        assert!(record.is_clean());
    }
}
