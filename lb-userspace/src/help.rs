//! Errors that name the way out.

use std::fmt::Display;

/// An error with a last line of advice. Context that is added later goes in front of it.
pub fn error(cause: impl Display, advice: impl Display) -> anyhow::Error {
    anyhow::anyhow!("{cause:#}\n  help: {advice}")
}
