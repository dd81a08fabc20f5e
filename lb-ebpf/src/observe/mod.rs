//! What the programs tell the operator: counters, log lines and traces.

pub(crate) mod counters;
pub(crate) mod log;
pub(crate) mod trace;
