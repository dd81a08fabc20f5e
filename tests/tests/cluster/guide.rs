//! `docs/kubeadm.md`, with its commands and its config taken from the page itself.

use testbed::kubeadm::{Node, Nodes};

use crate::{
    CONNECTION_LOG, CONTROL_PLANE, Cluster, RELEASED, SAMPLES, STATIC_POD, audit, page::Page,
};

pub(crate) const PAGE: Page = Page(include_str!("../../../docs/kubeadm.md"));

/// Installs the `.deb` from `/supplies/current` or `/supplies/released`.
pub(crate) fn install(node: &Node, version: &str) {
    node.sh(&format!("apt-get install --yes /supplies/{version}/apilb_*.deb"));
}

pub(crate) fn follow(nodes: Nodes) -> Cluster {
    let (once, each): (Vec<_>, Vec<_>) =
        PAGE.block("sh").into_iter().partition(|line| line.ends_with("# once"));
    let first = &nodes.all[0];
    let key = first.sh(&format!("cd; {}\ncat peer.key", once.join("\n")));
    for (index, node) in nodes.all[..CONTROL_PLANE].iter().enumerate() {
        install(node, if index == RELEASED { "released" } else { "current" });
        assert_eq!(node.try_sh("systemctl is-active apilb").stdout, "inactive\n");
        node.write("/root/peer.key", &key);
        // The sample's timers are for nodes with cores of their own, and a stall would move the VIP.
        let timers = "s/fall 5/fall 30/; s/advert_int 0.1/advert_int 0.5/";
        node.sh(&format!("sed -i '{timers}' {SAMPLES}/keepalived/keepalived.conf"));
        // `auto` means tc on a veth, and one node stays with that.
        let setting = match index {
            STATIC_POD => format!("connection-log: {CONNECTION_LOG}"),
            _ => "datapath: xdp".into(),
        };
        node.sh(&format!("echo '{setting}' >> {SAMPLES}/keepalived/apilb.yaml"));
        node.sh(&format!("cd; {}", each.join("\n")));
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
        let report = node.try_sh(PAGE.inline("sudo apilb doctor"));
        assert_eq!(report.code, Some(0), "on {}: {report:#?}", node.name);
        let status = node.sh("apilb status");
        let uplink = if index == STATIC_POD { "eth0 (tc" } else { "eth0 (xdp" };
        assert!(status.contains(uplink), "on {}: {status}", node.name);
    }
}
