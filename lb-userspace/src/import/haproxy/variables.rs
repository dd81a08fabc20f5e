//! Environment variables, which `HAProxy` expands between double quotes and in addresses.

use std::{collections::BTreeMap, env};

use crate::{config::input::MAX_BYTES, import::split_variable};

#[derive(Default)]
pub(super) struct Variables {
    /// What the file has set, or with `None` unset.
    assigned: BTreeMap<String, Option<String>>,
    /// The names of those whose values came from our own environment, or from their defaults.
    pub from_outside: Vec<String>,
    /// A value can double with each line.
    pub bytes_expanded: u64,
}

impl Variables {
    fn get(&self, name: &str) -> Option<String> {
        self.assigned.get(name).cloned().unwrap_or_else(|| env::var(name).ok())
    }

    /// Takes in a line, if it sets or unsets a variable.
    pub(super) fn assign(&mut self, words: &[&str]) {
        match *words {
            ["presetenv", name, _] if self.get(name).is_some() => {}
            ["setenv" | "presetenv", name, value] => {
                self.assigned.insert(name.to_owned(), Some(value.to_owned()));
            }
            ["unsetenv", ref names @ ..] => {
                self.assigned.extend(names.iter().map(|&name| (name.to_owned(), None)));
            }
            _ => {}
        }
    }

    pub(super) fn expand_all(&mut self, mut text: &str) -> String {
        let mut expanded = String::new();
        while let Some((before, after)) = text.split_once('$') {
            let (words, rest) = self.expand(after);
            (expanded, text) = (expanded + before + &words.concat(), rest);
        }
        expanded + text
    }

    /// Expands the variable at the start of `text`, which follows a dollar sign. Returns its words,
    /// and the rest of the text.
    ///
    /// One with no value stays as it is written, so that an address with it is refused by its name.
    pub(super) fn expand<'a>(&mut self, text: &'a str) -> (Vec<String>, &'a str) {
        let (inner, rest) = split_variable(text);
        let (name, default) = inner.split_once('-').map_or((inner, None), |it| (it.0, Some(it.1)));
        let list = name.strip_suffix("[*]");
        let name = list.unwrap_or(name);
        let value = self.get(name).or(default.map(str::to_owned));
        let Some(value) = value.filter(|_| self.bytes_expanded <= MAX_BYTES) else {
            return (vec![format!("${{{name}}}")], rest);
        };
        if !self.assigned.contains_key(name) {
            self.from_outside.push(name.to_owned());
        }
        self.bytes_expanded += value.len() as u64;
        if list.is_some() {
            return (value.split_whitespace().map(str::to_owned).collect(), rest);
        }
        (vec![value], rest)
    }
}
