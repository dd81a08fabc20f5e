//! Real nodes for kubeadm: systemd, containerd and the kubelet, each in namespaces and cgroups of its own.

mod cgroups;
mod node;

use std::{
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
    thread,
};

pub use node::Node;

use crate::{
    Api, Host, Sandbox, Subnet, TIMEOUT, Wire, network::Switch, process::in_target, stretched,
};

/// The boot script, and the files that the nodes are set up with.
pub const FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/kubeadm");

/// What the nodes share.
struct Site {
    sandbox: Arc<Sandbox>,
    switch: Switch,
    disks: PathBuf,
    node_count: u8,
}

/// Nodes from 192.0.2.1 up, and an administrator's host on the same link.
pub struct Nodes {
    /// The nodes. The second has its pods on a bridge.
    pub all: Vec<Node>,
    /// The administrator's host.
    pub client: Host,
}

impl Nodes {
    /// Boots so many, each ready for `kubeadm`.
    pub fn boot(node_count: u8) -> Self {
        let sandbox = Arc::new(Sandbox::new());
        let (switch, client) = (Switch::new(&sandbox, Wire::Xdp), Host::new(&sandbox, "client"));
        switch.plug(&client, "eth0", Subnet::Near, 10);
        let disks = sandbox.add_disk_below(&prepared("tmp"));
        let site = Arc::new(Site { sandbox, switch, disks, node_count });
        let mut all: Vec<_> = (1..=node_count).map(|number| Node::new(&site, number)).collect();
        thread::scope(|scope| {
            for (index, node) in all.iter_mut().enumerate() {
                scope.spawn(move || {
                    node.boot();
                    node.provision(index == 1);
                });
            }
        });
        Self { all, client }
    }

    /// Writes a file for a program that runs outside the nodes' disks, and returns its path.
    pub fn write(&self, name: &str, text: &str) -> String {
        self.client.sandbox.write(name, text)
    }

    /// Takes the administrator's credentials from the first node, after `kubeadm init`.
    pub fn log_in(&self) -> Api {
        let (first, sandbox) = (&self.all[0], &self.client.sandbox);
        sandbox.write("admin.conf", &first.sh("cat /etc/kubernetes/admin.conf"));
        for (name, key) in [
            ("ca.crt", "certificate-authority-data"),
            ("admin.crt", "client-certificate-data"),
            ("admin.key", "client-key-data"),
        ] {
            let script = format!("sed -n 's/.*{key}: //p' /etc/kubernetes/admin.conf | base64 -d");
            sandbox.write(name, &first.sh(&script));
        }
        Api::on(&self.client, &sandbox.path("").display().to_string())
    }

    /// A kubectl command for the administrator's host. The words of `line` hold no spaces.
    pub fn kubectl_command(&self, line: &str) -> Command {
        let (mut command, sandbox) = (Command::new("kubectl"), &self.client.sandbox);
        command.env_clear().env("PATH", prepared("cluster/bin"));
        command.env("KUBECONFIG", sandbox.path("admin.conf")).env("HOME", sandbox.path(""));
        command.arg(format!("--request-timeout={}s", stretched(TIMEOUT).as_secs()));
        command.args(line.split_whitespace());
        command
    }

    /// Runs it there.
    pub fn kubectl(&self, line: &str) -> crate::Output {
        self.client.output(&mut self.kubectl_command(line))
    }
}

fn prepared(path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    in_target(path).unwrap_or_else(|| {
        panic!("target/{} is missing; `cargo xtask test --cluster` makes it", path.display())
    })
}
