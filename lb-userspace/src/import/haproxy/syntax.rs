//! Sections, and their lines as words.

use anyhow::{Result, bail};

const SECTIONS: [&str; 16] = [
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
];

pub(super) struct Line {
    pub place: String,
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
    let first = text.lines().map(words).find(|words| !words.is_empty());
    first.is_some_and(|words| {
        (SECTIONS.contains(&&*words[0]) || words[0] == ".if")
            && !words.iter().any(|word| word.contains([';', '{']))
    })
}

pub(super) fn sections(text: &str) -> Result<Vec<Section>> {
    let mut sections = Vec::<Section>::new();
    for (number, text) in (1..).zip(text.lines()) {
        let line = Line { place: format!("line {number}"), words: words(text) };
        match (line.words.first(), sections.last_mut()) {
            (Some(word), _) if word.starts_with('.') => bail!(
                "line {number}: a conditional block cannot be imported; keep only the branch that applies"
            ),
            (Some(word), _) if SECTIONS.contains(&&**word) => {
                sections.push(Section { heading: line, lines: Vec::new() });
            }
            (Some(_), Some(section)) => section.lines.push(line),
            _ => {}
        }
    }
    Ok(sections)
}

fn words(line: &str) -> Vec<String> {
    let (mut words, mut word, mut quote, mut letters) =
        (Vec::new(), None::<String>, None, line.chars());
    while let Some(letter) = letters.next() {
        match (letter, quote) {
            ('#', None) => break,
            ('"' | '\'', None) => quote = Some(letter),
            _ if Some(letter) == quote => quote = None,
            ('\\', None | Some('"')) => word.get_or_insert_default().extend(letters.next()),
            (_, None) if letter.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(letter),
        }
    }
    words.extend(word);
    words
}
