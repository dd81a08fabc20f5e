//! Reads nginx's `stream` and `http` servers, from its main file or from a site's.

mod syntax;

use std::{collections::BTreeSet, path::Path};

use anyhow::{Result, ensure};
use lb_common::layout::{MAX_CANDIDATES, MAX_FRONTENDS};
use syntax::Directive;

use super::{
    clients::Clients,
    draft::{Draft, Notes},
};
use crate::config::Algorithm;

/// Directives that start so can turn a client away.
const GUARDS: [&str; 14] = [
    "auth_",
    "ssl_verify_client",
    "ssl_reject_handshake",
    "limit_except",
    "satisfy",
    "if",
    "return",
    "rewrite",
    "internal",
    "js_access",
    "access_by_lua",
    "preread_by_lua",
    "secure_link",
    "set_real_ip_from",
];
/// Those that start so only tune a proxy.
const NEEDLESS: [&str; 24] = [
    "user",
    "pid",
    "daemon",
    "worker_",
    "events",
    "load_module",
    "error_log",
    "access_log",
    "log_format",
    "sendfile",
    "tcp_",
    "keepalive",
    "types",
    "default_type",
    "gzip",
    "server_",
    "ssl",
    "proxy_buffer",
    "proxy_timeout",
    "proxy_read_timeout",
    "proxy_send_timeout",
    "proxy_connect_timeout",
    "proxy_next_upstream",
    "zone",
];
/// Files of nginx's own packages that hold no rule.
const STOCK_FILES: [&str; 4] =
    ["mime.types", "proxy_params", "modules-enabled", "/usr/share/nginx/modules"];

pub(super) fn read(text: &str, directory: &Path, notes: &mut Notes) -> Result<Vec<Draft>> {
    let top = syntax::parse(text, directory)?;
    let mut drafts = Vec::new();
    let contexts = top.iter().filter(|directive| matches!(directive.name(), "http" | "stream"));
    for context in contexts.map(|context| &context.block).chain([&top]) {
        let servers: Vec<_> = named(context, "server").collect();
        ensure!(
            servers.len() <= MAX_FRONTENDS as usize,
            "it has more servers than apilb has room for"
        );
        drafts.extend(servers.into_iter().filter_map(|server| read_server(server, context, notes)));
        note_rest(context, notes);
    }
    Ok(drafts)
}

/// The ports on which the servers of a site's file listen.
pub(crate) fn ports(site: &str) -> BTreeSet<u16> {
    let top = syntax::parse(site, Path::new("/etc/nginx")).unwrap_or_default();
    let listens = named(&top, "server").flat_map(|server| named(&server.block, "listen"));
    listens.filter_map(|listen| listen.words.get(1)?.rsplit(':').next()?.parse().ok()).collect()
}

fn named<'a>(block: &'a [Directive], name: &str) -> impl Iterator<Item = &'a Directive> {
    block.iter().filter(move |directive| directive.name() == name)
}

fn is_guard(directive: &Directive) -> bool {
    match directive.words()[..] {
        ["include", file] => !STOCK_FILES.iter().any(|stock| file.contains(stock)),
        [_, "off"] | ["if_modified_since", ..] => false,
        _ => GUARDS.iter().any(|start| directive.name().starts_with(start)),
    }
}

fn is_rule(directive: &Directive) -> bool {
    matches!(directive.name(), "allow" | "deny")
}

/// The first directive, at any depth, that can turn a client away.
fn first_guard(block: &[Directive]) -> Option<&Directive> {
    block.iter().find_map(|directive| {
        if is_rule(directive) || is_guard(directive) {
            Some(directive)
        } else {
            first_guard(&directive.block)
        }
    })
}

fn note_rest(block: &[Directive], notes: &mut Notes) {
    for directive in block.iter().filter(|directive| !is_rule(directive)) {
        match directive.name() {
            "http" | "stream" | "server" | "upstream" | "location" | "listen" | "proxy_pass"
            | "proxy_ssl" => {}
            "include" if is_guard(directive) => {
                notes.add(&directive.place, format_args!("cannot read {}", directive.words[1]));
            }
            name if name == "include"
                || (!is_guard(directive)
                    && NEEDLESS.iter().any(|start| name.starts_with(start))) =>
            {
                notes.needless(name);
            }
            name => notes.not_carried(&directive.place, name),
        }
    }
}

/// A host without brackets, and a port.
fn split<'a>(address: &'a str, default_port: &'a str) -> (&'a str, &'a str) {
    let (host, port) = address
        .rsplit_once(':')
        .filter(|_| !address.ends_with(']'))
        .unwrap_or((address, default_port));
    (host.trim_matches(['[', ']']), port)
}

fn read_server(server: &Directive, context: &[Directive], notes: &mut Notes) -> Option<Draft> {
    let is_root = |location: &&Directive| matches!(location.words()[1..], ["/"] | ["^~", "/"]);
    let root = named(&server.block, "location").find(is_root).map_or(&[][..], |root| &root.block);
    // A directive of the innermost level that has it counts.
    let levels = [root, &server.block, context];
    let setting = |name| levels.iter().find_map(|level| named(level, name).next());
    let Some((pass, target)) =
        setting("proxy_pass").and_then(|pass| Some((pass, pass.words.get(1)?)))
    else {
        notes.add(
            &server.place,
            "a server that does not pass everything to one upstream is left out",
        );
        return None;
    };
    let (scheme, target) = target.split_once("://").unwrap_or(("", target));
    let (target, path) = target.split_once('/').unwrap_or((target, ""));
    let mut draft = Draft::new(&server.place, target);
    let is_on = |name| setting(name).is_some_and(|directive| directive.words()[1..] == ["on"]);
    draft.tls = [is_on("ssl"), scheme == "https" || is_on("proxy_ssl")];
    if !scheme.is_empty() {
        notes.add(&pass.place, "HTTP is now balanced by connection, not by request");
    }
    if !path.is_empty() {
        // Clients could reach nothing outside it.
        draft.restrict(&pass.place, "proxy_pass with a path", None, notes);
    }

    read_listeners(&server.block, &mut draft, notes);
    if let Some(upstream) =
        named(context, "upstream").find(|upstream| upstream.words()[1..] == [target])
    {
        read_upstream(&upstream.block, &mut draft, notes);
    } else {
        let (host, port) = split(target, if scheme == "https" { "443" } else { "80" });
        draft.serve(&pass.place, host, port, (1, false), notes);
    }
    read_access(&levels, &mut draft, notes);
    for location in named(&server.block, "location")
        .filter(|location| !is_root(location))
        .chain(named(root, "location"))
    {
        notes.not_carried(&location.place, &location.words.join(" "));
        if let Some(guard) = first_guard(&location.block) {
            draft.restrict(&guard.place, guard.name(), None, notes);
        }
    }
    note_rest(&server.block, notes);
    note_rest(root, notes);
    Some(draft)
}

fn read_listeners(block: &[Directive], draft: &mut Draft, notes: &mut Notes) {
    for listen in named(block, "listen").take(MAX_FRONTENDS as usize) {
        let [_, address, ref options @ ..] = listen.words()[..] else { continue };
        if options.contains(&"udp") || options.contains(&"quic") {
            notes.add(&listen.place, "UDP is not carried over");
            continue;
        }
        let (host, port) =
            if address.contains(['.', ':']) { split(address, "80") } else { ("", address) };
        draft.listen(&listen.place, host, port, notes);
        draft.tls[0] |= options.contains(&"ssl");
        if options.contains(&"proxy_protocol") {
            draft.restrict(&listen.place, "proxy_protocol", None, notes);
        }
    }
}

fn read_upstream(block: &[Directive], draft: &mut Draft, notes: &mut Notes) {
    for directive in block {
        let place = &directive.place;
        match directive.words()[..] {
            ["server", address, ref options @ ..] if draft.backends.len() <= MAX_CANDIDATES => {
                let mut weight = options
                    .iter()
                    .find_map(|option| option.strip_prefix("weight=")?.parse().ok())
                    .unwrap_or(1);
                for option in
                    options.iter().map(|option| option.split('=').next().unwrap_or_default())
                {
                    weight *= u32::from(option != "down");
                    match option {
                        "weight" | "down" | "backup" => {}
                        "max_fails" | "fail_timeout" => notes.needless(option),
                        _ => notes.not_carried(place, option),
                    }
                }
                let (host, port) = split(address, "80");
                draft.serve(place, host, port, (weight, options.contains(&"backup")), notes);
            }
            ["least_conn"] | ["random", "two", ..] => draft.algorithm = Algorithm::LeastConnections,
            ["ip_hash"] | ["hash", "$remote_addr" | "$binary_remote_addr", ..] => {
                draft.sticky = true;
            }
            _ => note_rest(std::slice::from_ref(directive), notes),
        }
    }
}

fn read_access(levels: &[&[Directive]], draft: &mut Draft, notes: &mut Notes) {
    for guard in levels.iter().copied().flatten().filter(|directive| is_guard(directive)) {
        draft.restrict(&guard.place, guard.name(), None, notes);
    }
    let mut levels = levels
        .iter()
        .map(|level| level.iter().filter(|directive| is_rule(directive)).collect::<Vec<_>>());
    let Some(rules) = levels.find(|rules| !rules.is_empty()) else { return };
    let read = |rule: &&Directive| {
        let clients = match rule.words()[1..] {
            ["all"] => Clients::everyone(),
            ["unix:"] => Clients::default(),
            [network] => Clients::parse([network])?,
            _ => return None,
        };
        Some((rule.name() == "allow", clients))
    };
    let admitted = rules
        .iter()
        .map(read)
        .collect::<Option<Vec<_>>>()
        .and_then(|rules| Clients::admitted_by(&rules));
    draft.restrict(&rules[0].place, rules[0].name(), admitted, notes);
}
