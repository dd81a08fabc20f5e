//! What happens to a frame, written once for both hooks and both address families.
//!
//! [`ingress`] runs the prefilter, then tries the [`fast_path`]. On the slow path, it looks the tuple
//! up in conntrack, has [`admit`] create an entry for a SYN, and has [`forward`] apply NAT and send.
//! [`direct`] and [`handed_over`] have what direct return adds at its two nodes. [`guard`] tracks
//! connections that are not balanced.

pub(crate) mod admit;
pub(crate) mod direct;
pub(crate) mod egress;
pub(crate) mod fast_path;
pub(crate) mod forward;
pub(crate) mod guard;
pub(crate) mod handed_over;
pub(crate) mod icmp;
pub(crate) mod ingress;
mod interface_cache;
pub(crate) mod local;
mod mtu;
pub(crate) mod next_hop;
pub(crate) mod policy;
pub(crate) mod retry;
mod steps;
pub(crate) mod tunnel;

pub(crate) use steps::{HookSteps, Steps, TcSteps};
