//! The part of Debian 12 that the packaged binary is linked against, and that the image is made of.
//! So neither depends on the machine that builds them.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context as _, Result};

use crate::{
    apt::Apt,
    arch::Arch,
    shell::{Run as _, command, say, tools_dir},
};

/// Fetched with all that they depend on.
const PROGRAMS: [&str; 2] = ["keepalived", "libc6-dev"];
/// Only their files are of use.
const DATA: [&str; 2] = ["base-files", "ca-certificates"];
/// After this long the packages are fetched again, for Debian's security fixes.
const MAX_AGE: Duration = Duration::from_hours(24);

/// `root` has the packages' files, and `packages` a list of each one's files and its control fields.
pub(crate) struct Base {
    directory: PathBuf,
    pub arch: Arch,
}

impl Base {
    pub(crate) fn fetch(arch: Arch) -> Result<Self> {
        let this = Self { directory: tools_dir().join(format!("bookworm-{arch}")), arch };
        let made = this.directory.metadata().and_then(|it| it.modified()).ok();
        if made.and_then(|made| made.elapsed().ok()).is_some_and(|age| age < MAX_AGE) {
            return Ok(this);
        }
        let apt = Apt::of_suite("bookworm", arch)?;
        say(format!(
            "unpacking Debian 12's C library and keepalived into {}",
            this.directory.display()
        ));
        let mut packages = apt.with_missing_dependencies(&PROGRAMS)?;
        packages.extend(DATA.map(str::to_owned));
        let draft = Self { directory: tempfile::tempdir_in(tools_dir())?.keep(), arch };
        fs::create_dir(draft.directory.join("packages"))?;
        for deb in apt.download(&packages)? {
            let dpkg = |action| {
                let mut dpkg = command("dpkg-deb");
                dpkg.arg(action).arg(&deb);
                dpkg
            };
            let name = dpkg("--field").arg("Package").read()?;
            fs::write(draft.record(&name, "list"), dpkg("--vextract").arg(draft.root()).read()?)?;
            fs::write(draft.record(&name, "control"), dpkg("--field").read()? + "\n")?;
        }
        draft.confine_links()?;
        if this.directory.exists() {
            fs::remove_dir_all(&this.directory)?;
        }
        fs::rename(&draft.directory, &this.directory)?;
        Ok(this)
    }

    pub(crate) fn root(&self) -> PathBuf {
        self.directory.join("root")
    }

    fn record(&self, package: &str, kind: &str) -> PathBuf {
        self.directory.join(format!("packages/{package}.{kind}"))
    }

    /// Makes each absolute link relative, or it would lead to this machine's own file.
    fn confine_links(&self) -> Result<()> {
        let links =
            command("find").arg(self.root()).args(["-lname", "/*", "-printf", "%P\\n"]).read()?;
        for name in links.lines() {
            let link = self.root().join(name);
            let up = PathBuf::from("../".repeat(name.matches('/').count()));
            let target = up.join(fs::read_link(&link)?.strip_prefix("/")?);
            fs::remove_file(&link)?;
            symlink(target, link)?;
        }
        Ok(())
    }

    pub(super) fn library_dirs(&self) -> [PathBuf; 2] {
        ["usr/lib", "lib"].map(|lib| self.root().join(lib).join(self.arch.triplet()))
    }

    /// rustc's flags for linking against it. With `--sysroot` alone, gcc looks in the machine's directories first.
    pub(crate) fn link_flags(&self) -> Vec<String> {
        let directories = self.library_dirs().map(|directory| directory.display().to_string());
        let first = directories.iter().flat_map(|it| [format!("-L{it}"), format!("-B{it}")]);
        let flags = first.chain([format!("--sysroot={}", self.root().display())]);
        flags.map(|flag| format!("-Clink-arg={flag}")).collect()
    }

    /// The name and the control fields of the package that has a file.
    pub(super) fn owner(&self, file: &Path) -> Result<(String, String)> {
        let line = Path::new(".").join(file.strip_prefix(self.root())?);
        for entry in fs::read_dir(self.directory.join("packages"))? {
            let list = entry?.path();
            if fs::read_to_string(&list)?.lines().any(|listed| Path::new(listed) == line) {
                let name =
                    list.file_stem().context("a list has a name")?.to_string_lossy().into_owned();
                let control = fs::read_to_string(self.record(&name, "control"))?;
                return Ok((name, control));
            }
        }
        anyhow::bail!("no package has {}", file.display())
    }
}
