//! Small networks of namespaces on which apilb runs for real: for the tests, the demo and the benchmark.
//!
//! Every host has only documentation addresses and no default route. Everything here needs root,
//! and panics with the cause if a step fails.

#![expect(clippy::missing_panics_doc, reason = "a panic is how every step here fails")]

mod agent;
mod api;
mod assembly;
mod backend;
mod client;
mod flood;
mod juju;
mod kernel;
mod kubernetes;
mod lab;
mod load;
mod network;
mod node;
mod pair;
mod process;
mod replay;
mod sandbox;
mod traffic;
mod turn;
mod vrrp;
mod watch;

use std::time::{Duration, Instant};

pub use agent::Agent;
pub use api::Api;
pub use backend::Backend;
pub use client::Stream;
pub use flood::{Flood, Stray};
pub use juju::Juju;
pub use kernel::{CHECKSUM_COMPLETE, Program, XDP_DROP, XDP_PASS, XDP_TX};
pub use kubernetes::Cluster;
pub use lab::Lab;
pub use load::{Attempt, Load, Outcome};
pub use network::{Family, Host, Subnet, Wire};
pub use node::Cgroup;
pub use pair::Pair;
pub use process::{Output, Process, released_binary, sibling};
pub use replay::Replay;
pub use sandbox::{Sandbox, remove_leftovers};
pub use vrrp::DEPLOY;
pub use watch::Watch;

/// A mebibyte.
pub const MIB: usize = 1 << 20;

/// How long anything may take before it counts as never.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Waits until `condition` holds, and panics with `what` if it does not in time.
#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    wait_up_to(PATIENCE, what, condition);
}

/// The same for what takes longer than [`PATIENCE`].
#[track_caller]
pub fn wait_up_to(patience: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + patience;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
