//! Ways to cause a fault and to observe its effect. None affects more than the test's own agent.

pub(crate) mod clients;
pub(crate) mod commands;
pub(crate) mod fifo;
pub(crate) mod interceptor;
pub(crate) mod observe;
pub(crate) mod ptrace;
pub(crate) mod resolver;
mod seccomp;
pub(crate) mod steps;
pub(crate) mod syscall;
