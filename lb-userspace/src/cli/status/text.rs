//! The status for people.

use std::{
    collections::BTreeMap,
    fmt,
    time::{Duration, SystemTime},
};

use comfy_table::{Cell, Color, Table, presets};

use crate::{
    config::Forwarding,
    error::printable,
    model::{
        health::{ClientPath, State},
        status::{Backend, Interface, OtherProgram, Peer, RemovedBackend, Service, Status},
    },
};

/// How many of the pods' interfaces are named.
const SHOWN: usize = 4;

pub(crate) struct Text<'a> {
    pub status: &'a Status,
    pub colour: bool,
    /// An earlier status and its age, for rates.
    pub earlier: Option<(&'a Status, Duration)>,
}

/// A duration in its two largest units, such as `3m20s`.
pub(crate) fn brief(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h{}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d{}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

/// A backend's health, and what else decides whether it gets connections.
pub(super) fn state(backend: &Backend) -> String {
    let path = (backend.client_path != ClientPath::Open).then(|| backend.client_path.to_string());
    let is_direct = backend.forwarding == Forwarding::Direct;
    let marks = [
        (is_direct, "direct"),
        (!is_direct && backend.forwarding_reason.is_some(), "nat"),
        (backend.backup, "backup"),
        (backend.draining, "draining"),
    ];
    let marks = marks.into_iter().filter(|&(holds, _)| holds).map(|(_, mark)| mark.to_owned());
    list([backend.state.to_string()].into_iter().chain(path).chain(marks))
}

fn list(items: impl Iterator<Item = String>) -> String {
    let items: Vec<_> = items.collect();
    if items.is_empty() { "none".to_owned() } else { items.join(", ") }
}

fn line(out: &mut fmt::Formatter, title: &str, text: impl fmt::Display) -> fmt::Result {
    writeln!(out, "{:14}{}", format!("{title}:"), printable(&text.to_string()))
}

fn rate(now: u64, before: u64, time: Duration) -> u128 {
    let milliseconds = time.as_millis().max(1);
    (u128::from(now.saturating_sub(before)) * 1000 + milliseconds / 2) / milliseconds
}

impl fmt::Display for Text<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let status = self.status;
        let interfaces =
            status.interfaces.iter().map(|Interface { name, datapath, note, .. }| match note {
                Some(note) => format!("{name} ({datapath}; {note})"),
                None => format!("{name} ({datapath})"),
            });
        line(out, "interfaces", list(interfaces))?;
        if !status.local_interfaces.is_empty() {
            let more = status.local_interfaces.len().saturating_sub(SHOWN);
            let names = status.local_interfaces.iter().take(SHOWN).cloned();
            line(out, "local", list(names.chain((more > 0).then(|| format!("{more} more")))))?;
        }
        if !status.transit_interfaces.is_empty() {
            line(out, "transit", list(status.transit_interfaces.iter().cloned()))?;
        }
        for Interface { name, other_programs, .. } in &status.interfaces {
            for OtherProgram { hook, name: program, id, ahead } in other_programs {
                let id = id.map(|id| format!(" (id {id})")).unwrap_or_default();
                let place = if *ahead { "before" } else { "after" };
                line(
                    out,
                    "shared",
                    format_args!("{name} with {program}{id} at {hook}, {place} apilb"),
                )?;
            }
        }
        line(
            out,
            "connections",
            format_args!("{} of {}", status.connections, status.max_connections),
        )?;
        line(out, "packets", self.counters(|status| &status.packets))?;
        line(out, "refused", self.counters(|status| &status.refused))?;
        line(out, "dropped", self.counters(|status| &status.dropped))?;
        if status.resets.values().any(|&count| count > 0) {
            line(out, "resets", self.counters(|status| &status.resets))?;
        }
        if let Some(replication) = &status.replication {
            let peer = |peer: &Peer| {
                format!(
                    "{} ({})",
                    peer.address,
                    if peer.is_in_step() { "in step" } else { "not in step" }
                )
            };
            line(out, "peers", list(replication.peers.iter().map(peer)))?;
        } else if !status.peers.is_empty() {
            line(out, "peers", list(status.peers.iter().map(ToString::to_string)))?;
        }
        if let Some(vip) = &status.vip {
            let addresses = list(vip.addresses.iter().map(ToString::to_string));
            let holders = match vip.holders() {
                none if none.is_empty() && !vip.unheard_peers.is_empty() => {
                    "no known node".to_owned()
                }
                holders => list(holders.into_iter()),
            };
            line(out, "vip", format_args!("{addresses}, held by {holders}"))?;
        }
        if status.services.is_empty() {
            line(out, "services", "none")?;
        }
        status.waiting_for.iter().try_for_each(|what| line(out, "waiting for", what))?;
        status.warnings.iter().try_for_each(|warning| line(out, "warning", warning))?;
        status.services.iter().try_for_each(|service| self.service(out, service))
    }
}

impl Text<'_> {
    fn counters(&self, of: fn(&Status) -> &BTreeMap<String, u64>) -> String {
        list(of(self.status).iter().filter(|(_, count)| **count > 0).map(|(name, &count)| {
            match self
                .earlier
                .and_then(|(earlier, time)| Some(rate(count, *of(earlier).get(name)?, time)))
            {
                Some(rate) => format!("{name} {count} ({rate}/s)"),
                None => format!("{name} {count}"),
            }
        }))
    }

    /// New connections a second.
    fn rate(&self, service: &Service, backend: &Backend) -> Option<u128> {
        let (earlier, time) = self.earlier?;
        let then = earlier
            .services
            .iter()
            .find(|then| (&then.source, &then.name) == (&service.source, &service.name))?;
        let then = then.backends.iter().find(|then| then.address == backend.address)?;
        Some(rate(backend.connections_total, then.connections_total, time))
    }

    fn service(&self, out: &mut fmt::Formatter, service: &Service) -> fmt::Result {
        let policy =
            if service.sticky { "sticky".to_owned() } else { service.algorithm.to_string() };
        let frontends = list(service.frontends.iter().map(|frontend| {
            format!(
                "{frontend}{}",
                if service.standby_frontends.contains(frontend) { " (standby)" } else { "" }
            )
        }));
        writeln!(
            out,
            "\n{}",
            printable(&format!(
                "{} (from {}, {policy}): {frontends}",
                service.name, service.source
            ))
        )?;
        let mut table = Table::new();
        table.load_style(presets::NOTHING).force_no_tty();
        if self.colour {
            table.enforce_styling();
        }
        let titles = ["BACKEND", "STATE", "SINCE", "WEIGHT", "OPEN", "TOTAL"];
        let optional = [service.guard.then_some("GUARDED"), self.earlier.map(|_| "NEW/S")];
        table
            .set_header(titles.into_iter().chain(optional.into_iter().flatten()).chain(["REASON"]));
        for backend in &service.backends {
            let colour = match backend.state {
                State::Up if !backend.draining && backend.client_path == ClientPath::Open => {
                    Color::Green
                }
                State::Hung | State::Down => Color::Red,
                _ => Color::Yellow,
            };
            let since = humantime::parse_rfc3339(&backend.since)
                .ok()
                .and_then(|time| SystemTime::now().duration_since(time).ok());
            let cells = [
                Cell::new(format!(
                    "{}{}",
                    backend.address,
                    if backend.local { " (local)" } else { "" }
                )),
                Cell::new(state(backend)).fg(colour),
                Cell::new(since.map(brief).unwrap_or_default()),
                Cell::new(backend.weight),
                Cell::new(backend.connections),
                Cell::new(backend.connections_total),
            ];
            let rate = self.earlier.map(|_| Cell::new(self.rate(service, backend).unwrap_or(0)));
            let guarded = service.guard.then(|| Cell::new(backend.guarded));
            let reason = Cell::new(printable(&backend.reason));
            table.add_row(cells.into_iter().chain(guarded).chain(rate).chain([reason]));
        }
        for RemovedBackend { address, connections, guarded } in &service.removed_backends {
            let guarded = if service.guard { guarded.to_string() } else { String::new() };
            let (address, open) = (address.to_string(), connections.to_string());
            let cells = [&address, "removed", "", "", &open, "", &guarded];
            table.add_row(&cells[..if service.guard { cells.len() } else { 5 }]);
        }
        writeln!(out, "{}", table.trim_fmt())?;
        for Backend { address, forwarding_reason, .. } in &service.backends {
            let is_warned_of = |reason: &&String| {
                let mut warnings = self.status.warnings.iter();
                warnings.any(|warning| warning.contains(*reason))
            };
            if let Some(reason) = forwarding_reason.as_ref().filter(|it| !is_warned_of(it)) {
                writeln!(out, " {address} gets NAT: {}", printable(reason))?;
            }
        }
        Ok(())
    }
}
