//! How others reach the agent: the control socket and the HTTP endpoints.

pub mod control;
mod metrics;
pub mod web;
