//! Asks the kernel about programs. aya's queries fail as a whole without `CAP_SYS_ADMIN`.

#![expect(unsafe_code, reason = "raw system calls")]

use std::{ffi::CStr, io, os::fd::AsRawFd as _};

use aya_obj::generated::{bpf_attach_type, bpf_cmd, bpf_prog_info};
use lb_common::net::Hop;

use super::{Point, sys};

/// `BPF_MPROG_MAX`, which the kernel's headers do not export.
const MAX_TCX_PROGRAMS: u32 = 64;

/// The ids of the TCX programs, in the order in which they run. Before Linux 6.6 there are none.
pub(super) fn tcx_programs(interface: u32, point: Point) -> io::Result<Vec<u32>> {
    Ok(query_tcx(interface, point)?.unwrap_or_default())
}

pub(super) fn has_tcx() -> bool {
    !matches!(query_tcx(Hop::LOOPBACK.interface, Point::Ingress), Ok(None))
}

/// `None` on a kernel without TCX.
fn query_tcx(interface: u32, point: Point) -> io::Result<Option<Vec<u32>>> {
    let direction = match point {
        Point::Egress => bpf_attach_type::BPF_TCX_EGRESS,
        _ => bpf_attach_type::BPF_TCX_INGRESS,
    };
    let mut ids = vec![0; MAX_TCX_PROGRAMS as usize];
    let mut query = sys::attributes();
    query.query.__bindgen_anon_1.target_ifindex = interface;
    query.query.attach_type = direction as u32;
    query.query.prog_ids = ids.as_mut_ptr() as u64;
    query.query.__bindgen_anon_2.count = MAX_TCX_PROGRAMS;
    // SAFETY: `ids` has room for `count` entries.
    match unsafe { sys::bpf(bpf_cmd::BPF_PROG_QUERY, &mut query) } {
        // SAFETY: any bytes are a valid number.
        Ok(_) => ids.truncate(unsafe { query.query.__bindgen_anon_2.count } as usize),
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => return Ok(None),
        Err(error) => return Err(error),
    }
    Ok(Some(ids))
}

/// A program's name, if it has one and we may see it.
pub(super) fn program_name(id: u32) -> Option<String> {
    let (mut open, mut ask) = (sys::attributes(), sys::attributes());
    open.__bindgen_anon_6.__bindgen_anon_1.prog_id = id;
    // SAFETY: there is no pointer, and the command returns a descriptor.
    let program = unsafe { sys::bpf_open(bpf_cmd::BPF_PROG_GET_FD_BY_ID, &mut open) }.ok()?;
    // SAFETY: it has only numbers.
    let mut info: bpf_prog_info = unsafe { std::mem::zeroed() };
    ask.info.bpf_fd = program.as_raw_fd().cast_unsigned();
    ask.info.info_len = size_of_val(&info).try_into().ok()?;
    ask.info.info = (&raw mut info) as u64;
    // SAFETY: `info` has that length, and the pointers in it are null.
    unsafe { sys::bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut ask) }.ok()?;
    let name = CStr::from_bytes_until_nul(bytemuck::cast_slice(&info.name)).ok()?;
    (!name.is_empty()).then(|| name.to_string_lossy().into_owned())
}
