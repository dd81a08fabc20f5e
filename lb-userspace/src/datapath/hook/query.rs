//! Asks the kernel about programs. aya's queries fail as a whole without `CAP_SYS_ADMIN`.

#![expect(unsafe_code, reason = "raw system calls")]

use std::{
    ffi::CStr,
    io,
    os::fd::{AsRawFd as _, FromRawFd as _, OwnedFd},
};

use super::Point;

const BPF_PROG_GET_FD_BY_ID: libc::c_int = 13;
const BPF_OBJ_GET_INFO_BY_FD: libc::c_int = 15;
const BPF_PROG_QUERY: libc::c_int = 16;
const BPF_TCX_INGRESS: u32 = 46;
const BPF_TCX_EGRESS: u32 = 47;
/// `BPF_MPROG_MAX`.
const MAX_TCX_PROGRAMS: u32 = 64;
/// Where the name is in `struct bpf_prog_info`.
const NAME: std::ops::Range<usize> = 64..80;

/// The `query` arm of `union bpf_attr`.
#[derive(Default)]
#[repr(C)]
struct Query {
    interface: u32,
    attach_type: u32,
    flags: [u32; 2],
    ids: u64,
    count: u32,
    /// The kernel writes a revision here.
    rest: [u32; 9],
}

/// The `info` arm.
#[repr(C)]
struct Info {
    descriptor: i32,
    length: u32,
    buffer: u64,
}

/// The ids of the TCX programs, in the order in which they run. Before Linux 6.6 there are none.
pub fn tcx_programs(interface: u32, point: Point) -> io::Result<Vec<u32>> {
    let mut ids = vec![0; MAX_TCX_PROGRAMS as usize];
    let mut query = Query {
        interface,
        attach_type: if point == Point::Egress { BPF_TCX_EGRESS } else { BPF_TCX_INGRESS },
        ids: ids.as_mut_ptr() as u64,
        count: MAX_TCX_PROGRAMS,
        ..Query::default()
    };
    // SAFETY: `ids` has room for `count` entries.
    match unsafe { bpf(BPF_PROG_QUERY, &mut query) } {
        Ok(_) => ids.truncate(query.count as usize),
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => ids.clear(),
        Err(error) => return Err(error),
    }
    Ok(ids)
}

/// A program's name, if it has one and we may see it.
pub fn program_name(mut id: u32) -> Option<String> {
    // SAFETY: this command's attribute is the id, and the descriptor is new and ours alone.
    let program = unsafe { OwnedFd::from_raw_fd(bpf(BPF_PROG_GET_FD_BY_ID, &mut id).ok()?) };
    let mut bytes = [0_u8; NAME.end];
    let (descriptor, length) = (program.as_raw_fd(), bytes.len().try_into().ok()?);
    let mut info = Info { descriptor, length, buffer: bytes.as_mut_ptr() as u64 };
    // SAFETY: the buffer has that length, and the pointers in it are null.
    unsafe { bpf(BPF_OBJ_GET_INFO_BY_FD, &mut info) }.ok()?;
    let name = CStr::from_bytes_until_nul(&bytes[NAME]).ok()?;
    (!name.is_empty()).then(|| name.to_string_lossy().into_owned())
}

/// # Safety
///
/// `attributes` must be as much of `union bpf_attr` as the command writes to, with valid pointers.
unsafe fn bpf<T>(command: libc::c_int, attributes: &mut T) -> io::Result<i32> {
    // SAFETY: up to the caller.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command, std::ptr::from_mut(attributes), size_of::<T>())
    };
    i32::try_from(result).ok().filter(|&result| result >= 0).ok_or_else(io::Error::last_os_error)
}
