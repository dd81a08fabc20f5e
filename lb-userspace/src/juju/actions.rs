//! The charm's actions, as in `deploy/charm/actions.yaml`.

use std::process::{Command, Stdio};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use serde_json::{Map, Value};

use super::{
    Paths,
    host::Host,
    options::Options,
    reconcile::Unit,
    source,
    tenancy::{self, Tenancy},
    tools, translate,
};
use crate::{error, store};

type Parameters = Map<String, Value>;

/// Juju shows the operator what an action prints, and the message of one that fails.
pub(super) fn run(action: &str, paths: &Paths, unit: String, tenancy: &Tenancy) -> Result<()> {
    let perform = || {
        let parameters: Parameters = tools::ask("action-get", &[])?;
        let change = match (tenancy, action) {
            (Tenancy::Theirs(other), _) => bail!(tenancy::conflict(other)),
            (_, "status" | "doctor" | "drain" | "undrain" | "rebalance") => {
                return run_command(action, &parameters, paths);
            }
            (Tenancy::Dying, _) => bail!("the unit is being removed"),
            (_, "release-address") => release_address,
            (_, "forget-relation") => forget_relation,
            _ => bail!("there is no action {action:?}"),
        };
        let mut unit =
            Unit::read(paths, unit, false)?.context("Juju tells no address of the unit")?;
        let options = Options::read(&unit.model.config)?;
        let done = change(&mut unit, &options, &parameters, paths)?;
        unit.reconcile(paths)?;
        tools::run("action-set", &[&format!("result={done}")], &[]).map(drop)
    };
    perform().or_else(|error| {
        tools::run("action-fail", &["--", &error::one_line(&format!("{error:#}"))], &[]).map(drop)
    })
}

/// Runs the command of the same name. Each parameter is the flag of its name, or the backend.
fn run_command(action: &str, parameters: &Parameters, paths: &Paths) -> Result<()> {
    let mut command = Command::new("/proc/self/exe");
    command
        .arg(action)
        .env("APILB_STATE_DIR", &paths.state_dir)
        .env("APILB_PIN_DIR", &paths.pin_dir);
    for (name, value) in parameters.iter().filter(|(name, _)| *name != "backend") {
        match value {
            Value::Bool(false) => continue,
            Value::Bool(true) => command.arg(format!("--{name}")),
            _ => command.arg(format!("--{name}={}", text(parameters, name)?)),
        };
    }
    if parameters.contains_key("backend") {
        command.args(["--", &text(parameters, "backend")?]);
    }
    let output = command.stdout(Stdio::inherit()).output().context("cannot run apilb")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    // What follows an empty line is about the command line, which the operator has not typed.
    let complaint = complaint.split("\n\n").next().unwrap_or_default();
    ensure!(output.status.success(), "{}", complaint.trim().trim_start_matches("error: "));
    Ok(())
}

fn text(parameters: &Parameters, name: &str) -> Result<String> {
    let value = parameters.get(name).with_context(|| format!("the parameter {name} is missing"))?;
    Ok(value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_owned()))
}

fn release_address(
    unit: &mut Unit,
    options: &Options,
    parameters: &Parameters,
    _: &Paths,
) -> Result<String> {
    let Unit { model, memory, ledger } = unit;
    let host: Host =
        text(parameters, "address")?.parse().map_err(|error: String| anyhow!(error))?;
    ensure!(options.shared(model).all(|named| *named != host), "an option still names {host}");
    ensure!(
        ledger.answers.iter().all(|(answer, _)| *answer != host),
        "consumers are still given {host}"
    );
    if ledger.is_shared(&host) {
        ensure!(model.leader, "{host} is in front of all units, so run this on the leader");
        ledger.release(&host);
    } else {
        let before = memory.promises.len();
        memory.promises.retain(|(promised, _)| *promised != host);
        ensure!(
            memory.promises.len() < before,
            "{host} is not an earlier answer that this unit serves"
        );
    }
    Ok(format!("released {host}"))
}

fn forget_relation(
    unit: &mut Unit,
    _: &Options,
    parameters: &Parameters,
    paths: &Paths,
) -> Result<String> {
    let id = text(parameters, "id")?;
    let id: u32 = id.parse().with_context(|| format!("{id:?} is not a relation's number"))?;
    let is_alive = unit.model.relations.iter().any(|relation| relation.id == id);
    ensure!(!is_alive, "relation {id} can be read; end it with `juju remove-relation`");
    let (sources, _) = store::peek_sources(&paths.state_dir)?;
    let is_served = sources.of(&source()).iter().any(|service| translate::is_from(service, id));
    ensure!(is_served, "this unit serves nothing for relation {id}");
    unit.model.unreadable.retain(|&unreadable| unreadable != id);
    Ok(format!("relation {id} is no longer served here"))
}
