//! Keeps one probe running for each backend and check, and knows what they found.

mod probe;
mod verdict;

use std::{collections::HashMap, net::SocketAddr};

use probe::Probe;
use tokio::{sync::mpsc, time::MissedTickBehavior};
use tokio_util::task::AbortOnDropHandle;
pub use verdict::{Health, State};

use crate::config::{HealthCheck, ProbeKind, Service};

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
    _task: Option<AbortOnDropHandle<()>>,
}

/// The running probes.
pub struct Monitor {
    running: HashMap<Target, Running>,
    reports: mpsc::UnboundedSender<Report>,
}

impl Monitor {
    /// Pass what the receiver yields to [`record`](Self::record).
    pub fn new() -> (Self, mpsc::UnboundedReceiver<Report>) {
        let (reports, receiver) = mpsc::unbounded_channel();
        (Self { running: HashMap::new(), reports }, receiver)
    }

    /// Probes these targets and no others. A new one is in the given state until its first probe.
    pub fn watch(&mut self, targets: HashMap<Target, State>) {
        self.running.retain(|target, _| targets.contains_key(target));
        for (target, state) in targets {
            self.running.entry(target).or_insert_with_key(|target| {
                if target.check.kind == ProbeKind::None {
                    return Running { health: Health::new(State::Up, "not checked"), _task: None };
                }
                let task = tokio::spawn(follow(target.clone(), state, self.reports.clone()));
                Running {
                    health: Health::new(state, "not probed yet"),
                    _task: Some(AbortOnDropHandle::new(task)),
                }
            });
        }
    }

    pub fn record(&mut self, Report(target, health): Report) {
        let Some(running) = self.running.get_mut(&target) else { return };
        if running.health.state != health.state {
            let level = if health.state == State::Up { log::Level::Info } else { log::Level::Warn };
            log::log!(level, "backend {} is {}: {}", target.backend, health.state, health.reason);
        }
        running.health = health;
    }

    /// The worst of what the service's checks found.
    pub fn health(&self, backend: SocketAddr, service: &Service) -> Health {
        let found = service.checks().map(|check| {
            Some(&self.running.get(&Target { backend, check: check.clone() })?.health)
        });
        let worst = found
            .collect::<Option<Vec<_>>>()
            .and_then(|all| all.into_iter().rev().max_by_key(|health| health.state.severity()));
        worst.cloned().unwrap_or_else(|| Health::new(State::Unknown, "not probed yet"))
    }

    /// Whether no backend's state is unknown.
    pub fn is_settled(&self) -> bool {
        self.running.values().all(|running| running.health.state != State::Unknown)
    }
}

async fn follow(target: Target, initial: State, reports: mpsc::UnboundedSender<Report>) {
    let mut judge = verdict::Judge::new(initial, target.check.rise.0, target.check.fall.0);
    let mut probe = Probe::new(&target);
    let mut ticks = tokio::time::interval(target.check.interval.0);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        if let Some(health) = judge.observe(probe.run().await)
            && reports.send(Report(target.clone(), health)).is_err()
        {
            return;
        }
    }
}
