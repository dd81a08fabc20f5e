//! Whom the apiservers' audit logs name as the source of a request.

use serde_json::{Value, json};
use testbed::kubeadm::Node;

use crate::{CONTROL_PLANE, Cluster, settle};

const DIRECTORY: &str = "/var/log/audit";

/// Continues the guide's list of the apiserver's flags.
pub(crate) const SETTINGS: &str = "
    - {name: audit-policy-file, value: /var/log/audit/policy.yaml}
    - {name: audit-log-path, value: /var/log/audit/audit.log}
  extraVolumes: [{name: audit, hostPath: /var/log/audit, mountPath: /var/log/audit}]
";

const POLICY: &str = "apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules: [{level: Metadata, nonResourceURLs: [/version]}]
";

pub(crate) fn write_policy(node: &Node) {
    node.sh(&format!("mkdir -p {DIRECTORY}"));
    node.write(&format!("{DIRECTORY}/policy.yaml"), POLICY);
}

/// Runs kubectl through the VIP to each apiserver in turn, on the administrator's host and on the worker.
pub(crate) fn assert_each_client_is_seen(cluster: &Cluster) {
    let (holder, worker) = (cluster.node(cluster.holder()), cluster.node(CONTROL_PLANE));
    for node in cluster.control_plane() {
        let change_others = |command: &str| {
            for other in cluster.control_plane().iter().filter(|other| other.name != node.name) {
                holder.sh(&format!("apilb {command} {}", other.apiserver()));
            }
        };
        let request = |client: &str| format!("get --raw /version?{client}={}", node.name);
        change_others("drain");
        cluster.kubectl(&request("administrator"));
        let kubectl = "kubectl --kubeconfig /etc/kubernetes/kubelet.conf";
        worker.sh(&format!("{kubectl} {}", request("worker")));
        change_others("undrain");
        assert_eq!(sources(node, "administrator"), json!(["192.0.2.10"]), "on {}", node.name);
        assert_eq!(sources(node, "worker"), json!(["192.0.2.4"]), "on {}", node.name);
    }
}

/// The `sourceIPs` of the client's request in this node's log.
fn sources(node: &Node, client: &str) -> Value {
    let mut event = String::new();
    settle(&format!("{} has logged the {client}'s request", node.name), || {
        event = node.try_sh(&format!("grep {client}={} {DIRECTORY}/audit.log", node.name)).stdout;
        event.ends_with('\n')
    });
    serde_json::from_str::<Value>(&event).expect("one event")["sourceIPs"].take()
}
