//! Hands the services to the agent, or, while none runs, leaves them where the next will find them.

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};

use super::source;
use crate::{
    api::control::{self, Request},
    config::Service,
    error,
    model::{health::State, sources::Sources, status::Status},
    store::{self, StateDir, start_error},
};

/// Until an agent that systemd starts, or starts again, has taken its lock.
const LAUNCH: Duration = Duration::from_secs(3);
/// From then until it answers.
const START_UP: Duration = Duration::from_secs(30);
/// Until new backends have been probed. The status stands until the next hook, which may take minutes.
const FIRST_PROBES: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(50);

pub(super) enum Handover {
    Running(PathBuf),
    Stopped(StateDir),
    /// With the reason why neither the agent nor its state directory can be used.
    Unreachable(String),
}

impl Handover {
    /// Also returns the services that all sources have now.
    pub(super) fn open(state_dir: &Path) -> (Self, Sources) {
        let began = Instant::now();
        loop {
            let silence = match control::call(state_dir, &Request::Sources) {
                Ok(sources) => return (Self::Running(state_dir.to_owned()), sources),
                Err(error) => error,
            };
            let locked = (began.elapsed() > LAUNCH).then(|| StateDir::lock(state_dir));
            let error = match locked {
                Some(Ok(locked)) => match locked.load() {
                    Ok((applied, _)) => return (Self::Stopped(locked), applied.sources),
                    Err(error) => error,
                },
                _ if began.elapsed() > START_UP => silence,
                _ => {
                    thread::sleep(POLL);
                    continue;
                }
            };
            let (sources, _) = store::peek_sources(state_dir).unwrap_or_default();
            return (Self::Unreachable(format!("{error:#}")), sources);
        }
    }

    /// Why services that are handed over would not reach the datapath.
    pub(super) fn problem(&self) -> Option<String> {
        let problem = match self {
            Self::Running(_) => return None,
            Self::Stopped(state_dir) => match start_error::read(state_dir.path()) {
                Some(error) => format!("the agent cannot start: {error}"),
                None => "the agent is not running; see `journalctl -u apilb`".to_owned(),
            },
            Self::Unreachable(error) => format!("the agent does not answer: {error}"),
        };
        Some(error::one_line(&problem))
    }

    pub(super) fn apply(&self, services: Vec<Service>, peers: Vec<IpAddr>) -> Result<()> {
        match self {
            Self::Running(state_dir) => control::call::<Vec<String>>(
                state_dir,
                &Request::Apply { source: source(), services, peers },
            )
            .map(drop),
            Self::Stopped(state_dir) => {
                let (mut applied, _) = state_dir.load()?;
                applied.replace(&source(), services, peers)?;
                state_dir.save(&applied)
            }
            Self::Unreachable(error) => bail!("{error}"),
        }
    }

    /// The running agent's status, once it has probed every backend.
    pub(super) fn status(&self) -> Result<Status> {
        let Self::Running(state_dir) = self else { bail!("the agent is not running") };
        let began = Instant::now();
        loop {
            let status: Status = control::call(state_dir, &Request::Status)?;
            let is_probed = status
                .services
                .iter()
                .flat_map(|service| &service.backends)
                .all(|backend| backend.state != State::Unknown);
            if is_probed || began.elapsed() > FIRST_PROBES {
                return Ok(status);
            }
            thread::sleep(POLL);
        }
    }
}
