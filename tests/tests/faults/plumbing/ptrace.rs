//! Stops one thread of the agent, which no signal can do.

use std::fs;

use nix::{
    sys::{
        ptrace::{self, Options},
        wait::{WaitPidFlag, waitpid},
    },
    unistd::Pid,
};
use testbed::{Agent, wait_until};

/// The thread runs again when this is dropped, which the same thread of the test must do.
pub(crate) struct StoppedThread(Pid);

impl StoppedThread {
    pub(crate) fn new(agent: &Agent, name: &str) -> Self {
        let mut tasks =
            fs::read_dir(format!("/proc/{}/task", agent.process.id())).unwrap().flatten();
        let task = tasks
            .find(|task| {
                fs::read_to_string(task.path().join("comm")).is_ok_and(|comm| comm.trim() == name)
            })
            .unwrap_or_else(|| panic!("the agent has no thread named `{name}`"));
        let id = Pid::from_raw(task.file_name().to_string_lossy().parse().unwrap());
        ptrace::seize(id, Options::empty()).expect("this test needs ptrace(2)");
        // Outside a system call it may hold the allocator's lock, and so stop other threads too.
        wait_until("the thread stops in a system call", || {
            ptrace::interrupt(id).unwrap();
            waitpid(id, Some(WaitPidFlag::__WALL)).unwrap();
            let is_in_call =
                !fs::read_to_string(task.path().join("syscall")).unwrap().starts_with("-1");
            if !is_in_call {
                ptrace::cont(id, None).unwrap();
            }
            is_in_call
        });
        Self(id)
    }
}

impl Drop for StoppedThread {
    fn drop(&mut self) {
        // It fails only if the agent is gone.
        let _ = ptrace::detach(self.0, None);
    }
}
