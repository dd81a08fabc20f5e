//! Commands that show what the agent is doing.

pub(super) mod peers;
pub(super) mod text;

use std::{
    io::{self, IsTerminal as _, Write as _},
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};

use super::output::print;
use crate::{
    api::control::{self, Request},
    cli::status::text::Text,
    config::Name,
    error,
    model::status::Status,
};

const REFRESH: Duration = Duration::from_secs(1);
/// Moves to the top of the terminal, and clears it.
const CLEAR: &str = "\x1b[H\x1b[J";

fn ask(state_dir: &Path) -> Result<Status> {
    control::call(state_dir, &Request::Status)
}

fn wants_colour() -> bool {
    io::stdout().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && std::env::var_os("TERM").is_none_or(|terminal| terminal != "dumb")
}

pub(super) fn status(state_dir: &Path, json: bool) -> Result<()> {
    let status = ask(state_dir)?;
    print(if json {
        serde_json::to_string_pretty(&status)?
    } else {
        Text { status: &status, colour: wants_colour(), earlier: None }
            .to_string()
            .trim_end()
            .to_owned()
    })?;
    if status.interfaces.is_empty() && !status.services.is_empty() {
        return Err(error::with_help(
            "the agent is on no interface, so it forwards nothing",
            "name one in `interfaces`",
        ));
    }
    Ok(())
}

/// Goes on through a restart of the agent, until nobody reads.
pub(super) fn watch(state_dir: &Path, json: bool) -> Result<()> {
    let mut last: Option<(Status, Instant)> = None;
    let mut answer = Ok(ask(state_dir)?);
    loop {
        let page = match &answer {
            Ok(status) if json => serde_json::to_string(status)?,
            Ok(status) => {
                let earlier = last.as_ref().map(|(status, time)| (status, time.elapsed()));
                Text { status, colour: wants_colour(), earlier }.to_string()
            }
            Err(error) if json => serde_json::json!({"error": format!("{error:#}")}).to_string(),
            Err(error) => format!("{error:#}\n"),
        };
        let clear = if !json && io::stdout().is_terminal() { CLEAR } else { "" };
        if writeln!(io::stdout(), "{clear}{page}").is_err() {
            return Ok(());
        }
        last = answer.ok().map(|status| (status, Instant::now()));
        std::thread::sleep(REFRESH);
        answer = ask(state_dir);
    }
}

pub(super) fn ready(state_dir: &Path, services: &[Name]) -> Result<()> {
    // A stuck agent must fail the check, and not hang its caller.
    control::call_within::<Status>(state_dir, &Request::Status, Duration::from_secs(2))
        .and_then(|status| status.check_ready(services))
        .context("not ready")?;
    print("ready")
}
