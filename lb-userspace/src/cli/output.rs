//! What commands print.

use std::{
    fmt::Display,
    io::{self, Write as _},
};

use anyhow::Result;

pub(super) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub(super) fn done(warnings: Vec<String>, message: impl Display) -> Result<()> {
    for warning in warnings {
        eprintln!("warning: {}", crate::error::one_line(&warning));
    }
    print(message)
}

/// Like `println!`, but a reader such as `head` may stop early.
pub(super) fn print(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
