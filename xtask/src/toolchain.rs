//! What the compiler needs to build eBPF.

use std::{fs, path::PathBuf};

use anyhow::{Context as _, Result};

use crate::{
    shell::{Run as _, as_root, cargo, command, exists, say, tools_dir},
    tools,
};

/// The last release that uses rustc's own LLVM, and so needs none on the system.
const BPF_LINKER: &str = "0.10.4";

/// Behind some firewalls rustup waits for ever.
const RUSTUP_SECONDS: &str = "45";

/// Holds the toolchain's installed targets, and rust-src.
pub(crate) fn rustlib() -> Result<PathBuf> {
    Ok(PathBuf::from(command("rustc").args(["--print", "sysroot"]).read()?).join("lib/rustlib"))
}

pub(crate) fn install() -> Result<()> {
    let rustlib = rustlib()?;
    if !rustlib.join("src/rust/library/core").exists() {
        say("installing rust-src, from which `core` is built for eBPF");
        if rustup("rust-src").is_err() {
            say("rustup cannot supply it; trying conda-forge");
            rust_src_from_conda(&rustlib)
                .context("cannot install rust-src; try `rustup component add rust-src`")?;
        }
    }
    if !exists("bpf-linker") {
        say(format!("installing bpf-linker {BPF_LINKER}, which takes a minute or two"));
        cargo(&format!("install bpf-linker --version {BPF_LINKER} --locked")).run()?;
    }
    Ok(())
}

pub(crate) fn install_lints() -> Result<()> {
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if !cargo(subcommand).arg("--version").output()?.status.success() {
            say(format!("installing {component}"));
            rustup(component)?;
        }
    }
    Ok(())
}

fn rustup(component: &str) -> Result<()> {
    command("timeout")
        .args(["--foreground", RUSTUP_SECONDS, "rustup", "component", "add", component])
        .run()
}

fn rust_src_from_conda(rustlib: &std::path::Path) -> Result<()> {
    let version = command("rustc").arg("--version").read()?;
    let version = version.split_whitespace().nth(1).context("rustc prints no version")?;
    let prefix = tools_dir().join("rust-src");
    tools::conda(&prefix, &["--no-deps", &format!("rust-src={version}")])?;

    let writable = nix::unistd::access(rustlib, nix::unistd::AccessFlags::W_OK).is_ok();
    let mut copy =
        if writable { command("cp") } else { as_root("cp", "to write to the Rust toolchain")? };
    copy.arg("-R").arg(prefix.join("lib/rustlib/src")).arg(rustlib).run()?;
    Ok(fs::remove_dir_all(prefix)?)
}
