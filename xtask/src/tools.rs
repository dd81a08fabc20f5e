//! The programs that the demo, the tests and the benchmark run. Those on `PATH` are used as they are.

use std::{fs, path::Path};

use anyhow::{Context as _, Result, ensure};

use crate::{
    deb,
    shell::{Run as _, as_root, command, exists, say, tools_dir},
};

#[derive(Clone, Copy, PartialEq)]
enum Source {
    /// A Debian package.
    Apt,
    /// A Debian package whose installation would start a server on this machine. It is only unpacked.
    AptServer,
    /// A conda-forge package.
    Conda,
}

/// A program, and the package that has it.
#[derive(Clone, Copy)]
pub(crate) struct Tool(&'static str, Source, &'static str);

const KUBERNETES_SERVER: &str = "kubernetes-server=1.34.3";
/// No program, but found from nginx's directory.
const NGINX_STREAM: Tool =
    Tool("../lib/nginx/modules/ngx_stream_module.so", Source::AptServer, "libnginx-mod-stream");

pub(crate) const LAB: &[Tool] = &[
    Tool("ip", Source::Apt, "iproute2"),
    Tool("ethtool", Source::Apt, "ethtool"),
    Tool("openssl", Source::Apt, "openssl"),
];
pub(crate) const TESTS: &[Tool] = &[
    Tool("nft", Source::Apt, "nftables"),
    Tool("setpriv", Source::Apt, "util-linux"),
    Tool("python3", Source::Apt, "python3"),
];
/// What the scenarios try our files and our output on.
pub(crate) const PARTNERS: &[Tool] = &[
    Tool("keepalived", Source::AptServer, "keepalived"),
    Tool("bird", Source::AptServer, "bird2"),
    Tool("haproxy", Source::AptServer, "haproxy"),
    Tool("nginx", Source::AptServer, "nginx"),
    NGINX_STREAM,
    Tool("promtool", Source::AptServer, "prometheus"),
    Tool("tcpdump", Source::Apt, "tcpdump"),
];
/// What configures the modules that only a guest's kernel is sure to have.
pub(crate) const GUEST: &[Tool] = &[
    Tool("wg", Source::AptServer, "wireguard-tools"),
    Tool("ipvsadm", Source::AptServer, "ipvsadm"),
];
pub(crate) const PACKAGING: &[Tool] =
    &[Tool("dpkg-deb", Source::Apt, "dpkg"), Tool("strip", Source::Apt, "binutils")];
pub(crate) const KUBERNETES: &[Tool] = &[
    Tool("etcd", Source::AptServer, "etcd-server"),
    Tool("kube-apiserver", Source::Conda, KUBERNETES_SERVER),
    Tool("kubectl", Source::Conda, "kubernetes-client=1.34.3"),
];
/// What a cluster of real nodes needs besides. Kubernetes' other programs come with the apiserver.
pub(crate) const CLUSTER: &[Tool] = &[
    Tool("mmdebstrap", Source::Apt, "mmdebstrap"),
    Tool("nsenter", Source::Apt, "util-linux"),
    Tool("haproxy", Source::AptServer, "haproxy"),
    Tool("kubeadm", Source::Conda, KUBERNETES_SERVER),
];
pub(crate) const BENCH: &[Tool] = &[
    Tool("wrk", Source::Apt, "wrk"),
    Tool("h2load", Source::Apt, "nghttp2-client"),
    Tool("nft", Source::Apt, "nftables"),
    Tool("prlimit", Source::Apt, "util-linux"),
    Tool("trafgen", Source::Apt, "netsniff-ng"),
    Tool("iperf3", Source::AptServer, "iperf3"),
    Tool("keepalived", Source::AptServer, "keepalived"),
    Tool("haproxy", Source::AptServer, "haproxy"),
    Tool("nginx", Source::AptServer, "nginx"),
    NGINX_STREAM,
];

pub(crate) fn install(tools: &[Tool]) -> Result<()> {
    let missing = |wanted| {
        tools.iter().filter(move |Tool(program, source, _)| *source == wanted && !exists(program))
    };
    let packages = |source| missing(source).map(|Tool(.., package)| *package).collect::<Vec<_>>();
    let (plain, servers, from_conda) =
        (packages(Source::Apt), packages(Source::AptServer), packages(Source::Conda));
    if !plain.is_empty() || !servers.is_empty() {
        apt(&plain, &servers)?;
    }
    if !from_conda.is_empty() {
        let prefix = tools_dir().join("kubernetes");
        say(format!(
            "installing {} from conda-forge into {}",
            from_conda.join(" and "),
            prefix.display()
        ));
        conda(&prefix, &from_conda)
            .context("cannot install Kubernetes; kube-apiserver and kubectl on PATH will do too")?;
    }
    for Tool(program, _, package) in tools {
        ensure!(exists(program), "{package} did not supply `{program}`; put it on PATH");
    }
    Ok(())
}

pub(crate) fn apt(plain: &[&str], servers: &[&str]) -> Result<()> {
    let names = [plain, servers].concat().join(", ");
    ensure!(
        exists("apt-get"),
        "these packages are missing, and there is no apt-get to fetch them: {names}"
    );
    say(format!("fetching the packages {names}"));
    as_root("apt-get", "to update the package lists")?.args(["update", "-qq"]).run()?;

    let needed = deb::missing(command("apt-get"), servers)?;
    // Libraries must be where the loader finds them. An nginx module is a library only by name.
    let (libraries, unpacked): (Vec<_>, Vec<_>) = needed
        .into_iter()
        .partition(|name| name.starts_with("lib") && !name.starts_with("libnginx"));
    let installed: Vec<_> =
        plain.iter().copied().chain(libraries.iter().map(String::as_str)).collect();
    if !installed.is_empty() {
        say(format!("installing {}", installed.join(", ")));
        let install = [
            "DEBIAN_FRONTEND=noninteractive",
            "apt-get",
            "install",
            "-qq",
            "--no-install-recommends",
        ];
        as_root("env", "to install packages")?.args(install).args(installed).run()?;
    }
    if !unpacked.is_empty() {
        let root = tools_dir().join("debian");
        say(format!(
            "unpacking {} into {}, so that no server starts on this machine",
            servers.join(", "),
            root.display()
        ));
        deb::fetch(command("apt-get"), &unpacked, &root)?;
    }
    Ok(())
}

/// Makes `prefix` an environment with these packages from conda-forge.
pub(crate) fn conda(prefix: &Path, packages: &[&str]) -> Result<()> {
    let client = ["micromamba", "mamba", "conda"].into_iter().find(|client| exists(client));
    let client = client.context("conda-forge needs micromamba, mamba or conda on PATH")?;
    if prefix.exists() {
        fs::remove_dir_all(prefix)?;
    }
    let options = [
        "create",
        "--yes",
        "--quiet",
        "--override-channels",
        "--channel",
        "conda-forge",
        "--prefix",
    ];
    command(client).args(options).arg(prefix).args(packages).run()
}
