//! Keeps one probe running for each backend and check, and knows what they found.

mod attempt;
mod cadence;
mod client_path;
mod dialer;
pub(crate) mod direct_path;
mod hysteresis;
pub(crate) mod judge;
mod liveness;
mod probe;
mod sparing;
mod tcp_info;

use std::{
    collections::{BTreeSet, HashMap},
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant, SystemTime},
};

use cadence::Cadence;
pub(crate) use client_path::PathRecord;
pub(crate) use dialer::Dialer;
pub(crate) use liveness::{Liveness, ProbeHandle, ROUND};
use probe::Probe;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    config::{HealthCheck, ProbeKind, Profile, Service},
    https::CredentialCache,
    model::health::{Health, State},
};

/// What follows from a file of the credentials that does not exist.
pub(crate) const ANONYMOUS_MEANWHILE: &str =
    "until it exists, probes are anonymous and verify no certificate";

/// The backends to probe with each check, and the state that each starts in. Services that agree on
/// a check share its probes.
pub(crate) type Targets = HashMap<HealthCheck, HashMap<SocketAddr, State>>;

/// What one probe looks at.
#[derive(Clone)]
struct Target {
    backend: SocketAddr,
    check: HealthCheck,
    cadence: Cadence,
    credentials: CredentialCache,
    is_any_up: Arc<AtomicBool>,
}

impl Target {
    /// Whether any backend passes this check.
    fn is_any_up(&self) -> bool {
        self.is_any_up.load(Ordering::Relaxed)
    }
}

/// A probe's new finding.
pub(crate) struct Report {
    target: Target,
    health: Health,
    pub sent: Instant,
}

/// A backend's health, and when it last changed.
#[derive(Clone)]
pub(crate) struct Finding {
    pub health: Health,
    /// When the backend entered its state.
    pub since: SystemTime,
    /// When it last came back up, unless it has always been.
    pub recovered: Option<Instant>,
}

impl Finding {
    fn new(state: State, reason: &str) -> Self {
        Self { health: Health::new(state, reason), since: SystemTime::now(), recovered: None }
    }
}

struct Running {
    finding: Finding,
    /// `None` for a check that probes nothing.
    task: Option<(ProbeHandle, AbortOnDropHandle<()>)>,
}

/// The probes of one check.
struct Check {
    credentials: CredentialCache,
    probes: HashMap<SocketAddr, Running>,
    is_any_up: Arc<AtomicBool>,
}

impl Check {
    fn note_states(&self) {
        let is_any_up = self.probes.values().any(|it| it.finding.health.state == State::Up);
        self.is_any_up.store(is_any_up, Ordering::Relaxed);
    }
}

/// The running probes.
pub(crate) struct Monitor {
    checks: HashMap<HealthCheck, Check>,
    profile: Profile,
    /// From 0 to 1: where in a fleet's resets this node's come.
    draw: f64,
    dialer: Dialer,
    reports: mpsc::UnboundedSender<Report>,
}

impl Monitor {
    /// Pass what the receiver yields to [`record`](Self::record).
    pub(crate) fn new() -> (Self, mpsc::UnboundedReceiver<Report>) {
        let (reports, receiver) = mpsc::unbounded_channel();
        let (checks, profile, dialer) = Default::default();
        (Self { checks, profile, draw: fastrand::f64(), dialer, reports }, receiver)
    }

    /// Probes these targets and no others. A new one is in the given state until its first probe.
    pub(crate) fn watch(&mut self, targets: Targets, profile: Profile) {
        let is_same_profile = std::mem::replace(&mut self.profile, profile) == profile;
        self.checks.retain(|check, _| is_same_profile && targets.contains_key(check));
        for (check, backends) in targets {
            let running = self.checks.entry(check.clone()).or_insert_with(|| Check {
                credentials: CredentialCache::new(&check),
                probes: HashMap::new(),
                is_any_up: Arc::default(),
            });
            running.probes.retain(|backend, _| backends.contains_key(backend));
            running.note_states();
            let (Check { credentials, probes, is_any_up }, cadence) =
                (running, Cadence::of(&check, profile));
            for (backend, state) in backends {
                probes.entry(backend).or_insert_with(|| {
                    if check.kind == ProbeKind::None {
                        return Running {
                            finding: Finding::new(State::Up, "not checked"),
                            task: None,
                        };
                    }
                    let handle = ProbeHandle::new(Instant::now());
                    let (credentials, is_any_up) = (credentials.clone(), is_any_up.clone());
                    let target =
                        Target { backend, check: check.clone(), cadence, credentials, is_any_up };
                    let probe = Probe::new(
                        target,
                        state,
                        handle.clone(),
                        self.dialer.clone(),
                        self.reports.clone(),
                    );
                    let task = if cadence.is_worker {
                        tokio::spawn(sparing::run(probe))
                    } else {
                        tokio::spawn(probe.run())
                    };
                    let task = Some((handle, AbortOnDropHandle::new(task)));
                    Running { finding: Finding::new(state, "not probed yet"), task }
                });
            }
        }
    }

    pub(crate) fn record(
        &mut self,
        Report { target: Target { backend, check, .. }, health, sent }: Report,
    ) {
        let Some(check) = self.checks.get_mut(&check) else { return };
        let Some(Running { finding, task }) = check.probes.get_mut(&backend) else { return };
        if finding.health.state != health.state {
            let level = if health.state == State::Up { log::Level::Info } else { log::Level::Warn };
            log::log!(level, backend:% = backend, state:% = health.state, reason:% = health.reason; "backend {backend} is {}: {}", health.state, health.reason);
            let is_back = health.state == State::Up && finding.health.state != State::Unknown;
            finding.recovered = is_back.then_some(sent);
            finding.since = SystemTime::now();
            // A host that refuses may have just booted.
            if let Some((handle, _)) = task.as_ref().filter(|_| health.state == State::Down) {
                handle.disturb();
            }
        }
        finding.health = health;
        check.note_states();
    }

    /// How long a backend with this check may be silent before its clients are reset, unless never.
    pub(crate) fn silence_limit(&self, check: &HealthCheck) -> Option<Duration> {
        check.silence_limit().map(|limit| match self.profile {
            Profile::Standard => limit,
            Profile::Worker => cadence::workers_silence_limit(limit, self.draw),
        })
    }

    /// The worst of what the service's checks found.
    pub(crate) fn finding(&self, backend: SocketAddr, service: &Service) -> Finding {
        let found = service.checks().map(|check| Some(&self.find(backend, check)?.finding));
        let all = found.collect::<Option<Vec<_>>>().unwrap_or_default();
        let Some(worst) = all.iter().rev().max_by_key(|found| found.health.state.severity()) else {
            return Finding::new(State::Unknown, "not probed yet");
        };
        let alike = all.iter().filter(|found| found.health.state == worst.health.state);
        Finding {
            health: worst.health.clone(),
            since: alike.map(|found| found.since).max().unwrap_or(worst.since),
            recovered: all.iter().filter_map(|found| found.recovered).max(),
        }
    }

    /// The probe of one check, unless that has none.
    pub(crate) fn handle(&self, backend: SocketAddr, check: &HealthCheck) -> Option<&ProbeHandle> {
        self.find(backend, check)?.task.as_ref().map(|(handle, _)| handle)
    }

    /// A line for each file that a check names and that does not exist.
    pub(crate) fn warnings(&self) -> BTreeSet<String> {
        let missing = self.checks.values().filter_map(|check| check.credentials.missing());
        missing.map(|missing| format!("{missing}; {ANONYMOUS_MEANWHILE}")).collect()
    }

    pub(crate) fn dialer(&self) -> &Dialer {
        &self.dialer
    }

    /// Whether no backend's state is unknown.
    pub(crate) fn is_settled(&self) -> bool {
        let mut probes = self.checks.values().flat_map(|check| check.probes.values());
        probes.all(|running| running.finding.health.state != State::Unknown)
    }

    fn find(&self, backend: SocketAddr, check: &HealthCheck) -> Option<&Running> {
        self.checks.get(check)?.probes.get(&backend)
    }
}
