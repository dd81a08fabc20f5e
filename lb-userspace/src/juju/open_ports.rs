//! Juju's record of open ports, which two units of one machine cannot share.

use std::{
    collections::BTreeSet,
    env, fs,
    path::{Path, PathBuf},
};

use serde::Deserialize;

use super::{options::OpenPorts, tools};
use crate::input;

/// Opens `served` if the option says so, and closes all else. It is bookkeeping, and never fails a hook.
pub fn adjust(option: OpenPorts, served: &BTreeSet<u16>) {
    let open = match option {
        OpenPorts::Always => true,
        OpenPorts::Never => false,
        // If we had the port first, the other unit's hook would fail.
        OpenPorts::Auto => env::var_os("JUJU_CHARM_DIR")
            .is_none_or(|charm| !has_other_principal(&PathBuf::from(charm))),
    };
    let wanted: BTreeSet<_> =
        served.iter().filter(|_| open).map(|port| format!("{port}/tcp")).collect();
    let opened: BTreeSet<String> = tools::ask("opened-ports", &[])
        .inspect_err(|error| log::warn!("{error:#}"))
        .unwrap_or_default();
    for (tool, ports) in [("close-port", &opened - &wanted), ("open-port", &wanted - &opened)] {
        for port in ports {
            if let Err(error) = tools::run(tool, &[&port], &[]) {
                log::warn!("{error:#}");
            }
        }
    }
}

#[derive(Deserialize)]
struct Metadata {
    #[serde(default)]
    subordinate: bool,
}

/// Juju keeps each unit's charm in `agents/unit-NAME-NUMBER/charm`, and no hook tool lists the units.
fn has_other_principal(charm: &Path) -> bool {
    let Some((own, agents)) = charm.parent().and_then(|own| Some((own, own.parent()?))) else {
        return false;
    };
    let is_subordinate = |unit: &Path| {
        // A unit whose charm is not there yet may well be a principal.
        let text = fs::read_to_string(unit.join("charm/metadata.yaml")).unwrap_or_default();
        input::yaml::<Metadata>(&text).is_ok_and(|metadata| metadata.subordinate)
    };
    let units = fs::read_dir(agents)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.file_name().to_string_lossy().starts_with("unit-"));
    units.map(|entry| entry.path()).any(|unit| unit != own && !is_subordinate(&unit))
}
