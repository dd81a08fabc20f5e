//! Turns the config of `HAProxy` or nginx into ours, and lists what it cannot carry over.
//!
//! What would not serve as the proxy did is an error if the operator can settle it, and is left out
//! if apilb cannot do it at all. A service with an access rule that `allow` cannot express admits nobody.

mod clients;
mod draft;
mod frontends;
mod haproxy;
mod nginx;
mod notes;
mod service;
#[cfg(test)]
mod tests;
mod yaml;

use std::fmt::Write as _;

use anyhow::{Context as _, Result, ensure};
pub(crate) use nginx::ports as nginx_ports;
use notes::Notes;

use crate::{
    config::{Frontend, Service, input::Input},
    error,
};

pub(crate) struct Imported {
    /// With the notes as comments.
    pub config: String,
    pub notes: Vec<String>,
}

pub(crate) fn import(input: &Input) -> Result<Imported> {
    let mut notes = Notes::default();
    let services = services(input, &mut notes).with_context(|| input.name.clone())?;
    let notes = notes.into_lines();
    if services.is_empty() {
        let mut reasons: Vec<_> = notes.iter().filter(|it| it.contains("is left out")).collect();
        reasons.extend(notes.first().filter(|_| reasons.is_empty()));
        let mut cause = format!("{} has nothing that apilb can balance", input.name);
        for (reason, separator) in reasons.iter().zip([": ", "; ", "; ", "; "]) {
            write!(cause, "{separator}{reason}")?;
        }
        return Err(error::with_help(
            cause,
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
    config += "services:\n";
    config.extend(services.iter().map(yaml::service));
    Ok(Imported { config, notes })
}

fn services(input: &Input, notes: &mut Notes) -> Result<Vec<Service>> {
    let text = input.text.trim_start_matches('\u{feff}');
    ensure!(!text.trim().is_empty(), "it is empty");
    refuse_template(text)?;
    let drafts = if haproxy::recognises(text) {
        haproxy::read(text, &input.directory, notes)
    } else {
        nginx::read(text, &input.directory, notes)
    };
    let drafts = frontends::settle_shared_ports(drafts?);
    let bound: Vec<_> = drafts.iter().flat_map(|draft| &draft.listeners).copied().collect();
    let mut services = Vec::new();
    for draft in drafts {
        let service = service::finish(draft, &bound, &services, notes)?;
        services.extend(service);
    }
    Ok(services)
}

/// Parts the text after a dollar sign into `NAME`, which may be written `{NAME}`, and the rest.
fn split_variable(text: &str) -> (&str, &str) {
    let end = text.find(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    let braced = text.strip_prefix('{').and_then(|text| text.split_once('}'));
    braced.unwrap_or(text.split_at(end.unwrap_or(text.len())))
}

/// A loop or a condition of Jinja, Go or ERB would read as one server, or as both branches.
fn refuse_template(text: &str) -> Result<()> {
    let has_tag = |line: &str| {
        // Quotes may hold a log format in JSON.
        let code = line.split(['#', '"', '\'']).next().unwrap_or_default();
        ["{{", "{%", "<%"].iter().any(|tag| code.contains(tag))
    };
    text.lines().position(has_tag).map_or(Ok(()), |index| {
        Err(error::with_help(
            format!("line {}: this is a template, which is not filled in yet", index + 1),
            "import the file that is made from it, which the proxy runs",
        ))
    })
}
