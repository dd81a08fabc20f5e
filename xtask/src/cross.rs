//! Builds, inspects and runs programs of any [`Arch`]. For this machine's own, it uses the plain tools.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};

use crate::{
    arch::Arch,
    shell::{self, command, exists, target_dir},
    toolchain, tools,
};

/// Installs the C toolchain that links the programs, and the emulator that [`program`] uses.
pub(crate) fn install(arch: Arch) -> Result<()> {
    if arch.is_host() {
        return Ok(());
    }
    let needs = [
        (exists(&compiler(arch)), format!("gcc-{}", arch.triplet().replace('_', "-"))),
        (sysroot(arch).join("lib/libc.so").exists(), format!("libc6-dev-{arch}-cross")),
    ];
    let missing: Vec<_> =
        needs.iter().filter(|(is_there, _)| !is_there).map(|(_, name)| name.as_str()).collect();
    // Only unpacked, so that the kernel is not told to run foreign programs with it.
    let unpacked: &[&str] = if exists(&emulator(arch)) { &[] } else { &["qemu-user"] };
    if !missing.is_empty() || !unpacked.is_empty() {
        tools::apt(&missing, unpacked)?;
    }
    for program in [compiler(arch), emulator(arch)] {
        ensure!(exists(&program), "apt did not supply `{program}`; put it on PATH");
    }
    Ok(())
}

/// A cargo command that builds for `arch`.
pub(crate) fn cargo(arch: Arch, line: &str) -> Result<Command> {
    let mut cargo = shell::cargo(line);
    if arch.is_host() {
        return Ok(cargo);
    }
    let target = rust_target(arch);
    cargo.args(["--target", &target, "--target-dir"]).arg(cross_dir());
    let linker = format!("CARGO_TARGET_{}_LINKER", target.to_uppercase().replace('-', "_"));
    if env::var_os(&linker).is_none() {
        cargo.env(linker, compiler(arch));
    }
    // Without rustup's target, `std` comes from rust-src, which the eBPF programs need anyway.
    if !toolchain::rustlib()?.join(target).join("lib").exists() {
        cargo.arg("-Zbuild-std").env("RUSTC_BOOTSTRAP", "1");
    }
    Ok(cargo)
}

/// Where [`cargo`] makes the directories `debug` and `release`.
pub(crate) fn output_dir(arch: Arch) -> PathBuf {
    if arch.is_host() { target_dir() } else { cross_dir().join(rust_target(arch)) }
}

/// A tool of binutils, such as `strip`, that understands the programs of `arch`.
pub(crate) fn binutil(arch: Arch, name: &str) -> Command {
    if arch.is_host() { command(name) } else { command(format!("{}-{name}", arch.triplet())) }
}

/// Runs a program of `arch` on this machine's kernel. If it is emulated, it cannot use eBPF.
pub(crate) fn program(arch: Arch, binary: &Path) -> Command {
    if arch.is_host() {
        return command(binary);
    }
    let mut emulator = command(emulator(arch));
    // The loader's cache may name another libc of that architecture, which would not fit the loader.
    let libraries = format!("LD_LIBRARY_PATH={}/lib", sysroot(arch).display());
    emulator.arg("-L").arg(sysroot(arch)).args(["-E", &libraries]).arg(binary);
    emulator
}

/// A target directory of its own, since build scripts watch `RUSTC_BOOTSTRAP`. In a shared one,
/// native and cross builds would make each other start over.
fn cross_dir() -> PathBuf {
    target_dir().join("cross")
}

fn rust_target(arch: Arch) -> String {
    format!("{}-unknown-linux-gnu", arch.cpu())
}

fn compiler(arch: Arch) -> String {
    format!("{}-gcc", arch.triplet())
}

fn emulator(arch: Arch) -> String {
    format!("qemu-{}", arch.cpu())
}

/// Where Debian's cross packages put the C library.
fn sysroot(arch: Arch) -> PathBuf {
    Path::new("/usr").join(arch.triplet())
}
