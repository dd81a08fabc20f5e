//! `BPF_PROG_TEST_RUN`. aya's wrapper can set no flag and runs only programs that it loaded.

#![expect(unsafe_code, reason = "a raw system call")]

use std::{
    io,
    os::fd::{AsFd as _, AsRawFd as _},
};

use aya::programs::{ProgramFd, loaded_programs};

const BPF_PROG_TEST_RUN: libc::c_int = 10;
/// Gives the frame its sum as some NICs do, and fails the run if the program leaves that wrong.
pub const CHECKSUM_COMPLETE: u32 = 1 << 2;

/// The `test` arm of `union bpf_attr`.
#[derive(Default)]
#[repr(C)]
struct Attributes {
    program: i32,
    action: i32,
    size_in: u32,
    size_out: u32,
    data_in: u64,
    data_out: u64,
    repeat: u32,
    duration: u32,
    context_size_in: u32,
    context_size_out: u32,
    context_in: u64,
    context_out: u64,
    flags: u32,
    unused: [u32; 3],
}

pub struct Program(ProgramFd);

impl Program {
    pub fn by_id(id: u64) -> Self {
        let info = loaded_programs().flatten().find(|info| u64::from(info.id()) == id);
        Self(info.expect("the program is not loaded").fd().unwrap())
    }

    /// Returns the action and the frame afterwards.
    pub fn run(&self, frame: &[u8], context: &[u32], flags: u32) -> io::Result<(i32, Vec<u8>)> {
        let mut out = vec![0; frame.len() + 256];
        let mut attributes = Attributes {
            program: self.0.as_fd().as_raw_fd(),
            size_in: frame.len().try_into().unwrap(),
            size_out: out.len().try_into().unwrap(),
            data_in: frame.as_ptr() as u64,
            data_out: out.as_mut_ptr() as u64,
            context_size_in: size_of_val(context).try_into().unwrap(),
            context_in: context.as_ptr() as u64,
            flags,
            ..Attributes::default()
        };
        // SAFETY: each pointer has the size that is given with it, and outlives the call.
        let status = unsafe {
            libc::syscall(
                libc::SYS_bpf,
                BPF_PROG_TEST_RUN,
                &raw mut attributes,
                size_of::<Attributes>(),
            )
        };
        if status != 0 {
            return Err(io::Error::last_os_error());
        }
        out.truncate(attributes.size_out as usize);
        Ok((attributes.action, out))
    }
}
