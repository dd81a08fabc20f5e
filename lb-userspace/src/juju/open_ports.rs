//! Juju's record of open ports, which two units of one machine cannot share.

use std::{collections::BTreeSet, fs, path::Path};

use serde::Deserialize;

use super::{options::OpenPorts, tenancy, tools};
use crate::config::input;

/// Opens `served` if the option says so, and closes all else. It is bookkeeping, and never fails a hook.
pub(super) fn adjust(option: OpenPorts, served: &BTreeSet<u16>) {
    let open = match option {
        OpenPorts::Always => true,
        OpenPorts::Never => false,
        // If we had the port first, the other unit's hook would fail.
        OpenPorts::Auto => tenancy::unit_directories()
            .iter()
            .all(|(unit, is_ours)| *is_ours || is_subordinate(unit)),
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

/// A unit whose charm is not there yet may well be a principal.
fn is_subordinate(unit: &Path) -> bool {
    let text = fs::read_to_string(unit.join("charm/metadata.yaml")).unwrap_or_default();
    input::yaml::<Metadata>(&text).is_ok_and(|metadata| metadata.subordinate)
}
