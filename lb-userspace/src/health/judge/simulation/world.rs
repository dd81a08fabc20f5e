//! Plays a history: the network, the backends' kernels, and the probes' attempts. The probes' own
//! decisions and the judge are the real ones.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use fastrand::Rng;

use super::history::{Fault, History, OwnFault, Site};
use crate::{
    config::{HealthCheck, Period, Profile},
    health::{
        Liveness,
        cadence::Cadence,
        judge::{Judge, Place, Subject, Verdict, Way, way::HOLD_DOWN},
        probe,
    },
    model::{BackendKey, health::State},
};

pub(super) const STEP: u64 = 50;
const LINK: Way = Way { interface: 2, gateway: None };
const ROUTED: Way =
    Way { gateway: Some(std::net::IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 254))), ..LINK };

/// What comes back, each with the number of the backend.
enum Arrival {
    /// The kernel's answer to a probe's SYN or request, which was sent then.
    Ack {
        backend: usize,
        probe: u32,
        sent: u64,
        is_reset: bool,
    },
    /// With the time at which its connection was opened.
    Answer {
        backend: usize,
        probe: u32,
        opened: u64,
    },
    KeepAlive {
        backend: usize,
    },
    Echo {
        sent: u64,
    },
}

struct Probe {
    liveness: Liveness,
    state: State,
    /// Counts the probes, so that answers to one that has ended are dropped.
    number: u32,
    /// How long the present one has waited, and when its last attempt began.
    waiting: Option<(u64, u64)>,
    next_turn: u64,
    /// When its kept connection was opened.
    opened: u64,
}

/// What a history has led to.
#[derive(Default)]
pub(super) struct Outcome {
    /// The first verdict on each backend, and its time.
    pub verdicts: BTreeMap<usize, (u64, Verdict)>,
    /// When each backend was last found disturbed, which has its connections asked about.
    pub disturbed: BTreeMap<usize, u64>,
}

pub(super) struct World<'a> {
    history: &'a History,
    check: HealthCheck,
    random: Rng,
    start: Instant,
    time: u64,
    arrivals: BTreeMap<u64, Vec<Arrival>>,
    probes: Vec<Probe>,
    judge: Judge,
    outcome: Outcome,
}

fn key(backend: usize) -> BackendKey {
    let [high, low] = u16::try_from(backend).unwrap().to_be_bytes();
    BackendKey { service: 1, address: SocketAddr::from(([10, 0, high, low], 6443)) }
}

fn number(key: BackendKey) -> usize {
    let std::net::IpAddr::V4(address) = key.address.ip() else { unreachable!() };
    (address.to_bits() & 0xffff) as usize
}

impl<'a> World<'a> {
    pub(super) fn play(history: &'a History, seed: u64, length: u64) -> Outcome {
        let (start, mut random) = (Instant::now(), Rng::with_seed(!seed));
        let reset_after = Period(Duration::from_millis(history.limit)).to_string().parse().ok();
        let probe = |_| Probe {
            liveness: Liveness::new(start),
            state: State::Up,
            number: 0,
            waiting: None,
            next_turn: random.u64(..250),
            opened: 0,
        };
        let probes = history.backends.iter().map(probe).collect();
        let (arrivals, judge, outcome) = Default::default();
        let check = HealthCheck { reset_after, ..HealthCheck::default() };
        let mut world =
            Self { history, check, random, start, time: 0, arrivals, probes, judge, outcome };
        while world.time < length {
            world.time += STEP;
            if history.own_fault_at(world.time) != Some(OwnFault::AgentPause) {
                world.receive();
                (0..world.probes.len()).for_each(|backend| world.step_probe(backend));
                world.step_judge();
            }
        }
        world.outcome
    }

    fn at(&self, time: u64) -> Instant {
        self.start + Duration::from_millis(time)
    }

    /// When the answer to a packet that is `sent` then comes, if it does.
    fn round_trip(&mut self, backend: usize, sent: u64) -> Option<u64> {
        let (history, backend) = (self.history, &self.history.backends[backend]);
        let is_lost = backend.site != Site::Local && self.random.f64() < 2.0 * history.loss;
        (!is_lost && history.is_reachable(backend, sent + backend.rtt / 2))
            .then_some(sent + backend.rtt)
    }

    fn expect(&mut self, time: u64, arrival: Arrival) {
        self.arrivals.entry(time).or_default().push(arrival);
    }

    fn attempt(&mut self, backend: usize, is_new: bool) {
        let (now, sent, own) = (self.at(self.time), self.time, &self.history.backends[backend]);
        let state = &mut self.probes[backend];
        state.liveness.on_question(now);
        state.waiting = Some(state.waiting.map_or((0, 0), |(waited, _)| (waited, waited)));
        let (probe, opened) = (state.number, state.opened);
        // TCP repeats a request. A SYN's attempt has mostly ended by then.
        let tries = (0..if is_new { 1 } else { 6 })
            .map(|count| sent + (200 + own.rtt) * ((1 << count) - 1));
        let Some(back) = tries
            .take_while(|time| time - sent < 12_000)
            .find_map(|time| self.round_trip(backend, time))
        else {
            return;
        };
        let fault = own.fault_at(back - own.rtt);
        if is_new && fault == Some(Fault::Paused { queue_is_full: true }) {
            return;
        }
        let is_reset = !is_new
            && matches!(&own.fault, Some((Fault::Reboot, time)) if opened <= time.start && time.end <= back);
        self.expect(back, Arrival::Ack { backend, probe, sent, is_reset });
        let mut answered = match (fault, &own.fault) {
            (Some(Fault::Slow { delay, .. }), _) => back + delay,
            (Some(Fault::Paused { .. }), Some((_, time))) => time.end + own.rtt,
            // TLS takes a round trip of its own.
            _ => back + if is_new { 2 * own.rtt } else { 0 },
        };
        let opened = if is_new { sent } else { opened };
        answered = answered.max(back);
        if !is_reset && answered - sent < 12_000 && self.history.is_reachable(own, answered) {
            self.expect(answered, Arrival::Answer { backend, probe, opened });
        }
    }

    fn receive(&mut self) {
        while let Some(entry) =
            self.arrivals.first_entry().filter(|entry| *entry.key() <= self.time)
        {
            let (time, arrivals) = entry.remove_entry();
            for arrival in arrivals {
                self.on_arrival(&arrival, time);
            }
        }
    }

    fn on_arrival(&mut self, arrival: &Arrival, time: u64) {
        let now = self.at(self.time);
        match *arrival {
            Arrival::KeepAlive { backend } => self.judge.hear(key(backend), self.at(time)),
            Arrival::Echo { sent } => self.judge.prove(LINK, self.at(sent), now),
            Arrival::Ack { backend, probe, sent, is_reset }
                if probe == self.probes[backend].number =>
            {
                let (sent, rtt) =
                    (self.at(sent), Duration::from_millis(self.history.backends[backend].rtt));
                let liveness = &mut self.probes[backend].liveness;
                let before = liveness.disturbances;
                if is_reset {
                    liveness.on_disturbance();
                } else {
                    liveness.on_heard(sent, Some(rtt), now);
                    liveness.on_delivered();
                }
                if liveness.disturbances != before {
                    self.outcome.disturbed.insert(backend, self.time);
                }
                if is_reset {
                    self.attempt(backend, true);
                }
            }
            Arrival::Answer { backend, probe, opened } if probe == self.probes[backend].number => {
                let is_slow = matches!(
                    self.history.backends[backend].fault_at(time),
                    Some(Fault::Slow { .. })
                );
                let probe = &mut self.probes[backend];
                probe.liveness.on_heard(probe.liveness.proof.unwrap_or(now), None, now);
                probe.liveness.on_answer();
                if std::mem::replace(&mut probe.opened, opened) != opened {
                    self.outcome.disturbed.insert(backend, self.time);
                }
                (probe.state, probe.waiting) =
                    (if is_slow { State::Hung } else { State::Up }, None);
                probe.number += 1;
            }
            _ => {}
        }
    }

    fn step_probe(&mut self, backend: usize) {
        let (now, probe) = (self.at(self.time), &mut self.probes[backend]);
        let Some((waited, latest)) = &mut probe.waiting else {
            if self.time >= probe.next_turn {
                probe.next_turn = self.time + 250;
                self.attempt(backend, false);
            }
            return;
        };
        *waited += STEP;
        probe.liveness.on_tick(Duration::from_millis(STEP));
        let failure = probe::failure(
            &self.check,
            &probe.liveness,
            Duration::from_millis(*waited),
            Duration::ZERO,
            None,
            now,
        );
        probe.state = failure.map_or(probe.state, |health| health.state);
        let pause = Cadence::of(&self.check, Profile::Standard).retry_pause(&probe.liveness);
        if Duration::from_millis(*waited - *latest) >= pause {
            self.attempt(backend, true);
        }
    }

    fn subjects(&self) -> Vec<Subject> {
        let hold_down = u64::try_from(HOLD_DOWN.as_millis()).unwrap();
        let is_cut_off = matches!(&self.history.own_fault, Some((OwnFault::Link { loses_carrier: true }, time))
            if (time.start..time.end + hold_down).contains(&self.time));
        let any_up = self.probes.iter().any(|probe| probe.state == State::Up);
        let subject = |(backend, probe): (usize, &Probe)| Subject {
            key: key(backend),
            place: match self.history.backends[backend].site {
                Site::Local => Place::Local,
                _ if is_cut_off => Place::CutOff,
                Site::OnLink => Place::Remote(LINK),
                Site::Routed => Place::Remote(ROUTED),
            },
            liveness: probe.liveness,
            // A verdict leaves it no client.
            limit: self
                .check
                .silence_limit()
                .filter(|_| !self.outcome.verdicts.contains_key(&backend)),
            in_pool: probe.state == State::Up || (probe.state == State::Hung && !any_up),
        };
        self.probes.iter().enumerate().map(subject).collect()
    }

    fn step_judge(&mut self) {
        let (now, subjects, probes) = (self.at(self.time), self.subjects(), &self.probes);
        let has_alternative = |own| {
            probes
                .iter()
                .enumerate()
                .any(|(other, probe)| key(other) != own && probe.state == State::Up)
        };
        let actions = self.judge.tick(&subjects, has_alternative, now);
        for backend in actions.ask.into_iter().map(number) {
            if let Some(back) = self.round_trip(backend, self.time) {
                self.expect(back, Arrival::KeepAlive { backend });
            }
        }
        for backend in actions.hurry.into_iter().map(number) {
            match self.probes[backend].waiting {
                None => self.attempt(backend, false),
                Some((waited, latest)) if waited > latest => self.attempt(backend, true),
                Some(_) => {}
            }
        }
        let answered = match &self.history.own_fault {
            Some((OwnFault::Link { .. }, time)) if time.contains(&self.time) => {
                self.history.queues_pings.then_some(time.end)
            }
            _ => Some(self.time),
        };
        if let Some(answered) = answered
            && !actions.call.is_empty()
            && self.history.has_neighbour
            && self.random.f64() >= 2.0 * self.history.loss
        {
            self.expect(answered, Arrival::Echo { sent: self.time });
        }
        for key in actions.watch.into_iter().filter(|_| self.time.is_multiple_of(1000)) {
            let backend = &self.history.backends[number(key)];
            let is_idle = matches!(
                backend.fault_at(self.time),
                Some(Fault::Paused { .. } | Fault::Slow { is_busy: false, .. }) | None
            );
            if !is_idle && self.history.is_reachable(backend, self.time) {
                self.judge.excuse(key, now);
            }
        }
        for verdict in actions.verdicts {
            self.outcome.verdicts.insert(number(verdict.key), (self.time, verdict));
        }
    }
}
