//! Ways to cause a fault and to observe its effect. None affects more than the test's own agent.

pub mod clients;
pub mod commands;
pub mod fifo;
pub mod interceptor;
pub mod observe;
pub mod ptrace;
pub mod resolver;
mod seccomp;
pub mod steps;
pub mod syscall;
