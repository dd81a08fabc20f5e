//! How others reach the agent: the control socket and the HTTP endpoints.

pub(crate) mod control;
mod metrics;
pub(crate) mod web;
