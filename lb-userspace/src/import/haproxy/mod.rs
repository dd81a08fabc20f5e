//! Reads an `haproxy.cfg`.

mod access;
mod syntax;

use std::{path::Path, time::Duration};

use anyhow::{Result, ensure};
use lb_common::layout::{MAX_CANDIDATES, MAX_FRONTENDS};
pub(super) use syntax::recognises;
use syntax::{Line, Section};

use super::draft::{Draft, Notes};
use crate::config::{Algorithm, Period, ProbeKind};

/// Keywords that only tune a proxy.
const NEEDLESS: [&str; 11] = [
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
];
const NEEDLESS_OPTIONS: [&str; 14] = [
    "tcplog",
    "httplog",
    "dontlognull",
    "log-health-checks",
    "redispatch",
    "http-server-close",
    "http-keep-alive",
    "tcp-check",
    "ssl-hello-chk",
    "tcpka",
    "clitcpka",
    "srvtcpka",
    "splice-auto",
    "contstats",
];

pub(super) fn read(text: &str, directory: &Path, notes: &mut Notes) -> Result<Vec<Draft>> {
    let sections = syntax::sections(text)?;
    ensure!(
        sections.len() <= 4 * MAX_FRONTENDS as usize,
        "it has more sections than apilb has room for"
    );
    let (mut drafts, mut used) = (Vec::new(), Vec::new());
    for (index, section) in sections
        .iter()
        .enumerate()
        .filter(|(_, section)| matches!(section.kind(), "frontend" | "listen"))
    {
        let mut reader = Reader {
            draft: Draft::new(&section.heading.place, section.name()),
            notes,
            directory,
            target: None,
            is_target_fixed: false,
            checks: Checks::default(),
        };
        let mut lines = reader.restrict(&with_defaults(&sections, index));
        lines.retain(|line| !reader.read_front(line));
        let is_target = |other: &Section| {
            matches!(other.kind(), "backend" | "listen")
                && Some(other.name()) == reader.target.as_deref()
        };
        if let Some(backend) =
            sections.iter().position(is_target).filter(|&backend| backend != index)
        {
            used.push(backend);
            lines.retain(|line| !matches!(&*line.words[0], "server" | "default-server"));
            lines.extend(reader.restrict(&with_defaults(&sections, backend)));
        }
        reader.read_back(&lines);
        drafts.push(reader.draft);
    }
    for (index, section) in sections.iter().enumerate() {
        match section.kind() {
            "frontend" | "listen" | "defaults" => {}
            "global" => notes.needless("global"),
            _ if used.contains(&index) => {}
            kind => notes.not_carried(
                &section.heading.place,
                format!("{kind} {}", section.name()).trim_end(),
            ),
        }
    }
    Ok(drafts)
}

/// A section's lines, after those that it inherits.
fn with_defaults(sections: &[Section], index: usize) -> Vec<&Line> {
    let (mut chain, mut at) = (Vec::new(), Some(index));
    while let Some(index) = at {
        let section = &sections[index];
        chain.push(section);
        let from = section.heading.words.iter().skip_while(|word| *word != "from").nth(1);
        at = sections[..index].iter().rposition(|other| {
            other.kind() == "defaults"
                && from.map_or(section.kind() != "defaults", |name| other.name() == name)
        });
    }
    chain.into_iter().rev().flat_map(|section| &section.lines).collect()
}

/// A host without brackets, and a port. The last colon parts them, even in an IPv6 address.
fn split(address: &str) -> (&str, &str) {
    let address = ["ipv4@", "ipv6@", "tcp@", "tcp4@", "tcp6@"]
        .iter()
        .find_map(|prefix| address.strip_prefix(prefix))
        .unwrap_or(address);
    let (host, port) =
        address.rsplit_once(':').filter(|_| !address.ends_with(']')).unwrap_or((address, ""));
    (host.trim_matches(['[', ']']), port)
}

#[derive(Default)]
struct Checks {
    speak_http: bool,
    use_tls: bool,
}

struct Reader<'a> {
    draft: Draft,
    notes: &'a mut Notes,
    directory: &'a Path,
    /// The backend section's name.
    target: Option<String>,
    /// Whether a rule with no condition has named it, which comes before the default.
    is_target_fixed: bool,
    checks: Checks,
}

impl Reader<'_> {
    fn restrict<'a>(&mut self, lines: &[&'a Line]) -> Vec<&'a Line> {
        access::apply(lines, self.directory, &mut self.draft, self.notes)
    }

    /// Says whether the line is about the clients' side.
    fn read_front(&mut self, line: &Line) -> bool {
        let (place, draft) = (&*line.place, &mut self.draft);
        match line.words()[..] {
            ["bind", addresses, ref options @ ..] => {
                for (host, port) in addresses.split(',').take(MAX_FRONTENDS as usize).map(split) {
                    draft.listen(place, host, port, self.notes);
                }
                draft.tls[0] |= options.contains(&"ssl");
                if options.windows(2).any(|pair| pair == ["verify", "required"]) {
                    draft.restrict(place, "verify required", None, self.notes);
                }
                for option in ["interface", "namespace", "accept-proxy", "crt-list", "strict-sni"]
                    .into_iter()
                    .filter(|option| options.contains(option))
                {
                    draft.restrict(place, option, None, self.notes);
                }
            }
            ["default_backend", name] => {
                self.target =
                    Some(name.to_owned()).filter(|_| !self.is_target_fixed).or(self.target.take());
            }
            ["use_backend", name] => {
                (self.target, self.is_target_fixed) = (Some(name.to_owned()), true);
            }
            // It may be what keeps some clients from the default backend.
            ["use_backend", name, ..] => {
                self.target.get_or_insert(name.to_owned());
                draft.restrict(place, "use_backend", None, self.notes);
            }
            ["disabled"] => draft.restrict(place, "disabled", None, self.notes),
            _ => return false,
        }
        true
    }

    fn read_back(&mut self, lines: &[&Line]) {
        let (mut defaults, mut http) = (Vec::new(), None);
        for line in lines {
            let place = &*line.place;
            match line.words()[..] {
                ["default-server", ref options @ ..] => defaults.extend(options),
                ["server", _, address, ref options @ ..]
                    if self.draft.backends.len() <= MAX_CANDIDATES =>
                {
                    self.read_server(place, address, &[&defaults, options].concat());
                }
                ["balance", "roundrobin" | "static-rr"] => {
                    (self.draft.algorithm, self.draft.sticky) = (Algorithm::RoundRobin, false);
                }
                ["balance", "leastconn"] => {
                    (self.draft.algorithm, self.draft.sticky) =
                        (Algorithm::LeastConnections, false);
                }
                ["balance", "source"] | ["balance", "hash", "src"] | ["stick", "on", "src", ..] => {
                    self.draft.sticky = true;
                }
                ["option", "httpchk", ref request @ ..] => {
                    self.checks.speak_http = true;
                    (*request.iter().find(|word| word.starts_with('/')).unwrap_or(&"/"))
                        .clone_into(&mut self.draft.health.path);
                }
                ["http-check", "send", ref request @ ..] => {
                    self.draft.health.path = request
                        .iter()
                        .skip_while(|word| **word != "uri")
                        .nth(1)
                        .map_or(self.draft.health.path.clone(), |&path| path.to_owned());
                }
                ["http-check", "connect", ref options @ ..] => {
                    self.checks.use_tls |= options.contains(&"ssl");
                    self.draft.health.port = options
                        .iter()
                        .skip_while(|word| **word != "port")
                        .nth(1)
                        .and_then(|port| port.parse().ok());
                }
                ["http-check", "expect", "status", "200"] | ["bind" | "default_backend", ..] => {}
                ["mode", mode] => http = (mode == "http").then_some(place),
                ["option", option, ..] if NEEDLESS_OPTIONS.contains(&option) => {
                    self.notes.needless(&format!("option {option}"));
                }
                [keyword, ..] if NEEDLESS.contains(&keyword) => self.notes.needless(keyword),
                [
                    keyword @ ("option" | "balance" | "http-check" | "http-request" | "tcp-check"),
                    what,
                    ..,
                ] => {
                    self.notes.not_carried(place, &format!("{keyword} {what}"));
                }
                _ => self.notes.not_carried(place, &line.words[0]),
            }
        }
        if let Some(place) = http.filter(|_| !self.draft.backends.is_empty()) {
            self.notes.add(place, "HTTP is now balanced by connection, not by request");
        }
        self.draft.health.kind = match self.checks {
            Checks { speak_http: false, .. } => ProbeKind::Tcp,
            Checks { use_tls: false, .. } => ProbeKind::Http,
            Checks { .. } => ProbeKind::Https,
        };
    }

    fn read_server(&mut self, place: &str, address: &str, options: &[&str]) {
        let (mut weight, mut is_idle, mut options) = (1, false, options.iter().copied());
        let (health, mut backup) = (&mut self.draft.health, false);
        while let Some(option) = options.next() {
            let mut value = || options.next().unwrap_or_default();
            let is_read = match option {
                "check" => true,
                "ssl" | "check-ssl" => {
                    (self.checks.use_tls, self.draft.tls[1]) =
                        (true, self.draft.tls[1] || option == "ssl");
                    true
                }
                "disabled" | "backup" => {
                    *(if option == "backup" { &mut backup } else { &mut is_idle }) = true;
                    true
                }
                "weight" => value().parse().map(|number| weight = number).is_ok(),
                "port" => value().parse().map(|port| health.port = Some(port)).is_ok(),
                "rise" => value().parse().map(|count| health.rise = count).is_ok(),
                "fall" => value().parse().map(|count| health.fall = count).is_ok(),
                "inter" => period(value()).map(|period| health.interval = Some(period)).is_some(),
                "verify" => value() == "none",
                "ca-file" | "crt" | "maxconn" | "maxqueue" | "minconn" | "fastinter"
                | "downinter" | "slowstart" | "on-marked-down" | "on-marked-up" | "on-error"
                | "resolvers" | "init-addr" | "cookie" | "sni" | "check-sni" | "addr"
                | "source" | "alpn" | "observe" | "id" | "track" => {
                    value();
                    false
                }
                _ => false,
            };
            if !is_read {
                self.notes.not_carried(place, option);
            }
        }
        // Without a port, a server gets the one that the client used.
        let (host, port) = split(address);
        let own = self
            .draft
            .frontends
            .first()
            .map(|first| first.port())
            .filter(|&port| self.draft.frontends.iter().all(|other| other.port() == port));
        let port = if port.is_empty() {
            own.map(|port| port.to_string()).unwrap_or_default()
        } else {
            port.replace('+', "offset ")
        };
        self.draft.serve(
            place,
            host,
            &port,
            (if is_idle { 0 } else { weight }, backup),
            self.notes,
        );
    }
}

/// A time without a unit is in milliseconds.
fn period(text: &str) -> Option<Period> {
    text.parse()
        .map_or_else(|_| text.to_owned(), |count| Period(Duration::from_millis(count)).to_string())
        .parse()
        .ok()
}
