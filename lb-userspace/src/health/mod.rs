//! Keeps one probe running for each backend and check, and knows what they found.

mod attempt;
mod dialer;
mod hysteresis;
mod liveness;
pub mod loss;
mod probe;

use std::{
    collections::HashMap,
    net::SocketAddr,
    time::{Duration, Instant, SystemTime},
};

use dialer::Dialer;
use liveness::{Liveness, SharedLiveness};
use probe::Probe;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    config::{HealthCheck, PortRange, ProbeKind, Service},
    model::health::{Health, State},
};

/// What one probe looks at. Services that agree on it share the probe.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Target {
    pub backend: SocketAddr,
    pub check: HealthCheck,
}

/// A probe's new finding.
pub struct Report(Target, Health);

struct Running {
    health: Health,
    /// When it entered that state.
    since: SystemTime,
    /// When it last came back up.
    recovered: Option<Instant>,
    liveness: SharedLiveness,
    _task: Option<AbortOnDropHandle<()>>,
}

/// The running probes.
pub struct Monitor {
    running: HashMap<Target, Running>,
    dialer: Dialer,
    reports: mpsc::UnboundedSender<Report>,
}

impl Monitor {
    /// Pass what the receiver yields to [`record`](Self::record).
    pub fn new() -> (Self, mpsc::UnboundedReceiver<Report>) {
        let (reports, receiver) = mpsc::unbounded_channel();
        (Self { running: HashMap::new(), dialer: Dialer::default(), reports }, receiver)
    }

    /// Probes these targets and no others. A new one is in the given state until its first probe.
    pub fn watch(&mut self, targets: HashMap<Target, State>, ports: Option<PortRange>) {
        self.dialer.set_ports(ports);
        self.running.retain(|target, _| targets.contains_key(target));
        for (target, state) in targets {
            self.running.entry(target).or_insert_with_key(|target| {
                let liveness = SharedLiveness::new();
                if target.check.kind == ProbeKind::None {
                    let health = Health::new(State::Up, "not checked");
                    return Running {
                        health,
                        since: SystemTime::now(),
                        recovered: None,
                        liveness,
                        _task: None,
                    };
                }
                let probe = Probe {
                    target: target.clone(),
                    hysteresis: hysteresis::Hysteresis::new(
                        state,
                        target.check.rise.0,
                        target.check.fall.0,
                    ),
                    liveness: liveness.clone(),
                    dialer: self.dialer.clone(),
                    reports: self.reports.clone(),
                };
                let task = Some(AbortOnDropHandle::new(tokio::spawn(probe.run())));
                Running {
                    health: Health::new(state, "not probed yet"),
                    since: SystemTime::now(),
                    recovered: None,
                    liveness,
                    _task: task,
                }
            });
        }
    }

    pub fn record(&mut self, Report(target, health): Report) {
        let Some(running) = self.running.get_mut(&target) else { return };
        if running.health.state != health.state {
            let level = if health.state == State::Up { log::Level::Info } else { log::Level::Warn };
            log::log!(level, backend:% = target.backend, state:% = health.state, reason:% = health.reason; "backend {} is {}: {}", target.backend, health.state, health.reason);
            let is_back = health.state == State::Up && running.health.state != State::Unknown;
            running.recovered = is_back.then(Instant::now);
            running.since = SystemTime::now();
        }
        running.health = health;
    }

    /// The worst of what the service's checks found.
    pub fn health(&self, backend: SocketAddr, service: &Service) -> Health {
        let found = service.checks().map(|check| Some(&self.find(backend, check)?.health));
        let worst = found
            .collect::<Option<Vec<_>>>()
            .and_then(|all| all.into_iter().rev().max_by_key(|health| health.state.severity()));
        worst.cloned().unwrap_or_else(|| Health::new(State::Unknown, "not probed yet"))
    }

    /// When the backend entered the state that [`health`](Self::health) gives.
    pub fn since(&self, backend: SocketAddr, service: &Service) -> SystemTime {
        let state = self.health(backend, service).state;
        let alike = service
            .checks()
            .filter_map(|check| self.find(backend, check))
            .filter(|found| found.health.state == state);
        alike.map(|found| found.since).max().unwrap_or_else(SystemTime::now)
    }

    /// How long ago the backend came back up, unless it has always been.
    pub fn recovered(&self, backend: SocketAddr, service: &Service) -> Option<Duration> {
        let of = |check| self.find(backend, check)?.recovered;
        service.checks().filter_map(of).max().map(|instant| instant.elapsed())
    }

    /// What one check found, and the signs of life behind that.
    pub fn liveness(&self, backend: SocketAddr, check: &HealthCheck) -> Option<(State, Liveness)> {
        let running = self.find(backend, check).filter(|_| check.kind != ProbeKind::None)?;
        Some((running.health.state, *running.liveness.lock()))
    }

    /// The backends that leave a probe unanswered.
    pub fn unresponsive(&self) -> impl Iterator<Item = SocketAddr> {
        let is_waiting = |running: &Running| {
            let liveness = running.liveness.lock();
            liveness.http_wait.is_some() || liveness.handshakes > 1
        };
        let failed = self.running.iter().filter(|(_, running)| running.health.state.has_failed());
        failed.filter(move |(_, running)| is_waiting(running)).map(|(target, _)| target.backend)
    }

    /// Whether any backend is hung or down.
    pub fn has_failures(&self) -> bool {
        self.running.values().any(|running| running.health.state.has_failed())
    }

    fn find(&self, backend: SocketAddr, check: &HealthCheck) -> Option<&Running> {
        self.running.get(&Target { backend, check: check.clone() })
    }

    /// Whether no backend's state is unknown.
    pub fn is_settled(&self) -> bool {
        self.running.values().all(|running| running.health.state != State::Unknown)
    }
}
