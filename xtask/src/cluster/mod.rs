//! `cargo xtask test --cluster`: makes what the nodes are installed from, and runs the suite.

mod debian;

use std::{fs, path::Path};

use anyhow::{Result, ensure};

use crate::{
    arch::Arch,
    oci::{self, Image},
    package::{self, Base},
    released,
    shell::{Run as _, cargo, command, find, say, target_dir, tools_dir},
    test, tools,
};

/// kubeadm 1.34 passes flags that need etcd 3.5, which Debian 12 and conda-forge lack.
const ETCD_SUITE: &str = "trixie";
/// The tags that `tests/kubeadm` names.
const ETCD_IMAGE: &str = "registry.k8s.io/etcd:3.5.16-0";
const PAUSE_IMAGE: &str = "registry.k8s.io/pause:3.10.1";

/// The version of Kubernetes that those tags and kubeadm's config are for.
const MINOR: &str = "v1.34.";
/// The programs that kubeadm runs in containers.
const COMPONENTS: [&str; 4] =
    ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy"];

pub(crate) fn test() -> Result<()> {
    tools::install(&[tools::LAB, tools::KUBERNETES, tools::CLUSTER, tools::PACKAGING].concat())?;
    let version = kubernetes_version()?;
    let (debian, supplies) = (tools_dir().join("nodes"), target_dir().join("cluster"));
    debian::fetch(&debian)?;
    cargo("build --locked --workspace --all-targets").run()?;
    if supplies.exists() {
        fs::remove_dir_all(&supplies)?;
    }
    gather(&debian, &supplies, &version)?;
    test::privileged("--test cluster")?.args(["--", "--nocapture", "--test-threads=1"]).run()
}

/// kubeadm's version. Programs on `PATH` come first, and may be of any.
fn kubernetes_version() -> Result<String> {
    let own = command("kubeadm").args(["version", "--output", "short"]).read()?;
    let mut versions = vec![("kubeadm", own.clone())];
    for program in COMPONENTS.into_iter().chain(["kubelet"]) {
        versions.push((program, command(program).arg("--version").read()?));
    }
    for (program, version) in versions {
        ensure!(
            version.contains(MINOR),
            "{} is {version}, and the cluster needs {MINOR}x; take it off PATH, and that version is installed",
            find(program)?.display()
        );
    }
    Ok(own)
}

/// Fills the directory that each node sees as `/supplies`.
fn gather(debian: &Path, supplies: &Path, version: &str) -> Result<()> {
    say("packing apilb, its release, and the container images");
    let (binary, current) = (target_dir().join("debug/apilb"), supplies.join("current"));
    package::build(&binary, &current)?;
    package::image::build(&binary, &Base::fetch(Arch::host()?)?, &current)?;
    released::package(&supplies.join("released"))?;
    fs::create_dir(supplies.join("bin"))?;
    for program in ["kubeadm", "kubelet", "kubectl"] {
        fs::copy(find(program)?, supplies.join("bin").join(program))?;
    }

    let (scratch, base) = (tempfile::tempdir_in(supplies)?, debian.join("base.tar"));
    // Debian, and one program in `/usr/local/bin`, where kubeadm expects kube-proxy.
    let with_program = |name: String, program: &Path| {
        let layer = scratch.path().join(name.replace('/', "-"));
        command("tar")
            .args(["--create", "--dereference", "--owner=0", "--group=0", "--absolute-names"])
            .args(["--transform", "s,.*/,usr/local/bin/,", "--force-local", "--file"])
            .args([&layer, program])
            .run()?;
        anyhow::Ok(Image { name, layers: vec![base.clone(), layer], entrypoint: "" })
    };
    let mut images = vec![
        with_program(ETCD_IMAGE.into(), &debian.join("etcd/usr/bin/etcd"))?,
        Image {
            name: PAUSE_IMAGE.into(),
            layers: vec![base.clone()],
            entrypoint: "tini -- sleep infinity",
        },
    ];
    for name in COMPONENTS {
        images.push(with_program(format!("registry.k8s.io/{name}:{version}"), &find(name)?)?);
    }
    oci::write(&images, Arch::host()?, &supplies.join("images.tar"))
}
