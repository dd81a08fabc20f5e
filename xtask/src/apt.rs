//! Fetches Debian's packages and only unpacks them, which needs no root.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context as _, Result, ensure};

use crate::{
    arch::Arch,
    deb,
    shell::{Run as _, command, exists, say, tools_dir},
    tools,
};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const SOURCES: &str = "sources.list";

/// apt with package lists of its own.
///
/// For another architecture or release than this machine's, it takes no package for installed.
pub(crate) struct Apt {
    state: tempfile::TempDir,
    arch: Arch,
}

impl Apt {
    /// With the system's sources.
    pub(crate) fn update(arch: Arch) -> Result<Self> {
        Self::with_sources(arch, None)
    }

    /// With one release of Debian, whatever this machine runs.
    pub(crate) fn of_suite(suite: &str, arch: Arch) -> Result<Self> {
        if !Path::new(KEYRING).exists() {
            tools::apt(&["debian-archive-keyring"], &[])?;
        }
        let source = |label, path, suffix| {
            let url = mirror(label)?.unwrap_or(format!("http://deb.debian.org/{path}"));
            anyhow::Ok(format!("deb [signed-by={KEYRING}] {url} {suite}{suffix} main\n"))
        };
        let sources = [
            source("Debian", "debian", "")?,
            source("Debian-Security", "debian-security", "-security")?,
        ];
        Self::with_sources(arch, Some(sources.concat()))
    }

    fn with_sources(arch: Arch, sources: Option<String>) -> Result<Self> {
        ensure!(
            exists("apt-get"),
            "Debian's packages are fetched with apt-get, which is not on PATH"
        );
        fs::create_dir_all(tools_dir())?;
        let this = Self { state: tempfile::tempdir_in(tools_dir())?, arch };
        fs::create_dir_all(this.state.path().join("lists/partial"))?;
        sources.map_or(Ok(()), |sources| fs::write(this.state.path().join(SOURCES), sources))?;
        say(format!("fetching the package lists for {arch}"));
        this.command("apt-get").args(["update", "-qq"]).run()?;
        Ok(this)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = command(program);
        for key in ["Dir::State::Lists", "Dir::Cache"] {
            command.arg("-o").arg(format!("{key}={}", self.state.path().join("lists").display()));
        }
        let sources = Some(self.state.path().join(SOURCES)).filter(|file| file.exists());
        if let Some(sources) = &sources {
            command.arg("-o").arg(format!("Dir::Etc::SourceList={}", sources.display()));
            command.args(["-o", "Dir::Etc::SourceParts=/dev/null"]);
        }
        if !self.arch.is_host() || sources.is_some() {
            for key in ["APT::Architecture", "APT::Architectures"] {
                command.arg("-o").arg(format!("{key}={}", self.arch));
            }
            command.args(["-o", "Dir::State::Status=/dev/null"]);
        }
        // As root, apt would download as a user who cannot write here, and warn.
        command.args(["-o", "APT::Sandbox::User=root"]).env("LC_ALL", "C");
        command
    }

    pub(crate) fn with_missing_dependencies(&self, packages: &[&str]) -> Result<Vec<String>> {
        let missing = deb::missing(self.command("apt-get"), packages)?;
        let dependencies =
            missing.iter().map(String::as_str).filter(|name| !packages.contains(name));
        Ok(packages.iter().copied().chain(dependencies).map(str::to_owned).collect())
    }

    /// The package of the series that one of Debian's metapackages points to.
    pub(crate) fn kernel(&self, series: &str) -> Result<String> {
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

    /// Returns the files, which last as long as `self`.
    pub(crate) fn download(&self, packages: &[String]) -> Result<Vec<PathBuf>> {
        let directory = tempfile::tempdir_in(self.state.path())?.keep();
        deb::download(self.command("apt-get"), packages, &directory)
    }

    /// `root` appears only when it is complete.
    pub(crate) fn unpack(&self, packages: &[String], root: &Path) -> Result<()> {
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

/// The mirror of the archive with this label that this machine's apt uses, if it uses one.
pub(crate) fn mirror(label: &str) -> Result<Option<String>> {
    let mirrors = command("apt-get")
        .args([
            "indextargets",
            "--format",
            "$(REPO_URI)",
            &format!("Label: {label}"),
            "Created-By: Packages",
        ])
        .read()
        .context("Debian's packages are fetched with apt")?;
    Ok(mirrors.lines().next().map(str::to_owned))
}
