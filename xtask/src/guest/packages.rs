//! The kernel, QEMU and the boot tools. They come from apt and are only unpacked, which needs no root.

use std::{
    env, fs,
    os::unix::{fs::symlink, process::CommandExt as _},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context as _, Result, ensure};

use crate::shell::{Run as _, command, exists, say, tools_dir};

/// Unpacked even if they are installed, so that each file has one place.
const MACHINE: [&str; 6] = [
    "qemu-system-x86",
    "qemu-system-common",
    "qemu-system-data",
    "seabios",
    "busybox-static",
    "kmod",
];

pub(super) struct Packages {
    /// Holds [`MACHINE`], and the libraries for it that the system lacks.
    pub machine: PathBuf,
    /// Holds `boot` and `lib/modules`.
    pub kernel: PathBuf,
    /// As `uname -r` prints it.
    pub release: String,
}

impl Packages {
    /// Fetches what an earlier run has not.
    pub(super) fn fetch(series: &str) -> Result<Self> {
        ensure!(env::consts::ARCH == "x86_64", "the guest runs this machine's programs as x86-64");
        let (machine, kernel) =
            (tools_dir().join("qemu"), tools_dir().join(format!("linux-{series}")));
        if !machine.exists() || !kernel.exists() {
            let apt = Apt::update()?;
            if !machine.exists() {
                apt.unpack(&apt.with_missing_dependencies(&MACHINE)?, &machine)?;
            }
            if !kernel.exists() {
                apt.unpack(&[apt.kernel(series)?], &kernel)?;
            }
        }
        let modules = fs::read_dir(kernel.join("lib/modules"))?.next();
        let modules = modules.context("the kernel's package has no modules")??;
        let this = Self { machine, kernel, release: modules.file_name().display().to_string() };
        if !modules.path().join("modules.dep.bin").exists() {
            this.kmod("depmod")?.arg("--basedir").arg(&this.kernel).arg(&this.release).run()?;
        }
        Ok(this)
    }

    pub(super) fn program(&self, name: &str) -> Result<PathBuf> {
        let paths = ["usr/bin", "bin"].map(|bin| self.machine.join(bin));
        let found = paths.iter().map(|bin| bin.join(name)).find(|path| path.is_file());
        found.with_context(|| format!("{} lacks `{name}`; remove it", self.machine.display()))
    }

    /// The `LD_LIBRARY_PATH` of the programs.
    pub(super) fn libraries(&self) -> String {
        format!("{0}/usr/lib/x86_64-linux-gnu:{0}/lib/x86_64-linux-gnu", self.machine.display())
    }

    /// One of kmod's tools. Their links lead out of the directory, so this goes by the name alone.
    pub(super) fn kmod(&self, tool: &str) -> Result<Command> {
        let mut command = command(self.program("kmod")?);
        command.arg0(tool).env("LD_LIBRARY_PATH", self.libraries()).args(["--config", "/dev/null"]);
        Ok(command)
    }
}

/// apt with the system's sources, and package lists of its own.
struct Apt(tempfile::TempDir);

impl Apt {
    fn update() -> Result<Self> {
        ensure!(exists("apt-get"), "the guest's kernel and QEMU are fetched with apt-get");
        fs::create_dir_all(tools_dir())?;
        let this = Self(tempfile::tempdir_in(tools_dir())?);
        fs::create_dir(this.0.path().join("partial"))?;
        say("fetching the package lists");
        this.command("apt-get").args(["update", "-qq"]).run()?;
        Ok(this)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = command(program);
        for key in ["Dir::State::Lists", "Dir::Cache"] {
            command.arg("-o").arg(format!("{key}={}", self.0.path().display()));
        }
        // As root, apt would download as a user who cannot write here, and warn.
        command.args(["-o", "APT::Sandbox::User=root"]).env("LC_ALL", "C");
        command
    }

    fn with_missing_dependencies(&self, packages: &[&str]) -> Result<Vec<String>> {
        let simulation = self
            .command("apt-get")
            .args(["install", "--simulate", "--no-install-recommends"])
            .args(packages)
            .read()?;
        let missing =
            simulation.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
        let dependencies = missing.filter(|name| !packages.contains(name));
        Ok(packages.iter().copied().chain(dependencies).map(str::to_owned).collect())
    }

    /// The package of the series that one of Debian's metapackages points to.
    fn kernel(&self, series: &str) -> Result<String> {
        let metapackages = format!("^linux-image-({series}-)?amd64$");
        let output = self.command("apt-cache").args(["depends", &metapackages]).output()?;
        let prefix = format!("linux-image-{series}.");
        let words = String::from_utf8_lossy(&output.stdout);
        let package = words.split_whitespace().find(|word| word.starts_with(&prefix));
        package.map(str::to_owned).with_context(|| {
            format!(
                "apt's sources have no Debian kernel {series}; Debian 12 has 6.1 and 6.12, and Debian 13 has 6.12"
            )
        })
    }

    /// `root` appears only when it is complete.
    fn unpack(&self, packages: &[String], root: &Path) -> Result<()> {
        say(format!("unpacking {} into {}", packages.join(", "), root.display()));
        let downloads = tempfile::tempdir_in(self.0.path())?;
        let draft = self.0.path().join("draft");
        self.command("apt-get")
            .args(["download", "-qq"])
            .args(packages)
            .current_dir(&downloads)
            .run()?;
        for package in fs::read_dir(&downloads)? {
            command("dpkg-deb").arg("--extract").arg(package?.path()).arg(&draft).run()?;
        }
        // Newer packages keep everything under `usr`, and kmod looks in `lib`.
        if !draft.join("lib").exists() {
            symlink("usr/lib", draft.join("lib"))?;
        }
        Ok(fs::rename(draft, root)?)
    }
}
