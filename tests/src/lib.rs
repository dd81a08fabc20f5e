//! Small networks of namespaces on which apilb runs for real: for the tests, the demo and the benchmark.
//!
//! Every host has only documentation addresses and no default route. Everything here needs root,
//! and panics with the cause if a step fails.

#![expect(clippy::missing_panics_doc, reason = "a panic is how every step here fails")]

mod agent;
mod api;
mod assembly;
mod backend;
mod cable;
mod client;
mod deadline;
mod delay;
mod exchange;
mod fanout;
mod fleet;
mod flood;
mod hacluster;
mod juju;
mod kernel;
pub mod kubeadm;
mod kubernetes;
mod lab;
mod load;
mod network;
mod node;
mod pair;
mod paths;
mod pki;
mod process;
mod replay;
mod sandbox;
mod stand_ins;
mod traffic;
mod turn;
mod vrrp;
mod watch;

pub use agent::Agent;
pub use api::{Api, REQUEST_TIMEOUT};
pub use assembly::Verdict;
pub use backend::Backend;
pub use cable::{Cable, Medium};
pub use client::Stream;
pub use deadline::{Deadline, TIMEOUT, stretched, wait_until, wait_up_to};
pub use delay::Delay;
pub use exchange::Exchange;
pub use fanout::{Fanout, Watched};
pub use fleet::Fleet;
pub use flood::{Flood, Stray};
pub use hacluster::Hacluster;
pub use juju::Juju;
pub use kernel::{
    CHECKSUM_COMPLETE, Program, XDP_DROP, XDP_PASS, XDP_REDIRECT, XDP_TX, detach_link,
};
pub use kubernetes::Cluster;
pub use lab::Lab;
pub use load::{Attempt, Load, Outcome};
pub use network::{Family, Host, Subnet, Wire};
pub use node::Cgroup;
pub use pair::Pair;
pub use paths::Carrier;
pub use process::{Output, Process, next_layout_binary, python, released_binary, sibling};
pub use replay::Replay;
pub use sandbox::{Sandbox, remove_leftovers};
pub use vrrp::DEPLOY;
pub use watch::Watch;

/// A mebibyte.
pub const MIB: usize = 1 << 20;

/// The former name of [`TIMEOUT`].
#[deprecated = "use `TIMEOUT`"]
pub const PATIENCE: std::time::Duration = TIMEOUT;
