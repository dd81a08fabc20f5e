//! Which unit the machine's one agent belongs to, and whether that unit is on its way out.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::Result;

use crate::store::{PRIVATE, StateDir, replace_file};

/// Holds the unit's name, and then [`DYING`] or nothing.
const FILE: &str = "juju-unit";
const DYING: &str = " dying";

pub(super) enum Tenancy {
    Ours,
    /// Juju now shows the unit everyone else departing, while it may still lead and hold the VIP.
    Dying,
    /// Of this other unit.
    Theirs(String),
}

/// Takes the agent for `unit`, unless another unit has it.
pub(super) fn claim(state_dir: &Path, unit: &str) -> Result<Tenancy> {
    let path = state_dir.join(FILE);
    let before = fs::read_to_string(&path).unwrap_or_default();
    let tenant = before.trim_end_matches(DYING);
    if tenant != unit && is_on_machine(tenant) {
        return Ok(Tenancy::Theirs(tenant.to_owned()));
    }
    // Juju names the unit itself only if it or its application is being removed.
    let is_dying = before == format!("{unit}{DYING}")
        || env::var("JUJU_DEPARTING_UNIT").is_ok_and(|departing| departing == unit);
    let now = format!("{unit}{}", if is_dying { DYING } else { "" });
    if now != before {
        StateDir::create(state_dir)?;
        replace_file(&path, now.as_bytes(), PRIVATE)?;
    }
    Ok(if is_dying { Tenancy::Dying } else { Tenancy::Ours })
}

/// What a unit says while `other` has the agent.
pub(super) fn conflict(other: &str) -> String {
    format!("{other} already runs on this machine")
}

pub(super) fn is_dying(state_dir: &Path) -> bool {
    fs::read_to_string(state_dir.join(FILE)).is_ok_and(|tenant| tenant.ends_with(DYING))
}

pub(super) fn give_up(state_dir: &Path) {
    let _ = fs::remove_file(state_dir.join(FILE));
}

/// The directory of each unit on this machine, and whether it is ours. No hook tool lists them.
pub(super) fn unit_directories() -> Vec<(PathBuf, bool)> {
    // That is `agents/unit-NAME-NUMBER/charm`.
    let charm = PathBuf::from(env::var_os("JUJU_CHARM_DIR").unwrap_or_default());
    let Some((own, agents)) = charm.parent().and_then(|own| Some((own, own.parent()?))) else {
        return Vec::new();
    };
    let units = fs::read_dir(agents)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.file_name().to_string_lossy().starts_with("unit-"));
    units.map(|entry| (entry.path(), entry.path() == own)).collect()
}

/// A unit that was removed by force ran no hook to give the agent up.
fn is_on_machine(unit: &str) -> bool {
    let name = format!("unit-{}", unit.replace('/', "-"));
    unit_directories().iter().any(|(directory, _)| directory.ends_with(&name))
}
