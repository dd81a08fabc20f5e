//! What the operator must know about an import.

use std::{collections::BTreeSet, fmt::Display};

use crate::error;

#[derive(Clone, Default)]
pub(super) struct Notes {
    /// Each text once, with the first place that it is about.
    lines: Vec<(String, String)>,
    texts: BTreeSet<String>,
    needless: BTreeSet<String>,
}

impl Notes {
    /// Never pass a directive's arguments, which may be a password.
    pub(super) fn add(&mut self, place: &str, text: impl Display) {
        if self.texts.insert(text.to_string()) {
            self.lines.push((place.to_owned(), text.to_string()));
        }
    }

    pub(super) fn not_carried(&mut self, place: &str, keyword: &str) {
        self.add(place, format_args!("`{keyword}` is not carried over"));
    }

    /// For what only tunes a proxy.
    pub(super) fn needless(&mut self, keyword: &str) {
        self.needless.insert(keyword.to_owned());
    }

    pub(super) fn append(&mut self, other: Self) {
        for (place, text) in other.lines {
            self.add(&place, text);
        }
        self.needless.extend(other.needless);
    }

    pub(super) fn into_lines(self) -> Vec<String> {
        let needless = (!self.needless.is_empty()).then(|| {
            let keywords = Vec::from_iter(self.needless).join(", ");
            format!("left out, since apilb has no use for them: {keywords}")
        });
        let lines = self.lines.iter().map(|(place, text)| format!("{place}: {text}"));
        lines.chain(needless).map(|line| error::printable(&line)).collect()
    }
}
