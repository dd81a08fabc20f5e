//! `cargo xtask test --install`: what a user of `cargo install --git` gets, from the last commit.

use std::{env, path::Path, process::Command};

use anyhow::{Result, ensure};

use crate::shell::{Run as _, cargo, joined_path, say, target_dir, workspace};

/// Leaves the binary in `target/install/bin`.
pub fn prepare() -> Result<()> {
    let elsewhere = tempfile::tempdir()?;
    let install = || -> Command {
        let mut install = cargo("install --locked --force lb-userspace --git");
        install
            .arg(format!("file://{}", workspace().display()))
            .arg("--root")
            .arg(target_dir().join("install"));
        // Dependencies come from our own release build. Nothing else of the checkout applies.
        install
            .arg("--target-dir")
            .arg(target_dir())
            .current_dir(&elsewhere)
            .env_remove("APILB_EBPF_TARGET_DIR");
        install
    };

    say("installing without bpf-linker, which must fail with advice");
    let broken = elsewhere.path().join("bpf-linker");
    std::os::unix::fs::symlink("/bin/false", &broken)?;
    let path = joined_path();
    let path =
        env::join_paths([elsewhere.path().to_owned()].into_iter().chain(env::split_paths(&path)))?;
    let output = install()
        .env("PATH", path)
        .env("APILB_EBPF_TARGET_DIR", Path::join(elsewhere.path(), "ebpf"))
        .output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(
        !output.status.success() && errors.contains("cargo install bpf-linker"),
        "there was no such advice:\n{errors}"
    );

    say("installing from the repository");
    install().run()
}
