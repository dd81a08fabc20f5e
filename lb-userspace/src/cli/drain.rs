//! `apilb drain` and `apilb undrain`, on this node or on all.

use std::{net::SocketAddr, path::Path, time::Duration};

use anyhow::{Result, ensure};
use clap::Args;

use super::output::{count, done, print};
use crate::{
    api::control::{self, Request},
    cli::status::peers::ask_peers,
    error,
    model::status::{PeerAnswer, Status},
};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Args)]
pub(super) struct Target {
    /// The backend, as `status` shows it
    #[arg(value_name = "ADDR:PORT")]
    backend: SocketAddr,
    /// Do it on every peer too
    #[arg(long)]
    peers: bool,
}

#[derive(Args)]
pub(super) struct Drain {
    #[command(flatten)]
    target: Target,
    /// Show the count of its connections until there is none
    #[arg(long)]
    wait: bool,
    /// Reset the connections that are left after this time, paced
    #[arg(long, value_name = "TIME", value_parser = super::duration)]
    timeout: Option<Duration>,
}

pub(super) fn drain(state_dir: &Path, &Drain { ref target, wait, timeout }: &Drain) -> Result<()> {
    let backend = target.backend;
    let request = || match timeout {
        Some(timeout) => Request::DrainWithin { backend, timeout },
        None => Request::Drain { backend, draining: true },
    };
    let until = timeout
        .map(|time| format!("; what is left after {} is reset", humantime::format_duration(time)));
    send(
        state_dir,
        target,
        request,
        &format!("{backend} is draining{}", until.unwrap_or_default()),
    )?;
    warn(&control::call(state_dir, &Request::Status)?, target, timeout.is_some())?;
    let mut shown = None;
    loop {
        let left = left(state_dir, target)?;
        if shown.replace(left) != Some(left) {
            print(format!("{} left", count(left as usize, "connection")))?;
        }
        if left == 0 || !wait {
            return Ok(());
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Says what the drain will do, or will not, that its flags do not show.
fn warn(status: &Status, target: &Target, has_timeout: bool) -> Result<()> {
    let listings = status.services.iter().filter_map(|service| {
        Some((service, service.backends.iter().find(|it| it.address == target.backend)?))
    });
    if !target.peers && listings.clone().any(|(service, _)| !service.standby_frontends.is_empty()) {
        eprintln!("warning: another node holds the VIP, and is not drained by this; add --peers");
    }
    match listings.clone().find_map(|(_, backend)| backend.drain_deadline.as_ref()) {
        Some(deadline) if !has_timeout => print(format!(
            "an earlier --timeout resets what is left at {deadline}; `undrain` ends that"
        )),
        _ => Ok(()),
    }
}

pub(super) fn undrain(state_dir: &Path, target: &Target) -> Result<()> {
    let request = || Request::Drain { backend: target.backend, draining: false };
    send(state_dir, target, request, &format!("{} is no longer draining", target.backend))
}

/// Fails unless every node has done it. Those that have, stay so.
fn send(
    state_dir: &Path,
    target: &Target,
    request: impl Fn() -> Request,
    message: &str,
) -> Result<()> {
    if target.peers {
        // So that a node with no way to its peers changes nothing.
        ask_peers::<Status>(state_dir, Request::Status)?;
    }
    done(control::call(state_dir, &request())?, message)?;
    if !target.peers {
        return Ok(());
    }
    let mut failures = Vec::new();
    for PeerAnswer { peer, answer } in ask_peers::<Vec<String>>(state_dir, request())? {
        match answer {
            Ok(_) => print(format!("{peer}: {message}"))?,
            Err(error) => failures.push(format!("peer {peer}: {}", error::one_line(&error))),
        }
    }
    ensure!(
        failures.is_empty(),
        error::with_help(failures.join("; "), "run the command on that node itself")
    );
    Ok(())
}

/// The backend's connections on the node that has most. A standby counts the active node's too.
fn left(state_dir: &Path, target: &Target) -> Result<u32> {
    let mut left =
        control::call::<Status>(state_dir, &Request::Status)?.connections_to(target.backend);
    if target.peers {
        for PeerAnswer { peer, answer } in ask_peers::<Status>(state_dir, Request::Status)? {
            let status = answer.map_err(|error| anyhow::anyhow!("peer {peer}: {error}"))?;
            left = left.max(status.connections_to(target.backend));
        }
    }
    Ok(left)
}
