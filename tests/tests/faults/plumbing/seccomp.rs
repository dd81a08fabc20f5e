//! Seccomp filters with user notification, as in `seccomp_unotify(2)`.

#![expect(unsafe_code, reason = "raw system calls")]

use std::{
    io,
    mem::{self, offset_of},
    os::fd::{AsFd as _, AsRawFd as _, FromRawFd as _, OwnedFd, RawFd},
};

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, c_long, seccomp_data, seccomp_notif,
    sock_filter,
};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// The system calls that a filter stops.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pattern {
    Syscall(c_long),
    /// `bpf(2)` with this command.
    Bpf(u32),
}

impl Pattern {
    pub(super) fn matches(self, data: &seccomp_data) -> bool {
        match self {
            Self::Syscall(number) => number == c_long::from(data.nr),
            Self::Bpf(command) => {
                libc::SYS_bpf == c_long::from(data.nr) && data.args[0] == u64::from(command)
            }
        }
    }

    /// Classic BPF that notifies on a match, and otherwise falls through.
    fn compile(self) -> Vec<sock_filter> {
        let load =
            |offset: usize| instruction(BPF_LD | BPF_W | BPF_ABS, offset.try_into().unwrap());
        let skip_unless = |value, jf| sock_filter { jf, ..instruction(BPF_JMP | BPF_JEQ, value) };
        let number = load(offset_of!(seccomp_data, nr));
        let notify = instruction(BPF_RET, libc::SECCOMP_RET_USER_NOTIF);
        match self {
            Self::Syscall(wanted) => {
                vec![number, skip_unless(wanted.try_into().unwrap(), 1), notify]
            }
            Self::Bpf(command) => vec![
                number,
                skip_unless(libc::SYS_bpf.try_into().unwrap(), 3),
                // The first argument's low half, on a little-endian machine.
                load(offset_of!(seccomp_data, args)),
                skip_unless(command, 1),
                notify,
            ],
        }
    }
}

fn instruction(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code.try_into().unwrap(), jt: 0, jf: 0, k }
}

/// The supervisor's end of a filter. Once it is dropped, the filtered calls fail.
pub(super) struct Listener(OwnedFd);

impl Listener {
    /// Filters the calling thread, and the threads and processes that it starts, for good.
    pub(super) fn install(patterns: impl Iterator<Item = Pattern>) -> Self {
        let mut code: Vec<_> = patterns.flat_map(Pattern::compile).collect();
        code.push(instruction(BPF_RET, libc::SECCOMP_RET_ALLOW));
        let program =
            libc::sock_fprog { len: code.len().try_into().unwrap(), filter: code.as_mut_ptr() };
        // SAFETY: the program and its code outlive the call, which copies them.
        let descriptor = unsafe {
            libc::syscall(
                libc::SYS_seccomp,
                libc::SECCOMP_SET_MODE_FILTER,
                libc::SECCOMP_FILTER_FLAG_NEW_LISTENER,
                &raw const program,
            )
        };
        assert!(
            descriptor >= 0,
            "these tests need seccomp user notification, and no outer supervisor: {}",
            io::Error::last_os_error()
        );
        // SAFETY: the descriptor is new, and ours alone.
        Self(unsafe { OwnedFd::from_raw_fd(RawFd::try_from(descriptor).unwrap()) })
    }

    /// Waits for the next stopped call. `None` once every filtered thread has ended.
    pub(super) fn receive(&self) -> Option<seccomp_notif> {
        loop {
            let mut waiting = [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)];
            if poll(&mut waiting, PollTimeout::NONE).is_err() {
                continue;
            }
            if waiting[0].revents()?.contains(PollFlags::POLLHUP) {
                return None;
            }
            // SAFETY: the struct holds only integers, and the kernel wants it zeroed.
            let mut call: seccomp_notif = unsafe { mem::zeroed() };
            // SAFETY: the request writes one such struct. It fails if a signal has ended the call.
            if unsafe {
                libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call)
            } == 0
            {
                return Some(call);
            }
        }
    }

    /// Lets a stopped call run, unless its thread has died meanwhile.
    pub(super) fn resume(&self, id: u64) {
        let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE.try_into().unwrap();
        let response = libc::seccomp_notif_resp { id, val: 0, error: 0, flags };
        // SAFETY: the request reads one such struct.
        unsafe {
            libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const response);
        }
    }
}
