//! `docs/kubeadm.md`, with its commands and its config taken from the page itself.

use testbed::kubeadm::{Node, Nodes};

use crate::{
    CONNECTION_LOG, CONTROL_PLANE, Cluster, RELEASED, SAMPLES, STATIC_POD, audit, page::Page,
};

pub(crate) const PAGE: Page = Page(include_str!("../../../docs/kubeadm.md"));
pub(crate) const INSTALLATION: Page = Page(include_str!("../../../docs/installation.md"));
pub(crate) const CONFIG: &str = "/etc/apilb/apilb.yaml";

/// Installs the `.deb` from `/supplies/current` or `/supplies/released`.
pub(crate) fn install(node: &Node, version: &str) {
    node.sh(&format!("cd /supplies/{version}; {} --yes", INSTALLATION.command("sudo apt install")));
}

/// Gives the node's containerd the image that `cargo xtask package` builds.
pub(crate) fn import_image(node: &Node) {
    node.sh(&format!("cd /supplies/current; {}", INSTALLATION.command("sudo ctr")));
}

/// Plays the part of an `scp -p` that `init` has printed, since the nodes have no SSH.
pub(crate) fn copy(advice: &str, host: &str, from: &Node, to: &Node) {
    let line = advice.lines().find(|line| line.contains(&format!("@{host}:")));
    let line = line.and_then(|line| line.trim().strip_prefix("sudo scp -p "));
    let (files, target) = line
        .and_then(|line| line.rsplit_once(' '))
        .unwrap_or_else(|| panic!("`init` says:\n{advice}"));
    let directory = target.rsplit(':').next().unwrap();
    for file in files.split(' ') {
        let path = format!("{directory}{}", file.rsplit('/').next().unwrap());
        to.write(&path, &from.sh(&format!("cat {file}")));
        to.sh(&format!("chmod {} {path}", from.sh(&format!("stat --format %a {file}")).trim()));
    }
}

/// The release has no `init` and no `vip`. It gets its own samples, and a keepalived that votes with the others.
fn start_release(node: &Node) {
    node.sh(&format!(
        "cp {CONFIG} /root/apilb.yaml
        cp {SAMPLES}/keepalived/apilb.yaml {CONFIG}
        echo 'datapath: xdp' >> {CONFIG}
        sed 's/fall 5/fall 30/; s/advert_int 0.1/advert_int 0.5/
            s/virtual_router_id 64/virtual_router_id 100\\nunicast_peer {{\\n192.0.2.1\\n192.0.2.3\\n}}/' \\
            {SAMPLES}/keepalived/keepalived.conf > /etc/keepalived/keepalived.conf
        systemctl enable --now apilb keepalived"
    ));
}

pub(crate) fn follow(nodes: Nodes) -> Cluster {
    let (first, control_plane) = (&nodes.all[0], &nodes.all[..CONTROL_PLANE]);
    for (index, node) in control_plane.iter().enumerate() {
        install(node, if index == RELEASED { "released" } else { "current" });
        assert_eq!(node.try_sh("systemctl is-active apilb").stdout, "inactive\n");
    }
    let advice = first.sh(PAGE.command("sudo apilb init"));
    // The default is for nodes with cores of their own, and a stall would move the VIP.
    first.sh(&format!(
        "sed -i 's/^vip: .*/vip: {{addresses: 192.0.2.100, interval: 500ms}}/' {CONFIG}"
    ));
    for node in &control_plane[1..] {
        copy(&advice, &node.address().to_string(), first, node);
    }
    for (index, node) in control_plane.iter().enumerate() {
        // `auto` means tc on a veth, and one node stays with that.
        let setting = match index {
            STATIC_POD => format!("connection-log: {CONNECTION_LOG}"),
            _ => "datapath: xdp".into(),
        };
        node.sh(&format!("echo '{setting}' >> {CONFIG}"));
        if index == RELEASED {
            start_release(node);
        } else {
            node.sh(PAGE.command("sudo systemctl enable"));
        }
        audit::write_policy(node);
    }

    let [as_control_plane, as_worker] = PAGE.init(first, audit::SETTINGS);
    for (index, node) in nodes.all.iter().enumerate().skip(1) {
        node.sh(if index < CONTROL_PLANE { &as_control_plane } else { &as_worker });
    }
    let cluster = Cluster { api: nodes.log_in(), nodes };
    cluster.await_whole();
    cluster
}

pub(crate) fn consult_doctor(cluster: &Cluster) {
    for (index, node) in cluster.control_plane().iter().enumerate() {
        let report = node.try_sh(PAGE.command("sudo apilb doctor"));
        assert_eq!(report.code, Some(0), "on {}: {report:#?}", node.name);
        let status = node.sh("apilb status");
        let uplink = if index == STATIC_POD { "eth0 (tc" } else { "eth0 (xdp" };
        assert!(status.contains(uplink), "on {}: {status}", node.name);
        let holder = cluster.holder();
        let holder = if holder == index {
            "this node".into()
        } else {
            cluster.node(holder).address().to_string()
        };
        assert!(status.contains(&format!("held by {holder}\n")), "on {}: {status}", node.name);
    }
}
