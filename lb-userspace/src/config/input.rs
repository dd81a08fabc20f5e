//! YAML and JSON files that people hand us.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, anyhow, ensure};
use serde::de::DeserializeOwned;

use crate::error;

/// Several times the largest config that fits the maps.
pub(crate) const MAX_BYTES: u64 = 16 << 20;

/// A text file.
pub(crate) struct Input {
    /// What to call it in an error.
    pub name: String,
    /// What its paths are relative to.
    pub directory: PathBuf,
    pub text: String,
}

impl Input {
    /// Reads a file that another file names, and that so must not be a pipe or a device.
    pub(crate) fn read_file(path: &Path) -> Result<Self> {
        ensure!(path.is_file(), "{} is not a file", path.display());
        Self::read(path)
    }

    /// Reads a file, or standard input for `-`.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let (name, source, directory): (_, io::Result<Box<dyn Read>>, _) = if path == Path::new("-")
        {
            ("standard input".to_owned(), Ok(Box::new(io::stdin())), std::env::current_dir()?)
        } else {
            let directory =
                std::path::absolute(path)?.parent().map(Path::to_owned).unwrap_or_default();
            (
                path.display().to_string(),
                File::open(path).map(|file| Box::new(file) as _),
                directory,
            )
        };
        let mut bytes = Vec::new();
        source
            .and_then(|source| source.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {name}"))?;
        ensure!(bytes.len() as u64 <= MAX_BYTES, "{name} is larger than {} MiB", MAX_BYTES >> 20);
        let text =
            from_utf16(&bytes).map_or_else(|| String::from_utf8(bytes), Ok).map_err(|error| {
                let line = error.as_bytes()[..error.utf8_error().valid_up_to()]
                    .split(|&byte| byte == b'\n')
                    .count();
                error::with_help(
                    format!("{name}: line {line}: the text is not UTF-8"),
                    "save the file as UTF-8",
                )
            })?;
        // Text from a web page has no-break spaces, and a lone CR ends a line in most editors.
        let text = text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " ");
        Ok(Self { name, directory, text })
    }
}

/// As Windows saves "Unicode": with a byte order mark.
fn from_utf16(bytes: &[u8]) -> Option<String> {
    let ([mark, units @ ..], []) = bytes.as_chunks() else { return None };
    let read =
        [u16::from_le_bytes, u16::from_be_bytes].into_iter().find(|read| read(*mark) == 0xfeff)?;
    String::from_utf16(&units.iter().copied().map(read).collect::<Vec<_>>()).ok()
}

/// The key that was most likely meant.
fn suggest<'a>(written: &str, keys: &[&'a str]) -> Option<&'a str> {
    let written: String =
        written.trim().chars().take(64).collect::<String>().to_lowercase().replace('_', "-");
    let scored = keys.iter().map(|key| (strsim::jaro_winkler(&written, key), *key));
    scored
        .filter(|(score, _)| *score > 0.75)
        .max_by(|one, other| one.0.total_cmp(&other.0))
        .map(|(_, key)| key)
}

/// JSON with its lines of `//` comments left empty. In YAML, such a line may be part of a text.
fn without_json_comments(text: &str) -> Option<String> {
    let lines = text.trim_start_matches('\u{feff}').lines();
    let code = lines.map(|line| if line.trim_start().starts_with("//") { "" } else { line });
    Some(code.collect::<Vec<_>>().join("\n")).filter(|code| code.trim_start().starts_with('{'))
}

/// Parses YAML, of which JSON is a part.
pub(crate) fn yaml<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_saphyr::from_str(without_json_comments(text).as_deref().unwrap_or(text))
        .map_err(|error| describe(&error))
}

/// Puts the line first, and leaves out the parser's excerpt, which could quote a secret into a log.
fn describe(error: &serde_saphyr::Error) -> anyhow::Error {
    let message =
        error.without_snippet().render_with_formatter(&serde_saphyr::UserMessageFormatter);
    let message = message
        .replace("expected sequence start", "expected a list, such as [a, b] or []")
        .replace("expected mapping start", "expected keys and values, such as {key: value}");
    let Some(location) = error.location() else { return anyhow!(message) };
    let place = format!(" at line {}, column {}", location.line(), location.column());
    let message = format!("line {}: {}", location.line(), message.replace(&place, ""));
    if let serde_saphyr::Error::SerdeUnknownField { field, expected, .. } = error.without_snippet()
        && let Some(key) = suggest(field, expected)
    {
        return error::with_help(
            format!("line {}: unknown field `{field}`", location.line()),
            format!("did you mean `{key}`?"),
        );
    }
    if message.contains("anchor or alias") || message.contains("reference to unknown value") {
        return error::with_help(message, "put a value that starts with * in quotes");
    }
    anyhow!(message)
}
