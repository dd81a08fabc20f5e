//! Runs the tests on one of Debian's kernels, in a virtual machine.

mod console;
mod initramfs;
mod packages;
mod qemu;
mod selection;

use std::{process::Stdio, time::Instant};

use anyhow::{Context as _, Result};
use packages::Packages;

use crate::shell::{say, target_dir};

/// Runs the core tests, or all that match `filter`, on the Linux of this series, such as `6.1`.
pub fn test(series: &str, filter: Option<&str>) -> Result<()> {
    let packages = Packages::fetch(series)?;
    let batches = selection::choose(filter)?;
    let count = batches.iter().map(|batch| batch.tests.len()).sum();
    let scratch = tempfile::tempdir_in(target_dir())?;
    let initramfs = initramfs::build(&packages, &batches, scratch.path())?;

    say(format!("booting Linux {} for {count} tests", packages.release));
    let start = Instant::now();
    let machine = qemu::command(&packages, &initramfs)?
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot start QEMU")?;
    console::follow(machine, count).with_context(|| format!("on Linux {}", packages.release))?;
    let seconds = start.elapsed().as_secs();
    say(format!("{count} tests passed on Linux {} in {seconds} s", packages.release));
    Ok(())
}
