//! `cargo xtask`: the project's tasks. Each installs what it lacks.

mod apt;
mod arch;
mod bench;
mod cluster;
mod cross;
mod deb;
#[path = "../../lb-userspace/build/ebpf.rs"]
mod ebpf;
mod guest;
mod install;
mod next_layout;
mod oci;
mod package;
mod python;
mod released;
mod shell;
mod soak;
mod test;
mod toolchain;
mod tools;

use std::{
    os::unix::process::CommandExt as _,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Result;
use arch::Arch;
use clap::Parser;
use shell::{Run as _, as_root, cargo, say, target_dir, workspace};

const BUILD_RELEASE: &str = "build --release --locked --package lb-userspace";

/// Sets up, builds, tests, shows and measures apilb.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install what a build needs: rust-src and bpf-linker
    Setup,
    /// Build the kernel object
    BuildEbpf,
    /// Build target/release/apilb
    Build,
    /// Build the .deb, the tarball, the container image and the Juju charm in target/package
    Package {
        /// Build for this architecture. Another one than this machine's goes to target/package/ARCH
        #[arg(long)]
        arch: Option<Arch>,
    },
    /// Show apilb at work in network namespaces
    Demo {
        /// Use etcd, real apiservers and kubectl
        #[arg(long)]
        kubernetes: bool,
        /// Leave everything running, to explore
        #[arg(long)]
        keep: bool,
        /// Only remove what --keep left
        #[arg(long, conflicts_with_all = ["kubernetes", "keep"])]
        down: bool,
    },
    /// Run the lints, and every test on this kernel but the cluster's
    Test {
        /// Skip the lints, and run only the tests with this in their name
        filter: Option<String>,
        /// Run only the tests that need no root, and install nothing
        #[arg(long, conflicts_with_all = ["kernel", "soak", "install"])]
        unit: bool,
        /// Run on this Debian kernel under QEMU instead: the core tests, or all that match
        #[arg(long, value_parser = ["6.1", "6.12"])]
        kernel: Option<String>,
        /// With --kernel, the guest's architecture. On arm64, fewer tests run by default
        #[arg(long, requires = "kernel")]
        arch: Option<Arch>,
        /// With --kernel, run only a quarter as many, as CI does
        #[arg(long, requires = "kernel", conflicts_with = "filter")]
        brief: bool,
        /// Run only the soak test, for this long, such as 10m
        #[arg(long, value_name = "DURATION", conflicts_with_all = ["filter", "kernel"])]
        soak: Option<String>,
        /// Only try `cargo install --git` on the last commit, which takes a release build
        #[arg(long, conflicts_with_all = ["filter", "kernel", "soak"])]
        install: bool,
        /// Run only the test of a kubeadm cluster, whose nodes run systemd, containerd and the kubelet
        #[arg(long, conflicts_with_all = ["filter", "unit", "kernel", "soak", "install"])]
        cluster: bool,
        /// The soak test's seed; by default a new one
        #[arg(long, requires = "soak")]
        seed: Option<u64>,
    },
    /// Measure speed and size beside other balancers, or with `failover`, what clients notice of failures
    #[command(disable_help_flag = true)]
    Bench {
        /// Use debug builds, to try the benchmark itself. Its figures then mean little
        #[arg(long)]
        debug: bool,
        /// `--help` lists them
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
}

fn main() -> ExitCode {
    if let Err(error) = perform(Task::parse()) {
        eprintln!("error: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn perform(task: Task) -> Result<()> {
    if !matches!(task, Task::Test { unit: true, .. }) {
        toolchain::install()?;
    }
    match task {
        Task::Setup => say("ready: `cargo build` works"),
        Task::BuildEbpf => {
            ebpf::cargo("build", workspace(), &ebpf_dir()).run()?;
            say(format!("built {}", ebpf::object(&ebpf_dir()).display()));
        }
        Task::Build => {
            say(format!("built {}", build()?.display()));
        }
        Task::Package { arch } => {
            let arch = arch.map_or_else(Arch::host, Ok)?;
            tools::install(tools::PACKAGING)?;
            cross::install(arch)?;
            let mut directory = target_dir().join("package");
            if !arch.is_host() {
                // So that `target/package/apilb_*.deb` stays the one that this machine can install.
                directory.push(arch.to_string());
            }
            for path in package::all(arch, &directory)? {
                say(format!("built {}", path.display()));
            }
        }
        Task::Demo { kubernetes, keep, down } => {
            let tools = [tools::LAB, if kubernetes { tools::KUBERNETES } else { &[] }].concat();
            let flags = [("--kubernetes", kubernetes), ("--keep", keep), ("--down", down)];
            let flags = flags.into_iter().filter_map(|(flag, set)| set.then_some(flag));
            tools::install(&tools)?;
            become_lab(&Profile::Debug.build_lab()?, ["demo"].into_iter().chain(flags))?;
        }
        Task::Test { unit: true, filter, .. } => test::unit(filter.as_deref())?,
        Task::Test { install: true, .. } => {
            tools::install(tools::LAB)?;
            install::prepare()?;
            cargo("build --locked --workspace --all-targets").run()?;
            test::privileged("--test install")?.run()?;
        }
        Task::Test { cluster: true, .. } => cluster::test()?,
        Task::Test { soak: Some(length), seed, .. } => soak::run(&length, seed)?,
        Task::Test { filter, kernel: None, .. } => test::all(filter.as_deref())?,
        Task::Test { filter, kernel: Some(series), arch, brief, .. } => {
            tools::install(&[tools::LAB, tools::TESTS].concat())?;
            guest::test(&series, arch.unwrap_or(Arch::Amd64), filter.as_deref(), brief)?;
        }
        Task::Bench { debug, arguments } => {
            bench::run(&arguments, if debug { Profile::Debug } else { Profile::Release })?;
        }
    }
    Ok(())
}

fn build() -> Result<PathBuf> {
    cargo(BUILD_RELEASE).run()?;
    Ok(target_dir().join("release/apilb"))
}

/// Where the build script puts it too.
fn ebpf_dir() -> PathBuf {
    std::env::var_os("APILB_EBPF_TARGET_DIR")
        .map_or_else(|| target_dir().join("ebpf"), PathBuf::from)
}

#[derive(Clone, Copy, PartialEq)]
enum Profile {
    Debug,
    Release,
}

impl Profile {
    /// Builds `apilb` and the testbed's binary, and returns the path of the latter.
    fn build_lab(self) -> Result<PathBuf> {
        let (options, binary) = match self {
            Self::Debug => ("--workspace --bins", "debug/lab"),
            Self::Release => ("--release --package lb-userspace --package testbed", "release/lab"),
        };
        cargo(&format!("build --locked {options}")).run()?;
        Ok(target_dir().join(binary))
    }
}

/// Becomes the testbed's binary, so that the prompt returns only after its clean-up.
fn become_lab<'a>(lab: &Path, arguments: impl IntoIterator<Item = &'a str>) -> Result<()> {
    Err(as_root(lab, "to make network namespaces")?.args(arguments).exec().into())
}
