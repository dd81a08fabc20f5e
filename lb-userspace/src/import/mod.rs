//! Turns the config of `HAProxy` or nginx into ours, and lists what it cannot carry over.
//!
//! A service with an access rule that `allow` cannot express admits nobody.

mod clients;
mod draft;
mod haproxy;
mod nginx;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, fmt::Write as _};

use anyhow::{Context as _, Result};
use draft::{Draft, Notes};
pub(crate) use nginx::ports as nginx_ports;

use crate::{
    config::{Frontend, input::Input},
    error,
};

pub(crate) struct Imported {
    /// With the notes as comments.
    pub config: String,
    pub notes: Vec<String>,
}

pub(crate) fn import(input: &Input) -> Result<Imported> {
    let mut notes = Notes::default();
    let text = input.text.trim_start_matches('\u{feff}');
    let drafts = if haproxy::recognises(text) {
        haproxy::read(text, &input.directory, &mut notes)
    } else {
        nginx::read(text, &input.directory, &mut notes)
    };
    let (mut services, mut yaml) = (Vec::new(), String::new());
    for draft in drafts.with_context(|| input.name.clone())? {
        if let Some(service) = Draft::finish(draft, &services, &mut notes) {
            yaml += &draft::yaml(&service);
            services.push(service);
        }
    }
    let mut seen = BTreeSet::new();
    let mut notes: Vec<_> = notes.into_lines().iter().map(|note| error::printable(note)).collect();
    notes.retain(|note| seen.insert(note.clone()));
    if services.is_empty() {
        let reasons = notes
            .iter()
            .find(|note| note.contains("is left out"))
            .or(notes.first())
            .map(|first| format!(": {first}"))
            .unwrap_or_default();
        return Err(error::with_help(
            format!("{} has nothing that apilb can balance{reasons}", input.name),
            "pass an haproxy.cfg with `bind` and `server`, or an nginx config with `listen` and `proxy_pass`",
        ));
    }
    let mut config = String::new();
    for note in &notes {
        writeln!(config, "# {note}")?;
    }
    let mut frontends = services.iter().flat_map(|service| &service.frontends);
    if frontends.any(|frontend| matches!(frontend, Frontend::Everywhere(_))) {
        // A wildcard bind serves every network.
        config += "interfaces: [\"*\"]\n";
    }
    Ok(Imported { config: format!("{config}services:\n{yaml}"), notes })
}
