//! Reads links, addresses, routes and neighbours from the kernel, and hears of their changes.

use std::net::IpAddr;

use anyhow::{Context as _, Result};
use futures_util::{Stream, StreamExt as _, TryStreamExt as _};
use ipnet::IpNet;
use rtnetlink::{
    Handle, MulticastGroup as Group, RouteMessageBuilder,
    packet_core::NetlinkPayload,
    packet_route::{
        AddressFamily, RouteNetlinkMessage as Message,
        address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope},
        link::{InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage},
        neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage},
        route::{RouteAddress, RouteAttribute, RouteMessage, RouteType, RouteVia},
    },
};

use super::{Host, Link, LinkKind, Neighbour, Route};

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
                    .map(|(neighbour, mac)| {
                        Change::Neighbour(
                            neighbour,
                            mac.map_or(NeighbourState::Failed, NeighbourState::Reachable),
                        )
                    }),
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

    /// Reads everything but [`Host::routes`].
    pub(crate) async fn snapshot(&self) -> Result<Host> {
        let mut host = Host { ephemeral_ports: super::ephemeral_ports(), ..Host::default() };
        let mut links = self.0.link().get().execute();
        while let Some(message) = links.try_next().await.context("cannot list the interfaces")? {
            host.links.insert(message.header.index, link(message));
        }
        let mut addresses = self.0.address().get().execute();
        while let Some(message) = addresses.try_next().await.context("cannot list the addresses")? {
            if let Some(link) = host.links.get_mut(&message.header.index) {
                link.addresses.extend(global_address(&message));
            }
        }
        let mut routes = self.0.route().get(RouteMessage::default()).execute();
        while let Some(message) = routes.try_next().await.context("cannot list the routes")? {
            add_route(&mut host, &message);
        }
        let mut neighbours = self.0.neighbours().get().execute();
        while let Some(message) =
            neighbours.try_next().await.context("cannot list the neighbours")?
        {
            if let Some((neighbour, Some(mac))) = neighbour(&message) {
                host.neighbours.insert(neighbour, mac);
            }
        }
        Ok(host)
    }

    /// Asks the kernel how it would send to `address`.
    pub(crate) async fn route(&self, address: IpAddr) -> Result<Option<Route>> {
        let length = IpNet::from(address).prefix_len();
        let question =
            RouteMessageBuilder::<IpAddr>::new().destination_prefix(address, length)?.build();
        match self.0.route().get(question).execute().try_next().await {
            Ok(answer) => Ok(answer.and_then(|answer| route(address, &answer))),
            // The kernel says "unreachable", "prohibited" and "black hole" as errors.
            Err(rtnetlink::Error::NetlinkError(_)) => Ok(None),
            Err(error) => {
                Err(error).with_context(|| format!("cannot look up the route to {address}"))
            }
        }
    }
}

fn link(message: LinkMessage) -> Link {
    let is_running = message.header.flags.contains(LinkFlags::Running);
    let mut link = Link { is_running, ..Link::default() };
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
    link.kind = match (kind, parent) {
        (Some(InfoKind::Veth), _) => LinkKind::Veth,
        (Some(InfoKind::Bond), _) => LinkKind::Bond,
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

fn add_route(host: &mut Host, message: &RouteMessage) {
    let header = &message.header;
    let is_ip = matches!(header.address_family, AddressFamily::Inet | AddressFamily::Inet6);
    if !is_ip || header.kind != RouteType::Unicast {
        return;
    }
    let (mut destination, mut hops) = (None, Vec::new());
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(address) => {
                destination = ip(address)
                    .and_then(|ip| IpNet::new(ip, header.destination_prefix_length).ok());
            }
            RouteAttribute::Oif(index) => hops.push((*index, gateway(&message.attributes))),
            RouteAttribute::MultiPath(paths) => {
                hops.extend(
                    paths.iter().map(|hop| (hop.interface_index, gateway(&hop.attributes))),
                );
            }
            _ => {}
        }
    }
    for (interface, gateway) in hops {
        if header.destination_prefix_length == 0 {
            host.default_links.insert(interface);
        }
        host.gateway_routes
            .extend(gateway.map(|address| (destination, Neighbour { interface, address })));
    }
}

fn route(destination: IpAddr, answer: &RouteMessage) -> Option<Route> {
    match answer.header.kind {
        RouteType::Local => return Some(Route::Local),
        RouteType::Unicast => {}
        _ => return None,
    }
    let (mut interface, mut source) = (None, None);
    for attribute in &answer.attributes {
        match attribute {
            RouteAttribute::Oif(index) => interface = Some(*index),
            RouteAttribute::PrefSource(preferred) => source = ip(preferred),
            _ => {}
        }
    }
    let address = gateway(&answer.attributes).unwrap_or(destination);
    Some(Route::Remote { next_hop: Neighbour { interface: interface?, address }, source: source? })
}

fn gateway(attributes: &[RouteAttribute]) -> Option<IpAddr> {
    attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(gateway) => ip(gateway),
        RouteAttribute::Via(RouteVia::Inet6(gateway)) => Some((*gateway).into()),
        _ => None,
    })
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(address) => Some(address.into()),
        RouteAddress::Inet6(address) => Some(address.into()),
        _ => None,
    }
}

/// The kernel includes the MAC address only while it would use it itself.
fn neighbour(message: &NeighbourMessage) -> Option<(Neighbour, Option<[u8; 6]>)> {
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
    Some((Neighbour { interface: message.header.ifindex, address: address? }, mac))
}
