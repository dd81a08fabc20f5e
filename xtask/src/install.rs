//! `cargo xtask test --install`: what a user of `cargo install --git` gets, from the last commit.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell::{Run as _, cargo, say, target_dir, workspace};

/// Leaves the binary in `target/install/bin`.
pub(crate) fn prepare() -> Result<()> {
    let elsewhere = tempfile::tempdir()?;
    let install = || -> Command {
        let mut install = cargo("install --locked --force lb-userspace --git");
        install
            .arg(format!("file://{}", workspace().display()))
            .arg("--root")
            .arg(target_dir().join("install"));
        // Not our target directory, where cargo would take an earlier commit's build for this one's.
        install.arg("--target-dir").arg(elsewhere.path().join("target"));
        install.current_dir(&elsewhere).env_remove("APILB_EBPF_TARGET_DIR");
        install
    };

    say("installing without bpf-linker, which must fail with advice");
    let mut broken = install();
    broken.env("CARGO_TARGET_BPFEL_UNKNOWN_NONE_LINKER", elsewhere.path().join("bpf-linker"));
    let output = broken.output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(
        !output.status.success() && errors.contains("cargo install bpf-linker"),
        "there was no such advice:\n{errors}"
    );

    say("installing from the repository");
    install().run()
}
