//! The variables whose values are the same for all clients of a port.

use super::{Directive, named};
use crate::import::split_variable;

/// Upper bound on the variables that one text may take, those in their values included.
const MAX_EXPANSIONS: usize = 64;

pub(super) struct Variables<'a> {
    /// The blocks around the directive, from the innermost on.
    pub levels: &'a [&'a [Directive]],
    pub port: u16,
}

impl Variables<'_> {
    /// Fails with the name of a variable whose value depends on the client, or is not known.
    pub(super) fn expand(&self, text: &str) -> Result<String, String> {
        self.expand_within(text, &mut { MAX_EXPANSIONS })
    }

    fn expand_within(&self, text: &str, budget: &mut usize) -> Result<String, String> {
        let mut parts = text.split('$');
        let mut expanded = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let (name, rest) = split_variable(part);
            *budget = budget.checked_sub(1).ok_or(name)?;
            expanded += &self.value(name, budget)?;
            expanded += rest;
        }
        Ok(expanded)
    }

    fn value(&self, name: &str, budget: &mut usize) -> Result<String, String> {
        if name == "server_port" {
            return Ok(self.port.to_string());
        }
        // Both `set $name VALUE` and `map SOURCE $name` have three words.
        let definition = |keyword, at: usize| {
            let defines = |it: &&Directive| {
                it.words.len() == 3 && it.words[at].strip_prefix('$') == Some(name)
            };
            self.levels.iter().find_map(|level| named(level, keyword).filter(defines).last())
        };
        if let Some(set) = definition("set", 1) {
            return self.expand_within(&set.words[2], budget);
        }
        let map = definition("map", 2).ok_or(name)?;
        let entry = |key: &str| named(&map.block, key).next();
        let chosen = if map.block.iter().all(|entry| entry.name() == "default") {
            entry("default")
        } else {
            let key = self.expand_within(&map.words[1], budget)?;
            let may_match = |it: &Directive| it.name().starts_with('~') || it.name() == "include";
            entry(&key).or(entry("default").filter(|_| !map.block.iter().any(may_match)))
        };
        self.expand_within(chosen.and_then(|entry| entry.words.get(1)).ok_or(name)?, budget)
    }
}
