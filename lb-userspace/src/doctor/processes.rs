//! The proxies and the keepalived that run in this network namespace.

use std::{
    collections::BTreeSet,
    fs,
    io::ErrorKind,
    os::unix::fs::MetadataExt as _,
    path::{Path, PathBuf},
};

use super::Finding;
use crate::host::machine::{Machine, Socket};

/// The programs that apilb replaces.
pub(super) const PROXIES: [&str; 3] = ["haproxy", "nginx", "openresty"];
pub(super) const KEEPALIVED: &str = "keepalived";

pub(super) struct Process {
    pub id: u32,
    pub program: &'static str,
    pub arguments: Vec<String>,
    /// The inodes of its sockets.
    pub sockets: BTreeSet<u64>,
}

impl Process {
    fn read(id: u32, program: &'static str) -> Self {
        let mut this = Self { id, program, arguments: Vec::new(), sockets: BTreeSet::new() };
        let line = fs::read(this.path("cmdline")).unwrap_or_default();
        this.arguments = String::from_utf8_lossy(&line).split('\0').map(str::to_owned).collect();
        let inode = |descriptor: fs::DirEntry| {
            let target = fs::read_link(descriptor.path()).ok()?;
            target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse::<u64>().ok()
        };
        let descriptors = fs::read_dir(this.path("fd")).into_iter().flatten().flatten();
        this.sockets = descriptors.filter_map(inode).collect();
        this
    }

    /// An entry of its directory in `/proc`.
    pub(super) fn path(&self, entry: &str) -> PathBuf {
        format!("/proc/{}/{entry}", self.id).into()
    }

    pub(super) fn is_proxy(&self) -> bool {
        PROXIES.contains(&self.program)
    }

    pub(super) fn sockets<'a>(&self, machine: &'a Machine) -> impl Iterator<Item = &'a Socket> {
        machine.sockets.iter().filter(|socket| self.sockets.contains(&socket.inode))
    }
}

/// A process that we may not look at is a finding.
pub(super) fn list(findings: &mut Vec<Finding>) -> Vec<Process> {
    let namespace = |process: &Path| fs::metadata(process.join("ns/net")).map(|file| file.ino());
    let own = namespace(Path::new("/proc/self")).ok();
    let (mut processes, mut hidden) = (Vec::new(), BTreeSet::new());
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Ok(id) = entry.file_name().to_string_lossy().parse() else { continue };
        let name = fs::read_to_string(entry.path().join("comm")).unwrap_or_default();
        let mut programs = PROXIES.into_iter().chain([KEEPALIVED]);
        let Some(program) = programs.find(|program| *program == name.trim()) else { continue };
        match namespace(&entry.path()) {
            Ok(theirs) if Some(theirs) == own => processes.push(Process::read(id, program)),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                hidden.insert(program);
            }
            _ => {}
        }
    }
    for program in hidden {
        let check = if program == KEEPALIVED { KEEPALIVED } else { "clients" };
        let message = format!("cannot look at the running {program}");
        findings.push(Finding::note(check, message, "run it as root, on the host itself"));
    }
    processes
}
