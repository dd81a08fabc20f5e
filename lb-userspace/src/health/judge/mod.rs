//! Whether a backend is lost, so that its connections should be reset. Pure.
//!
//! When a probe's question is overdue, the judge has the backend asked in rounds, on its clients'
//! own connections. In each round it also has witnesses asked. A round counts against the backend
//! only if a witness answered it, since the silence could otherwise be our own link's.

mod case;
#[cfg(test)]
mod simulation;
mod way;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use case::{Case, LONG_WAIT, Silence};
use way::Proofs;
pub(crate) use way::{Place, Way};

use super::{Liveness, ROUND};
use crate::{
    config::Period,
    model::{BackendKey, health::Cause},
};

/// A longer time between two calls of [`Judge::tick`] is a pause of the agent, and does not count.
const LONGEST_STEP: Duration = Duration::from_millis(500);
/// How many probes are hurried for each way, as long as that finds a witness.
const WITNESSES: usize = 3;
/// A backend that fell silent this long before another did so for a cause of its own.
const APART: Duration = Duration::from_secs(1);
/// How long a process must have left a request unanswered before its payload is looked for.
const WATCH_PAYLOAD_AFTER: Duration = Duration::from_millis(500);

/// What is known of one probed backend of one service.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Subject {
    pub key: BackendKey,
    pub place: Place,
    pub liveness: Liveness,
    /// Its `reset-after`. `None` if that is `never`, or if it has no client: it is then only a witness.
    pub limit: Option<Duration>,
    /// Whether it gets new connections, so that the clients that are reset would come back to it.
    pub in_pool: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Verdict {
    pub key: BackendKey,
    pub cause: Cause,
    pub evidence: String,
    /// The interface that may itself be at fault, and whose clients are left alone.
    pub spared_interface: Option<u32>,
}

/// What is to be done now.
#[derive(Debug, Default)]
pub(crate) struct Actions {
    /// The backends to send keep-alives to. Report answers to [`Judge::hear`].
    pub ask: Vec<BackendKey>,
    /// The probes that are to ask at once.
    pub hurry: Vec<BackendKey>,
    /// The ways that need other witnesses than backends. Report answers to [`Judge::prove`].
    pub call: BTreeSet<Way>,
    /// The backends whose payload is to be reported to [`Judge::excuse`].
    pub watch: Vec<BackendKey>,
    pub verdicts: Vec<Verdict>,
}

#[derive(Default)]
pub(crate) struct Judge {
    cases: BTreeMap<BackendKey, Case>,
    /// The ways to the backends that are silent, and their links.
    ways: BTreeMap<Way, Proofs>,
    /// When a client was last heard on each interface.
    clients_heard: BTreeMap<u32, Instant>,
    last_tick: Option<Instant>,
    last_round: Option<Instant>,
    is_sparing: bool,
}

impl Judge {
    /// Whether to hurry only one probe for each way, since a whole fleet asks at once.
    pub(crate) fn set_sparing(&mut self, is_sparing: bool) {
        self.is_sparing = is_sparing;
    }

    /// The backend sent a segment on a client's connection at that time.
    pub(crate) fn hear(&mut self, key: BackendKey, at: Instant) {
        if let Some(case) = self.cases.get_mut(&key) {
            case.heard = case.heard.max(Some(at));
        }
    }

    /// The backend's process has sent payload.
    pub(crate) fn excuse(&mut self, key: BackendKey, now: Instant) {
        if let Some(case) = self.cases.get_mut(&key) {
            case.excused = Some(now);
        }
    }

    /// A host that is reached this way has answered a question.
    pub(crate) fn prove(&mut self, way: Way, sent: Instant, heard: Instant) {
        for (_, proofs) in self.ways.iter_mut().filter(|(other, _)| way.proves(**other)) {
            proofs.add(sent, heard);
        }
    }

    /// A client's segment came in on this interface, which proves nothing of the way out.
    pub(crate) fn hear_client(&mut self, interface: u32, at: Instant) {
        let heard = self.clients_heard.entry(interface).or_insert(at);
        *heard = at.max(*heard);
    }

    /// Drops all evidence so far, since the agent could not ask, or the datapath could not pass on an answer.
    pub(crate) fn start_over(&mut self, now: Instant) {
        for case in self.cases.values_mut() {
            *case = Case { excused: Some(now), heard: Some(now), silence: None };
        }
    }

    /// Whether any backend is under suspicion, so that ticks should come often.
    pub(crate) fn is_busy(&self) -> bool {
        !self.cases.is_empty()
    }

    /// `has_alternative` says whether a backend's clients could go to another that is up.
    pub(crate) fn tick(
        &mut self,
        subjects: &[Subject],
        has_alternative: impl Fn(BackendKey) -> bool,
        now: Instant,
    ) -> Actions {
        let mut step = self.last_tick.replace(now).map_or(Duration::ZERO, |last| now - last);
        if step > LONGEST_STEP {
            step = Duration::ZERO;
            self.ways.values_mut().for_each(Proofs::on_pause);
            self.start_over(now);
        }
        let suspects: Vec<_> =
            subjects.iter().filter(|it| it.limit.is_some() && is_troubled(&it.liveness)).collect();
        let mut before = std::mem::take(&mut self.cases);
        for subject in &suspects {
            let mut case = before.remove(&subject.key).unwrap_or_default();
            case.follow(subject, step, now);
            self.cases.insert(subject.key, case);
        }
        let mut actions = Actions::default();
        self.hear_witnesses(subjects, &suspects, now);
        if self.last_round.is_none_or(|last| now - last >= ROUND) {
            self.begin_round(subjects, &suspects, &mut actions, now);
        }
        for subject in suspects {
            if subject.liveness.starving >= Some(WATCH_PAYLOAD_AFTER) {
                actions.watch.push(subject.key);
            }
            if !subject.in_pool {
                let has_alternative = || has_alternative(subject.key);
                let silent = self.judge_silence(subject, subjects, has_alternative, now);
                actions
                    .verdicts
                    .extend(silent.or_else(|| self.judge_hang(subject, has_alternative, now)));
            }
        }
        actions
    }

    fn silence(&self, subject: &Subject) -> Option<&Silence> {
        self.cases.get(&subject.key)?.silence.as_ref()
    }

    fn hear_witnesses(&mut self, subjects: &[Subject], suspects: &[&Subject], now: Instant) {
        let silent = suspects.iter().filter(|subject| self.silence(subject).is_some());
        let needed: BTreeSet<_> = silent
            .filter_map(|subject| subject.place.way())
            .flat_map(|way| [way, way.link()])
            .collect();
        self.ways.retain(|way, proofs| needed.contains(way) || proofs.is_doubted(now));
        for way in needed {
            self.ways.entry(way).or_default();
        }
        if self.ways.is_empty() {
            return;
        }
        let proof =
            |it: &Subject| Some((it.liveness.proof?, it.liveness.last_heard, it.place.way()?));
        let mut proofs: Vec<_> = subjects.iter().filter_map(proof).collect();
        proofs.sort();
        for (sent, heard, way) in proofs {
            self.prove(way, sent, heard);
        }
        for subject in suspects {
            let silence = self.cases.get_mut(&subject.key).and_then(|case| case.silence.as_mut());
            if let Some((silence, way)) = silence.zip(subject.place.way()) {
                let patience = subject.liveness.patience();
                silence.by_way.count(&self.ways[&way], patience, now);
                silence.by_link.count(&self.ways[&way.link()], patience, now);
            }
        }
    }

    fn begin_round(
        &mut self,
        subjects: &[Subject],
        suspects: &[&Subject],
        actions: &mut Actions,
        now: Instant,
    ) {
        for subject in suspects {
            let Some(Case { silence: Some(silence), .. }) = self.cases.get_mut(&subject.key) else {
                continue;
            };
            actions.ask.push(subject.key);
            self.last_round = Some(now);
            if let Some(way) = subject.place.way() {
                silence.on_round(now);
                actions.call.extend([way, way.link()]);
            }
        }
        for &way in &actions.call {
            let is_witness = |it: &&Subject| {
                !it.liveness.is_lapsing() && it.place.way().is_some_and(|own| own.proves(way))
            };
            let mut witnesses: Vec<_> = subjects.iter().filter(is_witness).collect();
            witnesses.sort_by_key(|witness| Reverse(witness.liveness.proof));
            let proofs = self.ways.entry(way).or_default();
            let usual = if self.is_sparing { 1 } else { WITNESSES };
            let count = if proofs.is_unproven() { witnesses.len() } else { usual };
            actions.hurry.extend(witnesses.iter().take(count).map(|witness| witness.key));
            proofs.on_round(now);
        }
    }

    fn judge_silence(
        &self,
        subject: &Subject,
        all: &[Subject],
        has_alternative: impl Fn() -> bool,
        now: Instant,
    ) -> Option<Verdict> {
        let (silence, way, limit) = (self.silence(subject)?, subject.place.way()?, subject.limit?);
        let last_heard = self.cases[&subject.key].last_heard(subject);
        if now - last_heard < limit {
            return None;
        }
        let (long_wait, half) = (LONG_WAIT.max(limit), silence.since + limit / 2);
        let mut spared_interface = None;
        let witnesses = if silence.by_way.reaches(half) {
            format!("a host on the same way answered {} of them", silence.by_way.rounds)
        } else if silence.length < long_wait
            || self.ways[&way].is_doubted(now)
            || self.ways[&way.link()].is_doubted(now)
        {
            return None;
        } else if silence.by_link.reaches(silence.since + long_wait / 2) {
            format!(
                "no host behind its router answered, but our own link carried {}",
                silence.by_link.rounds
            )
        } else {
            // Several that fall silent at once are more likely cut off than dead.
            let is_apart = |other: &Subject| {
                other.key.address.ip() == subject.key.address.ip()
                    || other.place.way().is_none_or(|own| own.interface != way.interface)
                    || other.liveness.asked.is_some_and(|asked| asked + APART < last_heard)
            };
            if !(all.iter().all(is_apart) && has_alternative()) {
                return None;
            }
            let hears_clients =
                self.clients_heard.get(&way.interface).is_some_and(|&at| now - at < long_wait / 2);
            spared_interface = Some(way.interface).filter(|_| !hears_clients);
            "there is no witness, and another backend is up".to_owned()
        };
        let evidence = format!(
            "it sent no segment for {}, and left {} rounds of keep-alives and probes unanswered; {witnesses}",
            brief(now - last_heard),
            silence.rounds
        );
        Some(Verdict { key: subject.key, cause: Cause::Silent, evidence, spared_interface })
    }

    /// It may only be overloaded, and its clients would overload the next, so this waits long.
    fn judge_hang(
        &self,
        subject: &Subject,
        has_alternative: impl Fn() -> bool,
        now: Instant,
    ) -> Option<Verdict> {
        let time = self.cases[&subject.key].hung_for(subject, now);
        (time >= LONG_WAIT.max(subject.limit?) && has_alternative()).then(|| Verdict {
            key: subject.key,
            cause: Cause::Hung,
            evidence: format!(
                "its host answers, but for {} its process has answered no probe and sent no payload; another backend is up",
                brief(time)
            ),
            spared_interface: None,
        })
    }
}

/// Whether a backend with these signs may be on its way to a verdict.
pub(crate) fn is_troubled(liveness: &Liveness) -> bool {
    liveness.is_lapsing() || liveness.starving >= Some(ROUND)
}

fn brief(time: Duration) -> Period {
    Period(Duration::from_millis(time.as_millis().try_into().unwrap_or(u64::MAX)))
}
