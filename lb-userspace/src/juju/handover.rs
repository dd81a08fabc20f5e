//! Hands the services to the agent, or, while none runs, leaves them where the next will find them.

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::source;
use crate::{
    api::control::{self, Request},
    config::Service,
    model::{health::State, sources::Sources, status::Status},
    store::StateDir,
};

/// From `systemctl start` until the agent has taken its lock.
const LAUNCH: Duration = Duration::from_secs(3);
/// From then until it answers.
const START_UP: Duration = Duration::from_secs(30);
/// Until new backends have been probed. The status stands until the next hook, which may take minutes.
const FIRST_PROBES: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(50);

pub(super) enum Handover {
    Running(PathBuf),
    Stopped(StateDir),
}

impl Handover {
    /// Also returns the services that all sources have now.
    pub(super) fn open(state_dir: &Path, just_started: bool) -> Result<(Self, Sources)> {
        let began = Instant::now();
        loop {
            if let Ok(sources) = control::call(state_dir, &Request::Sources) {
                return Ok((Self::Running(state_dir.to_owned()), sources));
            }
            if !just_started || began.elapsed() > LAUNCH {
                match StateDir::lock(state_dir) {
                    Ok(locked) => {
                        return locked
                            .load()
                            .map(|(applied, _)| (Self::Stopped(locked), applied.sources));
                    }
                    Err(error) if began.elapsed() > START_UP => return Err(error),
                    Err(_) => {}
                }
            }
            thread::sleep(POLL);
        }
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
        }
    }

    /// The running agent's status, once it has probed every backend.
    pub(super) fn status(&self) -> Result<Option<Status>> {
        let Self::Running(state_dir) = self else { return Ok(None) };
        let began = Instant::now();
        loop {
            let status: Status = control::call(state_dir, &Request::Status)?;
            let is_probed = status
                .services
                .iter()
                .flat_map(|service| &service.backends)
                .all(|backend| backend.state != State::Unknown);
            if is_probed || began.elapsed() > FIRST_PROBES {
                return Ok(Some(status));
            }
            thread::sleep(POLL);
        }
    }
}
