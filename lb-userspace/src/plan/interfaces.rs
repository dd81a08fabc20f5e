//! Which interfaces to attach to, and how.

use std::collections::BTreeSet;

use anyhow::Result;
use lb_common::{
    layout::MAX_INTERFACES,
    net::{Hop, Mac},
};

use super::exact_frontends;
use crate::{
    config::{Frontend, Mode, NatSource, Service, Settings},
    error,
    host::{Host, Link, LinkKind, Route, cni},
    model::sources::Sources,
};

/// What an interface is to the datapath.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    /// It takes remote clients.
    Uplink,
    /// It is the loopback interface, or leads to a pod.
    Local,
    /// It takes no clients, but a route leads through it, and so replies may.
    Transit,
}

/// An interface to attach to.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Interface {
    pub index: u32,
    pub name: String,
    pub role: Role,
    /// Whether the operator asked for it by its name.
    pub is_named: bool,
    /// The address that frames for the host have there.
    pub mac: Mac,
    pub mtu: u32,
    /// `Auto` means XDP if it attaches, and else tc.
    pub mode: Mode,
    /// Why the mode is tc where one would expect XDP.
    pub note: Option<&'static str>,
    pub can_redirect: bool,
}

impl Interface {
    pub(crate) fn leads_to_pod(&self) -> bool {
        self.role == Role::Local && self.index != Hop::LOOPBACK.interface
    }

    fn with_tc(index: u32, link: &Link, role: Role) -> Self {
        Self {
            index,
            name: link.name.clone(),
            role,
            is_named: false,
            mac: link.mac.map_or(Mac::UNKNOWN, Mac::from),
            mtu: link.mtu,
            mode: Mode::Tc,
            note: None,
            can_redirect: !link.lacks_redirect,
        }
    }
}

/// The interfaces to attach to, by their [`Role`].
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Interfaces {
    pub uplinks: Vec<Interface>,
    pub local: Vec<Interface>,
    pub transit: Vec<Interface>,
    /// The links on whose addresses `":PORT"` is a frontend.
    pub wildcard: BTreeSet<u32>,
}

/// All that the choice of interfaces depends on.
struct Inputs<'a> {
    settings: &'a Settings,
    sources: &'a Sources,
    host: &'a Host,
    attached: &'a Attached,
}

impl Inputs<'_> {
    /// Whether there are services, and none takes clients from other hosts or from pods.
    fn is_for_host_alone(&self) -> bool {
        self.sources.iter().next().is_some()
            && !self.sources.iter().any(|owned| owned.service.is_exposed())
    }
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
        let (indices, wildcard) = if settings.interfaces.is_some() {
            as_listed(&inputs, &mut warnings)
        } else {
            by_default(&inputs, &mut warnings)
        };
        let uplinks = uplinks(&inputs, &indices);
        if uplinks.is_empty() && sources.iter().next().is_some() {
            warnings.insert(
                "no interface holds a frontend, leads to a backend or has a default route"
                    .to_owned(),
            );
        }
        let (mut transit, mut local) = (transit(&inputs, &indices), local(&inputs, &indices));
        let room = (MAX_INTERFACES as usize).saturating_sub(uplinks.len());
        if transit.len() + local.len() > room {
            warnings.insert(format!("the limit is {MAX_INTERFACES} interfaces, so some pods' connections are not balanced here"));
            transit.truncate(room / 2);
            local.truncate(room - transit.len());
        }
        (Self { uplinks, local, transit, wildcard }, warnings)
    }

    /// The local ones first, since egress on the others hands packets to the loopback interface.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Interface> {
        self.local.iter().chain(&self.transit).chain(&self.uplinks)
    }

    /// Those that lead to other hosts.
    pub(crate) fn routed(&self) -> impl Iterator<Item = &Interface> {
        self.uplinks.iter().chain(&self.transit)
    }

    pub(crate) fn contains(&self, index: u32) -> bool {
        self.iter().any(|interface| interface.index == index)
    }
}

/// The indices of the interfaces that the datapath is on, by their [`Role`].
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Attached {
    pub uplinks: BTreeSet<u32>,
    pub local: BTreeSet<u32>,
    pub transit: BTreeSet<u32>,
    /// Those towards other hosts that it should be on, and could not be attached to.
    pub failed: BTreeSet<u32>,
}

impl Attached {
    pub(crate) fn contains(&self, index: u32) -> bool {
        [&self.uplinks, &self.local, &self.transit].iter().any(|set| set.contains(&index))
    }
}

/// Checks that each interface that the settings name can be used.
pub(crate) fn check_names(settings: &Settings, host: &Host) -> Result<()> {
    for name in settings.interface_names() {
        find(host, name).map_err(|problem| {
            let usable = host.links.values().filter(|link| link.is_usable());
            let usable: Vec<_> = usable.map(|link| &*link.name).collect();
            error::with_help(problem, format!("`interfaces` can name: {}", usable.join(", ")))
        })?;
    }
    Ok(())
}

fn find(host: &Host, name: &str) -> Result<u32, String> {
    let index =
        host.link_index(name).ok_or_else(|| format!("there is no interface named {name:?}"))?;
    host.links[&index]
        .is_usable()
        .then_some(index)
        .ok_or_else(|| format!("{name} is not an Ethernet interface or an IP tunnel"))
}

/// The uplinks, and the links for `":PORT"`, by the names and patterns in `interfaces`.
fn as_listed(inputs: &Inputs, warnings: &mut BTreeSet<String>) -> (BTreeSet<u32>, BTreeSet<u32>) {
    let Inputs { settings, host, attached, .. } = inputs;
    let named = settings.interface_names().map(|name| find(host, name));
    let mut uplinks: BTreeSet<_> =
        named.filter_map(|found| found.map_err(|gone| warnings.insert(gone)).ok()).collect();
    let (mut wildcard, in_use) = (uplinks.clone(), in_use(inputs));
    for pattern in settings.interface_patterns() {
        let mut matches = host
            .links
            .iter()
            .filter(|&(index, link)| {
                let is_live = link.is_running
                    && (!link.addresses.is_empty() || host.default_links.contains(index));
                pattern.matches(&link.name) && (is_live || attached.uplinks.contains(index))
            })
            .peekable();
        if matches.peek().is_none() {
            warnings.insert(format!("`{pattern}` in `interfaces` matches no interface yet"));
        }
        for (&index, link) in matches {
            wildcard.insert(index);
            // Pods are local clients, which even a standby serves.
            if link.is_usable() && (in_use.contains(&index) || !has_only_pods(host, index)) {
                uplinks.insert(index);
            }
        }
    }
    (uplinks, wildcard)
}

/// The same without `interfaces`. An interface is never left unasked: it may carry connections, and
/// detaching resets some NICs.
fn by_default(inputs: &Inputs, warnings: &mut BTreeSet<String>) -> (BTreeSet<u32>, BTreeSet<u32>) {
    let Inputs { host, sources, attached, .. } = inputs;
    let is_ethernet = |index: &u32| host.links.get(index).is_some_and(|link| link.mac.is_some());
    let all: BTreeSet<_> = in_use(inputs).union(&attached.uplinks).copied().collect();
    let wildcard: BTreeSet<_> = all.iter().copied().filter(is_ethernet).collect();
    // A tunnel takes clients only when it is asked for, so that an upgrade exposes nothing.
    let uplinks: BTreeSet<_> = wildcard
        .union(&attached.uplinks)
        .copied()
        .filter(|index| host.links.contains_key(index))
        .collect();
    for frontend in sources.iter().flat_map(|owned| exact_frontends(owned.service)) {
        let closed =
            host.links.iter().filter(|(index, link)| link.is_tunnel && !uplinks.contains(index));
        warnings.extend(closed.filter(|(_, link)| link.has_address(frontend.ip())).map(|(_, Link { name, .. })| {
            format!("{frontend} is not served on {name}, which has its address; add that to `interfaces`")
        }));
    }

    let mut frontends = sources.iter().flat_map(|owned| &owned.service.frontends);
    if let Some(bare) = frontends.find(|frontend| matches!(frontend, Frontend::Everywhere(_))) {
        let is_missed = |&(&index, link): &(&u32, &Link)| {
            link.is_running
                && !wildcard.contains(&index)
                && !has_only_pods(host, index)
                && !cni::is_overlay(link)
        };
        for (_, Link { name, addresses, .. }) in host.links.iter().filter(is_missed) {
            warnings.extend(addresses.first().map(|net| {
                format!(
                    "`{bare}` is not served on {name} ({}); set `interfaces` to ['*'], or to those that you want",
                    net.addr()
                )
            }));
        }
    }
    (uplinks, wildcard)
}

/// The links that have a default route or a frontend, or that lead to a backend.
fn in_use(inputs: &Inputs) -> BTreeSet<u32> {
    let Inputs { host, sources, .. } = inputs;
    let mut indices = host.default_links.clone();
    for frontend in sources.iter().flat_map(|owned| exact_frontends(owned.service)) {
        // By subnet, so that we are ready before a floating address arrives.
        indices.extend(host.links_with_subnet(frontend.ip()));
    }
    for backend in sources.iter().flat_map(|owned| owned.service.addresses()) {
        match host.route(backend.ip()) {
            Some(Route::Remote { next_hop, .. }) => indices.extend([next_hop.interface]),
            Some(Route::Local) => {
                let holders = host.links.iter().filter(|(_, link)| link.has_address(backend.ip()));
                indices.extend(holders.map(|(index, _)| index));
            }
            None => {}
        }
    }
    indices
}

fn uplinks(inputs: &Inputs, indices: &BTreeSet<u32>) -> Vec<Interface> {
    let (Inputs { settings, host, .. }, is_for_host_alone) = (inputs, inputs.is_for_host_alone());
    let describe = |&index: &u32| {
        let link = &host.links[&index];
        let is_named = settings.interface_names().any(|name| *name == link.name);
        // Native XDP on a veth turns off its peer's TSO, and its frames vanish unless the peer is set up for it.
        // On a bond it runs on the ports, and under a VLAN it may see frames whose tag the NIC took off.
        let prefers_tc =
            matches!(link.kind, LinkKind::Veth | LinkKind::Bond) || host.is_parent(index);
        let (mode, note) = match settings.datapath {
            _ if link.is_tunnel => (Mode::Tc, None),
            Mode::Xdp if is_for_host_alone => {
                (Mode::Tc, Some("no frontend takes clients from other hosts"))
            }
            Mode::Auto if prefers_tc || is_for_host_alone => (Mode::Tc, None),
            Mode::Auto if host.has_calico => {
                (Mode::Tc, Some("Calico's Felix stalls while it cannot remove an XDP program"))
            }
            Mode::Auto if link.lacks_redirect && indices.len() > 1 => {
                (Mode::Tc, Some("its driver's XDP may not redirect to the other interfaces"))
            }
            // Whatever a pattern matches later must not block a reload.
            Mode::Xdp if settings.interfaces.is_some() && !is_named => (Mode::Auto, None),
            mode => (mode, None),
        };
        Interface { is_named, mode, note, ..Interface::with_tc(index, link, Role::Uplink) }
    };
    indices.iter().map(describe).collect()
}

/// The other links with routes. One that is attached stays so, for its connections.
///
/// With no remote clients, only those count by which a backend's reply is likely to come.
fn transit(inputs: &Inputs, uplinks: &BTreeSet<u32>) -> Vec<Interface> {
    let Inputs { host, sources, attached, .. } = inputs;
    let backends = || sources.iter().flat_map(|owned| owned.service.addresses());
    let mut wanted = BTreeSet::new();
    if inputs.is_for_host_alone() {
        wanted = in_use(inputs);
        wanted.extend(backends().flat_map(|backend| host.links_with_subnet(backend.ip())));
    } else if sources.iter().next().is_some() {
        wanted.clone_from(&host.routed_links);
    }
    let is_chosen = |&(index, link): &(&u32, &Link)| {
        (wanted.contains(index) || attached.transit.contains(index))
            && link.is_usable()
            && !uplinks.contains(index)
            && !leads_to_pod(host, *index)
    };
    let chosen = host.links.iter().filter(is_chosen);
    chosen.map(|(&index, link)| Interface::with_tc(index, link, Role::Transit)).collect()
}

/// The ways to the host itself and to its pods. One that is attached stays so, for its connections.
fn local(inputs: &Inputs, uplinks: &BTreeSet<u32>) -> Vec<Interface> {
    let Inputs { host, settings, sources, attached } = inputs;
    let services = || sources.iter().map(|owned| owned.service);
    let serves_clients = settings.local_clients && services().any(Service::is_exposed);
    let has_loopback = services().flat_map(|it| &it.frontends).any(|it| it.is_loopback());
    // A service with SNAT to a VIP reaches a backend on this host through the loopback interface.
    let has_vip = services().any(|service| service.nat_source == NatSource::Frontend);
    let mut chosen = Vec::new();
    for (&index, link) in &host.links {
        let is_wanted = serves_clients || attached.local.contains(&index);
        let is_chosen = if index == Hop::LOOPBACK.interface {
            is_wanted || has_vip || has_loopback
        } else {
            is_wanted
                && !uplinks.contains(&index)
                && !link.master.is_some_and(|master| uplinks.contains(&master))
                && leads_to_pod(host, index)
        };
        if is_chosen {
            let owner = link.master.and_then(|master| host.links.get(&master)).unwrap_or(link);
            let mac = owner.mac.map_or(Mac::UNKNOWN, Mac::from);
            chosen.push(Interface { mac, ..Interface::with_tc(index, link, Role::Local) });
        }
    }
    chosen
}

/// Whether the link is a pod's veth, or a bridge with no other ports.
fn has_only_pods(host: &Host, index: u32) -> bool {
    let mut ports = host.links.iter().filter(|(_, link)| link.master == Some(index));
    leads_to_pod(host, index)
        || (host.links[&index].kind == LinkKind::Bridge
            && ports.all(|(&port, _)| leads_to_pod(host, port)))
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
