//! How `HAProxy` checks a section's servers.

use super::{
    find_backend,
    server::Server,
    syntax::{Line, Section, split, with_defaults},
};
use crate::{
    config::{HealthCheck, Port, ProbeKind},
    import::draft::{self, Draft},
};

/// Upper bound on a chain of servers that track each other.
const MAX_TRACK_DEPTH: usize = 4;
const SECRET_WORDS: [&str; 5] = ["token", "secret", "pass", "key", "auth"];

/// Whether this `option` chooses the kind of check.
pub(super) fn is_option(option: &str) -> bool {
    option.ends_with("chk") || option.ends_with("-check")
}

/// One connection of a check.
#[derive(Default)]
struct Step<'a> {
    /// The arguments of its `connect` rule, if it has one.
    connect: Option<Vec<&'a str>>,
    /// `None` if it only connects.
    path: Option<&'a str>,
    /// Whether 401 or 403 is the expected answer, as it is from RKE2's supervisor.
    expects_denial: bool,
    /// Whether a rule names the statuses that pass, and 3xx is none of them.
    refuses_redirects: bool,
}

pub(super) fn read(sections: &[Section], backend: usize, servers: &[Server], draft: &mut Draft) {
    let mut of_servers = Vec::new();
    for server in servers.iter().filter(|server| server.has("check") || server.has("track")) {
        of_servers.push((server, checks(sections, backend, server, MAX_TRACK_DEPTH, draft)));
    }
    let Some((_, first)) = of_servers.first() else { return };
    let questions = |checks: &Option<Vec<HealthCheck>>| {
        let question = |check: &HealthCheck| (check.kind, check.port, check.path.clone());
        Some(checks.as_ref()?.iter().map(question).collect::<Vec<_>>())
    };
    let odd = of_servers.iter().find(|(_, it)| it.is_none() || questions(it) != questions(first));
    match (odd, first) {
        (Some((server, _)), _) => draft.notes.add(
            server.place,
            "the server's check is not carried over, since apilb asks all of a service's backends the same, each at its own address",
        ),
        (None, checks) => draft.checks = checks.clone().unwrap_or_default(),
    }
}

/// All that a server must pass, unless we cannot ask the same.
fn checks(
    sections: &[Section],
    backend: usize,
    server: &Server,
    depth: usize,
    draft: &mut Draft,
) -> Option<Vec<HealthCheck>> {
    let (host, own_port) = split(server.address)?;
    let mut checks = if let Some(target) = server.get("track") {
        let (backend, name) = match target.split_once('/') {
            Some((section, name)) => (find_backend(sections, section)?, name),
            None => (backend, target),
        };
        let servers = Server::all(&with_defaults(sections, backend));
        let tracked = servers.iter().find(|it| it.name == name)?;
        let (_, port) = split(tracked.address).filter(|&(theirs, _)| theirs == host)?;
        let mut checks = checks(sections, backend, tracked, depth.checked_sub(1)?, draft)?;
        for check in &mut checks {
            check.port = check.port.or(port.parse().ok());
        }
        checks
    } else {
        let steps = steps(&with_defaults(sections, backend), draft);
        steps.iter().map(|step| check(step, server, host, draft)).collect::<Option<_>>()?
    };
    for check in &mut checks {
        check.port.take_if(|port| Ok(*port) == own_port.parse());
    }
    Some(checks)
}

fn check(step: &Step, server: &Server, host: &str, draft: &mut Draft) -> Option<HealthCheck> {
    let connect = step.connect.as_deref().unwrap_or(&["default"]);
    let setting = |name| after(connect, name).or(server.get(name));
    if setting("addr").is_some_and(|address| address != host) {
        return None;
    }
    // A check that goes elsewhere than the traffic does not inherit its TLS.
    let inherits_tls =
        server.has("ssl") && !["port", "addr", "no-check-ssl"].iter().any(|it| server.has(it));
    let uses_tls = connect.contains(&"ssl")
        || (connect.contains(&"default") && (server.has("check-ssl") || inherits_tls));
    let mut check = HealthCheck::tcp();
    if let Some(path) = step.path {
        check.kind = if uses_tls { ProbeKind::Https } else { ProbeKind::Http };
        path.clone_into(&mut check.path);
        check.accept_denial = step.expects_denial;
        draft.accepts_redirects |= !step.refuses_redirects;
    }
    check.port = setting("port").map(str::parse::<Port>).transpose().ok()?;
    let place = server.place;
    check.interval =
        server.get("inter").and_then(|it| draft.value(place, "inter", draft::period(it, "ms")));
    for (name, count) in [("rise", &mut check.rise), ("fall", &mut check.fall)] {
        let given = server.get(name).and_then(|it| draft.value(place, name, it.parse().ok()));
        *count = given.unwrap_or(*count);
    }
    Some(check)
}

fn after<'a>(words: &[&'a str], keyword: &str) -> Option<&'a str> {
    words.iter().skip_while(|word| **word != keyword).nth(1).copied()
}

/// There is at least one.
fn steps<'a>(lines: &[&'a Line], draft: &mut Draft) -> Vec<Step<'a>> {
    // Each kind of check replaces the one before.
    let chosen = lines.iter().rfind(|line| {
        matches!(line.words()[..], ["option", it, ..] | ["no", "option", it] if is_option(it))
    });
    let Some(chosen) = chosen.filter(|line| line.words[0] == "option") else {
        return vec![Step::default()];
    };
    let keyword = match &*chosen.words[1] {
        "httpchk" => "http-check",
        "tcp-check" => "tcp-check",
        "ssl-hello-chk" => return vec![Step::default()],
        other => {
            draft.notes.not_carried(&chosen.place, &format!("option {other}"));
            return vec![Step::default()];
        }
    };
    draft.asks_for_tcp_check = keyword == "tcp-check";
    // A section with a rule or the option of its own inherits no rule, and no URI either.
    let mut rules: Vec<_> = lines.iter().filter(|line| line.words[0] == keyword).collect();
    let section = rules.last().map_or(0, |rule| rule.section).max(chosen.section);
    rules.retain(|rule| rule.section == section);

    let mut steps = vec![Step::default()];
    if keyword == "http-check" {
        let arguments = chosen.words().split_off(2);
        let uri = arguments.get(1).or(arguments.first()).filter(|_| chosen.section == section);
        steps[0].path = Some(path(chosen, uri.copied().unwrap_or("/"), draft));
    }
    for rule in rules {
        read_rule(rule, &mut steps, draft);
    }
    steps
}

fn read_rule<'a>(rule: &'a Line, steps: &mut Vec<Step<'a>>, draft: &mut Draft) {
    let Some(step) = steps.last_mut() else { return };
    if let ["http-check", "expect", "status", codes] = rule.words()[..] {
        step.refuses_redirects = !includes_redirect(codes);
    }
    match rule.words()[..] {
        [_, "connect", ref options @ ..] if step.connect.is_none() => {
            step.connect = Some(options.to_vec());
        }
        [_, "connect", ref options @ ..] => {
            steps.push(Step { connect: Some(options.to_vec()), ..Step::default() });
        }
        ["http-check", "send", ref request @ ..] => {
            step.path = Some(path(rule, after(request, "uri").or(step.path).unwrap_or("/"), draft));
        }
        ["http-check", "expect", "status", codes] if lists(codes, &["401", "403"]) => {
            step.expects_denial = true;
        }
        ["http-check", "expect", "status", codes] if lists(codes, &["1", "2"]) => {}
        // Our check would find every backend unready.
        ["http-check", "expect", "status", _] => {
            step.path = None;
            draft.notes.add(
                &rule.place,
                "apilb's HTTP check expects a status of 2xx, so this check only connects",
            );
        }
        [_, "comment", ..] => {}
        [keyword, what, ..] => draft.notes.not_carried(&rule.place, &format!("{keyword} {what}")),
        _ => {}
    }
}

/// Whether a list such as `200-399,401` has an entry with one of these starts.
fn lists(codes: &str, starts: &[&str]) -> bool {
    codes.split(',').any(|code| starts.iter().any(|start| code.starts_with(start)))
}

/// Whether such a list has a status of 3xx. Each has three digits, so they compare as text.
fn includes_redirect(codes: &str) -> bool {
    let mut ranges = codes.split(',').map(|entry| entry.split_once('-').unwrap_or((entry, entry)));
    ranges.any(|(first, last)| first < "400" && last >= "300")
}

/// The path of a request's URI. Notes the credentials that the request had.
fn path<'a>(request: &Line, uri: &'a str, draft: &mut Draft) -> &'a str {
    let uri = uri.split_once("://").map_or(uri, |(_, rest)| rest);
    let uri = uri.find('/').map_or("/", |start| &uri[start..]);
    let mentions = |text: &str, word: &str| text.to_ascii_lowercase().contains(word);
    // The old way to send them is after the version and a line break.
    let has_headers = |word: &str| word.starts_with("HTTP/") && word.len() > "HTTP/1.1".len();
    let secret = uri.split_once('?').filter(|it| SECRET_WORDS.iter().any(|w| mentions(it.1, w)));
    if secret.is_some() || request.words.iter().any(|word| mentions(word, "authorization")) {
        draft.notes.add(&request.place, "the check's credentials are not carried over; put a bearer token in a file, and name that in `token-file` of `health`, with `ca`");
    } else if request.words.iter().any(|word| word == "hdr" || word == "body" || has_headers(word))
    {
        draft.notes.add(&request.place, "the check's headers and body are not carried over");
    }
    secret.map_or(uri, |(path, _)| path)
}
