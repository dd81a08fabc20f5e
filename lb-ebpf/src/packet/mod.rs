//! One view of a frame for both hooks, and the header work that is written against it.

mod compose;
mod glance;
mod offsets;
mod parse;
pub mod plain;
mod quote;
mod rewrite;
mod sockets;
mod steps;
mod tc;
mod window;
mod xdp;

pub use compose::turn_into_syn;
pub use glance::{Glance, glance};
use lb_common::{
    checksum::Sum,
    counters::{DropReason, Path},
    net::{Hop, Tuple},
    tcp::State,
};
pub use parse::{Segment, arrival};
pub use plain::Plain;
pub use quote::Quote;
pub use rewrite::spend_hop;
pub use sockets::Receiver;
pub use steps::Steps;
pub use tc::Tc;
use window::Window;
pub use xdp::Xdp;

use crate::{
    kernel::narrow,
    report::{Attempt, Outcome},
};

/// A frame at a hook.
pub trait Packet: Steps {
    /// What the kernel expects back.
    type Action;

    /// The action that discards the frame.
    const DROP: Self::Action;

    /// The counter of what this hook forwards.
    const PATH: Path;

    /// Whether tc comes after this hook, to take what it cannot finish.
    const CAN_DEFER: bool;

    /// The length of the whole frame.
    fn len(&self) -> usize;

    /// Whether the frame has so many bytes.
    fn is_at_least(&self, length: usize) -> bool {
        self.len() >= length
    }

    /// The length of the longest IP packet that the segment will leave as.
    fn longest(&self, segment: &Segment) -> u32 {
        segment.end - narrow(offsets::ethernet::LEN)
    }

    /// The `N` bytes at `offset`, if they exist. It ends with the next call that takes `&mut self`.
    fn window<const N: usize>(&self, offset: usize) -> Option<Window<'_, N>>;

    /// Lets [`window`](Self::window) reach up to `end`, where a driver left headers in a fragment.
    fn expose(&mut self, _end: usize) {}

    /// The index of the interface that the frame is on.
    fn interface(&self) -> u32;

    /// Whether that is the loopback interface.
    fn is_on_loopback(&self) -> bool {
        false
    }

    /// Whether we have had the frame come in once more.
    fn came_again(&self) -> bool {
        false
    }

    /// A tagged frame belongs to the VLAN's own device, where we see it too if attached.
    fn is_tagged(&self) -> bool {
        false
    }

    /// Whether a frame that came in on [`interface`](Self::interface) is addressed to this host.
    fn is_for_host(&self) -> bool;

    /// Whether this hook can send to `hop`.
    fn reaches(&self, hop: &Hop) -> bool;

    /// The host's socket that would receive `tuple`.
    fn receiver(&self, tuple: &Tuple) -> Receiver;

    /// Accounts for changes in the TCP checksum at `offset`.
    fn update_checksum(
        &mut self,
        offset: usize,
        pseudo_header: Sum,
        header: Sum,
    ) -> Result<(), DropReason>;

    /// Accounts for a change of the frame that no checksum field within it balances.
    fn update_frame_sum(&mut self, _change: Sum) {}

    /// How often backends have turned this SYN away.
    fn retries(&self) -> u16 {
        0
    }

    /// Runs [`shortcut::take`](crate::shortcut::take).
    fn shortcut(&mut self, is_ipv4: bool) -> Attempt;

    /// Runs [`retry::rebuild`](crate::retry::rebuild), at a hook that can.
    fn retry(&mut self, _slot: u32, _state: State, _refused: bool) -> Attempt {
        Attempt::Declined
    }

    /// Runs [`icmp::relay`](crate::icmp::relay), at a hook that can.
    fn relay_icmp(&mut self) -> Result<Outcome, DropReason> {
        Ok(Outcome::Foreign)
    }

    /// Runs [`quote::turn_into_too_big`], at a hook that can, and says whether it did.
    fn turn_into_too_big(&mut self, _segment: &Segment, _mtu: u32) -> bool {
        false
    }

    /// Whether the frame was copied to `apilb trace` as it came.
    fn traced(&mut self) -> &mut bool;

    /// Makes the frame `length` bytes long, which are about to be written anew.
    fn resize(&mut self, length: usize) -> Result<(), DropReason>;

    /// Has the frame leave for a `hop` that this hook [`reaches`](Self::reaches).
    fn send(&mut self, hop: &Hop) -> Result<(), DropReason>;

    /// Whether the frame is to leave.
    fn is_sent(&self) -> bool;

    /// The action that sends the frame, or else passes it on to the next program and the host.
    fn action(&self) -> Self::Action;
}
