//! The system calls that a test can intercept, and what a stopped one is about to act on.

use std::{
    ffi::{CStr, OsStr},
    fs::{self, File},
    mem::offset_of,
    os::unix::{ffi::OsStrExt as _, fs::FileExt as _},
    path::Path,
};

use aya::maps::MapInfo;
use aya_obj::generated::{bpf_attr__bindgen_ty_4 as ProgLoadAttr, bpf_cmd};
use libc::seccomp_notif;

use super::seccomp::Pattern;

/// A system call with its variants, or a command of `bpf(2)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Syscall {
    Fsync,
    Membarrier,
    NetlinkSend,
    Rename,
    Unlink,
    LinkCreate,
    LinkDetach,
    LinkUpdate,
    MapUpdate,
    ObjPin,
    ProgLoad,
    ProgQuery,
    TestRun,
}

impl Syscall {
    /// The calls that wait while another process holds the RTNL lock.
    pub(crate) const RTNL: [Self; 5] =
        [Self::NetlinkSend, Self::LinkCreate, Self::LinkDetach, Self::LinkUpdate, Self::ProgQuery];

    pub(super) fn patterns(self) -> Vec<Pattern> {
        let plain = |numbers: &[_]| numbers.iter().copied().map(Pattern::Syscall).collect();
        let bpf = |commands: &[bpf_cmd]| {
            commands.iter().map(|&command| Pattern::Bpf(command as u32)).collect()
        };
        match self {
            Self::Fsync => plain(&[libc::SYS_fsync, libc::SYS_fdatasync]),
            Self::Membarrier => plain(&[libc::SYS_membarrier]),
            Self::NetlinkSend => plain(&[libc::SYS_sendto, libc::SYS_sendmsg]),
            Self::Rename => plain(&[
                #[cfg(target_arch = "x86_64")]
                libc::SYS_rename,
                libc::SYS_renameat,
                libc::SYS_renameat2,
            ]),
            Self::Unlink => plain(&[
                #[cfg(target_arch = "x86_64")]
                libc::SYS_unlink,
                libc::SYS_unlinkat,
            ]),
            Self::LinkCreate => bpf(&[bpf_cmd::BPF_LINK_CREATE]),
            Self::LinkDetach => bpf(&[bpf_cmd::BPF_LINK_DETACH]),
            Self::LinkUpdate => bpf(&[bpf_cmd::BPF_LINK_UPDATE]),
            Self::MapUpdate => bpf(&[bpf_cmd::BPF_MAP_UPDATE_ELEM, bpf_cmd::BPF_MAP_UPDATE_BATCH]),
            Self::ObjPin => bpf(&[bpf_cmd::BPF_OBJ_PIN]),
            Self::ProgLoad => bpf(&[bpf_cmd::BPF_PROG_LOAD]),
            Self::ProgQuery => bpf(&[bpf_cmd::BPF_PROG_QUERY]),
            Self::TestRun => bpf(&[bpf_cmd::BPF_PROG_TEST_RUN]),
        }
    }
}

/// A call that has been stopped before it took effect.
pub(crate) struct Call {
    pub syscall: Syscall,
    /// The name of the file, map or program that it acts on. Empty for other calls.
    pub object: String,
    pub is_on_main_thread: bool,
    /// Whether it gives a link the program that the link has, as each check of the hooks does.
    pub keeps_program: bool,
    thread: Thread,
    /// Its second argument, which for `bpf(2)` is the address of the attributes.
    attributes: u64,
}

impl Call {
    /// `None` if it is none of `wanted`, or if its thread has died.
    pub(super) fn decode(notice: &seccomp_notif, wanted: &[Syscall]) -> Option<Self> {
        let is_it =
            |syscall: &Syscall| syscall.patterns().iter().any(|one| one.matches(&notice.data));
        let syscall = wanted.iter().copied().find(is_it)?;
        let (thread, [first, second, ..]) = (Thread(notice.pid), notice.data.args);
        let object = match syscall {
            Syscall::NetlinkSend if !thread.is_netlink_socket(first)? => return None,
            Syscall::Fsync => file_name(&fs::read_link(thread.path(&format!("fd/{first}"))).ok()?)?,
            // The `at` variants take a directory's descriptor before the path.
            Syscall::Rename | Syscall::Unlink => {
                thread.name_at(first).or_else(|| thread.name_at(second))?
            }
            // The attributes of these two start with the path and with the map's descriptor.
            Syscall::ObjPin => thread.name_at(u64::from_ne_bytes(thread.read(second)?))?,
            Syscall::MapUpdate if first == bpf_cmd::BPF_MAP_UPDATE_ELEM as u64 => {
                thread.map_name(u32::from_ne_bytes(thread.read(second)?))?
            }
            Syscall::ProgLoad => thread
                .name_at(second + offset_of!(ProgLoadAttr, prog_name) as u64)
                .unwrap_or_default(),
            _ => String::new(),
        };
        Some(Self {
            syscall,
            object,
            keeps_program: syscall == Syscall::LinkUpdate && thread.keeps_program(second)?,
            is_on_main_thread: thread.field("status", "Tgid:")? == thread.0,
            thread,
            attributes: second,
        })
    }

    /// Overwrites the first instruction of the program that the call is about to load.
    pub(crate) fn spoil_program(&self, instruction: [u8; 8]) {
        let field = self.attributes + offset_of!(ProgLoadAttr, insns) as u64;
        let code = u64::from_ne_bytes(self.thread.read(field).unwrap());
        let memory = File::options().write(true).open(self.thread.path("mem")).unwrap();
        memory.write_all_at(&instruction, code).unwrap();
    }
}

fn file_name(path: &Path) -> Option<String> {
    Some(path.file_name()?.to_string_lossy().into_owned())
}

/// A stopped thread, seen through `/proc`.
struct Thread(u32);

impl Thread {
    fn path(&self, file: &str) -> String {
        format!("/proc/{}/{file}", self.0)
    }

    fn field(&self, file: &str, label: &str) -> Option<u32> {
        let text = fs::read_to_string(self.path(file)).ok()?;
        text.lines().find_map(|line| line.strip_prefix(label)?.trim().parse().ok())
    }

    /// What lies beyond the end of a mapping reads as zeros.
    fn read<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        File::open(self.path("mem")).ok()?.read_at(&mut bytes, address).ok()?;
        Some(bytes)
    }

    /// The last path component of the C string at `address`.
    fn name_at(&self, address: u64) -> Option<String> {
        let bytes: [u8; 512] = self.read(address)?;
        file_name(OsStr::from_bytes(CStr::from_bytes_until_nul(&bytes).ok()?.to_bytes()).as_ref())
    }

    fn map_name(&self, descriptor: u32) -> Option<String> {
        let map = MapInfo::from_id(self.field(&format!("fdinfo/{descriptor}"), "map_id:")?).ok()?;
        map.name_as_str().map(str::to_owned)
    }

    /// The attributes of a link's update start with its descriptor and the new program's.
    fn keeps_program(&self, attributes: u64) -> Option<bool> {
        let program_id = |address| {
            self.field(&format!("fdinfo/{}", u32::from_ne_bytes(self.read(address)?)), "prog_id:")
        };
        Some(program_id(attributes)? == program_id(attributes + 4)?)
    }

    fn is_netlink_socket(&self, descriptor: u64) -> Option<bool> {
        let mut protocol = [0; 32];
        let path = self.path(&format!("fd/{descriptor}"));
        rustix::fs::getxattr(path, "system.sockprotoname", &mut protocol).ok()?;
        Some(protocol.starts_with(b"NETLINK"))
    }
}
