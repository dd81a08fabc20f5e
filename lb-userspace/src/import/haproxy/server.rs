//! A `server` or a `server-template`, with the options that it inherits.

use std::collections::BTreeMap;

use lb_common::layout::MAX_CANDIDATES;

use super::syntax::{Line, split};
use crate::import::draft::{self, Draft};

/// The options that take no value, besides those that start as in [`FLAG_PREFIXES`].
const FLAGS: [&str; 15] = [
    "agent-check",
    "allow-0rtt",
    "backup",
    "check",
    "check-send-proxy",
    "check-ssl",
    "check-via-socks4",
    "disabled",
    "enabled",
    "non-stick",
    "ssl",
    "ssl-reuse",
    "stick",
    "tfo",
    "tls-tickets",
];
const FLAG_PREFIXES: [&str; 3] = ["no-", "force-", "send-proxy"];
/// The options that the reader of checks takes care of.
const OF_CHECKS: [&str; 8] =
    ["check", "check-ssl", "port", "addr", "inter", "rise", "fall", "track"];
/// Options that only tune a proxy.
const NEEDLESS: [&str; 8] = [
    "fastinter",
    "downinter",
    "init-addr",
    "resolve-prefer",
    "resolve-opts",
    "id",
    "check-alpn",
    "on-marked-down",
];

/// Each option's place and value.
type Options<'a> = BTreeMap<&'a str, (&'a str, &'a str)>;

pub(super) struct Server<'a> {
    pub place: &'a str,
    pub name: &'a str,
    pub address: &'a str,
    options: Options<'a>,
}

impl<'a> Server<'a> {
    /// The servers of a section. A template is one, since its name stands for all its addresses.
    pub(super) fn all(lines: &[&'a Line]) -> Vec<Self> {
        let (mut defaults, mut servers) = (Options::new(), Vec::new());
        for line in lines {
            let place = &*line.place;
            let (name, address, words) = match line.words()[..] {
                ["default-server", ref words @ ..] => {
                    set(&mut defaults, place, words);
                    continue;
                }
                ["server", name, address, ref words @ ..]
                | ["server-template", name, _, address, ref words @ ..] => {
                    (name, address, words.to_vec())
                }
                ["server" | "server-template", ..] => ("", "", Vec::new()),
                _ => continue,
            };
            // One more than fits is enough for the service to be refused.
            if servers.len() <= MAX_CANDIDATES {
                let mut options = defaults.clone();
                set(&mut options, place, &words);
                servers.push(Self { place, name, address, options });
            }
        }
        servers
    }

    pub(super) fn has(&self, option: &str) -> bool {
        self.options.contains_key(option)
    }

    pub(super) fn get(&self, option: &str) -> Option<&'a str> {
        self.options.get(option).map(|&(_, value)| value)
    }

    /// `client_port` is the one that the client connected to.
    pub(super) fn add_to(&self, draft: &mut Draft, client_port: u16) {
        let Some((host, port)) = split(self.address) else {
            return draft.notes.add(self.place, draft::NOT_TCP);
        };
        if host.starts_with('_') {
            return draft.fail_for_srv(self.place);
        }
        let weight = self.read_options(draft);
        // With no port or with a signed one, a server's port follows the client's.
        let offset = match port {
            "" => Some(0),
            _ => port.parse::<i32>().ok().filter(|_| port.starts_with(['+', '-'])),
        };
        let port = offset.map_or(port.to_owned(), |offset| {
            offset.saturating_add(client_port.into()).to_string()
        });
        let weight = if self.has("disabled") { 0 } else { weight };
        draft.serve(self.place, host, &port, (weight, self.has("backup")));
    }

    /// Returns the weight.
    fn read_options(&self, draft: &mut Draft) -> u32 {
        let mut weight = None;
        for (&option, &(place, value)) in &self.options {
            match option {
                "weight" => weight = draft.value(place, option, value.parse().ok()),
                "slowstart" => {
                    draft.slow_start = draft.value(place, option, draft::period(value, "ms"));
                }
                "ssl" => draft.tls[1] = true,
                "crt" => draft.notes.add(place, "the proxy's client certificate is not carried over; for the checks, name one in `cert` and `key` of `health`"),
                "verify" | "ca-file" if self.get("verify") == Some("none") => {}
                "verify" | "ca-file" => draft.notes.add(place, "the checks accept any certificate until you name a CA in `ca` of `health`"),
                "resolvers" => draft.notes.add(place, "the host's own resolver now looks up the servers' names"),
                "backup" | "disabled" | "enabled" => {}
                _ if option.starts_with("send-proxy") => draft.leave_out(draft::SENDS_PROXY_HEADER),
                _ if option.starts_with("no-") || OF_CHECKS.contains(&option) => {}
                _ if NEEDLESS.contains(&option) => draft.notes.needless(option),
                _ => draft.notes.not_carried(place, option),
            }
        }
        weight.unwrap_or(1)
    }
}

fn is_flag(word: &str) -> bool {
    FLAGS.contains(&word) || FLAG_PREFIXES.iter().any(|prefix| word.starts_with(prefix))
}

/// A later option overrides an earlier one, and its own opposite.
fn set<'a>(options: &mut Options<'a>, place: &'a str, words: &[&'a str]) {
    let mut words = words.iter().copied().peekable();
    while let Some(option) = words.next() {
        // An unknown option's value may be a secret, and must not be named as an option itself.
        let value = words.next_if(|next| {
            !is_flag(option) && !FLAGS.contains(next) && !next.starts_with("send-proxy")
        });
        let opposite = match option {
            "enabled" => "disabled".to_owned(),
            "disabled" => "enabled".to_owned(),
            _ => option.strip_prefix("no-").map_or_else(|| format!("no-{option}"), str::to_owned),
        };
        options.remove(&*opposite);
        options.insert(option, (place, value.unwrap_or_default()));
    }
}
