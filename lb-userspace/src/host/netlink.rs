//! Reads links, addresses, routes and neighbours from the kernel, and hears of their changes.

use std::net::IpAddr;

use anyhow::{Context as _, Result};
use futures_util::{Stream, StreamExt as _, TryStreamExt as _};
use ipnet::IpNet;
use rtnetlink::{
    Handle, IpVersion, MulticastGroup as Group, RouteMessageBuilder,
    packet_core::{NLM_F_ACK, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload},
    packet_route::{
        RouteNetlinkMessage as Message,
        address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope},
        link::{InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage},
        neighbour::{
            NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage,
            NeighbourState as Nud,
        },
        route::RouteMessage,
    },
};

use super::{
    Host, Link, LinkKind, Neighbour, NextHop, Route, cni, driver,
    fib::{Question, Tables},
    routes,
};

/// Something in the host's network changed.
pub(crate) enum Change {
    Neighbour(Neighbour, NeighbourState),
    /// An address came or went, perhaps a VIP: take a new snapshot at once.
    Address,
    /// Anything else, or changes were lost: take a new snapshot.
    Topology,
}

/// What the kernel now knows of a neighbour.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum NeighbourState {
    Reachable([u8; 6]),
    /// It has not been heard from of late, and the kernel will ask it once it is used.
    Stale([u8; 6]),
    /// It does not answer.
    Failed,
    /// It was merely dropped from the cache.
    Deleted,
}

/// A connection to the kernel's routing tables.
pub(crate) struct Netlink(Handle);

impl Netlink {
    /// Connects, and subscribes to changes before anything is read, so that none is missed.
    pub(crate) fn open() -> Result<(Self, impl Stream<Item = Change> + Unpin + Send + use<>)> {
        let groups = [
            Group::Link,
            Group::Neigh,
            Group::Ipv4Ifaddr,
            Group::Ipv6Ifaddr,
            Group::Ipv4Route,
            Group::Ipv6Route,
            Group::Ipv4Rule,
            Group::Ipv6Rule,
        ];
        // Two sockets, so that a storm of events cannot crowd out an answer.
        let (listener, _, events) =
            rtnetlink::new_multicast_connection(&groups).context("cannot open netlink")?;
        let (connection, handle, _) = rtnetlink::new_connection().context("cannot open netlink")?;
        tokio::spawn(listener);
        tokio::spawn(connection);
        let changes = events.filter_map(|(message, _)| {
            std::future::ready(match message.payload {
                NetlinkPayload::InnerMessage(Message::NewNeighbour(message)) => neighbour(&message)
                    .map(|(neighbour, state)| Change::Neighbour(neighbour, state)),
                NetlinkPayload::InnerMessage(Message::DelNeighbour(message)) => neighbour(&message)
                    .map(|(neighbour, _)| Change::Neighbour(neighbour, NeighbourState::Deleted)),
                NetlinkPayload::InnerMessage(
                    Message::NewAddress(message) | Message::DelAddress(message),
                ) if message.header.scope == AddressScope::Universe => Some(Change::Address),
                _ => Some(Change::Topology),
            })
        });
        Ok((Self(handle), changes))
    }

    /// Reads the host once, with its routes to these addresses.
    pub(crate) async fn read_host(addresses: impl IntoIterator<Item = IpAddr>) -> Result<Host> {
        let (netlink, _changes) = Self::open()?;
        let (mut host, _) = netlink.snapshot().await?;
        for address in addresses {
            host.routes.insert(address, netlink.route(address).await?);
        }
        Ok(host)
    }

    /// Takes an address that has no subnet, as keepalived adds it, from whichever interface has it.
    pub(crate) async fn remove_floating_address(&self, address: IpAddr) -> Result<()> {
        let all: Vec<_> = self.0.address().get().execute().try_collect().await?;
        for message in all.into_iter().filter(|it| global_address(it) == Some(address.into())) {
            // keepalived's last process may be just ahead of us.
            if self.0.address().del(message).execute().await.is_ok() {
                log::warn!("removed the VIP {address}, which keepalived had left behind");
            }
        }
        Ok(())
    }

    /// Reads everything but [`Host::routes`] and [`Host::fib`].
    pub(crate) async fn snapshot(&self) -> Result<(Host, Tables)> {
        let mut host = Host { ephemeral_ports: super::ephemeral_ports(), ..Host::default() };
        let mut links = self.0.link().get().execute();
        while let Some(message) = links.try_next().await.context("cannot list the interfaces")? {
            host.links.insert(message.header.index, link(message));
        }
        let mut addresses = self.0.address().get().execute();
        while let Some(message) = addresses.try_next().await.context("cannot list the addresses")? {
            if let Some(link) = host.links.get_mut(&message.header.index) {
                if link.name == cni::IPVS_DEVICE {
                    host.service_addresses.extend(global_address(&message).map(|net| net.addr()));
                } else {
                    link.addresses.extend(global_address(&message));
                }
            }
        }
        let is_vrf = |index| host.links.get(&index).is_some_and(|it| it.kind == LinkKind::Vrf);
        let members = host.links.iter().filter(|(_, link)| link.master.is_some_and(is_vrf));
        host.conditional_links = members.map(|(&index, _)| index).collect();
        host.has_calico = cni::has_calico(host.links.values());
        let mut tables = Tables::default();
        for family in [IpVersion::V4, IpVersion::V6] {
            // A kernel may lack policy routing, or IPv6.
            let mut rules = self.0.rule().get(family).execute();
            while let Ok(Some(message)) = rules.try_next().await {
                routes::add_rule(&mut tables, &message);
            }
        }
        let mut routes = self.0.route().get(RouteMessage::default()).execute();
        while let Some(message) = routes.try_next().await.context("cannot list the routes")? {
            routes::add_route(&mut host, &mut tables, &message);
        }
        let mut neighbours = self.0.neighbours().get().execute();
        while let Some(message) =
            neighbours.try_next().await.context("cannot list the neighbours")?
        {
            if let Some((neighbour, state)) = neighbour(&message) {
                host.note_neighbour(neighbour, state);
            }
        }
        Ok((host, tables))
    }

    /// Asks the kernel how it would send to `address`.
    pub(crate) async fn route(&self, address: IpAddr) -> Result<Option<Route>> {
        Ok(self.look_up((None, address)).await?.and_then(|answer| routes::route(address, &answer)))
    }

    pub(super) async fn next_hop(&self, question: Question) -> Result<Option<NextHop>> {
        Ok(self.look_up(question).await?.as_ref().and_then(routes::next_hop))
    }

    async fn look_up(&self, (source, address): Question) -> Result<Option<RouteMessage>> {
        let length = IpNet::from(address).prefix_len();
        let mut question =
            RouteMessageBuilder::<IpAddr>::new().destination_prefix(address, length)?;
        if let Some(source) = source {
            question = question.source_prefix(source, length)?;
        }
        match self.0.route().get(question.build()).execute().try_next().await {
            // The kernel says "unreachable", "prohibited" and "black hole" as errors.
            Err(rtnetlink::Error::NetlinkError(_)) => Ok(None),
            answer => answer.with_context(|| format!("cannot look up the route to {address}")),
        }
    }

    /// Tells the kernel that a stale neighbour is in use, as sending to it would. The kernel then
    /// checks it by ARP or neighbour discovery. An entry that is gone meanwhile stays so.
    pub(super) async fn use_neighbour(&self, Neighbour { interface, address }: Neighbour) {
        let mut add = self.0.neighbours().add(interface, address).flags(NeighbourFlags::Use);
        let mut request = NetlinkMessage::from(Message::NewNeighbour(add.message_mut().clone()));
        request.header.flags = NLM_F_REQUEST | NLM_F_ACK;
        if let Ok(answers) = self.0.clone().request(request) {
            answers.count().await;
        }
    }
}

fn link(message: LinkMessage) -> Link {
    let is_running = message.header.flags.contains(LinkFlags::Running);
    let is_tunnel =
        matches!(message.header.link_layer_type, LinkLayerType::None | LinkLayerType::Tunnel);
    let mut link = Link { is_tunnel, is_running, ..Link::default() };
    let (mut kind, mut parent, mut is_elsewhere) = (None, None, false);
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::Mtu(mtu) => link.mtu = mtu,
            LinkAttribute::Controller(master) => link.master = Some(master),
            LinkAttribute::Link(index) => parent = Some(index),
            LinkAttribute::LinkNetNsId(_) => is_elsewhere = true,
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::Address(mac)
                if message.header.link_layer_type == LinkLayerType::Ether =>
            {
                link.mac = mac.try_into().ok();
            }
            LinkAttribute::LinkInfo(info) => {
                kind = info.into_iter().find_map(|info| {
                    if let LinkInfo::Kind(kind) = info { Some(kind) } else { None }
                });
            }
            _ => {}
        }
    }
    // Only a NIC has no kind.
    link.lacks_redirect =
        kind.is_none() && driver::of(&link.name).is_some_and(|name| !driver::can_redirect(&name));
    link.kind = match (kind, parent) {
        (Some(InfoKind::Veth), _) => LinkKind::Veth,
        (Some(InfoKind::Bond), _) => LinkKind::Bond,
        (Some(InfoKind::Bridge), _) => LinkKind::Bridge,
        (Some(InfoKind::Vrf), _) => LinkKind::Vrf,
        (Some(InfoKind::Vlan | InfoKind::MacVlan), Some(parent)) if !is_elsewhere => {
            LinkKind::StackedOn(parent)
        }
        _ => LinkKind::Other,
    };
    link
}

fn global_address(message: &AddressMessage) -> Option<IpNet> {
    if message.header.scope != AddressScope::Universe
        || message.header.flags.contains(AddressHeaderFlags::Dadfailed)
    {
        return None;
    }
    // On a point-to-point link `Address` is the far end, and `Local` follows it.
    let address = message.attributes.iter().fold(None, |found, attribute| match attribute {
        AddressAttribute::Local(address) => Some(*address),
        AddressAttribute::Address(address) => found.or(Some(*address)),
        _ => found,
    });
    IpNet::new(address?, message.header.prefix_len).ok()
}

/// The kernel includes the MAC address only while it would use it itself.
fn neighbour(message: &NeighbourMessage) -> Option<(Neighbour, NeighbourState)> {
    let (mut address, mut mac) = (None, None);
    for attribute in &message.attributes {
        match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)) => {
                address = Some(IpAddr::from(*ip));
            }
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) => {
                address = Some(IpAddr::from(*ip));
            }
            NeighbourAttribute::LinkLayerAddress(bytes) => mac = bytes.as_slice().try_into().ok(),
            _ => {}
        }
    }
    let header = &message.header;
    // To use an entry that another program manages would take it from that program.
    let is_stale = header.state == Nud::Stale && !header.flags.contains(NeighbourFlags::ExtLearned);
    let known = if is_stale { NeighbourState::Stale } else { NeighbourState::Reachable };
    let state = mac.map_or(NeighbourState::Failed, known);
    Some((Neighbour { interface: header.ifindex, address: address? }, state))
}
