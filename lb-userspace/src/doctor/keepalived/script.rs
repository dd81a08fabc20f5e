//! What a script of keepalived's depends on, as far as its text shows. It is never run.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::Path,
};

use super::syntax::Root;
use crate::doctor::processes::PROXIES;

/// Upper bound on the files that one script leads to.
const MAX_FILES: usize = 32;
/// Programs that look for a listening socket, of which apilb has none.
const SOCKET_LISTERS: [&str; 4] = ["ss", "netstat", "lsof", "fuser"];

/// The running proxy, and what would take its place.
pub(super) struct Proxy<'a> {
    pub pids: BTreeSet<u32>,
    pub listeners: BTreeSet<SocketAddr>,
    /// Whether apilb serves this host's own connections to an address.
    pub is_frontend: &'a dyn Fn(SocketAddr) -> bool,
}

impl Proxy<'_> {
    pub(super) fn runs(&self) -> bool {
        !self.pids.is_empty()
    }
}

pub(super) enum Dependency {
    /// It fails when the proxy stops, for this reason.
    OnProxy(String),
    /// It connects to the proxy, where apilb answers too.
    OnFrontend(SocketAddr),
    OnApilb,
    Unknown,
}

pub(super) fn dependency(command: &str, root: &Root, proxy: &Proxy) -> Dependency {
    let words = words_with_files(command, root);
    let is_program = |word: &str, program| word.rsplit('/').next() == Some(program);
    let runs = |program| words.iter().any(|word| is_program(word, program));
    let asks_apilb = runs("apilb") && words.iter().any(|word| word == "ready");
    // Then the rest are its arguments, and a service may well be named after the proxy.
    let first = command.split_whitespace().find(|word| !is_program(word, "env"));
    if asks_apilb && first.is_some_and(|word| is_program(word, "apilb")) {
        return Dependency::OnApilb;
    }
    if let Some(name) = words.iter().find_map(|word| proxy_name(word)) {
        return Dependency::OnProxy(format!("looks for {name}"));
    }
    let is_pid = |text: &str| text.parse().is_ok_and(|id| proxy.pids.contains(&id));
    let names_process = |word: &String| match word.strip_prefix("/proc/") {
        Some(rest) => rest.split('/').take(1).any(is_pid),
        None => (runs("kill") || runs("ps")) && is_pid(word),
    };
    if words.iter().any(names_process) {
        return Dependency::OnProxy("looks for the proxy's process".to_owned());
    }
    let mut on_frontend = None;
    for (address, port) in targets(&words) {
        let listens = |it: &&SocketAddr| {
            it.port() == port && (it.ip().is_unspecified() || address.is_none_or(|a| a == it.ip()))
        };
        let Some(listener) = proxy.listeners.iter().find(listens) else { continue };
        if SOCKET_LISTERS.into_iter().any(runs) {
            return Dependency::OnProxy(format!(
                "looks for a socket on port {port}, and apilb has none"
            ));
        }
        // A name or a variable may stand for any address, and localhost is the likeliest to be lost.
        let guess = Some(listener.ip()).filter(|it| !it.is_unspecified());
        let target = (address.or(guess).unwrap_or(Ipv4Addr::LOCALHOST.into()), port).into();
        if !(proxy.is_frontend)(target) {
            return Dependency::OnProxy(format!(
                "connects to {target}, which apilb does not serve"
            ));
        }
        on_frontend.get_or_insert(target);
    }
    match on_frontend {
        Some(frontend) => Dependency::OnFrontend(frontend),
        None if asks_apilb => Dependency::OnApilb,
        None => Dependency::Unknown,
    }
}

/// The proxy that a word names, also in a pattern such as `[h]aproxy`.
pub(super) fn proxy_name(word: &str) -> Option<&'static str> {
    let word = word.to_ascii_lowercase().replace(['[', ']'], "");
    PROXIES.into_iter().find(|name| word.contains(name))
}

/// The command's words, with those of each script that it names in place of that name. A script's
/// name says nothing, since it often stays when the script is rewritten.
fn words_with_files(command: &str, root: &Root) -> Vec<String> {
    let (mut words, mut texts, mut seen) = (Vec::new(), vec![command.to_owned()], BTreeSet::new());
    while let Some(text) = texts.pop() {
        let code = text.lines().filter(|line| !line.trim_start().starts_with('#'));
        let code = code.map(|line| line.split(" #").next().unwrap_or_default());
        let is_separator = |it: char| it.is_whitespace() || "\"'`;|&()<>=".contains(it);
        for word in code.flat_map(|line| line.split(is_separator)).filter(|it| !it.is_empty()) {
            if seen.contains(word) {
                continue;
            }
            let is_shell = Path::new(word).extension().is_some_and(|it| it == "sh");
            let is_script = |text: &String| is_shell || text.starts_with("#!");
            let may_be_script = word.starts_with('/')
                && seen.len() < MAX_FILES
                && !["/proc/", "/sys/", "/dev/"].iter().any(|it| word.starts_with(it));
            match may_be_script.then(|| root.read(word.as_ref()).ok()).flatten().filter(is_script) {
                Some(script) => {
                    seen.insert(word.to_owned());
                    texts.push(script);
                }
                None => words.push(word.to_owned()),
            }
        }
    }
    words
}

/// What may be ports, each with its address if that is written out: in a URL, in a path below
/// `/dev/tcp`, or as two arguments.
fn targets(words: &[String]) -> Vec<(Option<IpAddr>, u16)> {
    let address = |host: &str| match host.trim_matches(['[', ']']) {
        "localhost" => Some(Ipv4Addr::LOCALHOST.into()),
        host => host.parse().ok(),
    };
    let target = |(index, word): (usize, &String)| {
        let (host, port) = if let Some((scheme, rest)) = word.split_once("://") {
            let authority = rest.split(['/', '?']).next()?.rsplit('@').next()?;
            let explicit = authority.rsplit_once(':').filter(|_| !authority.ends_with(']'));
            explicit.unwrap_or((authority, if scheme == "https" { "443" } else { "80" }))
        } else if let Some(rest) = word.strip_prefix("/dev/tcp/") {
            rest.split_once('/')?
        } else {
            let word = word.split('/').next()?;
            word.rsplit_once(':').unwrap_or((&words[index.saturating_sub(1)], word))
        };
        let digits = port.split(|it: char| !it.is_ascii_digit()).next()?;
        Some((address(host), digits.parse().ok()?))
    };
    words.iter().enumerate().filter_map(target).collect()
}
