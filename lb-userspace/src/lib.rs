//! apilb's agent and command line. `docs/architecture.md` shows how the modules fit together.

mod agent;
mod cli;
mod config;
mod control;
mod datapath;
mod health;
mod help;
mod host;
mod plan;
mod sources;
mod state_dir;
mod status;

pub use cli::main;
