//! `apilb doctor`: what on this host, or behind it, will keep the services from working.
//!
//! It changes nothing, and sends only handshakes, to the backends.

mod backends;
mod clients;
mod direct;
mod finding;
mod firewall;
mod frontends;
mod interfaces;
mod keepalived;
mod processes;
mod settings;
mod survey;
mod system;
mod vip;

use std::path::Path;

use anyhow::{Context as _, Result};
use finding::Finding;
pub(crate) use finding::Report;
use survey::Survey;

use crate::host::machine::Machine;

/// Examines `config` if there is one, else the running agent, else the applied services.
pub(crate) async fn examine(
    config: Option<&Path>,
    state_dir: &Path,
    pin_dir: &Path,
) -> Result<Report> {
    let mut findings = system::check(state_dir, pin_dir);
    let survey = Survey::take(config, state_dir, &mut findings).await?;
    let machine = Machine::inspect().context("cannot inspect this host")?;
    findings.extend(interfaces::check(&survey));
    findings.extend(settings::check(&survey));
    findings.extend(vip::check(&survey));
    findings.extend(frontends::check(&survey, &machine));
    let processes = processes::list(&mut findings);
    findings.extend(clients::check(&survey, &machine, &processes).await?);
    findings.extend(keepalived::check(&survey, &machine, &processes, state_dir));
    findings.extend(firewall::check(&survey, &machine));
    findings.extend(backends::check(&survey).await);
    findings.extend(direct::check(&survey));
    Ok(Report { findings })
}

/// Joins items for a sentence, and keeps it short.
fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    const SHOWN: usize = 6;
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.len() <= SHOWN {
        return items.join(", ");
    }
    format!("{} and {} more", items[..SHOWN].join(", "), items.len() - SHOWN)
}
