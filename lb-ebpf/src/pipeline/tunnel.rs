//! Lets the pipeline work on a tunnel, whose packets have no Ethernet header.
//!
//! A packet of ours gets a blank header, and any other stays untouched. So which it is must be
//! decided first.

use super::{direct, egress, handed_over, icmp, ingress};
use crate::packet::{self, Bare, IcmpError, Segment, Tc};

/// Gives a segment a header if it is ours. `None` leaves it untouched.
#[inline(always)]
pub(crate) fn adopt_segment(packet: &mut Tc, is_egress: bool) -> Option<()> {
    let mut segment = Segment::blank();
    segment.parse(&mut Bare(packet))?;
    let is_ours = packet::has_our_port(segment.tuple())
        && if is_egress {
            egress::may_be_ours(&segment)
        } else {
            direct::may_be_report(&segment)
                || handed_over::direct_port(segment.tuple()).is_some()
                || ingress::look_up(packet, &segment).is_some()
        };
    is_ours.then(|| Bare(packet).add_header())?
}

/// The same for an ICMP error that arrived.
#[inline(always)]
pub(crate) fn adopt_icmp(packet: &mut Tc) -> Option<()> {
    let mut error = IcmpError::blank();
    error.parse(&mut Bare(packet))?;
    icmp::look_up(&error).is_found().then(|| Bare(packet).add_header())?
}
