//! A first look at a frame, which is all that most of those that are not ours cost.

use lb_common::{layout::PortFilter, net::Port};

use super::{
    Packet,
    offsets::{ethernet, icmp, ipv4, ipv6, tcp},
};
use crate::{maps, shared::field};

const IP: usize = ethernet::LEN;
/// The first byte of an IPv4 header without options.
const PLAIN_IPV4: u8 = 0x45;

/// What a frame may be.
#[derive(Clone, Copy, PartialEq)]
pub enum Glance {
    Foreign,
    Icmp,
    /// A segment with one of our ports, right behind an IPv4 header.
    Ipv4,
    Ipv6,
    /// Too unusual to tell so quickly.
    Unusual,
}

#[inline(always)]
pub fn glance(packet: &impl Packet) -> Glance {
    let Some(frame) = packet.window::<{ IP + ipv4::LEN + tcp::SEQUENCE }>(0) else {
        return Glance::Unusual;
    };
    let ([source, destination], family) = match frame.get(ethernet::TYPE) {
        ethernet::IPV4 => match frame.get(IP + ipv4::PROTOCOL) {
            tcp::PROTOCOL if frame.get::<u8>(IP) == PLAIN_IPV4 => (
                [tcp::SOURCE, tcp::DESTINATION].map(|at| frame.get(IP + ipv4::LEN + at)),
                Glance::Ipv4,
            ),
            tcp::PROTOCOL => return Glance::Unusual,
            icmp::V4 => return Glance::Icmp,
            _ => return Glance::Foreign,
        },
        ethernet::IPV6 => match frame.get(IP + ipv6::NEXT_HEADER) {
            tcp::PROTOCOL => match packet.window::<{ tcp::SEQUENCE }>(IP + ipv6::LEN) {
                Some(ports) => {
                    ([tcp::SOURCE, tcp::DESTINATION].map(|at| ports.get(at)), Glance::Ipv6)
                }
                None => return Glance::Unusual,
            },
            ipv6::HOP_BY_HOP | ipv6::OPTIONS | ipv6::ROUTING | ipv6::FRAGMENT => {
                return Glance::Unusual;
            }
            icmp::V6 => return Glance::Icmp,
            _ => return Glance::Foreign,
        },
        _ => return Glance::Foreign,
    };
    if is_of_interest(destination) || is_of_interest(source) { family } else { Glance::Foreign }
}

#[inline(always)]
fn is_of_interest(port: Port) -> bool {
    let (word, bit) = PortFilter::place(port);
    maps::port_filter()
        .is_some_and(|filter| field!(filter, PortFilter.words).at(word).get() & bit != 0)
}
