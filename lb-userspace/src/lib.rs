//! apilb's agent and command line. `docs/architecture.md` shows how the modules fit together.

mod agent;
mod cli;
mod config;
mod connections;
mod control;
mod datapath;
mod discovery;
mod doctor;
mod health;
mod help;
mod host;
mod https;
mod import;
mod input;
mod juju;
mod machine;
mod peers;
mod plan;
mod reset;
mod sources;
mod state_dir;
mod status;
mod trace;
mod web;

pub use cli::main;
