//! How cargo is run for the kernel programs. The build script and xtask both use this file.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

/// The architecture whose kernel will run the programs.
///
/// A build script is compiled for the machine that builds, so it must take the target from cargo.
fn architecture() -> String {
    env::var("CARGO_CFG_TARGET_ARCH").unwrap_or_else(|_| env::consts::ARCH.to_owned())
}

/// The BPF target with the byte order of [`architecture`].
fn target() -> &'static str {
    let is_little = env::var("CARGO_CFG_TARGET_ENDIAN")
        .map_or(cfg!(target_endian = "little"), |endian| endian == "little");
    if is_little { "bpfel-unknown-none" } else { "bpfeb-unknown-none" }
}

/// A `cargo build` or `cargo clippy` of `lb-ebpf`, untouched by the settings of an outer cargo.
pub(crate) fn cargo(subcommand: &str, workspace: &Path, target_dir: &Path) -> Command {
    let flags = [
        &format!("--cfg=bpf_target_arch=\"{}\"", architecture()),
        // Version 3 of the instruction set has compare-and-swap (Linux 5.12).
        "-Ctarget-cpu=v3",
        "-Clink-arg=--btf",
    ];
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo
        .current_dir(workspace)
        .args([
            subcommand,
            "--package=lb-ebpf",
            "--features=kernel",
            "--profile=ebpf",
            "--target",
            target(),
        ])
        .arg("--target-dir")
        .arg(target_dir)
        // No prebuilt `core` exists for BPF, and building it is unstable.
        .arg("-Zbuild-std=core")
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env_remove("RUSTC")
        .env_remove("RUSTC_WORKSPACE_WRAPPER");
    cargo
}

/// Where `cargo build` leaves the datapath's object. The switch's, `lb-switch`, lies beside it.
pub(crate) fn object(target_dir: &Path) -> PathBuf {
    target_dir.join(target()).join("ebpf/lb-ebpf")
}
