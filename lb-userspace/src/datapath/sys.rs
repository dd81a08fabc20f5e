//! The one `bpf` command that aya lacks.

#![expect(unsafe_code, reason = "a raw system call")]

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsRawFd as _, FromRawFd as _, OwnedFd},
        unix::ffi::OsStrExt as _,
    },
    path::Path,
};

const BPF_OBJ_GET: libc::c_int = 7;
const BPF_LINK_DETACH: libc::c_int = 34;

/// Detaches a pinned link now. Merely unpinned, it stays attached for a moment, or for as long as
/// someone has it open.
pub fn detach_link(pin: &Path) -> io::Result<()> {
    let path = CString::new(pin.as_os_str().as_bytes())?;
    // SAFETY: this command's attributes are a pointer to a path, and options that may be zero.
    let descriptor = unsafe { bpf(BPF_OBJ_GET, &[path.as_ptr() as u64, 0]) }?;
    // SAFETY: the descriptor is new, and ours alone.
    let link = unsafe { OwnedFd::from_raw_fd(descriptor) };
    // SAFETY: this command's attribute is the descriptor.
    unsafe { bpf(BPF_LINK_DETACH, &link.as_raw_fd()) }.map(drop)
}

/// # Safety
///
/// `attributes` must be the start of `union bpf_attr` for a command that only reads it.
unsafe fn bpf<T>(command: libc::c_int, attributes: &T) -> io::Result<i32> {
    // SAFETY: up to the caller.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command, std::ptr::from_ref(attributes), size_of::<T>())
    };
    i32::try_from(result).ok().filter(|&result| result >= 0).ok_or_else(io::Error::last_os_error)
}
