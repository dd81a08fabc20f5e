//! Sections, and their lines as words.

use anyhow::{Result, bail, ensure};

use super::variables::Variables;
use crate::{config::input::MAX_BYTES, import::notes::Notes};

const SECTIONS: [&str; 19] = [
    "global",
    "defaults",
    "frontend",
    "backend",
    "listen",
    "peers",
    "resolvers",
    "userlist",
    "cache",
    "ring",
    "mailers",
    "program",
    "http-errors",
    "log-forward",
    "fcgi-app",
    "crt-store",
    "traces",
    "acme",
    "log-profile",
];

pub(super) struct Line {
    pub place: String,
    /// The index of its section.
    pub section: usize,
    pub words: Vec<String>,
}

impl Line {
    pub(super) fn words(&self) -> Vec<&str> {
        self.words.iter().map(String::as_str).collect()
    }
}

pub(super) struct Section {
    pub heading: Line,
    pub lines: Vec<Line>,
}

impl Section {
    pub(super) fn kind(&self) -> &str {
        &self.heading.words[0]
    }

    pub(super) fn name(&self) -> &str {
        self.heading.words.get(1).map_or("", String::as_str)
    }
}

/// Whether the text starts with a section's heading.
pub(crate) fn recognises(text: &str) -> bool {
    let mut variables = Variables::default();
    let first = text.lines().map(|line| words(line, &mut variables)).find(|it| !it.is_empty());
    first.is_some_and(|words| {
        (SECTIONS.contains(&&*words[0]) || words[0].starts_with('.'))
            && !words.iter().any(|word| word.ends_with([';', '{']))
    })
}

pub(super) fn sections(text: &str, notes: &mut Notes) -> Result<Vec<Section>> {
    let (mut sections, mut variables) = (Vec::<Section>::new(), Variables::default());
    for (number, text) in (1..).zip(text.lines()) {
        let (place, mut words) = (format!("line {number}"), words(text, &mut variables));
        // In an address, a variable needs no quotes.
        let address = match words.first().map(String::as_str) {
            Some("bind") => words.get_mut(1),
            Some("server") => words.get_mut(2),
            Some("server-template") => words.get_mut(3),
            _ => None,
        };
        if let Some(address) = address {
            *address = variables.expand_all(address);
        }
        ensure!(variables.bytes_expanded <= MAX_BYTES, "{place}: its variables are too long");
        for name in variables.from_outside.drain(..) {
            notes.add(&place, format_args!("the file does not set `{name}`, so its value is this command's or the default; check that HAProxy has the same"));
        }
        let line = Line { place, section: sections.len().saturating_sub(1), words };
        match (line.words.first().map(String::as_str), sections.last_mut()) {
            (Some(".diag" | ".notice" | ".warning"), _) => {}
            (Some(word), _) if word.starts_with('.') => bail!(
                "line {number}: a conditional block cannot be imported; keep only the branch that applies"
            ),
            (Some(word), _) if SECTIONS.contains(&word) => {
                let heading = Line { section: sections.len(), ..line };
                sections.push(Section { heading, lines: Vec::new() });
            }
            (Some(_), Some(section)) => {
                variables.assign(&line.words());
                section.lines.push(line);
            }
            _ => {}
        }
    }
    Ok(sections)
}

/// A section's lines, after those that it inherits.
pub(super) fn with_defaults(sections: &[Section], index: usize) -> Vec<&Line> {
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
///
/// `None` for what is no TCP address, such as a UNIX socket.
pub(super) fn split(address: &str) -> Option<(&str, &str)> {
    let (family, address) = address.split_once('@').unwrap_or(("tcp", address));
    if address.starts_with('/') || !["tcp", "tcp4", "tcp6", "ipv4", "ipv6"].contains(&family) {
        return None;
    }
    // HAProxy reads a port's digits and no further, and kind's config has a semicolon after them.
    let address = address.trim_end_matches(';');
    let (host, port) =
        address.rsplit_once(':').filter(|_| !address.ends_with(']')).unwrap_or((address, ""));
    let is_any_ipv6 = family.ends_with('6') && matches!(host, "" | "*");
    Some((if is_any_ipv6 { "::" } else { host.trim_matches(['[', ']']) }, port))
}

fn words(line: &str, variables: &mut Variables) -> Vec<String> {
    let (mut words, mut word, mut quote, mut letters) =
        (Vec::new(), None::<String>, None, line.chars());
    while let Some(letter) = letters.next() {
        match (letter, quote) {
            ('#', None) => break,
            ('"' | '\'', None) => quote = Some(letter),
            _ if Some(letter) == quote => quote = None,
            ('\\', None | Some('"')) => word.get_or_insert_default().extend(letters.next()),
            ('$', Some('"')) => {
                let (parts, rest) = variables.expand(letters.as_str());
                letters = rest.chars();
                for (index, part) in parts.iter().enumerate() {
                    words.extend(word.take_if(|_| index > 0));
                    word.get_or_insert_default().push_str(part);
                }
            }
            (_, None) if letter.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(letter),
        }
    }
    words.extend(word);
    words
}
