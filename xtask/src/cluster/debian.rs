//! The Debian systems that the nodes and their containers are made of.

use std::{fs, path::Path};

use anyhow::Result;

use super::ETCD_SUITE;
use crate::{
    apt,
    shell::{Run as _, as_root, say},
};

/// Its systemd runs on either version of cgroups.
const SUITE: &str = "bookworm";
const NODE: &str = "systemd,systemd-sysv,dbus,sudo,openssl,procps,iproute2,iptables,conntrack,ethtool,\
    containerd,runc,containernetworking-plugins,keepalived";
/// What kube-proxy and the test's pods run.
const CONTAINER: &str = "iptables,conntrack,curl,busybox,tini";

/// Makes `root`, `base.tar` and `etcd` in `directory`, unless an earlier run has.
pub(super) fn fetch(directory: &Path) -> Result<()> {
    fs::create_dir_all(directory)?;
    for (name, variant, suite, packages) in [
        ("root", "apt", SUITE, NODE),
        ("base.tar", "essential", SUITE, CONTAINER),
        ("etcd", "extract", ETCD_SUITE, "etcd-server"),
    ] {
        let (path, stamp) = (directory.join(name), directory.join(format!("{name}.recipe")));
        let recipe = format!("--variant={variant} --include={packages} {suite}");
        if path.exists() && fs::read_to_string(&stamp).is_ok_and(|made| made == recipe) {
            continue;
        }
        say(format!("installing Debian's {packages} into {}", path.display()));
        let mut remove = as_root("rm", "to remove an earlier installation")?;
        remove.args(["-rf", "--one-file-system"]).args([&stamp, &path]).run()?;
        // What it mounts while it works ends with the namespace.
        as_root("unshare", "to install Debian into a directory")?
            .args(["--mount", "mmdebstrap", "--quiet", "--mode=root", "--dpkgopt=force-unsafe-io"])
            .args(recipe.split(' '))
            .arg(&path)
            .args(apt::mirror("Debian")?)
            .run()?;
        fs::write(stamp, recipe)?;
    }
    Ok(())
}
