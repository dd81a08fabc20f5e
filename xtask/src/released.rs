//! Builds the released apilb from git history, for the tests and the benchmark to compare with.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, ensure};

use crate::{
    package::{self, Source},
    shell::{Run as _, cargo, command, say, target_dir},
};

/// The last release. Move these on with each one.
const COMMIT: &str = "12c79b30a71d8c60190af57b596657a7d687d8bd";
const VERSION: &str = "0.1.0";

/// Leaves the binary at `target/released/apilb`, unless it is there.
pub(crate) fn build() -> Result<()> {
    let directory = target_dir().join("released");
    let (binary, stamp) = (directory.join("apilb"), directory.join("commit"));
    if binary.is_file() && fs::read_to_string(&stamp).is_ok_and(|built| built.trim() == COMMIT) {
        return Ok(());
    }
    require_commit(&mut command("git"))?;
    say(format!("building the release, commit {COMMIT:.7}, once"));
    if directory.exists() {
        fs::remove_dir_all(&directory)?;
    }
    // Its own target directories: cargo would take the two commits' crates for one another.
    let scratch = directory.join("scratch");
    let [source, target, ebpf] = ["source", "target", "ebpf"].map(|name| scratch.join(name));
    copy_libraries(&target_dir().join("debug"), &target.join("debug"))?;
    copy_ebpf_libraries(&ebpf)?;
    unpack(&source)?;
    // With a test among the targets, the dependencies have the features that they were built with.
    cargo_in("build --locked --workspace --bin apilb --test cli", [&source, &target, &ebpf])
        .run()?;
    fs::rename(target.join("debug/apilb"), binary)?;
    fs::write(stamp, COMMIT)?;
    Ok(fs::remove_dir_all(scratch)?)
}

/// Leaves an optimised build at `target/released/apilb-optimised`, unless it is there. The benchmark
/// compares the time to start with it.
pub(crate) fn build_optimised() -> Result<()> {
    build()?;
    let directory = target_dir().join("released");
    let binary = directory.join("apilb-optimised");
    if binary.is_file() {
        return Ok(());
    }
    say(format!("building the release, commit {COMMIT:.7}, with optimisation, once"));
    let scratch = tempfile::tempdir_in(directory)?;
    let [source, target, ebpf] = ["source", "target", "ebpf"].map(|name| scratch.path().join(name));
    copy_ebpf_libraries(&ebpf)?;
    unpack(&source)?;
    cargo_in(crate::BUILD_RELEASE, [&source, &target, &ebpf]).run()?;
    Ok(fs::rename(target.join("release/apilb"), binary)?)
}

/// A cargo command for another source tree, with target directories of its own.
fn cargo_in(line: &str, [source, target, ebpf]: [&Path; 3]) -> std::process::Command {
    let mut cargo = cargo(line);
    cargo.arg("--manifest-path").arg(source.join("Cargo.toml")).arg("--target-dir").arg(target);
    cargo.env("APILB_EBPF_TARGET_DIR", ebpf).env("CARGO_INCREMENTAL", "0");
    cargo
}

fn copy_ebpf_libraries(to: &Path) -> Result<()> {
    ["ebpf", "bpfel-unknown-none/ebpf"]
        .into_iter()
        .try_for_each(|profile| copy_libraries(&crate::ebpf_dir().join(profile), &to.join(profile)))
}

/// Packs the release into `directory`, with its own unit, samples and scripts, and returns the `.deb`.
pub(crate) fn package(directory: &Path) -> Result<PathBuf> {
    build()?;
    let scratch = tempfile::tempdir_in(target_dir())?;
    let (path, binary) = (&scratch.path().join("source"), target_dir().join("released/apilb"));
    unpack(path)?;
    let [_, deb] = package::build_from(Source { path, version: VERSION }, &binary, directory)?;
    Ok(deb)
}

fn require_commit(git: &mut std::process::Command) -> Result<()> {
    let found = git.args(["cat-file", "-e", &format!("{COMMIT}^{{commit}}")]).output();
    let found = found.context("cannot run git, from whose history the release is built")?;
    ensure!(
        found.status.success(),
        "cannot build the release: this checkout lacks commit {COMMIT:.7}, as a shallow clone or \
         a source archive does ({})\n  help: run `git fetch --unshallow`, or clone the repository whole",
        String::from_utf8_lossy(&found.stderr).trim()
    );
    Ok(())
}

/// Dates the files now, so that cargo takes none of the copied workspace crates for fresh.
fn unpack(source: &Path) -> Result<()> {
    let archive = source.with_extension("tar");
    fs::create_dir_all(source)?;
    command("git").args(["archive", COMMIT, "--output"]).arg(&archive).run()?;
    command("tar").args(["--extract", "--touch", "--file"]).arg(archive).current_dir(source).run()
}

/// Copies what cargo has compiled for a profile, but for executables. Cargo builds whatever is missing.
fn copy_libraries(from: &Path, to: &Path) -> Result<()> {
    for part in [".fingerprint", "build", "deps"] {
        let entries = fs::read_dir(from.join(part)).into_iter().flatten().flatten();
        let wanted: Vec<PathBuf> = entries
            .filter(|entry| {
                part != "deps" || entry.file_name().as_encoded_bytes().starts_with(b"lib")
            })
            .map(|entry| entry.path())
            .collect();
        fs::create_dir_all(to.join(part))?;
        for batch in wanted.chunks(1000) {
            command("cp")
                .args(["--archive", "--reflink=auto"])
                .args(batch)
                .arg(to.join(part))
                .run()?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkout_without_the_commit_is_told_the_way_out() {
        let empty = tempfile::tempdir().unwrap();
        command("git").args(["init", "--quiet"]).arg(empty.path()).run().unwrap();
        let error = require_commit(command("git").current_dir(&empty)).unwrap_err().to_string();
        assert!(error.contains("shallow") && error.contains("git fetch --unshallow"), "{error}");
    }
}
