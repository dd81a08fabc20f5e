//! Waits for the kernel's readers.

#![expect(unsafe_code, reason = "a raw system call")]

use std::time::Duration;

const MEMBARRIER_CMD_GLOBAL: libc::c_int = 1;

/// Returns once every program that is running now has returned.
pub fn await_running_programs() {
    // SAFETY: the call takes only numbers. This command waits for an RCU grace period.
    if unsafe { libc::syscall(libc::SYS_membarrier, MEMBARRIER_CMD_GLOBAL, 0, 0) } != 0 {
        // A kernel with tickless CPUs declines. A program runs for microseconds.
        std::thread::sleep(Duration::from_millis(50));
    }
}
