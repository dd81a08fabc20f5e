//! The evidence against one backend.

use std::time::{Duration, Instant};

use super::{
    Subject,
    way::{PROOF_WINDOW, Proofs},
};
use crate::health::{ROUND, liveness::MIN_UNANSWERED};

/// How long a backend may be hung, or silent with no witness.
pub(super) const LONG_WAIT: Duration = Duration::from_secs(10);
/// A host that answers on a connection and not its probes is asked again after this long.
const RESPITE: Duration = Duration::from_millis(250);
/// A silence beyond an answer's usual time, after which TCP itself may be late with the answer.
const DEAF: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Case {
    /// When the backend last sent a segment on a client's connection.
    pub heard: Option<Instant>,
    /// When its process last sent payload, or could not have been heard.
    pub excused: Option<Instant>,
    pub silence: Option<Silence>,
}

/// A time in which the backend's host has answered nothing.
pub(super) struct Silence {
    /// When the first question was sent.
    pub since: Instant,
    /// How long it has been asked, without the agent's pauses.
    pub length: Duration,
    pub rounds: u32,
    /// The rounds that a host answered which is reached the same way, and any host on that interface.
    pub by_way: Witnessed,
    pub by_link: Witnessed,
}

#[derive(Default)]
pub(super) struct Witnessed {
    pending: Vec<Instant>,
    pub rounds: u32,
    last: Option<Instant>,
}

impl Witnessed {
    /// Counts the rounds whose answer is overdue, and that `proofs` cover.
    pub(super) fn count(&mut self, proofs: &Proofs, patience: Duration, now: Instant) {
        for round in
            self.pending.extract_if(.., |round| now - *round >= patience && proofs.cover(*round))
        {
            self.rounds += 1;
            self.last = self.last.max(Some(round));
        }
        self.pending.retain(|&round| now - round < patience + PROOF_WINDOW);
    }

    /// Whether enough rounds count, and one was asked at `time` or later.
    pub(super) fn reaches(&self, time: Instant) -> bool {
        self.rounds >= MIN_UNANSWERED && self.last >= Some(time)
    }
}

impl Silence {
    pub(super) fn on_round(&mut self, now: Instant) {
        self.rounds += 1;
        self.by_way.pending.push(now);
        self.by_link.pending.push(now);
    }
}

impl Case {
    pub(super) fn last_heard(&self, subject: &Subject) -> Instant {
        self.heard
            .map_or(subject.liveness.last_heard, |heard| heard.max(subject.liveness.last_heard))
    }

    /// Begins, continues or ends the silence. The agent has been awake for `step` since the last call.
    pub(super) fn follow(&mut self, subject: &Subject, step: Duration, now: Instant) {
        let (liveness, last_heard) = (&subject.liveness, self.last_heard(subject));
        self.silence.take_if(|silence| last_heard > silence.since || liveness.asked.is_none());
        let since = liveness
            .asked
            .map(|asked| self.heard.map_or(asked, |heard| asked.max(heard + RESPITE)));
        if let Some(silence) = &mut self.silence {
            silence.length += step;
            if silence.length >= DEAF + liveness.patience() {
                self.excused = Some(now);
            }
        } else if let Some(since) = since.filter(|&since| liveness.is_lapsing() && now >= since) {
            // The probe's own questions count only for as long as it was awake to ask them.
            let length = (now - since).min(liveness.silence).min(liveness.patience() + ROUND);
            let (by_way, by_link) = Default::default();
            self.silence = Some(Silence {
                since: now.checked_sub(length).unwrap_or(now),
                length,
                rounds: 0,
                by_way,
                by_link,
            });
        }
    }

    /// For how long the process has given no sign, while its host could be heard.
    pub(super) fn hung_for(&self, subject: &Subject, now: Instant) -> Duration {
        let starving = subject.liveness.starving.unwrap_or_default();
        self.excused.map_or(starving, |excused| starving.min(now - excused))
    }
}
