//! Makes sense of the kernel's messages about routes and rules.

use std::{net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;
use rtnetlink::packet_route::{
    AddressFamily,
    route::{RouteAddress, RouteAttribute, RouteMessage, RouteType, RouteVia},
    rule::{RuleAttribute, RuleFlags, RuleMessage},
};

use super::{Host, Neighbour, NextHop, Route, fib::Tables};

/// The kernel's own tables: `default`, `main` and `local`.
const STANDARD_TABLES: RangeInclusive<u32> = 253..=255;

/// Takes in one route of a dump, after all rules.
pub(super) fn add_route(host: &mut Host, tables: &mut Tables, message: &RouteMessage) {
    let header = &message.header;
    let everything: IpAddr = match header.address_family {
        AddressFamily::Inet => [0; 4].into(),
        AddressFamily::Inet6 => [0_u8; 16].into(),
        _ => return,
    };
    let (mut address, mut hops, mut details) = (everything, Vec::new(), Vec::new());
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(destination) => {
                address = ip(destination).unwrap_or(address);
            }
            RouteAttribute::Source(source) => {
                let length = header.source_prefix_length;
                if let Some(source) = ip(source).and_then(|ip| IpNet::new(ip, length).ok()) {
                    tables.add_selector(source);
                }
            }
            RouteAttribute::Oif(index) => hops.push((*index, gateway(&message.attributes))),
            RouteAttribute::MultiPath(paths) => {
                for hop in paths {
                    hops.push((hop.interface_index, gateway(&hop.attributes)));
                    details.extend([hop.flags.bits(), hop.hops].map(u32::from));
                }
            }
            RouteAttribute::Table(number) | RouteAttribute::Priority(number) => {
                details.push(*number);
            }
            _ => {}
        }
    }
    let Ok(destination) = IpNet::new(address, header.destination_prefix_length) else { return };
    let is_own = matches!(
        header.kind,
        RouteType::Local | RouteType::Broadcast | RouteType::Anycast | RouteType::Multicast
    );
    tables.add_route(
        destination,
        is_own,
        (u8::from(header.kind), header.flags.bits(), details, &hops),
    );
    if header.kind != RouteType::Unicast
        || matches!(address, IpAddr::V6(ip) if ip.is_unicast_link_local() || ip.is_multicast())
    {
        return;
    }
    let is_conditional = tables.conditional.contains(&table(message));
    for (interface, gateway) in hops {
        if is_conditional {
            host.conditional_links.insert(interface);
        }
        if destination.prefix_len() == 0 {
            host.default_links.insert(interface);
        }
        // A pod's device has no address, and a route to the pod alone.
        let has_address = host.links.get(&interface).is_some_and(|link| !link.addresses.is_empty());
        if has_address
            || gateway.is_some()
            || destination.prefix_len() < destination.max_prefix_len()
        {
            host.routed_links.insert(interface);
        }
        host.gateway_routes
            .extend(gateway.map(|address| (destination, Neighbour { interface, address })));
    }
}

pub(super) fn add_rule(tables: &mut Tables, message: &RuleMessage) {
    let (mut destination, mut table, mut is_conditional) = (None, 0, false);
    for attribute in &message.attributes {
        match *attribute {
            RuleAttribute::Table(number) => table = number,
            RuleAttribute::FwMark(_)
            | RuleAttribute::IpProtocol(_)
            | RuleAttribute::SourcePortRange(_)
            | RuleAttribute::DestinationPortRange(_)
            | RuleAttribute::UidRange(_) => is_conditional = true,
            RuleAttribute::Destination(ip) => {
                destination = IpNet::new(ip, message.header.dst_len).ok();
            }
            RuleAttribute::Source(ip) => {
                if let Ok(source) = IpNet::new(ip, message.header.src_len) {
                    tables.add_selector(source);
                }
            }
            _ => {}
        }
    }
    // A VPN's rule, `not fwmark`, holds for every packet but the VPN's own.
    if is_conditional
        && !message.header.flags.contains(RuleFlags::Invert)
        && !STANDARD_TABLES.contains(&table)
    {
        tables.conditional.insert(table);
    }
    // The message has no `Hash`, and every field of a rule counts.
    tables.add_rule(destination, format!("{message:?}"));
}

/// The next hop in the answer to a look-up, unless the packet would not leave.
pub(super) fn next_hop(answer: &RouteMessage) -> Option<NextHop> {
    let interface = answer.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Oif(index) => Some(*index),
        _ => None,
    });
    let next_hop = NextHop { interface: interface?, gateway: gateway(&answer.attributes) };
    (answer.header.kind == RouteType::Unicast).then_some(next_hop)
}

/// The route in the answer to a look-up of `destination` with no source.
pub(super) fn route(destination: IpAddr, answer: &RouteMessage) -> Option<Route> {
    if answer.header.kind == RouteType::Local {
        return Some(Route::Local);
    }
    let NextHop { interface, gateway } = next_hop(answer)?;
    let source = answer.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::PrefSource(preferred) => ip(preferred),
        _ => None,
    })?;
    let address = gateway.unwrap_or(destination);
    Some(Route::Remote { next_hop: Neighbour { interface, address }, source })
}

fn table(message: &RouteMessage) -> u32 {
    let wide = message.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Table(number) => Some(*number),
        _ => None,
    });
    wide.unwrap_or(message.header.table.into())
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
