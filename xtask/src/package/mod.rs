//! What users install: a `.deb`, a tarball with the same files, the container image and the charm.

mod base;
mod charm;
pub(crate) mod image;

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt as _,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, ensure};
pub(crate) use base::Base;

use crate::{
    arch::Arch,
    cross,
    shell::{Run as _, command, workspace},
};

const CONFIG: &str = "etc/apilb/apilb.yaml";
const DOCS: &str = "usr/share/doc/apilb";
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "usr/share/bash-completion/completions/apilb"),
    ("zsh", "usr/share/zsh/vendor-completions/_apilb"),
    ("fish", "usr/share/fish/vendor_completions.d/apilb.fish"),
];

/// The oldest glibc that the packages run with: 2.34, which RHEL 9 has. Ubuntu 22.04 has 2.35.
const GLIBC_MINOR: u32 = 34;

/// Builds a release binary, packs it in every form into `directory`, and returns the files.
pub(crate) fn all(arch: Arch, directory: &Path) -> Result<Vec<PathBuf>> {
    let base = Base::fetch(arch)?;
    let binary = build_binary(&base)?;
    let mut files = Vec::from(build(&binary, directory)?);
    files.push(image::build(&binary, &base, directory)?);
    files.extend(charm::build(&binary, directory)?);
    Ok(files)
}

/// Builds a release binary that runs on every supported distribution.
pub(crate) fn build_binary(base: &Base) -> Result<PathBuf> {
    let (arch, build_line) =
        (base.arch, "rustc --release --locked --package lb-userspace --bin apilb");
    cross::cargo(arch, build_line)?.arg("--").args(base.link_flags()).run()?;
    let binary = cross::output_dir(arch).join("release/apilb");
    let minor = newest_glibc(&binary, arch)?;
    ensure!(
        minor <= GLIBC_MINOR,
        "the binary needs glibc 2.{minor}, and RHEL 9 has 2.{GLIBC_MINOR}; `objdump -T {}` names the function",
        binary.display()
    );
    Ok(binary)
}

/// A tree of apilb's sources.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a> {
    pub path: &'a Path,
    pub version: &'a str,
}

/// Packs `binary` and this checkout's files into `directory`, and returns the tarball and the `.deb`.
///
/// They are for the binary's architecture. Another one than this machine's needs [`cross::install`].
pub(crate) fn build(binary: &Path, directory: &Path) -> Result<[PathBuf; 2]> {
    build_from(Source { path: workspace(), version: env!("CARGO_PKG_VERSION") }, binary, directory)
}

/// The same with the files of another version.
pub(crate) fn build_from(source: Source, binary: &Path, directory: &Path) -> Result<[PathBuf; 2]> {
    fs::create_dir_all(directory)?;
    let staging = tempfile::tempdir_in(directory)?;
    let root = Root(staging.path(), source);
    let arch = Arch::of(binary)?;
    let name = format!("apilb_{}_{arch}", source.version);
    root.fill(binary, arch)?;
    // No directories, whose modes would replace those of the system that it is unpacked on.
    let files = command("find").current_dir(root.0).args(["usr", "-type", "f"]).read()?;
    let (tarball, deb) =
        (directory.join(format!("{name}.tar.gz")), directory.join(format!("{name}.deb")));
    command("tar")
        .args(["--create", "--gzip", "--owner=0", "--group=0", "--file"])
        .arg(&tarball)
        .arg("--directory")
        .arg(root.0)
        .args(files.lines())
        .run()?;

    root.add_debian(binary, arch)?;
    command("chmod").args(["-R", "u=rwX,go=rX"]).arg(root.0).run()?;
    command("dpkg-deb")
        .args(["--root-owner-group", "-Zgzip", "--build"])
        .arg(root.0)
        .arg(&deb)
        .read()?;
    Ok([tarball, deb])
}

/// The tree that a package unpacks to, and where its files come from.
struct Root<'a>(&'a Path, Source<'a>);

impl Root<'_> {
    fn write(&self, name: &str, bytes: impl AsRef<[u8]>, mode: u32) -> Result<()> {
        let path = self.0.join(name);
        fs::create_dir_all(path.parent().context("a file has a directory")?)?;
        fs::write(&path, bytes)?;
        Ok(fs::set_permissions(path, Permissions::from_mode(mode))?)
    }

    /// Copies a file of the sources, or a directory with all in it.
    fn copy(&self, from: impl AsRef<Path>, to: &str) -> Result<()> {
        let from = self.1.path.join(from);
        if from.is_dir() {
            return fs::read_dir(from)?.try_for_each(|entry| {
                let entry = entry?;
                self.copy(entry.path(), &format!("{to}/{}", entry.file_name().display()))
            });
        }
        let bytes = fs::read(&from).with_context(|| format!("cannot read {}", from.display()))?;
        self.write(
            to,
            bytes,
            if from.metadata()?.permissions().mode() & 0o100 == 0 { 0o644 } else { 0o755 },
        )
    }

    fn add_binary(&self, binary: &Path, arch: Arch) -> Result<()> {
        self.copy(binary, "usr/bin/apilb")?;
        cross::binutil(arch, "strip").arg(self.0.join("usr/bin/apilb")).run()
    }

    fn add_docs<const N: usize>(&self, names: [&str; N]) -> Result<()> {
        names.iter().try_for_each(|name| self.copy(name, &format!("{DOCS}/{name}")))
    }

    fn fill(&self, binary: &Path, arch: Arch) -> Result<()> {
        self.add_binary(binary, arch)?;
        // An earlier release has fewer of these.
        for entry in fs::read_dir(self.1.path.join("deploy"))? {
            let file = entry?.path();
            let directory = match file.extension().and_then(|it| it.to_str()) {
                Some("service") => "usr/lib/systemd/system",
                Some("json") => "usr/share/apilb",
                _ => continue,
            };
            self.copy(
                &file,
                &format!("{directory}/{}", file.file_name().unwrap_or_default().display()),
            )?;
        }
        self.add_docs([
            "README.md",
            "CONTRIBUTING.md",
            "docs",
            "LICENSE-MIT",
            "LICENSE-APACHE",
            "deploy/apilb.yaml",
        ])?;
        for name in ["bird", "keepalived", "kubernetes", "monitoring"] {
            self.copy(format!("deploy/{name}"), &format!("{DOCS}/deploy/{name}"))?;
        }
        for (shell, name) in COMPLETIONS {
            let script = cross::program(arch, binary).args(["completions", shell]).read()?;
            self.write(name, script + "\n", 0o644)?;
        }
        let pages = self.0.join("usr/share/man/man1");
        fs::create_dir_all(&pages)?;
        cross::program(arch, binary).args(["man", "--out"]).arg(pages).run()
    }

    fn add_debian(&self, binary: &Path, arch: Arch) -> Result<()> {
        // Keep its text: dpkg would ask whoever has edited theirs, and `init` knows it by that.
        self.copy("deploy/debian/apilb.yaml", CONFIG)?;
        self.write("DEBIAN/conffiles", format!("/{CONFIG}\n"), 0o644)?;
        for script in ["postinst", "prerm", "postrm"] {
            self.copy(format!("deploy/debian/{script}"), &format!("DEBIAN/{script}"))?;
        }
        let control = fs::read_to_string(self.1.path.join("deploy/debian/control"))?
            .replace("@VERSION@", self.1.version)
            .replace("@ARCHITECTURE@", &arch.to_string())
            .replace("@GLIBC@", &format!("2.{}", newest_glibc(binary, arch)?));
        self.write("DEBIAN/control", control, 0o644)
    }
}

/// The minor number of the newest glibc that the binary asks for.
fn newest_glibc(binary: &Path, arch: Arch) -> Result<u32> {
    let headers = cross::binutil(arch, "objdump").arg("--private-headers").arg(binary).read()?;
    let minor = |word: &str| word.strip_prefix("GLIBC_2.")?.split('.').next()?.parse::<u32>().ok();
    headers.split_whitespace().filter_map(minor).max().context("the binary does not use glibc")
}
