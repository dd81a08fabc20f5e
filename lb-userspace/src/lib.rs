//! apilb's agent and command line.
//!
//! The modules form layers, and each imports only from those below it. `tests/layers.rs` checks
//! that, and `docs/architecture.md` shows how the modules work together.

// 5: the commands.
mod cli;

// 4: the agent, the process that floats the VIP, and the tools that run once.
mod agent;
mod doctor;
mod import;
mod juju;
mod vip;

// 3: all that talks to the kernel, the network or the disk on the agent's behalf.
mod api;
mod datapath;
mod discovery;
mod health;
mod replication;
mod store;

// 2: decisions, as pure functions.
mod plan;

// 1: what the layers above have in common.
mod host;
mod https;
mod model;

// 0: the foundations.
mod config;
mod error;
mod worker;

pub use cli::main;
