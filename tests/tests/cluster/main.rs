//! The life of a kubeadm cluster behind apilb, from `docs/kubeadm.md` to a cold start. [`every_node`]
//! has a cluster with no VIP.
//!
//! Each is one test, since a cluster takes minutes to make. `cargo xtask test --cluster` runs them in turn.

mod audit;
mod clients;
mod every_node;
mod guide;
mod operations;
mod page;
mod pods;

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::{Duration, Instant},
};

use serde_json::Value;
use testbed::{
    Api,
    kubeadm::{Node, Nodes},
    wait_up_to,
};

/// The VIP of the guide.
const ENDPOINT: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::new(192, 0, 2, 100)), 6443);
/// The kubelet holds a container back for up to 80 s if it has failed a few times.
const SETTLE_TIMEOUT: Duration = Duration::from_mins(4);

/// The first three nodes are the control plane, and the last is a worker.
const CONTROL_PLANE: usize = 3;
/// The node that starts with the released package.
const RELEASED: usize = 1;
/// The node that goes over to the static pod.
const STATIC_POD: usize = 2;
/// Where that node's agent logs, under the unit and in the pod.
const CONNECTION_LOG: &str = "/var/log/apilb/connections.log";
/// Where the `.deb` puts the files of `deploy`.
const SAMPLES: &str = "/usr/share/doc/apilb/deploy";

struct Cluster {
    nodes: Nodes,
    api: Api,
}

impl Cluster {
    fn node(&self, index: usize) -> &Node {
        &self.nodes.all[index]
    }

    fn control_plane(&self) -> &[Node] {
        &self.nodes.all[..CONTROL_PLANE]
    }

    /// Runs kubectl, which must succeed at its first try.
    #[track_caller]
    fn kubectl(&self, line: &str) -> String {
        self.nodes.kubectl(line).expect_success()
    }

    /// Repeats kubectl until it succeeds, for while an apiserver or etcd may still fail.
    #[track_caller]
    fn retry_kubectl(&self, line: &str) -> String {
        let mut answer = String::new();
        settle(&format!("`kubectl {line}` succeeds"), || {
            let output = self.nodes.kubectl(line);
            answer = output.stdout;
            output.code == Some(0)
        });
        answer
    }

    /// Waits until exactly one node has the VIP, and returns its index.
    fn holder(&self) -> usize {
        let mut holders = Vec::new();
        settle("one node has the VIP", || {
            let holds = |node: &Node| node.is_on() && node.host().has_address(ENDPOINT.ip());
            holders = (0..CONTROL_PLANE).filter(|&index| holds(self.node(index))).collect();
            holders.len() == 1
        });
        holders[0]
    }

    /// Waits until every apilb sees every apiserver up, has direct return to it and is in step with
    /// its peers, and every kubelet has been heard from.
    fn await_whole(&self) {
        let version = &self.node(RELEASED).status()["version"];
        let has_release = version.is_string() && version != env!("CARGO_PKG_VERSION");
        for node in self.control_plane() {
            settle(&format!("{} sees the whole control plane", node.name), || {
                let status = node.status();
                let count = |list: &Value, field: &str, value: Value| {
                    list.as_array().into_iter().flatten().filter(|it| it[field] == value).count()
                };
                let backends = &status["services"][0]["backends"];
                count(backends, "state", "up".into()) == 3
                    && (has_release || count(backends, "forwarding", "direct".into()) == 3)
                    && count(&status["replication"]["peers"], "caught_up", true.into()) == 2
                    && node.try_sh("apilb ready").code == Some(0)
            });
        }
        let leases = || {
            let times = "jsonpath={.items[*].spec.renewTime}";
            self.retry_kubectl(&format!("get leases --namespace kube-node-lease --output {times}"))
        };
        let before = leases();
        settle("each kubelet renews its lease", || {
            leases().split(' ').filter(|time| !before.contains(time)).count()
                == self.nodes.all.len()
        });
        self.retry_kubectl("wait --for=condition=Ready nodes --all");
    }
}

#[track_caller]
fn settle(what: &str, mut condition: impl FnMut() -> bool) {
    wait_up_to(SETTLE_TIMEOUT, what, || {
        // Each look starts a process, and the cluster needs the cores.
        condition() || {
            std::thread::sleep(Duration::from_millis(400));
            false
        }
    });
}

fn step<T>(title: &str, work: impl FnOnce() -> T) -> T {
    println!("{title} ...");
    let start = Instant::now();
    let result = work();
    println!("  done in {} s", start.elapsed().as_secs());
    result
}

#[test]
fn a_kubeadm_cluster_lives_behind_apilb() {
    let nodes = step("booting four nodes", || Nodes::boot(4));
    let mut cluster = step("following the guide", || guide::follow(nodes));
    step("upgrading the VIP's holder from the release", || operations::upgrade(&cluster));
    step("running doctor", || guide::consult_doctor(&cluster));
    step("reading the audit logs", || audit::assert_each_client_is_seen(&cluster));
    step("upgrading again, and changing the key", || {
        operations::upgrade_and_change_the_key(&cluster);
    });
    step("going over to the static pod", || operations::adopt_static_pod(&cluster));
    step("running pods", || {
        pods::start(&cluster);
        pods::assert_all_work(&cluster);
    });
    step("denying pods by policy", || pods::assert_policy_holds(&cluster));
    step("draining an apiserver", || operations::drain(&cluster));
    for index in 0..cluster.nodes.all.len() {
        let title = format!("rebooting {}", cluster.node(index).name);
        step(&title, || operations::reboot(&mut cluster, index));
    }
    step("cutting the VIP holder's power", || operations::cut_holders_power(&mut cluster));
    step("starting cold", || {
        operations::start_cold(&mut cluster);
        pods::assert_all_work(&cluster);
    });
}
