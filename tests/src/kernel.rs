//! The `bpf` system call. aya's test run can set no flag and runs only programs that aya loaded, and
//! aya loads nothing but ELF files.

#![expect(unsafe_code, reason = "a raw system call")]

use std::{
    io,
    os::fd::{AsFd as _, AsRawFd, FromRawFd as _, OwnedFd, RawFd},
    time::Duration,
};

use aya::{maps::MapType, programs::loaded_programs};

const BPF_MAP_CREATE: libc::c_int = 0;
const BPF_MAP_UPDATE_ELEM: libc::c_int = 2;
const BPF_PROG_LOAD: libc::c_int = 5;
const BPF_PROG_TEST_RUN: libc::c_int = 10;
const BPF_LINK_CREATE: libc::c_int = 28;
const XDP_FLAGS_DRV_MODE: u32 = 1 << 2;
const BPF_PROG_TYPE_XDP: u32 = 6;
const BPF_XDP: u32 = 37;
/// Gives the frame its sum as some NICs do, and fails the run if the program leaves that wrong.
pub const CHECKSUM_COMPLETE: u32 = 1 << 2;

// `enum xdp_action`, which aya-obj's bindings lack.
pub(crate) const XDP_ABORTED: i32 = 0;
/// The XDP action that drops the frame.
pub const XDP_DROP: i32 = 1;
/// The XDP action that hands the frame to the host's stack.
pub const XDP_PASS: i32 = 2;
/// The XDP action that sends the frame back out of its interface.
pub const XDP_TX: i32 = 3;

/// The `test` arm of `union bpf_attr`.
#[derive(Default)]
#[repr(C)]
struct TestRun {
    program: RawFd,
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

/// The arm for `BPF_PROG_LOAD`.
#[derive(Default)]
#[repr(C)]
struct Load {
    kind: u32,
    count: u32,
    instructions: u64,
    license: u64,
    unused: [u32; 5],
    flags: u32,
    name: [u8; 16],
    interface: u32,
    attach_type: u32,
}

/// # Safety
///
/// `attributes` must be the start of the command's arm, and each pointer in it must be valid.
unsafe fn bpf<T>(command: libc::c_int, attributes: &mut T) -> io::Result<RawFd> {
    // SAFETY: the caller's promise.
    let status =
        unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attributes, size_of::<T>()) };
    RawFd::try_from(status).ok().filter(|status| *status >= 0).ok_or_else(io::Error::last_os_error)
}

fn narrow(size: usize) -> u32 {
    size.try_into().expect("too large for the kernel")
}

/// An array with one entry.
pub(crate) fn cell(kind: MapType, value: &[u8]) -> io::Result<OwnedFd> {
    let key = 0_u32;
    // SAFETY: creation takes no pointer, and returns a new descriptor.
    let map = unsafe {
        OwnedFd::from_raw_fd(bpf(BPF_MAP_CREATE, &mut [kind as u32, 4, narrow(value.len()), 1])?)
    };
    let descriptor = map.as_raw_fd().cast_unsigned().into();
    // SAFETY: the key and the value have the sizes that the map was made with.
    unsafe {
        bpf(BPF_MAP_UPDATE_ELEM, &mut [descriptor, &raw const key as u64, value.as_ptr() as u64])
    }?;
    Ok(map)
}

/// A program in the kernel, to be run on frames of our making.
pub struct Program(OwnedFd);

impl Program {
    /// The program with this id.
    pub fn by_id(id: u64) -> Self {
        let info = loaded_programs().flatten().find(|info| u64::from(info.id()) == id);
        let program = info.expect("the program is not loaded").fd().expect("cannot open a program");
        Self(program.as_fd().try_clone_to_owned().expect("cannot copy a descriptor"))
    }

    /// Loads an XDP program.
    pub(crate) fn load(instructions: &[u64], flags: u32) -> io::Result<Self> {
        let mut attributes = Load {
            kind: BPF_PROG_TYPE_XDP,
            count: narrow(instructions.len()),
            instructions: instructions.as_ptr() as u64,
            license: c"Dual MIT/GPL".as_ptr() as u64,
            flags,
            attach_type: BPF_XDP,
            ..Load::default()
        };
        // SAFETY: both pointers outlive the call, which returns a new descriptor.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(bpf(BPF_PROG_LOAD, &mut attributes)?) }))
    }

    /// Attaches it as native XDP to an interface of the calling thread's host, until the link is dropped.
    pub fn attach(&self, interface: u32) -> OwnedFd {
        let mut attributes =
            [self.as_raw_fd().cast_unsigned(), interface, BPF_XDP, XDP_FLAGS_DRV_MODE];
        // SAFETY: it takes no pointer, and returns a new descriptor.
        unsafe {
            OwnedFd::from_raw_fd(
                bpf(BPF_LINK_CREATE, &mut attributes).expect("cannot attach to XDP"),
            )
        }
    }

    /// Returns the action and the frame afterwards.
    ///
    /// # Errors
    ///
    /// If the kernel refuses the frame, the context or a flag.
    pub fn run(&self, frame: &[u8], context: &[u32], flags: u32) -> io::Result<(i32, Vec<u8>)> {
        let mut out = vec![0; frame.len() + 256];
        let action = self.test(frame, context, flags, 1, Some(&mut out))?.action;
        Ok((action, out))
    }

    /// Runs an XDP program `repeat` times on one buffer, which is not restored in between. Returns
    /// the last action, the frame afterwards, and the mean time of a run by the kernel's clock.
    pub fn time(&self, frame: &[u8], interface: u32, repeat: u32) -> (i32, Vec<u8>, Duration) {
        let mut out = vec![0; frame.len() + 256];
        let result = self.test(frame, &xdp_context(frame, interface), 0, repeat, Some(&mut out));
        let result = result.expect("cannot run an XDP program");
        (result.action, out, Duration::from_nanos(result.duration.into()))
    }

    fn test(
        &self,
        frame: &[u8],
        context: &[u32],
        flags: u32,
        repeat: u32,
        mut out: Option<&mut Vec<u8>>,
    ) -> io::Result<TestRun> {
        let mut attributes = TestRun {
            program: self.as_raw_fd(),
            size_in: narrow(frame.len()),
            size_out: out.as_ref().map_or(0, |out| narrow(out.len())),
            data_in: frame.as_ptr() as u64,
            data_out: out.as_mut().map_or(0, |out| out.as_mut_ptr() as u64),
            repeat,
            context_size_in: narrow(size_of_val(context)),
            context_in: context.as_ptr() as u64,
            flags,
            ..TestRun::default()
        };
        // SAFETY: each pointer has the size that is given with it, and outlives the call.
        unsafe { bpf(BPF_PROG_TEST_RUN, &mut attributes) }?;
        if let Some(out) = out {
            out.truncate(attributes.size_out as usize);
        }
        Ok(attributes)
    }
}

impl AsRawFd for Program {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// A `struct xdp_md`. The kernel looks for the interface in the calling thread's namespace.
fn xdp_context(frame: &[u8], interface: u32) -> [u32; 6] {
    [0, narrow(frame.len()), 0, interface, 0, 0]
}
