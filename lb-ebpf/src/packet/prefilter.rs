//! The prefilter: a check of the ports against a bitmap, which is all that most foreign frames cost.

use lb_common::{
    layout::PortFilter,
    net::{Port, Tuple},
};

use super::{
    Packet,
    offsets::{ethernet, icmp, ipv4, ipv6, tcp},
};
use crate::sys::{field, maps};

const IP: usize = ethernet::LEN;

/// What the prefilter finds a frame to be.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FrameClass {
    /// Certainly not ours.
    Foreign,
    /// An ICMP or `ICMPv6` message, which may be an error about a packet of ours.
    Icmp,
    /// A segment with one of our ports, right behind an IPv4 header.
    TcpIpv4,
    /// A segment with one of our ports, right behind an IPv6 header.
    TcpIpv6,
    /// A frame that only the parser can judge: short, or with IP options or extension headers.
    Unusual,
}

/// Classifies a frame. A segment is foreign if neither of its ports is in the port bitmap.
#[inline(always)]
pub(crate) fn prefilter(packet: &impl Packet) -> FrameClass {
    let Some(frame) = packet.window::<{ IP + ipv4::LEN + tcp::SEQUENCE }>(0) else {
        return FrameClass::Unusual;
    };
    let ([source, destination], class) = match frame.get(ethernet::TYPE) {
        ethernet::IPV4 => match frame.get(IP + ipv4::PROTOCOL) {
            tcp::PROTOCOL if frame.get::<u8>(IP) == ipv4::NO_OPTIONS => (
                [tcp::SOURCE, tcp::DESTINATION].map(|at| frame.get(IP + ipv4::LEN + at)),
                FrameClass::TcpIpv4,
            ),
            tcp::PROTOCOL => return FrameClass::Unusual,
            icmp::V4 => return FrameClass::Icmp,
            _ => return FrameClass::Foreign,
        },
        ethernet::IPV6 => match frame.get(IP + ipv6::NEXT_HEADER) {
            tcp::PROTOCOL => match packet.window::<{ tcp::SEQUENCE }>(IP + ipv6::LEN) {
                Some(ports) => {
                    ([tcp::SOURCE, tcp::DESTINATION].map(|at| ports.get(at)), FrameClass::TcpIpv6)
                }
                None => return FrameClass::Unusual,
            },
            ipv6::HOP_BY_HOP | ipv6::OPTIONS | ipv6::ROUTING | ipv6::FRAGMENT => {
                return FrameClass::Unusual;
            }
            icmp::V6 => return FrameClass::Icmp,
            _ => return FrameClass::Foreign,
        },
        _ => return FrameClass::Foreign,
    };
    if is_in_bitmap(destination) || is_in_bitmap(source) { class } else { FrameClass::Foreign }
}

/// The same check for a segment that has been parsed.
#[inline(always)]
pub(crate) fn has_our_port(tuple: &Tuple) -> bool {
    is_in_bitmap(tuple.destination_port) || is_in_bitmap(tuple.source_port)
}

#[inline(always)]
fn is_in_bitmap(port: Port) -> bool {
    let (word, bit) = PortFilter::place(port);
    maps::port_filter()
        .is_some_and(|filter| field!(filter, PortFilter.words).at(word).get() & bit != 0)
}
