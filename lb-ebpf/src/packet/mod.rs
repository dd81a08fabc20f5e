//! One view of a frame for both hooks, and the header work that is written against it.
//!
//! Nothing here knows a connection.

mod bare;
mod compose;
mod data_segment;
mod icmp_error;
mod offsets;
mod parse;
mod prefilter;
mod report;
mod rewrite;
mod tc;
mod window;
mod xdp;

pub(crate) use bare::Bare;
pub(crate) use compose::{replace_with_reply, replace_with_segment, replace_with_syn, save_syn};
pub(crate) use data_segment::{DataSegment, IPV4_HEADERS, IPV6_HEADERS};
pub(crate) use icmp_error::{IcmpError, replace_with_too_big};
use lb_common::{
    checksum::Sum,
    counters::{DropReason, Path},
    layout::InterfaceInfo,
    net::{Hop, Tuple},
};
pub(crate) use parse::{Segment, return_hop};
pub(crate) use prefilter::{FrameClass, has_our_port, prefilter};
pub(crate) use report::{blank_report, read_report, replace_with_report, stand_for_reported};
pub(crate) use rewrite::{
    apply_nat, clamp_mss, decrement_ttl, has_dscp, restore_frontend, set_some_dscp,
};
pub(crate) use tc::Tc;
use window::Window;
pub(crate) use xdp::Xdp;

use crate::sys::{narrow, sockets::Socket};

/// The bytes of a frame: all that a parser needs.
pub(crate) trait Frame {
    /// The length of the whole frame.
    fn len(&self) -> usize;

    /// Whether the frame has at least `length` bytes.
    fn is_at_least(&self, length: usize) -> bool {
        self.len() >= length
    }

    /// The `N` bytes at `offset`, if they exist. The window ends with the next call that takes `&mut self`.
    fn window<const N: usize>(&self, offset: usize) -> Option<Window<'_, N>>;

    /// Lets [`window`](Self::window) reach up to `end`, where a driver left headers in a fragment.
    fn pull(&mut self, _end: usize) {}

    /// The protocol of the frame's payload, in network byte order.
    #[inline(always)]
    fn ether_type(&self) -> Option<u16> {
        Some(self.window::<{ offsets::ethernet::LEN }>(0)?.get(offsets::ethernet::TYPE))
    }
}

/// A frame at a hook.
pub(crate) trait Packet: Frame {
    /// What the kernel expects the program to return.
    type Action;

    /// The action that drops the frame.
    const DROP: Self::Action;

    /// The counter of the frames that this hook forwards.
    const PATH: Path;

    /// Whether tc comes after this hook, to take the frames that it cannot finish.
    const CAN_DEFER: bool;

    /// How much of a payload of this length is split off into further packets when it leaves.
    fn split_off(&self, _payload_len: u32) -> u32 {
        0
    }

    /// The length of the longest IP packet that the segment will leave as.
    #[inline(always)]
    fn wire_length(&self, segment: &Segment) -> u32 {
        segment.end - narrow(offsets::ethernet::LEN) - self.split_off(segment.fields.payload_len)
    }

    /// The index of the interface that the frame is on.
    fn interface(&self) -> u32;

    /// Whether the frame is on the loopback interface.
    fn is_on_loopback(&self) -> bool {
        false
    }

    /// Whether one of our programs redirected the frame to ingress, with [`Tc::recirculate`].
    fn is_recirculated(&self) -> bool {
        false
    }

    /// Whether the frame has a VLAN tag. It then belongs to the VLAN's own device.
    fn has_vlan_tag(&self) -> bool {
        false
    }

    /// Whether a frame that arrived on [`interface`](Self::interface) has this host's MAC address.
    fn is_for_host(&self) -> bool;

    /// Whether this hook can send the frame to `hop`.
    fn can_send_to(&self, hop: &Hop) -> bool;

    /// Whether this hook can send the frame, whose IP packet ends at `end`, from its interface `own`
    /// through `other`.
    fn can_redirect(&self, _own: &InterfaceInfo, _other: &InterfaceInfo, _end: u32) -> bool {
        true
    }

    /// The host's socket that would receive `tuple`.
    fn find_socket(&self, tuple: &Tuple) -> Socket;

    /// Updates the TCP checksum at `offset` for changes in the pseudo-header and in the header.
    fn update_checksum(
        &mut self,
        offset: usize,
        pseudo_header: Sum,
        header: Sum,
    ) -> Result<(), DropReason>;

    /// Updates the frame's `CHECKSUM_COMPLETE` sum for a change that no checksum field balances.
    fn update_frame_sum(&mut self, _change: Sum) {}

    /// How often backends have rejected this SYN.
    fn retries(&self) -> u16 {
        0
    }

    /// Whether the frame was copied to `apilb trace` as it arrived.
    fn traced(&mut self) -> &mut bool;

    /// Makes the frame `length` bytes long, which are about to be written anew.
    fn resize(&mut self, length: usize) -> Result<(), DropReason>;

    /// Has the frame leave for a `hop` that this hook [can send to](Self::can_send_to).
    fn send(&mut self, hop: &Hop) -> Result<(), DropReason>;

    /// Notes that a global function sent the frame, back out of the same interface unless it `is_redirected`.
    fn set_sent(&mut self, is_redirected: bool);

    /// Whether the frame is to leave.
    fn is_sent(&self) -> bool;

    /// Whether it is to leave by a redirect.
    fn is_redirected(&self) -> bool {
        self.is_sent()
    }

    /// The action that sends the frame, or else passes it on to the next program and the host.
    fn action(&self) -> Self::Action;
}
