//! Juju's hook tools.

use std::{
    error::Error,
    fmt,
    io::Write as _,
    process::{Command, Stdio},
};

use anyhow::{Context as _, Result};
use serde::de::DeserializeOwned;

use super::model::{Databag, Relation, Scope};

/// Consumers decide how much there is to say, and an argument cannot be endless.
const MAX_STATUS: usize = 500;

/// What a program that failed wrote to its standard error.
#[derive(Debug)]
struct Complaint(String);

impl fmt::Display for Complaint {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl Error for Complaint {}

/// Runs a program to success, and returns what it printed.
pub(super) fn run(program: &str, arguments: &[&str], input: &[u8]) -> Result<String> {
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().with_context(|| format!("cannot run {program}"))?;
    // A program that does not read its input says why by itself.
    let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input));
    let output = child.wait_with_output()?;
    if !output.status.success() {
        let complaint = Complaint(String::from_utf8_lossy(&output.stderr).trim().to_owned());
        return Err(complaint).context(format!("`{program} {}` failed", arguments.join(" ")));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Asks a tool. JSON's `null` stands for an empty answer.
pub(super) fn ask<T: DeserializeOwned + Default>(tool: &str, arguments: &[&str]) -> Result<T> {
    let output = run(tool, &[arguments, &["--format=json"]].concat(), &[])?;
    // The parser's own error could quote a secret.
    let answer = serde_json::from_str::<Option<T>>(&output).ok();
    Ok(answer
        .with_context(|| format!("`{tool} {}` printed something unexpected", arguments.join(" ")))?
        .unwrap_or_default())
}

/// Why a tool has nothing to say of a relation, if no retry would change that.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Loss {
    /// The relation has ended since it was listed.
    Gone,
    /// One unit's databag has.
    UnitGone,
    /// Juju goes on listing a relation that was removed by force, and refuses every question about it.
    Unreadable,
}

impl Loss {
    pub(super) fn of(error: &anyhow::Error) -> Option<Self> {
        let complaint = &error.downcast_ref::<Complaint>()?.0;
        let texts = [
            ("relation not found", Self::Gone),
            ("settings not found", Self::UnitGone),
            ("not found", Self::Unreadable),
            ("permission denied", Self::Unreadable),
        ];
        texts.into_iter().find(|(text, _)| complaint.contains(text)).map(|(_, loss)| loss)
    }
}

/// `None` for an error that is a [`Loss`].
pub(super) fn unless_lost<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if Loss::of(&error).is_some() => Ok(None),
        result => result.map(Some),
    }
}

/// Writes the entries that differ.
pub(super) fn publish(relation: &Relation, scope: Scope, wanted: Databag) -> Result<()> {
    let changes = relation.changes(scope, wanted);
    if changes.is_empty() {
        return Ok(());
    }
    let name = format!("{}:{}", relation.endpoint, relation.id);
    let scope: &[_] = if scope == Scope::Application { &["--app"] } else { &[] };
    let arguments = [&["-r", &name], scope, &["--file", "-"]].concat();
    unless_lost(run("relation-set", &arguments, &serde_json::to_vec(&changes)?)).map(drop)
}

/// Sets the unit's status, and the leader the application's too.
pub(super) fn set_status(leader: bool, state: &str, message: &str) -> Result<()> {
    let message = &message.chars().take(MAX_STATUS).collect::<String>();
    run("status-set", &[state, "--", message], &[])?;
    // It fails if another unit has become the leader since, and that one then sets it.
    if leader
        && let Err(error) = run("status-set", &["--application=true", state, "--", message], &[])
    {
        log::warn!("{error:#}");
    }
    Ok(())
}
