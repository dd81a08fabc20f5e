//! Juju's hook tools.

use std::{
    env,
    io::Write as _,
    process::{Command, Stdio},
};

use anyhow::{Context as _, Result, ensure};
use serde::{Deserialize, de::DeserializeOwned};

use super::model::{CONSUMERS, Databag, ENDPOINTS, HA, Model, PEERS, Relation};

/// Consumers decide how much there is to say, and an argument cannot be endless.
const MAX_STATUS: usize = 500;

/// Runs a program to success, and returns what it printed.
pub(super) fn run(program: &str, arguments: &[&str], input: &[u8]) -> Result<String> {
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().with_context(|| format!("cannot run {program}"))?;
    // A program that does not read its input says why by itself.
    let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input));
    let output = child.wait_with_output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "`{program} {}` failed: {}",
        arguments.join(" "),
        complaint.trim()
    );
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

/// A relation may vanish between two calls.
fn unless_vanished<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.to_string().contains("relation not found") => Ok(None),
        result => result.map(Some),
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Network {
    bind_addresses: Option<Vec<Binding>>,
    ingress_addresses: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Binding {
    addresses: Option<Vec<Address>>,
}

#[derive(Deserialize)]
struct Address {
    value: Option<String>,
    /// The same before Juju 2.9.
    address: Option<String>,
}

/// Reads everything, or fails: a partial model would look like backends that left.
pub(super) fn read_model(unit: String, is_breaking: bool) -> Result<Model> {
    let network: Network = ask("network-get", &[CONSUMERS])?;
    let bound = network
        .bind_addresses
        .into_iter()
        .flatten()
        .filter_map(|binding| binding.addresses)
        .flatten();
    let mut model = Model {
        unit,
        leader: ask("is-leader", &[])?,
        config: ask("config-get", &[])?,
        bind_addresses: bound
            .filter_map(|entry| entry.value.or(entry.address))
            .filter(|value| !value.is_empty())
            .collect(),
        ingress_addresses: network.ingress_addresses.unwrap_or_default(),
        public_address: ask("unit-get", &["public-address"])?,
        relations: Vec::new(),
        unreadable: Vec::new(),
    };
    // Juju may still list the relation that it is breaking.
    let breaking = env::var("JUJU_RELATION_ID")
        .ok()
        .filter(|_| is_breaking)
        .as_deref()
        .map(number)
        .transpose()?;
    for endpoint in ENDPOINTS {
        for name in ask::<Vec<String>>("relation-ids", &[endpoint])? {
            let id = number(&name)?;
            if Some(id) != breaking {
                match unless_vanished(read_relation(&model, endpoint, id)) {
                    // Juju 3.6 goes on listing a relation that was removed by force, and says this of it.
                    Err(error)
                        if endpoint == CONSUMERS
                            && error.to_string().contains("permission denied") =>
                    {
                        model.unreadable.push(id);
                    }
                    relation => model.relations.extend(relation?),
                }
            }
        }
    }
    model.relations.sort_by_key(|relation| relation.id);
    Ok(model)
}

fn number(relation: &str) -> Result<u32> {
    relation
        .rsplit(':')
        .next()
        .unwrap_or_default()
        .parse()
        .with_context(|| format!("{relation:?} is not a relation id"))
}

fn read_relation(model: &Model, endpoint: &str, id: u32) -> Result<Relation> {
    let mut relation = Relation { endpoint: endpoint.to_owned(), id, ..Relation::default() };
    let name = &format!("{endpoint}:{id}");
    let of_unit = |unit: &str| ask::<Databag>("relation-get", &["-r", name, "-", unit]);
    let of_application = |application: &str| {
        ask::<Databag>("relation-get", &["-r", name, "--app", "-", application])
    };
    for unit in ask::<Vec<String>>("relation-list", &["-r", name])? {
        relation.units.insert(unit.clone(), of_unit(&unit)?);
    }
    match endpoint {
        CONSUMERS => {
            let remote: String = ask("relation-list", &["-r", name, "--app"])?;
            if !remote.is_empty() {
                relation.application = of_application(&remote)?;
            }
            if model.leader {
                relation.own = of_application(model.application())?;
            }
        }
        // Among peers, every unit may read the application's databag.
        PEERS => relation.own = of_application(model.application())?,
        HA => relation.own = of_unit(&model.unit)?,
        _ => {}
    }
    Ok(relation)
}

/// Writes the entries that differ. An empty value deletes its key.
pub(super) fn publish(relation: &Relation, wanted: &Databag) -> Result<()> {
    let mut changes = wanted.clone();
    changes.retain(|key, value| relation.own.get(key).map_or("", String::as_str) != value);
    if changes.is_empty() {
        return Ok(());
    }
    let name = format!("{}:{}", relation.endpoint, relation.id);
    let scope: &[_] = if relation.is_between_applications() { &["--app"] } else { &[] };
    let arguments = [&["-r", &name], scope, &["--file", "-"]].concat();
    unless_vanished(run("relation-set", &arguments, &serde_json::to_vec(&changes)?)).map(drop)
}

/// Sets the unit's status, and the leader the application's too.
pub(super) fn set_status(leader: bool, state: &str, message: &str) -> Result<()> {
    let message = &message.chars().take(MAX_STATUS).collect::<String>();
    run("status-set", &[state, "--", message], &[])?;
    if leader {
        run("status-set", &["--application=true", state, "--", message], &[])?;
    }
    Ok(())
}
