//! Fetches Debian's packages and only unpacks them, which needs no root.

use std::{fs, os::unix::fs::symlink, path::Path, process::Command};

use anyhow::{Context as _, Result, ensure};

use crate::{
    arch::Arch,
    deb,
    shell::{Run as _, command, exists, say, tools_dir},
};

/// apt with the system's sources, and package lists of its own.
///
/// For another architecture than this machine's, it takes no package for installed.
pub(super) struct Apt {
    state: tempfile::TempDir,
    arch: Arch,
}

impl Apt {
    pub(super) fn update(arch: Arch) -> Result<Self> {
        ensure!(exists("apt-get"), "the guest's kernel and QEMU are fetched with apt-get");
        fs::create_dir_all(tools_dir())?;
        let this = Self { state: tempfile::tempdir_in(tools_dir())?, arch };
        fs::create_dir(this.state.path().join("partial"))?;
        say(format!("fetching the package lists for {arch}"));
        this.command("apt-get").args(["update", "-qq"]).run()?;
        Ok(this)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = command(program);
        for key in ["Dir::State::Lists", "Dir::Cache"] {
            command.arg("-o").arg(format!("{key}={}", self.state.path().display()));
        }
        if !self.arch.is_host() {
            for key in ["APT::Architecture", "APT::Architectures"] {
                command.arg("-o").arg(format!("{key}={}", self.arch));
            }
            command.args(["-o", "Dir::State::Status=/dev/null"]);
        }
        // As root, apt would download as a user who cannot write here, and warn.
        command.args(["-o", "APT::Sandbox::User=root"]).env("LC_ALL", "C");
        command
    }

    pub(super) fn with_missing_dependencies(&self, packages: &[&str]) -> Result<Vec<String>> {
        let missing = deb::missing(self.command("apt-get"), packages)?;
        let dependencies =
            missing.iter().map(String::as_str).filter(|name| !packages.contains(name));
        Ok(packages.iter().copied().chain(dependencies).map(str::to_owned).collect())
    }

    /// The package of the series that one of Debian's metapackages points to.
    pub(super) fn kernel(&self, series: &str) -> Result<String> {
        let metapackages = format!("^linux-image-({series}-)?{}$", self.arch);
        let output = self.command("apt-cache").args(["depends", &metapackages]).output()?;
        let prefix = format!("linux-image-{series}.");
        let words = String::from_utf8_lossy(&output.stdout);
        let package = words.split_whitespace().find(|word| word.starts_with(&prefix));
        package.map(str::to_owned).with_context(|| {
            format!(
                "apt's sources have no Debian kernel {series} for {}; Debian 12 has 6.1 and 6.12, and Debian 13 has 6.12",
                self.arch
            )
        })
    }

    /// `root` appears only when it is complete.
    pub(super) fn unpack(&self, packages: &[String], root: &Path) -> Result<()> {
        say(format!("unpacking {} into {}", packages.join(", "), root.display()));
        let draft = self.state.path().join("draft");
        deb::fetch(self.command("apt-get"), packages, &draft)?;
        // Newer packages keep everything under `usr`, and kmod looks in `lib`.
        if !draft.join("lib").exists() {
            symlink("usr/lib", draft.join("lib"))?;
        }
        Ok(fs::rename(draft, root)?)
    }
}
