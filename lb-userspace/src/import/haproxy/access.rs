//! Rules that decide who may connect.

use std::{collections::BTreeMap, path::Path};

use super::syntax::Line;
use crate::{
    config::input::Input,
    import::{clients::Clients, draft::Draft},
};

/// Actions that start so turn nobody away. Any other unknown one might.
const HARMLESS: [&str; 7] = ["set-", "unset-", "add-", "del-", "replace-", "capture", "track-sc"];

/// Narrows the draft's `allow` by one proxy's rules, and returns the lines that are about something else.
pub(super) fn apply<'a>(lines: &[&'a Line], acls: &Acls, draft: &mut Draft) -> Vec<&'a Line> {
    let (mut stages, mut others) = (BTreeMap::<_, (_, Vec<_>)>::new(), Vec::new());
    for &line in lines {
        let words = line.words();
        let (stage, action, rest) = match &words[..] {
            ["acl", ..] => continue,
            ["tcp-request", stage, action, rest @ ..] if *stage != "inspect-delay" => {
                (*stage, *action, rest)
            }
            ["http-request", action, rest @ ..] => ("http", *action, rest),
            ["block" | "reqdeny" | "reqideny" | "reqtarpit" | "redirect", ..] => {
                ("http", "unknown", &[][..])
            }
            ["tcp-response" | "http-response", ..]
                if words
                    .iter()
                    .any(|word| ["reject", "deny", "close", "silent-drop"].contains(word)) =>
            {
                ("response", "unknown", &[][..])
            }
            _ => {
                others.push(line);
                continue;
            }
        };
        let admits = match action {
            "accept" | "allow" => Some(true),
            "reject" | "deny" | "silent-drop" | "tarpit" => Some(false),
            _ if !action.starts_with("set-src")
                && HARMLESS.iter().any(|start| action.starts_with(start)) =>
            {
                others.push(line);
                continue;
            }
            _ => None,
        };
        stages.entry(stage.to_owned()).or_insert((line, Vec::new())).1.push((
            line,
            admits,
            acls.condition(rest),
        ));
    }
    for (first, mut rules) in stages.into_values() {
        // With no rejection after it, whom a rule admits does not matter.
        while rules.pop_if(|(_, admits, _)| *admits == Some(true)).is_some() {}
        let culprit = rules
            .iter()
            .find(|(_, admits, clients)| admits.is_none() || clients.is_none())
            .map_or(first, |rule| rule.0);
        let known: Option<Vec<_>> =
            rules.into_iter().map(|(_, admits, clients)| admits.zip(clients)).collect();
        draft.restrict(
            &culprit.place,
            &culprit.words[0],
            known.and_then(|rules| Clients::admitted_by(&rules)),
        );
    }
    others
}

/// One proxy's ACLs, as they apply to the clients of one of its ports.
pub(super) struct Acls<'a> {
    /// `None` for one that depends on more than the client's address.
    named: BTreeMap<&'a str, Option<Clients>>,
    directory: &'a Path,
    port: u16,
}

impl<'a> Acls<'a> {
    pub(super) fn new(lines: &[&'a Line], directory: &'a Path, port: u16) -> Self {
        let mut this = Self { named: BTreeMap::new(), directory, port };
        for line in lines {
            if let ["acl", name, ref test @ ..] = line.words()[..] {
                let new = this.matched(test);
                let known = this.named.entry(name).or_insert(Some(Clients::default()));
                *known = known.take().zip(new).and_then(|(old, new)| old.or(&new));
            }
        }
        this
    }

    /// The clients that an ACL's test matches, if that depends on nothing but their address.
    fn matched(&self, criterion: &[&str]) -> Option<Clients> {
        match criterion {
            ["src", "-f", file, rest @ ..] => {
                let text = Input::read_file(&self.directory.join(file)).ok()?.text;
                let entries = text
                    .trim_start_matches('\u{feff}')
                    .lines()
                    .map(str::trim)
                    .filter(|line| !line.is_empty() && !line.starts_with('#'));
                Clients::parse(entries.chain(rest.iter().copied()))
            }
            ["src", "-m", "ip", rest @ ..] | ["src", rest @ ..] => {
                Clients::parse(rest.iter().copied())
            }
            ["dst_port", "eq", ranges @ ..] | ["dst_port", ranges @ ..] => {
                let has_port = |range: &&str| {
                    let (first, last) = range.split_once([':', '-']).unwrap_or((range, range));
                    Some((first.parse().ok()?..=last.parse().ok()?).contains(&self.port))
                };
                let found: Vec<_> = ranges.iter().map(has_port).collect::<Option<_>>()?;
                Some(if found.contains(&true) { Clients::everyone() } else { Clients::default() })
            }
            _ => None,
        }
    }

    /// The clients to whom a rule with these arguments applies.
    pub(super) fn condition(&self, words: &[&str]) -> Option<Clients> {
        let Some(start) = words.iter().position(|word| ["if", "unless"].contains(word)) else {
            return Some(Clients::everyone());
        };
        let mut any = Clients::default();
        for terms in words[start + 1..].split(|word| ["or", "OR", "||"].contains(word)) {
            let (mut all, mut negated, mut terms) = (Clients::everyone(), false, terms.iter());
            while let Some(term) = terms.next() {
                let name = term.trim_start_matches('!');
                negated ^= (term.len() - name.len()) % 2 == 1;
                let clients = match name {
                    "" => continue,
                    "{" => self.matched(
                        &terms
                            .by_ref()
                            .copied()
                            .take_while(|word| *word != "}")
                            .collect::<Vec<_>>(),
                    ),
                    _ if self.named.contains_key(name) => self.named[name].clone(),
                    "TRUE" => Some(Clients::everyone()),
                    "FALSE" => Some(Clients::default()),
                    "LOCALHOST" => Clients::parse(["127.0.0.0/8", "::1"]),
                    _ => None,
                }?;
                all = all.and(&if std::mem::take(&mut negated) {
                    clients.complement()?
                } else {
                    clients
                })?;
            }
            any = any.or(&all)?;
        }
        if words[start] == "unless" { any.complement() } else { Some(any) }
    }
}
