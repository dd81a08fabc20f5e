//! Errors that name the way out.

use std::fmt::Display;

const HELP: &str = "\n  help: ";

/// An error with a last line of advice. Context that is added later goes in front of it.
pub(crate) fn with_help(cause: impl Display, advice: impl Display) -> anyhow::Error {
    anyhow::anyhow!("{cause:#}{HELP}{advice}")
}

/// An error's cause, and its advice if it has any.
pub(crate) fn split(error: &anyhow::Error) -> (String, Option<String>) {
    let text = format!("{error:#}");
    match text.split_once(HELP) {
        Some((cause, advice)) => (cause.to_owned(), Some(advice.to_owned())),
        None => (text, None),
    }
}

/// An error's text for a log, with its advice on the same line.
pub(crate) fn one_line(text: &str) -> String {
    printable(&text.replace(HELP, "; help: "))
}

/// Somebody else's text, unable to start a new line or to command a terminal.
pub(crate) fn printable(text: &str) -> String {
    let mut printable = String::new();
    for character in text.chars() {
        if "\"'\\".contains(character) {
            printable.push(character);
        } else {
            printable.extend(character.escape_debug());
        }
    }
    printable
}
