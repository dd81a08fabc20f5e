//! The system calls that aya lacks.

#![expect(unsafe_code, reason = "raw system calls")]

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsRawFd as _, BorrowedFd, FromRawFd as _, OwnedFd},
        unix::ffi::OsStrExt as _,
    },
    path::Path,
    time::Duration,
};

use aya_obj::generated::{bpf_attr, bpf_cmd};

/// The argument of a `bpf` command, with every option at its default.
pub(super) fn attributes() -> bpf_attr {
    // SAFETY: it has only numbers.
    unsafe { std::mem::zeroed() }
}

/// Makes the `bpf` system call.
///
/// # Safety
///
/// Each pointer that `command` finds in `attributes` must be valid for what it does with it.
pub(super) unsafe fn bpf(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<i32> {
    let (command, attributes) = (command as libc::c_int, std::ptr::from_mut(attributes));
    // SAFETY: up to the caller.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, attributes, size_of::<bpf_attr>()) };
    i32::try_from(result).ok().filter(|&result| result >= 0).ok_or_else(io::Error::last_os_error)
}

/// Makes a `bpf` system call that returns a new descriptor.
///
/// # Safety
///
/// As for [`bpf`], and `command` must be of that kind.
pub(super) unsafe fn bpf_open(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: up to the caller. The descriptor is new, and ours alone.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(command, attributes)?)) }
}

/// Detaches a pinned link now. Merely unpinned, it stays attached for a moment, or for as long as
/// someone has it open.
pub(super) fn detach_link(pin: &Path) -> io::Result<()> {
    let (link, mut detach) = (open_pin(pin)?, attributes());
    detach.link_detach.link_fd = link.as_raw_fd().cast_unsigned();
    // SAFETY: there is no pointer.
    unsafe { bpf(bpf_cmd::BPF_LINK_DETACH, &mut detach) }.map(drop)
}

/// Gives a pinned link another program, in one step.
pub(super) fn update_link(pin: &Path, program: BorrowedFd) -> io::Result<()> {
    let (link, mut update) = (open_pin(pin)?, attributes());
    update.link_update.link_fd = link.as_raw_fd().cast_unsigned();
    update.link_update.__bindgen_anon_1.new_prog_fd = program.as_raw_fd().cast_unsigned();
    // SAFETY: there is no pointer.
    unsafe { bpf(bpf_cmd::BPF_LINK_UPDATE, &mut update) }.map(drop)
}

fn open_pin(pin: &Path) -> io::Result<OwnedFd> {
    let (path, mut get) = (CString::new(pin.as_os_str().as_bytes())?, attributes());
    get.__bindgen_anon_4.pathname = path.as_ptr() as u64;
    // SAFETY: the path outlives the call.
    unsafe { bpf_open(bpf_cmd::BPF_OBJ_GET, &mut get) }
}

/// Runs a program `repeat` times on `frame`, and returns its last result.
pub(super) fn run_program(program: BorrowedFd, frame: &[u8], repeat: u32) -> io::Result<u32> {
    loop {
        let mut run = attributes();
        run.test.prog_fd = program.as_raw_fd().cast_unsigned();
        run.test.data_in = frame.as_ptr() as u64;
        run.test.data_size_in = frame.len().try_into().map_err(io::Error::other)?;
        run.test.repeat = repeat;
        // SAFETY: the kernel only reads the frame, which has that length.
        match unsafe { bpf(bpf_cmd::BPF_PROG_TEST_RUN, &mut run) } {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            // SAFETY: any bytes are a valid number.
            result => return result.map(|_| unsafe { run.test.retval }),
        }
    }
}

/// Returns once every program that is running now has returned.
pub(super) fn await_grace_period() {
    // SAFETY: the call takes only numbers. This command waits for an RCU grace period.
    if unsafe { libc::syscall(libc::SYS_membarrier, libc::MEMBARRIER_CMD_GLOBAL, 0, 0) } != 0 {
        // A kernel with tickless CPUs declines. A program runs for microseconds.
        std::thread::sleep(Duration::from_millis(50));
    }
}
