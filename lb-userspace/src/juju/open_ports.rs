//! Juju's record of open ports, which two units of one machine cannot share.

use std::{collections::BTreeSet, fs, path::Path};

use serde::Deserialize;

use super::{options::OpenPorts, tenancy, tools};
use crate::config::input;

/// Opens those of `served` that the option allows, and closes all else. It is bookkeeping, and never fails a hook.
pub(super) fn adjust(option: OpenPorts, served: &BTreeSet<u16>) {
    let is_ours = |port: &&u16| match option {
        OpenPorts::Always => true,
        OpenPorts::Never => false,
        // If we had the port first, the other unit's hook would fail, or wait for ever.
        OpenPorts::Auto => (tenancy::unit_directories().iter())
            .all(|(unit, is_ours)| *is_ours || !opened_by(unit).contains(port)),
    };
    let wanted: BTreeSet<_> =
        served.iter().filter(is_ours).map(|port| format!("{port}/tcp")).collect();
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
    name: String,
    #[serde(default)]
    subordinate: bool,
}

/// The ports that the unit in this directory may want to open.
fn opened_by(unit: &Path) -> &'static [u16] {
    let text = fs::read_to_string(unit.join("charm/metadata.yaml")).unwrap_or_default();
    let Ok(Metadata { name, subordinate }) = input::yaml(&text) else {
        // Its charm is not there yet.
        return &[80, 443, 6443];
    };
    match &*name {
        _ if subordinate => &[],
        "kubernetes-control-plane" | "kubernetes-master" | "k8s" => &[6443],
        "kubernetes-worker" | "k8s-worker" => &[80, 443],
        _ => &[],
    }
}
