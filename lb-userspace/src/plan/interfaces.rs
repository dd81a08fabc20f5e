//! Which interfaces to attach to, and how.

use std::collections::BTreeSet;

use anyhow::Result;
use lb_common::{
    layout::MAX_INTERFACES,
    net::{Hop, Mac},
};

use super::exact_frontends;
use crate::{
    config::{Mode, NatSource, Settings},
    error,
    host::{Host, LinkKind, Route},
    model::sources::Sources,
};

/// An interface to attach to.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Interface {
    pub index: u32,
    pub name: String,
    /// The address that frames for the host have there.
    pub mac: Mac,
    pub mtu: u32,
    /// `Auto` means XDP if it attaches, and else tc.
    pub mode: Mode,
}

/// The interfaces to attach to.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Interfaces {
    /// The interfaces towards other hosts.
    pub uplinks: Vec<Interface>,
    /// The loopback interface, and the interfaces towards pods.
    pub local: Vec<Interface>,
}

/// All that the choice of interfaces depends on.
struct Inputs<'a> {
    settings: &'a Settings,
    sources: &'a Sources,
    host: &'a Host,
    attached: &'a Attached,
}

impl Interfaces {
    /// Also returns the warnings.
    pub(crate) fn choose(
        settings: &Settings,
        sources: &Sources,
        host: &Host,
        attached: &Attached,
    ) -> (Self, BTreeSet<String>) {
        let (inputs, mut warnings) =
            (Inputs { settings, sources, host, attached }, BTreeSet::new());
        let uplinks = uplinks(&inputs, &mut warnings);
        (Self { local: local(&inputs, &uplinks, &mut warnings), uplinks }, warnings)
    }

    pub(crate) fn contains(&self, index: u32) -> bool {
        self.uplinks.iter().chain(&self.local).any(|interface| interface.index == index)
    }
}

/// The indices of the interfaces that the datapath is on.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Attached {
    /// The interfaces towards other hosts.
    pub uplinks: BTreeSet<u32>,
    /// The loopback interface, and those towards pods.
    pub local: BTreeSet<u32>,
}

/// Checks that each interface that the settings name can be used.
pub(crate) fn check_names(settings: &Settings, host: &Host) -> Result<()> {
    for name in settings.interfaces.iter().flatten() {
        find(host, name).map_err(|problem| {
            let usable: Vec<_> = host
                .links
                .values()
                .filter(|link| link.mac.is_some())
                .map(|link| &*link.name)
                .collect();
            error::with_help(problem, format!("`interfaces` can name: {}", usable.join(", ")))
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

fn uplinks(inputs: &Inputs, warnings: &mut BTreeSet<String>) -> Vec<Interface> {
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
        // On a bond it runs on the ports, and under a VLAN it may see frames whose tag the NIC took off.
        let prefers_tc =
            matches!(link.kind, LinkKind::Veth | LinkKind::Bond) || inputs.host.is_parent(index);
        let mode = match inputs.settings.datapath {
            Mode::Auto if prefers_tc => Mode::Tc,
            mode => mode,
        };
        Some(Interface {
            index,
            name: link.name.clone(),
            mac: link.mac?.into(),
            mtu: link.mtu,
            mode,
        })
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
    let mut indices: BTreeSet<_> = attached.uplinks.union(&host.default_links).copied().collect();
    for service in sources.iter().map(|owned| owned.service) {
        for frontend in exact_frontends(service) {
            // By subnet, so that we are ready before a floating address arrives.
            indices.extend(host.links_with_subnet(frontend.ip()));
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

/// The ways to the host itself and to its pods. One that is attached stays so, for its connections.
fn local(
    inputs: &Inputs,
    uplinks: &[Interface],
    warnings: &mut BTreeSet<String>,
) -> Vec<Interface> {
    let Inputs { host, settings, sources, attached } = inputs;
    let is_uplink = |index| uplinks.iter().any(|interface| interface.index == index);
    let serves_clients = settings.local_clients && sources.iter().next().is_some();
    // A service with SNAT to a VIP reaches a backend on this host through the loopback interface.
    let has_vip = sources.iter().any(|owned| owned.service.nat_source == NatSource::Frontend);
    let mut chosen = Vec::new();
    for (&index, link) in &host.links {
        let is_wanted = serves_clients || attached.local.contains(&index);
        let is_chosen = if index == Hop::LOOPBACK.interface {
            is_wanted || has_vip
        } else {
            is_wanted
                && !is_uplink(index)
                && !link.master.is_some_and(is_uplink)
                && leads_to_pod(host, index)
        };
        if is_chosen {
            let owner = link.master.and_then(|master| host.links.get(&master)).unwrap_or(link);
            let mac = owner.mac.map_or(Mac::UNKNOWN, Mac::from);
            chosen.push(Interface {
                index,
                name: link.name.clone(),
                mac,
                mtu: link.mtu,
                mode: Mode::Tc,
            });
        }
    }
    let room = (MAX_INTERFACES as usize).saturating_sub(uplinks.len());
    if chosen.len() > room {
        warnings.insert(format!("the limit is {MAX_INTERFACES} interfaces, so some pods' connections are not balanced here"));
        chosen.truncate(room);
    }
    chosen
}

/// The host's end of a pod's veth has no subnet of its own, unlike a container's way out.
fn leads_to_pod(host: &Host, index: u32) -> bool {
    let link = &host.links[&index];
    link.kind == LinkKind::Veth
        && link.addresses.iter().all(|net| net.prefix_len() == net.max_prefix_len())
        && !host.default_links.contains(&index)
        && !host.is_parent(index)
        && link
            .master
            .and_then(|master| host.links.get(&master))
            .is_none_or(|master| master.kind != LinkKind::Bond)
}
