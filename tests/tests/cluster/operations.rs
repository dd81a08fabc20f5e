//! What an operator does to a running cluster, and what befalls it.

use std::time::Instant;

use testbed::kubeadm::Node;

use crate::{
    CONNECTION_LOG, CONTROL_PLANE, Cluster, ENDPOINT, RELEASED, STATIC_POD,
    clients::Clients,
    guide::{self, CONFIG, INSTALLATION},
    page::Page,
    settle,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const RUNBOOK: Page = Page(include_str!("../../../docs/runbook.md"));
const AVAILABILITY: Page = Page(include_str!("../../../docs/high-availability.md"));

/// Has the other nodes leave the election, as the runbook says, until this one has the VIP.
fn move_vip(cluster: &Cluster, to: usize) {
    let others =
        || (0..CONTROL_PLANE).filter(|&index| index != to).map(|index| cluster.node(index));
    // The holder goes last, so that the VIP moves once.
    let (holder, standbys): (Vec<_>, Vec<_>) =
        others().partition(|node| node.host().has_address(ENDPOINT.ip()));
    for node in standbys.iter().chain(&holder) {
        node.sh(RUNBOOK.command("sudo systemctl stop apilb-vip"));
    }
    assert_eq!(cluster.holder(), to);
    for node in others() {
        node.sh(RUNBOOK.command("sudo systemctl start apilb-vip"));
    }
}

pub(crate) fn upgrade(cluster: &Cluster) {
    let node = cluster.node(RELEASED);
    move_vip(cluster, RELEASED);
    let released = node.sh("dpkg-deb --field /supplies/released/apilb_*.deb Version");
    assert_eq!(node.status()["version"], released.trim());
    assert_ne!(released.trim(), VERSION);
    let mut clients = Clients::start(cluster);
    guide::install(node, "current");
    assert_eq!(node.status()["version"], VERSION);
    // It goes over to the config that `init` wrote, and from its own keepalived to `apilb vip`.
    node.sh(&format!("cp /root/apilb.yaml {CONFIG}"));
    let commands = AVAILABILITY.from("Going over to `apilb vip`").block("sh").join("\n");
    clients.follow_vip(|| drop(node.sh(&commands)));
    cluster.await_whole();
    clients.finish(cluster);
    assert!(node.status()["packets"]["xdp"].as_u64() > Some(0));
}

/// Upgrades the holder, stops its agent for a while, and then gives every node another key.
pub(crate) fn upgrade_and_change_the_key(cluster: &Cluster) {
    let (clients, holder) = (Clients::start(cluster), cluster.holder());
    let node = cluster.node(holder);
    let processes = || {
        ["apilb", "apilb-vip"]
            .map(|unit| node.sh(&format!("systemctl show --property MainPID {unit}")))
    };
    let [agent, vip] = processes();
    node.sh(&format!(
        "cd /supplies/current; {} --reinstall --yes",
        RUNBOOK.command("sudo apt install")
    ));
    let [new_agent, new_vip] = processes();
    assert!(new_agent != agent && new_vip == vip, "only the agent is to restart");
    node.sh("systemctl stop apilb; sleep 8; systemctl start apilb");
    assert_eq!(cluster.holder(), holder);

    let page = RUNBOOK.from("Changing the key");
    let key = node.sh(&format!("cd; {}; cat peer.key", page.command("(umask")));
    for node in cluster.control_plane() {
        node.write("/root/peer.key", &key);
        node.sh(&format!(
            "cd; {}; {}",
            page.command("sudo install"),
            page.command("sudo apilb reload")
        ));
    }
    cluster.await_whole();
    node.sh(page.command("sudo apilb status"));
    assert_eq!(cluster.holder(), holder);
    clients.finish(cluster);
}

/// The pod's agent adopts the datapath that the unit's has left, and its other container takes the VIP.
pub(crate) fn adopt_static_pod(cluster: &Cluster) {
    let (node, page) = (cluster.node(STATIC_POD), INSTALLATION.from("As a static pod"));
    guide::import_image(node);
    move_vip(cluster, STATIC_POD);
    let mut clients = Clients::start(cluster);
    let stops = page.block("sh").into_iter().filter(|line| line.contains("systemctl"));
    clients.follow_vip(|| drop(node.sh(&stops.collect::<Vec<_>>().join("\n"))));
    node.sh(&format!("rm {CONNECTION_LOG}"));
    node.sh(page.command("sudo cp"));
    await_static_pod(cluster);
    cluster.await_whole();
    clients.follow_vip(|| move_vip(cluster, STATIC_POD));
    settle("the pod's agent logs connections", || {
        node.try_sh(&format!("test -s {CONNECTION_LOG}")).code == Some(0)
    });
    clients.finish(cluster);
}

fn await_static_pod(cluster: &Cluster) {
    let pod = format!("apilb-{} --namespace kube-system", cluster.node(STATIC_POD).name);
    cluster.retry_kubectl(&format!("wait --for=condition=Ready pod {pod}"));
    cluster.retry_kubectl(&format!("exec {pod} -- apilb ready"));
}

/// The runbook's commands for work on the second node, given on a node that lacks the VIP.
pub(crate) fn drain(cluster: &Cluster) {
    let standby = cluster.node((cluster.holder() + 1) % CONTROL_PLANE);
    let mut clients = Clients::start(cluster);
    let start = Instant::now();
    standby.sh(RUNBOOK.command("sudo apilb drain"));
    clients.await_end_of_watch(cluster.node(1).apiserver(), start);
    clients.assert_watches_go_on(cluster);
    standby.sh(RUNBOOK.command("sudo apilb undrain"));
    clients.finish(cluster);
}

pub(crate) fn reboot(cluster: &mut Cluster, index: usize) {
    let mut clients = Clients::start(cluster);
    let node = &mut cluster.nodes.all[index];
    if index < CONTROL_PLANE {
        clients.lose(node.apiserver(), || node.shut_down());
    } else {
        node.shut_down();
    }
    clients.assert_watches_go_on(cluster);
    cluster.nodes.all[index].boot();
    cluster.await_whole();
    clients.finish(cluster);
}

pub(crate) fn cut_holders_power(cluster: &mut Cluster) {
    let (mut clients, index) = (Clients::start(cluster), cluster.holder());
    let node = &mut cluster.nodes.all[index];
    clients.lose(node.apiserver(), || node.cut_power());
    clients.assert_watches_go_on(cluster);
    let successor = cluster.holder();
    cluster.nodes.all[index].boot();
    cluster.await_whole();
    clients.finish(cluster);
    assert_eq!(cluster.holder(), successor, "the node that came back took the VIP");
}

pub(crate) fn start_cold(cluster: &mut Cluster) {
    cluster.nodes.all.iter_mut().for_each(Node::cut_power);
    cluster.nodes.all.iter_mut().for_each(Node::boot);
    cluster.holder();
    cluster.await_whole();
    await_static_pod(cluster);
    Clients::start(cluster).finish(cluster);
}
