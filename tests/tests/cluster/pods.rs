//! A pod on each node, which reaches the API and is reached through it.

use std::{fs, net::SocketAddr};

use serde_json::{Value, json};
use testbed::{
    Output,
    kubeadm::{FILES, Node},
    wait_until,
};

use crate::{Cluster, ENDPOINT, settle};

/// The `kubernetes` service, which kube-proxy serves.
const SERVICE: &str = "203.0.113.1:443";
const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// Each pod has its node's name. It logs that name, and serves it on port 80.
pub(crate) fn start(cluster: &Cluster) {
    cluster.retry_kubectl("get serviceaccount default");
    for Node { name, .. } in &cluster.nodes.all {
        let script = "hostname | tee /tmp/index.html; exec busybox httpd -f -h /tmp";
        let spec = json!({"spec": {"nodeName": name}}).to_string();
        let line = format!("run {name} --image=registry.k8s.io/pause:3.10.1 --overrides={spec}");
        let mut run = cluster.nodes.kubectl_command(&line);
        run.args(["--command", "--", "tini", "--", "sh", "-c", script]);
        cluster.nodes.client.output(&mut run).expect_success();
    }
}

/// Has the node's pod ask an apiserver at `server` for its version.
fn ask(cluster: &Cluster, node: &Node, server: &str, options: &str) -> Output {
    let curl = format!("curl --silent --show-error --fail --cacert {ACCOUNT}/ca.crt {options}");
    cluster.nodes.kubectl(&format!("exec {} -- {curl} https://{server}/version", node.name))
}

#[track_caller]
fn assert_reaches(cluster: &Cluster, node: &Node, server: &str) {
    let answer = ask(cluster, node, server, "--max-time 60").expect_success();
    assert!(answer.contains("gitVersion"), "{answer}");
}

pub(crate) fn assert_all_work(cluster: &Cluster) {
    for node in &cluster.nodes.all {
        let name = &node.name;
        // A pod's status outlives a boot, so only the node can tell.
        settle(&format!("the pod and kube-proxy run on {name}"), || {
            node.try_sh("iptables-save | grep -q default/kubernetes; pgrep -x busybox").code
                == Some(0)
                && cluster.nodes.kubectl(&format!("exec {name} -- true")).code == Some(0)
        });
        // `exec` asks the runtime, but `logs` is refused until the kubelet has noticed the start too.
        cluster.retry_kubectl(&format!("logs {name}"));
        assert_eq!(cluster.kubectl(&format!("logs {name}")).trim(), name);
        for server in [&ENDPOINT.to_string(), SERVICE] {
            assert_reaches(cluster, node, server);
        }
        assert_port_forward_works(cluster, name);
    }
    for node in cluster.control_plane() {
        settle(&format!("{} has balanced its own pod", node.name), || admitted(node) > 0);
    }
}

/// How many SYNs of its pods the node's apilb has left to the policy.
fn asked(node: &Node) -> u64 {
    packets(node, "policy_asked")
}

/// How many of those it has gone on to balance.
fn admitted(node: &Node) -> u64 {
    packets(node, "policy_admitted")
}

fn packets(node: &Node, counter: &str) -> u64 {
    let status: Value = serde_json::from_str(&node.sh("apilb status --json")).unwrap();
    status["packets"][counter].as_u64().unwrap_or_default()
}

fn assert_port_forward_works(cluster: &Cluster, pod: &str) {
    let (client, local) = (&cluster.nodes.client, SocketAddr::from(([127, 0, 0, 1], 8080)));
    let line = format!("port-forward --address=127.0.0.1 {pod} 8080:80");
    let mut forwarder = client.spawn(&mut cluster.nodes.kubectl_command(&line));
    wait_until("kubectl listens", || {
        forwarder.assert_running();
        forwarder.log().contains("Forwarding from")
    });
    let page = client.http(local, "GET", "/");
    assert!(page.ends_with(&format!("\r\n{pod}\n")), "{page}");
    forwarder.stop(nix::sys::signal::Signal::SIGKILL);
}

/// On the VIP's holder and on the standbys, with routed pods and with bridged ones.
pub(crate) fn assert_policy_holds(cluster: &Cluster) {
    /// curl's exit codes for a connect that was refused, and for one that timed out.
    const KEPT_OUT: [Option<i32>; 2] = [Some(7), Some(28)];

    let script = fs::read_to_string(format!("{FILES}/policy")).unwrap();
    for node in cluster.control_plane() {
        node.write("/root/policy", &script);
        let pod =
            cluster.kubectl(&format!("get pod {} --output jsonpath={{.status.podIP}}", node.name));
        let interface = format!("$(ip route get {pod} | grep -oP 'dev \\K\\S+')");
        let admitted_before = admitted(node);
        for verdict in ["DROP", "REJECT"] {
            let asked_before = asked(node);
            node.sh(&format!("sh /root/policy {interface} {verdict}"));
            let attempt = ask(cluster, node, &ENDPOINT.to_string(), "--connect-timeout 1.5");
            assert!(KEPT_OUT.contains(&attempt.code), "{verdict} on {}: {attempt:#?}", node.name);
            settle("apilb has seen the SYN", || asked(node) > asked_before);
            assert_eq!(admitted(node), admitted_before, "{verdict} on {}", node.name);
        }
        node.sh(&format!("sh /root/policy {interface} ACCEPT"));
        assert_reaches(cluster, node, &ENDPOINT.to_string());
        settle("apilb has balanced the pod", || admitted(node) > admitted_before);
    }
}
