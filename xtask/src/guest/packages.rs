//! The packages that make a guest: QEMU, the kernel and the programs, and where each is unpacked.

use std::{
    fs,
    os::unix::process::CommandExt as _,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context as _, Result, ensure};

use crate::{
    apt::Apt,
    arch::Arch,
    shell::{Run as _, command, tools_dir},
};

/// Unpacked beside the emulator even if they are installed, so that each file has one place.
const MACHINE: [&str; 4] = ["qemu-system-common", "qemu-system-data", "busybox-static", "kmod"];

/// The root file system of a guest that cannot run this machine's programs.
const USERLAND: [&str; 19] = [
    "base-files",
    "bash",
    "busybox-static",
    "coreutils",
    "dash",
    "ethtool",
    "grep",
    "iproute2",
    "ipvsadm",
    "kmod",
    "libgcc-s1",
    "mount",
    "netbase",
    "nftables",
    "openssl",
    "sed",
    "tcpdump",
    "util-linux",
    "wireguard-tools",
];

/// The userland's `/etc/passwd`, which the packages' scripts would have made. tcpdump leaves root for its own user.
const USERS: &str = "root:x:0:0::/root:/bin/sh\ntcpdump:x:100:100::/:/bin/false\n";

/// A directory of unpacked programs.
pub(super) struct Tree {
    pub path: PathBuf,
    arch: Arch,
}

impl Tree {
    pub(super) fn program(&self, name: &str) -> Result<PathBuf> {
        let paths = ["usr/bin", "bin"].map(|bin| self.path.join(bin));
        let found = paths.iter().map(|bin| bin.join(name)).find(|path| path.is_file());
        found.with_context(|| format!("{} lacks `{name}`; remove it", self.path.display()))
    }

    /// The `LD_LIBRARY_PATH` of the programs.
    pub(super) fn libraries(&self) -> String {
        format!("{0}/usr/lib/{1}:{0}/lib/{1}", self.path.display(), self.arch.triplet())
    }
}

pub(super) struct Packages {
    /// The guest's architecture.
    pub arch: Arch,
    /// Holds QEMU and [`MACHINE`], and the libraries for them that the system lacks.
    pub machine: Tree,
    /// Holds [`USERLAND`], unless the guest has this machine's architecture.
    pub userland: Option<Tree>,
    /// Holds `boot` and `lib/modules`.
    pub kernel: PathBuf,
    /// As `uname -r` prints it.
    pub release: String,
}

impl Packages {
    /// Fetches what an earlier run has not.
    pub(super) fn fetch(series: &str, arch: Arch) -> Result<Self> {
        ensure!(Arch::Amd64.is_host(), "guests run only on an x86-64 machine");
        let directory =
            if arch.is_host() { tools_dir() } else { tools_dir().join(arch.to_string()) };
        fs::create_dir_all(&directory)?;
        let machine = Tree { path: directory.join("qemu"), arch: Arch::host()? };
        let userland = (!arch.is_host()).then(|| Tree { path: directory.join("userland"), arch });
        let kernel = directory.join(format!("linux-{series}"));
        unpack_missing(&machine, userland.as_ref(), &kernel, series, arch)?;
        if let Some(userland) = &userland {
            fs::write(userland.path.join("etc/passwd"), USERS)?;
        }

        let modules = fs::read_dir(kernel.join("lib/modules"))?.next();
        let modules = modules.context("the kernel's package has no modules")??;
        let release = modules.file_name().display().to_string();
        let this = Self { arch, machine, userland, kernel, release };
        if !modules.path().join("modules.dep.bin").exists() {
            this.kmod("depmod")?.arg("--basedir").arg(&this.kernel).arg(&this.release).run()?;
        }
        Ok(this)
    }

    /// Holds the busybox and the kmod that the guest can run.
    pub(super) fn boot_tools(&self) -> &Tree {
        self.userland.as_ref().unwrap_or(&self.machine)
    }

    /// One of kmod's tools. Their links lead out of the directory, so this goes by the name alone.
    pub(super) fn kmod(&self, tool: &str) -> Result<Command> {
        let mut command = command(self.machine.program("kmod")?);
        command.arg0(tool).env("LD_LIBRARY_PATH", self.machine.libraries());
        command.args(["--config", "/dev/null"]);
        Ok(command)
    }
}

fn unpack_missing(
    machine: &Tree,
    userland: Option<&Tree>,
    kernel: &Path,
    series: &str,
    arch: Arch,
) -> Result<()> {
    let mut lists = None;
    if !machine.path.exists() {
        let emulator: &[&str] = match arch {
            Arch::Amd64 => &["qemu-system-x86", "seabios"],
            Arch::Arm64 => &["qemu-system-arm"],
        };
        let apt = Apt::update(machine.arch)?;
        apt.unpack(&apt.with_missing_dependencies(&[emulator, &MACHINE].concat())?, &machine.path)?;
        lists = arch.is_host().then_some(apt);
    }
    let userland = userland.filter(|userland| !userland.path.exists());
    if kernel.exists() && userland.is_none() {
        return Ok(());
    }
    let apt = lists.map_or_else(|| Apt::update(arch), Ok)?;
    if let Some(userland) = userland {
        apt.unpack(&apt.with_missing_dependencies(&USERLAND)?, &userland.path)?;
    }
    if !kernel.exists() {
        apt.unpack(&[apt.kernel(series)?], kernel)?;
    }
    Ok(())
}
