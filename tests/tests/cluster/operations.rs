//! What an operator does to a running cluster, and what befalls it.

use std::time::Instant;

use crate::{
    CONNECTION_LOG, CONTROL_PLANE, Cluster, ENDPOINT, RELEASED, SAMPLES, STATIC_POD,
    clients::Clients, guide, settle,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Stops keepalived on the other nodes, as the guide says, until this one has the VIP.
fn move_vip(cluster: &Cluster, to: usize) {
    let others =
        || (0..CONTROL_PLANE).filter(|&index| index != to).map(|index| cluster.node(index));
    // The holder goes last, so that the VIP moves once.
    let (holder, standbys): (Vec<_>, Vec<_>) =
        others().partition(|node| node.host().has_address(ENDPOINT.ip()));
    for node in standbys.iter().chain(&holder) {
        node.sh("systemctl stop keepalived");
    }
    assert_eq!(cluster.holder(), to);
    for node in others() {
        node.sh("systemctl start keepalived");
    }
}

pub(crate) fn upgrade(cluster: &Cluster) {
    let node = cluster.node(RELEASED);
    move_vip(cluster, RELEASED);
    let released = node.sh("dpkg-deb --field /supplies/released/apilb_*.deb Version");
    assert_eq!(node.status()["version"], released.trim());
    assert_ne!(released.trim(), VERSION);
    let clients = Clients::start(cluster);
    guide::install(node, "current");
    assert_eq!(node.status()["version"], VERSION);
    // The release's sample had no direct return, and its node got NAT from the others.
    node.sh("echo '    forwarding: direct' > /tmp/line; sed -i '/nat-source/r /tmp/line' /etc/apilb/apilb.yaml");
    node.sh("systemctl reload apilb");
    cluster.await_whole();
    clients.finish(cluster);
    assert!(node.status()["packets"]["xdp"].as_u64() > Some(0));
}

/// The pod's agent adopts the datapath that the unit's has left.
pub(crate) fn adopt_static_pod(cluster: &Cluster) {
    let node = cluster.node(STATIC_POD);
    move_vip(cluster, STATIC_POD);
    let clients = Clients::start(cluster);
    node.sh("systemctl disable --now apilb");
    node.sh(&format!("rm {CONNECTION_LOG}"));
    node.sh(&format!("cp {SAMPLES}/kubernetes/apilb.yaml /etc/kubernetes/manifests/"));
    await_static_pod(cluster);
    cluster.await_whole();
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

/// The guide's commands for work on the second node, given on a node that lacks the VIP.
pub(crate) fn drain(cluster: &Cluster) {
    let standby = cluster.node((cluster.holder() + 1) % CONTROL_PLANE);
    let mut clients = Clients::start(cluster);
    let start = Instant::now();
    standby.sh(guide::PAGE.inline("apilb drain"));
    clients.await_end_of_watch(cluster.node(1).apiserver(), start);
    clients.assert_watches_go_on(cluster);
    standby.sh(guide::PAGE.inline("apilb undrain"));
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
    cluster.nodes.all.iter_mut().for_each(testbed::kubeadm::Node::cut_power);
    cluster.nodes.all.iter_mut().for_each(testbed::kubeadm::Node::boot);
    cluster.holder();
    cluster.await_whole();
    await_static_pod(cluster);
    Clients::start(cluster).finish(cluster);
}
