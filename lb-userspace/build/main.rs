//! Builds the kernel programs for the binary to embed, again whenever their sources change.

mod ebpf;

use std::{
    env, fs,
    hash::{BuildHasher as _, BuildHasherDefault, DefaultHasher},
    path::{Path, PathBuf},
    process::ExitCode,
};

const HELP: &str = "cannot build the eBPF programs
  help: they need rust-src and bpf-linker. In a checkout, run `cargo xtask setup`. Otherwise:
          rustup component add rust-src
          cargo install bpf-linker --version 0.10.4 --locked";

fn main() -> ExitCode {
    let workspace =
        Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the crate is in a workspace");
    for input in ["lb-ebpf", "lb-common", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={}", workspace.join(input).display());
    }
    println!("cargo::rerun-if-env-changed=APILB_EBPF_TARGET_DIR");
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let mut target_dir =
        env::var_os("APILB_EBPF_TARGET_DIR").map_or_else(|| out_dir.join("ebpf"), PathBuf::from);
    let target = env::var("TARGET").expect("cargo sets TARGET");
    if env::var("HOST").is_ok_and(|host| host != target) {
        // Otherwise a native build could replace the object before this one has embedded it.
        target_dir.push(target);
    }

    let build = |target_dir: &Path, features: &[&str]| {
        let status = ebpf::cargo("build", workspace, target_dir).args(features).status();
        status.is_ok_and(|status| status.success()).then(|| ebpf::object(target_dir))
    };
    let embed = |object: &Path, name: &str| {
        let (bytes, file) =
            (fs::read(object).expect("the build left an object"), out_dir.join(name));
        // Hashing it at run time would keep all of its debug information in memory.
        let digest = BuildHasherDefault::<DefaultHasher>::default().hash_one(&bytes);
        fs::write(file.with_extension("o"), bytes)
            .and(fs::write(file.with_extension("digest"), format!("{digest:016x}")))
            .expect("cannot write to OUT_DIR");
    };
    let object = build(&target_dir, &[]).and_then(|object| {
        embed(&object.with_file_name("lb-switch"), "switch");
        if env::var_os("CARGO_FEATURE_NEXT_LAYOUT").is_none() {
            return Some(object);
        }
        embed(&object, "previous");
        build(&target_dir.join("next-layout"), &["--features=lb-common/next-layout"])
    });
    let Some(object) = object else {
        eprintln!("error: {HELP}");
        return ExitCode::FAILURE;
    };
    embed(&object, "datapath");
    ExitCode::SUCCESS
}
