//! What the doctor says. The JSON is a contract: add fields, but change none.

use std::fmt::{self, Display};

use serde::Serialize;

use crate::error;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    /// Could not be settled from here, or is merely worth knowing.
    Note,
    Warning,
    Error,
}

#[derive(Debug, Serialize)]
pub(super) struct Finding {
    check: &'static str,
    level: Level,
    message: String,
    /// Only what is in order has none.
    fix: Option<String>,
}

impl Finding {
    pub(super) fn ok(check: &'static str, message: impl Display) -> Self {
        Self { check, level: Level::Ok, message: message.to_string(), fix: None }
    }

    pub(super) fn note(check: &'static str, message: impl Display, fix: impl Display) -> Self {
        Self { level: Level::Note, fix: Some(fix.to_string()), ..Self::ok(check, message) }
    }

    pub(super) fn warning(check: &'static str, message: impl Display, fix: impl Display) -> Self {
        Self { level: Level::Warning, ..Self::note(check, message, fix) }
    }

    pub(super) fn error(check: &'static str, message: impl Display, fix: impl Display) -> Self {
        Self { level: Level::Error, ..Self::note(check, message, fix) }
    }

    /// An error as a finding. Its own advice, if it has any, takes the place of `fix`.
    pub(super) fn failure(check: &'static str, error: &anyhow::Error, fix: &str) -> Self {
        let (cause, advice) = error::split(error);
        Self::error(check, cause, advice.as_deref().unwrap_or(fix))
    }
}

#[derive(Serialize)]
pub(crate) struct Report {
    pub(super) findings: Vec<Finding>,
}

impl Report {
    pub(crate) fn errors(&self) -> usize {
        self.findings.iter().filter(|finding| finding.level == Level::Error).count()
    }
}

impl Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for Finding { check, level, message, fix } in &self.findings {
            let level = format!("{level:?}").to_lowercase();
            writeln!(out, "{level:9}{check:13}{}", error::printable(message))?;
            if let Some(fix) = fix {
                writeln!(out, "{:22}fix: {}", "", error::printable(fix))?;
            }
        }
        Ok(())
    }
}
