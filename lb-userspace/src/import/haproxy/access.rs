//! Rules that decide who may connect.

use std::{collections::BTreeMap, path::Path};

use super::syntax::Line;
use crate::{
    config::input::Input,
    import::{
        clients::Clients,
        draft::{Draft, Notes},
    },
};

/// Actions that start so turn nobody away. Any other unknown one might.
const HARMLESS: [&str; 7] = ["set-", "unset-", "add-", "del-", "replace-", "capture", "track-sc"];

/// Narrows the draft's `allow` by one proxy's rules, and returns the lines that are about something else.
pub(super) fn apply<'a>(
    lines: &[&'a Line],
    directory: &Path,
    draft: &mut Draft,
    notes: &mut Notes,
) -> Vec<&'a Line> {
    let (mut acls, mut stages, mut others) =
        (BTreeMap::new(), BTreeMap::<_, (_, Vec<_>)>::new(), Vec::new());
    for &line in lines {
        let words = line.words();
        let (stage, action, rest) = match &words[..] {
            ["acl", _, test @ ..] => {
                let known = acls.entry(&*line.words[1]).or_insert(Some(Clients::default()));
                *known =
                    known.take().zip(matched(test, directory)).and_then(|(old, new)| old.or(&new));
                continue;
            }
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
            condition(rest, &acls, directory),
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
            notes,
        );
    }
    others
}

/// The clients that an ACL's test matches, if that depends on nothing but their address.
fn matched(criterion: &[&str], directory: &Path) -> Option<Clients> {
    match criterion {
        ["src", "-f", file, rest @ ..] => {
            let text = Input::read_file(&directory.join(file)).ok()?.text;
            let entries = text
                .lines()
                .map(str::trim)
                .filter(|line| !line.is_empty() && !line.starts_with('#'));
            Clients::parse(entries.chain(rest.iter().copied()))
        }
        ["src", "-m", "ip", rest @ ..] | ["src", rest @ ..] => Clients::parse(rest.iter().copied()),
        _ => None,
    }
}

/// The clients to whom a rule with these arguments applies.
fn condition(
    words: &[&str],
    acls: &BTreeMap<&str, Option<Clients>>,
    directory: &Path,
) -> Option<Clients> {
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
                "{" => matched(
                    &terms.by_ref().copied().take_while(|word| *word != "}").collect::<Vec<_>>(),
                    directory,
                ),
                _ if acls.contains_key(name) => acls[name].clone(),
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
