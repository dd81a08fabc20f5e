//! Virtual machines with one of Debian's kernels, for the tests and the benchmark.

mod binaries;
mod console;
mod initramfs;
mod packages;
mod qemu;
mod selection;

use std::{
    fs::{self, Permissions},
    iter,
    os::unix::fs::PermissionsExt as _,
    path::{Path, PathBuf},
    process::Stdio,
    thread,
    time::Instant,
};

use anyhow::{Context as _, Result};
use initramfs::quote;
use packages::Packages;
use selection::Test;

use crate::{
    arch::Arch,
    cross,
    shell::{say, target_dir},
    tools,
};

/// Runs first. If the kernel refuses a program, every other test would only repeat the log.
const VERIFIER: &str = "verifier::";
/// A guest has one CPU, so there is one for each of the host's, up to this many.
const MAX_GUESTS: usize = 4;
/// A boot takes as long as two tests, so a guest is not worth it for fewer than this.
const MIN_TESTS_PER_GUEST: usize = 4;

/// Runs the core tests, or all that match `filter`, on the Linux of this series, such as `6.1`.
pub(crate) fn test(series: &str, arch: Arch, filter: Option<&str>, is_brief: bool) -> Result<()> {
    tools::install(if arch.is_host() { tools::GUEST } else { tools::PACKAGING })?;
    let packages = Packages::fetch(series, arch)?;
    cross::install(arch)?;
    let directory = tempfile::tempdir_in(target_dir())?;
    binaries::build(arch, directory.path())?;
    let tests = selection::choose(arch, filter, is_brief, directory.path())?;
    if filter.is_some() && arch.is_host() {
        crate::released::build()?;
    }
    let (start, release) = (Instant::now(), &packages.release);
    say(format!("booting Linux {release}; tests to run: {}", tests.len()));
    let (first, rest): (Vec<_>, _) = tests.iter().partition(|test| test.name.starts_with(VERIFIER));
    for stage in [first, rest] {
        share_out(&packages, &stage).with_context(|| format!("on Linux {release}"))?;
    }
    let seconds = start.elapsed().as_secs();
    say(format!("tests passed on Linux {release}: all {}, in {seconds} s", tests.len()));
    Ok(())
}

/// Writes a script that boots a guest, which runs `lab guest`, and returns its path. The script hands its
/// arguments to QEMU, so that the benchmark can plug the guest into its own network.
pub(crate) fn prepare_for_bench(lab: &Path) -> Result<PathBuf> {
    tools::install(tools::GUEST)?;
    // Debian 13 has only the later one.
    let packages =
        Packages::fetch("6.1", Arch::Amd64).or_else(|_| Packages::fetch("6.12", Arch::Amd64))?;
    let directory = target_dir().join("bench-guest");
    if directory.exists() {
        fs::remove_dir_all(&directory)?;
    }
    let initramfs = initramfs::build(&packages, &format!("{} guest", quote(lab)), &directory)?;
    let qemu = qemu::without_nics(&packages, &initramfs)?;
    let words: Vec<_> = iter::once(qemu.get_program()).chain(qemu.get_args()).map(quote).collect();
    let script = directory.join("boot");
    fs::write(&script, format!("#!/bin/sh\nexec {} \"$@\"\n", words.join(" ")))?;
    fs::set_permissions(&script, Permissions::from_mode(0o755))?;
    Ok(script)
}

fn share_out(packages: &Packages, tests: &[&Test]) -> Result<()> {
    let cores = thread::available_parallelism()?.get();
    let guests = tests.len().div_ceil(MIN_TESTS_PER_GUEST).min(cores).min(MAX_GUESTS);
    thread::scope(|scope| {
        let start = |guest| {
            let share: Vec<_> = tests.iter().copied().skip(guest).step_by(guests).collect();
            scope.spawn(move || boot(packages, &share))
        };
        let running: Vec<_> = (0..guests).map(start).collect();
        running.into_iter().try_for_each(|guest| guest.join().expect("a guest's thread panicked"))
    })
}

fn boot(packages: &Packages, tests: &[&Test]) -> Result<()> {
    let scratch = tempfile::tempdir_in(target_dir())?;
    let initramfs = initramfs::build(packages, &initramfs::test_commands(tests)?, scratch.path())?;
    let qemu = qemu::command(packages, &initramfs)?
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot start QEMU")?;
    console::follow(qemu, tests.len())
}
