//! Reads an `haproxy.cfg`.

mod access;
mod check;
mod server;
mod syntax;
mod variables;

use std::{collections::BTreeSet, path::Path};

use access::Acls;
use anyhow::{Result, ensure};
use lb_common::layout::MAX_FRONTENDS;
use server::Server;
pub(super) use syntax::recognises;
use syntax::{Line, Section, split, with_defaults};

use super::{
    clients::Clients,
    draft::{self, Draft},
    notes::Notes,
};
use crate::config::Algorithm;

/// Keywords that have a reader, which takes its own notes.
const READ: [&str; 12] = [
    "bind",
    "default_backend",
    "use_backend",
    "server",
    "server-template",
    "default-server",
    "balance",
    "mode",
    "enabled",
    "disabled",
    "http-check",
    "tcp-check",
];
/// Keywords that only tune a proxy.
const NEEDLESS: [&str; 13] = [
    "timeout",
    "log",
    "log-format",
    "retries",
    "errorfile",
    "description",
    "backlog",
    "fullconn",
    "hash-type",
    "stick-table",
    "stats",
    "errorfiles",
    "retry-on",
];
const NEEDLESS_OPTIONS: [&str; 14] = [
    "tcplog",
    "httplog",
    "dontlognull",
    "log-health-checks",
    "redispatch",
    "http-server-close",
    "http-keep-alive",
    "tcp-smart-connect",
    "abortonclose",
    "tcpka",
    "clitcpka",
    "srvtcpka",
    "splice-auto",
    "contstats",
];

pub(super) fn read(text: &str, directory: &Path, notes: &mut Notes) -> Result<Vec<Draft>> {
    let sections = syntax::sections(text, notes)?;
    ensure!(
        sections.len() <= 4 * MAX_FRONTENDS as usize,
        "it has more sections than apilb has room for"
    );
    let mut file = File { sections: &sections, directory, used: BTreeSet::new() };
    let mut drafts = Vec::new();
    for section in sections.iter().filter(|it| matches!(it.kind(), "frontend" | "listen")) {
        drafts.extend(file.read_frontend(section));
        draft::check_room(&drafts)?;
    }
    for section in sections.iter().filter(|it| !file.used.contains(&it.heading.section)) {
        match section.kind() {
            "frontend" | "listen" | "defaults" => {}
            kind @ ("global" | "resolvers") => notes.needless(kind),
            kind => notes.not_carried(
                &section.heading.place,
                format!("{kind} {}", section.name()).trim_end(),
            ),
        }
    }
    Ok(drafts)
}

struct File<'a> {
    sections: &'a [Section],
    directory: &'a Path,
    /// The indices of the sections that a frontend leads to.
    used: BTreeSet<usize>,
}

impl File<'_> {
    fn read_frontend(&mut self, section: &Section) -> Vec<Draft> {
        let heading = &section.heading;
        let lines = with_defaults(self.sections, heading.section);
        let mut draft = Draft::new(&heading.place, section.name());
        if is_disabled(&lines) {
            draft.leave_out("it is disabled");
            return vec![draft];
        }
        // Before version 1.6, the heading could have the address.
        if let [_, _, addresses, ..] = heading.words()[..]
            && addresses.contains(':')
        {
            read_bind(&heading.place, addresses, &[], &mut draft);
        }
        for line in &lines {
            if let ["bind", addresses, ref options @ ..] = line.words()[..] {
                read_bind(&line.place, addresses, options, &mut draft);
            }
        }
        draft.for_each_port(|draft, port| {
            let acls = Acls::new(&lines, self.directory, port);
            note_rest(&access::apply(&lines, &acls, draft), &mut draft.notes);
            let backend = self.choose_backend(&lines, &acls, draft).unwrap_or(heading.section);
            self.used.insert(backend);
            let backend_lines = with_defaults(self.sections, backend);
            if backend != heading.section {
                let acls = Acls::new(&backend_lines, self.directory, port);
                note_rest(&access::apply(&backend_lines, &acls, draft), &mut draft.notes);
            }
            let servers = Server::all(&backend_lines);
            if servers.is_empty() && [&lines, &backend_lines].iter().any(|it| answers_itself(it)) {
                draft.leave_out("it is no balancer, but HAProxy's own page of statistics or health; `metrics` serves apilb's");
            }
            read_backend(&backend_lines, &servers, port, draft);
            check::read(self.sections, backend, &servers, draft);
        })
    }

    /// The index of the section with the servers, unless that is the frontend's own.
    fn choose_backend(&self, lines: &[&Line], acls: &Acls, draft: &mut Draft) -> Option<usize> {
        let (mut chosen, mut for_some) = (None, None);
        for line in lines {
            let ["use_backend", name, ref condition @ ..] = line.words()[..] else { continue };
            match acls.condition(condition) {
                Some(clients) if clients == Clients::everyone() => {
                    chosen = Some((*line, name));
                    break;
                }
                Some(clients) if clients == Clients::default() => {}
                // It may be what keeps some clients from the default backend.
                _ => {
                    draft.restrict(&line.place, "use_backend", None);
                    for_some.get_or_insert((*line, name));
                }
            }
        }
        let (line, name) = chosen
            .or(last(lines, "default_backend"))
            .or(for_some.filter(|_| last(lines, "server").is_none()))?;
        if name.contains("%[") {
            draft.leave_out("it computes its backend's name for each client");
        }
        let index = find_backend(self.sections, name);
        if index.is_none() {
            draft.fail(
                format!("{}: the backend `{name}` is not in this file", line.place),
                "pass all of HAProxy's files, as in `cat haproxy.cfg conf.d/*.cfg | apilb import -`",
            );
        }
        index
    }
}

fn find_backend(sections: &[Section], name: &str) -> Option<usize> {
    sections.iter().position(|it| matches!(it.kind(), "backend" | "listen") && it.name() == name)
}

/// The last line with this keyword, which is the one that counts, and its first argument.
fn last<'a>(lines: &[&'a Line], keyword: &str) -> Option<(&'a Line, &'a str)> {
    let line = lines.iter().rfind(|line| line.words[0] == keyword)?;
    Some((line, line.words.get(1)?))
}

fn is_disabled(lines: &[&Line]) -> bool {
    let mut keywords = lines.iter().map(|line| &*line.words[0]);
    keywords.rfind(|keyword| ["enabled", "disabled"].contains(keyword)) == Some("disabled")
}

fn answers_itself(lines: &[&Line]) -> bool {
    lines.iter().any(|line| {
        matches!(
            line.words()[..],
            ["stats" | "monitor-uri", ..] | ["http-request", "use-service" | "return", ..]
        )
    })
}

fn read_bind(place: &str, addresses: &str, options: &[&str], draft: &mut Draft) {
    // Linux gives a socket on `::` both families unless it is told otherwise.
    let listener = draft::Listener {
        is_dual_stack: !options.contains(&"v6only"),
        has_tls: options.contains(&"ssl"),
    };
    for address in addresses.split(',').filter(|it| !it.is_empty()).take(MAX_FRONTENDS as usize) {
        match split(address) {
            Some((host, ports)) => draft.listen(place, host, ports, listener),
            None if address.starts_with("fd@") => draft.fail(
                format!("{place}: it listens on a socket that it inherits"),
                "write that socket's address and port in its place",
            ),
            None => draft.notes.add(place, draft::NOT_TCP),
        }
    }
    if options.windows(2).any(|pair| pair == ["verify", "required"]) {
        draft.restrict(place, "verify required", None);
    }
    for option in ["interface", "namespace", "accept-proxy", "crt-list", "strict-sni"] {
        if options.contains(&option) {
            draft.restrict(place, option, None);
        }
    }
}

/// `port` is the one that the client connected to.
fn read_backend(lines: &[&Line], servers: &[Server], port: u16, draft: &mut Draft) {
    if is_disabled(lines) {
        draft.leave_out("its backend is disabled");
    }
    for server in servers {
        server.add_to(draft, port);
    }
    if let Some((line, algorithm)) = last(lines, "balance") {
        match line.words()[1..] {
            ["roundrobin" | "static-rr"] => {}
            ["leastconn"] => draft.algorithm = Algorithm::LeastConnections,
            ["source"] | ["hash", "src"] => draft.sticky = true,
            _ => draft.notes.not_carried(&line.place, &format!("balance {algorithm}")),
        }
    }
    draft.sticky |= lines.iter().any(|line| is_sticky_rule(&line.words()));
    if let Some((line, "http")) = last(lines, "mode") {
        draft.notes.add(&line.place, draft::BY_CONNECTION);
    }
    let allbackups = lines.iter().rfind(|line| line.words().ends_with(&["option", "allbackups"]));
    if let Some(second) = servers.iter().filter(|server| server.has("backup")).nth(1)
        && allbackups.is_none_or(|line| line.words[0] != "option")
    {
        draft.notes.add(
            second.place,
            "HAProxy used only the first backup that was up, and apilb uses all of them",
        );
    }
}

fn is_sticky_rule(words: &[&str]) -> bool {
    matches!(words, ["stick", "on" | "match" | "store-request", "src", ..])
}

fn note_rest(lines: &[&Line], notes: &mut Notes) {
    for line in lines {
        match line.words()[..] {
            ref words if READ.contains(&words[0]) || is_sticky_rule(words) => {}
            // What is turned off needs no counterpart.
            ["no" | "default", ..] | ["option", "allbackups"] => {}
            ["option", option, ..] if check::is_option(option) => {}
            ["option", option, ..] if NEEDLESS_OPTIONS.contains(&option) => {
                notes.needless(&format!("option {option}"));
            }
            ["tcp-request", "inspect-delay", ..] => notes.needless("tcp-request inspect-delay"),
            [keyword, ..] if NEEDLESS.contains(&keyword) => notes.needless(keyword),
            [keyword @ ("option" | "http-request"), what, ..] => {
                notes.not_carried(&line.place, &format!("{keyword} {what}"));
            }
            _ => notes.not_carried(&line.place, &line.words[0]),
        }
    }
}
