//! Which interfaces to attach to, and how.

use std::collections::BTreeSet;

use anyhow::Result;
use lb_common::net::Mac;

use super::{Inputs, exact_frontends};
use crate::{
    config::{Mode, Settings},
    help,
    host::{Host, Route},
};

/// An interface to attach to.
#[derive(Clone, Debug, PartialEq)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    pub mac: Mac,
    /// `Auto` means XDP if it attaches, and else tc.
    pub mode: Mode,
}

/// Checks that each interface that the settings name can be used.
pub fn check_names(settings: &Settings, host: &Host) -> Result<()> {
    for name in settings.interfaces.iter().flatten() {
        find(host, name).map_err(|problem| {
            let usable: Vec<_> = host
                .links
                .values()
                .filter(|link| link.mac.is_some())
                .map(|link| &*link.name)
                .collect();
            help::error(problem, format!("`interfaces` can name: {}", usable.join(", ")))
        })?;
    }
    Ok(())
}

fn find(host: &Host, name: &str) -> Result<u32, String> {
    let index =
        host.link_index(name).ok_or_else(|| format!("there is no interface named {name:?}"))?;
    host.links[&index]
        .mac
        .map(|_| index)
        .ok_or_else(|| format!("{name} is not an Ethernet interface"))
}

pub(super) fn choose(inputs: &Inputs, warnings: &mut BTreeSet<String>) -> Vec<Interface> {
    let indices: BTreeSet<_> = match &inputs.settings.interfaces {
        Some(names) => names
            .iter()
            .filter_map(|name| find(inputs.host, name).map_err(|gone| warnings.insert(gone)).ok())
            .collect(),
        None => by_default(inputs),
    };
    let describe = |index| {
        let link = inputs.host.links.get(&index)?;
        // Native XDP on a veth turns off its peer's TSO, and its frames vanish unless the peer is set up for it.
        let mode = match inputs.settings.datapath {
            Mode::Auto if link.is_veth => Mode::Tc,
            mode => mode,
        };
        Some(Interface { index, name: link.name.clone(), mac: link.mac?.into(), mode })
    };
    let interfaces: Vec<_> = indices.into_iter().filter_map(describe).collect();
    if interfaces.is_empty() && inputs.sources.iter().next().is_some() {
        warnings.insert(
            "no interface holds a frontend, leads to a backend or has a default route".to_owned(),
        );
    }
    interfaces
}

/// An interface is never left unasked: it may carry connections, and detaching resets some NICs.
fn by_default(Inputs { host, sources, attached, .. }: &Inputs) -> BTreeSet<u32> {
    let mut indices: BTreeSet<_> = attached.union(&host.default_links).copied().collect();
    for service in sources.iter().map(|owned| owned.service) {
        for frontend in exact_frontends(service) {
            // By subnet, so that we are ready before a floating address arrives.
            let links = host
                .links
                .iter()
                .filter(|(_, link)| link.addresses.iter().any(|net| net.contains(&frontend.ip())));
            indices.extend(links.map(|(index, _)| index));
        }
        for backend in service.addresses() {
            match host.route(backend.ip()) {
                Some(Route::Remote { next_hop, .. }) => indices.extend([next_hop.interface]),
                Some(Route::Local) => {
                    let links = host.links.iter().filter(|(_, link)| {
                        link.addresses.iter().any(|net| net.addr() == backend.ip())
                    });
                    indices.extend(links.map(|(index, _)| index));
                }
                None => {}
            }
        }
    }
    indices
}
