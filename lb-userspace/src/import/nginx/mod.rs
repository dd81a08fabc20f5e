//! Reads nginx's `stream` and `http` servers, from its main file or from a site's.

mod syntax;
mod variables;

use std::{collections::BTreeSet, path::Path};

use anyhow::Result;
use lb_common::layout::MAX_FRONTENDS;
use syntax::Directive;
use variables::Variables;

use super::{
    clients::Clients,
    draft::{self, Draft},
    notes::Notes,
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
const NEEDLESS: [&str; 28] = [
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
    "proxy_half_close",
    "proxy_socket_keepalive",
    "proxy_http_version",
    "multi_accept",
];
/// Files of nginx's own packages that hold no rule.
const STOCK_FILES: [&str; 4] =
    ["mime.types", "proxy_params", "modules-enabled", "/usr/share/nginx/modules"];

pub(super) fn read(text: &str, directory: &Path, notes: &mut Notes) -> Result<Vec<Draft>> {
    let top = syntax::parse(text, directory)?;
    let mut drafts = Vec::new();
    let contexts = top.iter().filter(|directive| matches!(directive.name(), "http" | "stream"));
    for context in contexts.map(|context| &context.block).chain([&top]) {
        for server in named(context, "server") {
            drafts.extend(read_server(server, context));
            draft::check_room(&drafts)?;
        }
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
            | "proxy_ssl" | "proxy_protocol" | "map" | "set" => {}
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

fn read_server(server: &Directive, context: &[Directive]) -> Vec<Draft> {
    let is_root = |location: &&Directive| matches!(location.words()[1..], ["/"] | ["^~", "/"]);
    let root = named(&server.block, "location").find(is_root).map_or(&[][..], |root| &root.block);
    // A directive of the innermost level that has it counts.
    let levels = [root, &server.block, context];
    let setting = |name| levels.iter().find_map(|level| named(level, name).next());
    let is_on = |name| setting(name).is_some_and(|directive| directive.words()[1..] == ["on"]);

    let mut draft = Draft::new(&server.place, "server");
    draft.tls = [is_on("ssl"), is_on("proxy_ssl")];
    let pass = setting("proxy_pass").and_then(|pass| Some((pass, pass.words.get(1)?)));
    let Some((pass, target)) = pass else {
        draft.leave_out("it does not pass everything to one upstream");
        read_listeners(server, &mut draft);
        return vec![draft];
    };
    read_listeners(server, &mut draft);
    if is_on("proxy_protocol") {
        draft.leave_out(draft::SENDS_PROXY_HEADER);
    }
    let drafts = draft.for_each_port(|draft, port| {
        match (Variables { levels: &levels, port }).expand(target) {
            Ok(target) => read_target(&pass.place, &target, context, draft),
            Err(name) => draft.leave_out(format!(
                "`${name}` chooses its upstream, and apilb can choose only by the port"
            )),
        }
    });
    let others = named(&server.block, "location").filter(|location| !is_root(location));
    let locations: Vec<_> = others.chain(named(root, "location")).collect();
    let complete = |mut draft: Draft| {
        read_access(&levels, &mut draft);
        for location in &locations {
            draft.notes.add(&location.place, "a `location` other than / is not carried over");
            if let Some(guard) = first_guard(&location.block) {
                draft.restrict(&guard.place, guard.name(), None);
            }
        }
        note_rest(&server.block, &mut draft.notes);
        note_rest(root, &mut draft.notes);
        draft
    };
    drafts.into_iter().map(complete).collect()
}

/// Reads the argument of `proxy_pass`.
fn read_target(place: &str, target: &str, context: &[Directive], draft: &mut Draft) {
    let (scheme, target) = target.split_once("://").unwrap_or(("", target));
    if target.starts_with("unix:") {
        return draft.leave_out("it leads to a UNIX socket");
    }
    let (target, path) = target.split_once('/').unwrap_or((target, ""));
    // What comes before an @ is a password.
    let target = target.rsplit('@').next().unwrap_or_default();
    target.clone_into(&mut draft.name);
    draft.tls[1] |= scheme == "https";
    if !scheme.is_empty() {
        draft.notes.add(place, draft::BY_CONNECTION);
    }
    if !path.is_empty() {
        // Clients could reach nothing outside it.
        draft.restrict(place, "proxy_pass with a path", None);
    }
    let is_target = |upstream: &&Directive| {
        upstream.words.get(1).is_some_and(|name| name.eq_ignore_ascii_case(target))
    };
    if let Some(upstream) = named(context, "upstream").find(is_target) {
        return read_upstream(&upstream.block, draft);
    }
    let (host, port) = split(target, if scheme == "https" { "443" } else { "80" });
    // A stream has no default port, and a name with no dot is hardly a host's.
    if host == target && (scheme.is_empty() || !host.contains('.')) && host != "localhost" {
        return draft.fail(
            format!("{place}: the upstream `{target}` is not in this file"),
            "import nginx's main file, which includes the others",
        );
    }
    draft.serve(place, host, port, (1, false));
}

fn read_listeners(server: &Directive, draft: &mut Draft) {
    if named(&server.block, "listen").next().is_none() {
        draft.listen(&server.place, "", "80", draft::Listener::default());
    }
    for listen in named(&server.block, "listen").take(MAX_FRONTENDS as usize) {
        let [_, address, ref options @ ..] = listen.words()[..] else { continue };
        if options.contains(&"udp") || options.contains(&"quic") || address.starts_with("unix:") {
            draft.notes.add(&listen.place, draft::NOT_TCP);
            continue;
        }
        let is_ports = address.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
        let (host, ports) = if is_ports { ("", address) } else { split(address, "80") };
        let [is_dual_stack, has_tls] = ["ipv6only=off", "ssl"].map(|it| options.contains(&it));
        draft.listen(&listen.place, host, ports, draft::Listener { is_dual_stack, has_tls });
        if options.contains(&"proxy_protocol") {
            draft.restrict(&listen.place, "proxy_protocol", None);
        }
    }
}

fn read_upstream(block: &[Directive], draft: &mut Draft) {
    for directive in block {
        // Of several methods, the last counts.
        (draft.algorithm, draft.sticky) = match directive.words()[..] {
            ["server", address, ref options @ ..] => {
                read_upstream_server(&directive.place, address, options, draft);
                continue;
            }
            ["least_conn" | "least_time", ..] | ["random", "two", ..] => {
                (Algorithm::LeastConnections, false)
            }
            ["random"] => (Algorithm::RoundRobin, false),
            ["ip_hash"] | ["hash", "$remote_addr" | "$binary_remote_addr", ..] => {
                (Algorithm::RoundRobin, true)
            }
            ["include", _] => {
                draft.fail(
                    format!("{}: cannot read the file that lists the servers", directive.place),
                    "run `apilb import` on nginx's host, as root",
                );
                continue;
            }
            _ => {
                note_rest(std::slice::from_ref(directive), &mut draft.notes);
                continue;
            }
        };
    }
}

fn read_upstream_server(place: &str, address: &str, options: &[&str], draft: &mut Draft) {
    if address.starts_with("unix:") {
        return draft.notes.add(place, draft::NOT_TCP);
    }
    let mut weight = 1;
    for option in options {
        let (key, value) = option.split_once('=').unwrap_or((option, ""));
        match key {
            "weight" => weight = draft.value(place, key, value.parse().ok()).unwrap_or(weight),
            "slow_start" => draft.slow_start = draft.value(place, key, draft::period(value, "s")),
            "service" => draft.fail_for_srv(place),
            "down" | "backup" | "resolve" => {}
            "max_fails" | "fail_timeout" => draft.notes.needless(key),
            _ => draft.notes.not_carried(place, key),
        }
    }
    let (host, port) = split(address, "80");
    let weight = if options.contains(&"down") { 0 } else { weight };
    draft.serve(place, host, port, (weight, options.contains(&"backup")));
}

fn read_access(levels: &[&[Directive]], draft: &mut Draft) {
    for guard in levels.iter().copied().flatten().filter(|directive| is_guard(directive)) {
        draft.restrict(&guard.place, guard.name(), None);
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
    draft.restrict(&rules[0].place, rules[0].name(), admitted);
}
