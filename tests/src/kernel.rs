//! The `bpf` system call. aya's test run can set no flag and runs only programs that aya loaded, and
//! aya loads nothing but ELF files.

#![expect(unsafe_code, reason = "a raw system call")]

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsFd as _, AsRawFd, FromRawFd as _, OwnedFd, RawFd},
        unix::ffi::OsStrExt as _,
    },
    path::Path,
    time::Duration,
};

use aya::{maps::MapType, programs::loaded_programs};
use aya_obj::generated::{
    XDP_FLAGS_DRV_MODE, bpf_attach_type::BPF_XDP, bpf_attr, bpf_cmd, bpf_prog_type,
};

// aya-obj's bindings lack the constants from here on.

/// Gives the frame its sum as some NICs do, and fails the run if the program leaves that wrong.
pub const CHECKSUM_COMPLETE: u32 = 1 << 2;

pub(crate) const XDP_ABORTED: i32 = 0;
/// The XDP action that drops the frame.
pub const XDP_DROP: i32 = 1;
/// The XDP action that hands the frame to the host's stack.
pub const XDP_PASS: i32 = 2;
/// The XDP action that sends the frame back out of its interface.
pub const XDP_TX: i32 = 3;
/// The XDP action that sends the frame out of another interface.
pub const XDP_REDIRECT: i32 = 4;

/// The tc action that lets the next program decide.
pub(crate) const TC_ACT_UNSPEC: i32 = -1;
/// The tc action that accepts the packet, which no later program then sees.
pub(crate) const TC_ACT_OK: i32 = 0;

fn attributes() -> bpf_attr {
    // SAFETY: every arm consists of integers.
    unsafe { std::mem::zeroed() }
}

/// # Safety
///
/// Each pointer in the command's arm of `attributes` must be valid.
unsafe fn bpf(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<RawFd> {
    let (command, size) = (command as libc::c_int, size_of::<bpf_attr>());
    // SAFETY: the caller's promise.
    let status = unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attributes, size) };
    RawFd::try_from(status).ok().filter(|status| *status >= 0).ok_or_else(io::Error::last_os_error)
}

/// # Safety
///
/// As for [`bpf`], and the command must return a new descriptor.
unsafe fn open(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise.
    Ok(unsafe { OwnedFd::from_raw_fd(bpf(command, attributes)?) })
}

fn c_path(path: &Path) -> CString {
    CString::new(path.as_os_str().as_bytes()).expect("a path holds no NUL")
}

/// Detaches a pinned link now. Merely unpinned, it would stay attached for as long as it is open.
pub fn detach_link(pin: &Path) {
    let (path, mut get, mut detach) = (c_path(pin), attributes(), attributes());
    get.__bindgen_anon_4.pathname = path.as_ptr() as u64;
    // SAFETY: the path outlives the call.
    let link = unsafe { open(bpf_cmd::BPF_OBJ_GET, &mut get) }.expect("cannot open a pinned link");
    detach.link_detach.link_fd = link.as_raw_fd().cast_unsigned();
    // SAFETY: it takes no pointer.
    unsafe { bpf(bpf_cmd::BPF_LINK_DETACH, &mut detach) }.expect("cannot detach a link");
}

fn narrow(size: usize) -> u32 {
    size.try_into().expect("too large for the kernel")
}

/// An array with one entry.
pub(crate) fn cell(kind: MapType, value: &[u8]) -> io::Result<OwnedFd> {
    let (key, mut create, mut update) = (0_u32, attributes(), attributes());
    create.__bindgen_anon_1.map_type = kind as u32;
    create.__bindgen_anon_1.key_size = narrow(size_of_val(&key));
    create.__bindgen_anon_1.value_size = narrow(value.len());
    create.__bindgen_anon_1.max_entries = 1;
    // SAFETY: it takes no pointer.
    let map = unsafe { open(bpf_cmd::BPF_MAP_CREATE, &mut create) }?;
    update.__bindgen_anon_2.map_fd = map.as_raw_fd().cast_unsigned();
    update.__bindgen_anon_2.key = &raw const key as u64;
    update.__bindgen_anon_2.__bindgen_anon_1.value = value.as_ptr() as u64;
    // SAFETY: the key and the value have the sizes that the map was made with.
    unsafe { bpf(bpf_cmd::BPF_MAP_UPDATE_ELEM, &mut update) }?;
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
        Self::load_as(bpf_prog_type::BPF_PROG_TYPE_XDP, "", instructions, flags)
    }

    pub(crate) fn load_as(
        kind: bpf_prog_type,
        name: &str,
        instructions: &[u64],
        flags: u32,
    ) -> io::Result<Self> {
        let mut load = attributes();
        // SAFETY: zeroes are a valid value of every arm.
        let arm = unsafe { &mut load.__bindgen_anon_3 };
        arm.prog_type = kind as u32;
        arm.insn_cnt = narrow(instructions.len());
        arm.insns = instructions.as_ptr() as u64;
        arm.license = c"Dual MIT/GPL".as_ptr() as u64;
        arm.prog_flags = flags;
        for (letter, byte) in arm.prog_name.iter_mut().zip(name.bytes()) {
            *letter = libc::c_char::from_ne_bytes([byte]);
        }
        if kind == bpf_prog_type::BPF_PROG_TYPE_XDP {
            arm.expected_attach_type = BPF_XDP as u32;
        }
        // SAFETY: both pointers outlive the call.
        unsafe { open(bpf_cmd::BPF_PROG_LOAD, &mut load) }.map(Self)
    }

    /// Pins it at `path`, on a BPF filesystem.
    pub fn pin(&self, path: &Path) {
        let (path, mut pin) = (c_path(path), attributes());
        pin.__bindgen_anon_4.pathname = path.as_ptr() as u64;
        pin.__bindgen_anon_4.bpf_fd = self.as_raw_fd().cast_unsigned();
        // SAFETY: the path outlives the call.
        unsafe { bpf(bpf_cmd::BPF_OBJ_PIN, &mut pin) }.expect("cannot pin a program");
    }

    /// Attaches it as native XDP to an interface of the calling thread's host, until the link is dropped.
    pub fn attach(&self, interface: u32) -> OwnedFd {
        let mut create = attributes();
        create.link_create.__bindgen_anon_1.prog_fd = self.as_raw_fd().cast_unsigned();
        create.link_create.__bindgen_anon_2.target_ifindex = interface;
        create.link_create.attach_type = BPF_XDP as u32;
        create.link_create.flags = XDP_FLAGS_DRV_MODE;
        // SAFETY: it takes no pointer.
        unsafe { open(bpf_cmd::BPF_LINK_CREATE, &mut create) }.expect("cannot attach to XDP")
    }

    /// Returns the action and the frame afterwards.
    ///
    /// # Errors
    ///
    /// If the kernel refuses the frame, the context or a flag.
    pub fn run(&self, frame: &[u8], context: &[u32], flags: u32) -> io::Result<(i32, Vec<u8>)> {
        self.test(frame, context, flags, 1).map(|(action, out, _)| (action, out))
    }

    /// Runs an XDP program `repeat` times on one buffer, which is not restored in between. Returns
    /// the last action, the frame afterwards, and the mean time of a run by the kernel's clock.
    pub fn time(&self, frame: &[u8], interface: u32, repeat: u32) -> (i32, Vec<u8>, Duration) {
        self.test(frame, &xdp_context(frame, interface), 0, repeat)
            .expect("cannot run an XDP program")
    }

    fn test(
        &self,
        frame: &[u8],
        context: &[u32],
        flags: u32,
        repeat: u32,
    ) -> io::Result<(i32, Vec<u8>, Duration)> {
        let (mut out, mut run) = (vec![0; frame.len() + 256], attributes());
        run.test.prog_fd = self.as_raw_fd().cast_unsigned();
        run.test.data_size_in = narrow(frame.len());
        run.test.data_in = frame.as_ptr() as u64;
        run.test.data_size_out = narrow(out.len());
        run.test.data_out = out.as_mut_ptr() as u64;
        run.test.ctx_size_in = narrow(size_of_val(context));
        run.test.ctx_in = context.as_ptr() as u64;
        run.test.repeat = repeat;
        run.test.flags = flags;
        // SAFETY: each pointer has the size that is given with it, and outlives the call, which
        // answers in the same arm.
        let result = unsafe { bpf(bpf_cmd::BPF_PROG_TEST_RUN, &mut run).map(|_| run.test) }?;
        out.truncate(result.data_size_out as usize);
        Ok((result.retval.cast_signed(), out, Duration::from_nanos(result.duration.into())))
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
