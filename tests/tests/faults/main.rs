//! What the agent does when its host lets it down: a call that never returns, a kill at the worst
//! moment, a file that it cannot read. The binary has no fail points, so each fault comes from outside.

mod attaching;
mod kernels;
mod layouts;
mod plumbing;
mod reloads;
mod resizing;
mod stalls;
mod state;

use testbed::{Family, Lab, Wire};

/// The XDP wire has the most hooks.
fn xdp_lab() -> Lab {
    Lab::new(Wire::Xdp, Family::V4)
}
