//! How cargo is run for the kernel programs. The build script and xtask both use this file.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

const TARGET: &str =
    if cfg!(target_endian = "little") { "bpfel-unknown-none" } else { "bpfeb-unknown-none" };

/// A `cargo build` or `cargo clippy` of `lb-ebpf`, untouched by the settings of an outer cargo.
pub(crate) fn cargo(subcommand: &str, workspace: &Path, target_dir: &Path) -> Command {
    let flags = [
        &format!("--cfg=bpf_target_arch=\"{}\"", env::consts::ARCH),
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
            TARGET,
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
    target_dir.join(TARGET).join("ebpf/lb-ebpf")
}
