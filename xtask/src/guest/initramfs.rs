//! What the guest boots from: busybox, the modules that reach the host's files, and the scripts.

use std::{
    ffi::OsStr,
    fmt::Write as _,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt as _,
    path::{Path, PathBuf},
};

use anyhow::Result;

use super::{console::FINISHED, packages::Packages, selection::Test};
use crate::shell::{Run as _, command, joined_path, target_dir, workspace};

/// The kernel asks for all others itself, once it has the host's files. It cannot for `tun`, whose
/// device file comes with the module.
const MODULES: [&str; 5] = ["virtio_pci", "virtio_net", "9pnet_virtio", "9p", "tun"];

const USERLAND_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

/// Builds the archive in `scratch`, and returns its path. The guest runs the shell's `commands`.
pub(super) fn build(packages: &Packages, commands: &str, scratch: &Path) -> Result<PathBuf> {
    let (root, archive) = (scratch.join("root"), scratch.join("initramfs"));
    fs::create_dir_all(root.join("modules"))?;
    fs::copy(packages.boot_tools().program("busybox")?, root.join("busybox"))?;
    for (position, module) in modules(packages)?.iter().enumerate() {
        let name = module.file_name().unwrap_or_default().display();
        fs::copy(module, root.join(format!("modules/{position:02}-{name}")))?;
    }
    for (name, script) in [
        ("init", include_str!("init").to_owned()),
        ("modprobe", modprobe(packages)?),
        ("mounts", mounts(packages)?),
        ("tests", run(packages, commands)),
    ] {
        fs::write(root.join(name), script)?;
        fs::set_permissions(root.join(name), Permissions::from_mode(0o755))?;
    }
    command("sh")
        .args(["-c", r#"find . | "$0" cpio -o -H newc -F "$1""#])
        .args([&packages.machine.program("busybox")?, &archive])
        .current_dir(root)
        .run()?;
    Ok(archive)
}

/// The files of [`MODULES`], each after those that it needs.
fn modules(packages: &Packages) -> Result<Vec<PathBuf>> {
    let steps = packages
        .kmod("modprobe")?
        .args(["--show-depends", "--all", "--set-version", &packages.release, "--dirname"])
        .arg(&packages.kernel)
        .args(MODULES)
        .read()?;
    let mut files = Vec::new();
    for file in steps.lines().filter_map(|step| step.trim().strip_prefix("insmod ")) {
        if !files.contains(&PathBuf::from(file)) {
            files.push(file.into());
        }
    }
    Ok(files)
}

fn modprobe(packages: &Packages) -> Result<String> {
    Ok(format!(
        "#!/bin/bash\nLD_LIBRARY_PATH={} exec -a modprobe {} --config /dev/null --dirname {} \"$@\"\n",
        quote(packages.boot_tools().libraries()),
        quote(packages.boot_tools().program("kmod")?),
        quote(&packages.kernel),
    ))
}

/// The script that makes `/guest` of `/host`: all of it, or else the userland with the checkout in it.
fn mounts(packages: &Packages) -> Result<String> {
    let bind = |from: &Path, to: &Path| {
        format!("mount -o bind /host{} /guest{}\n", quote(from), quote(to))
    };
    let root = Path::new("/");
    let Some(userland) = &packages.userland else { return Ok(bind(root, root)) };
    let mut script = bind(&userland.path, root);
    for shared in [workspace(), &target_dir()] {
        // The guest cannot make a mount point, since it cannot write.
        fs::create_dir_all(userland.path.join(shared.strip_prefix(root)?))?;
        script += &bind(shared, shared);
    }
    Ok(script)
}

fn run(packages: &Packages, commands: &str) -> String {
    let path = if packages.userland.is_some() { USERLAND_PATH.into() } else { joined_path() };
    let (path, directory) = (quote(path), quote(workspace().join("tests")));
    format!(
        "export PATH={path} TMPDIR=/run/tmp\ncd {directory}\n{commands}\necho '{FINISHED}'; /run/busybox poweroff -f\n"
    )
}

/// The shell's commands that run these tests.
pub(super) fn test_commands(tests: &[&Test]) -> Result<String> {
    let mut script = String::new();
    for suite in tests.chunk_by(|one, other| one.binary == other.binary) {
        let names: Vec<_> = suite.iter().map(|test| quote(&test.name)).collect();
        // One test works while the other waits.
        let options = "--test-threads 2 --color never --exact";
        writeln!(script, "{} {options} {}", quote(&suite[0].binary), names.join(" "))?;
    }
    Ok(script)
}

pub(super) fn quote(word: impl AsRef<OsStr>) -> String {
    format!("'{}'", word.as_ref().to_string_lossy().replace('\'', r"'\''"))
}
