//! A cluster with no VIP, by `docs/every-node.md`. Its last node has `HAProxy` in place of apilb.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use testbed::{
    Process,
    kubeadm::{Node, Nodes},
    stretched,
};

use crate::{CONTROL_PLANE, SAMPLES, guide, page::Page, settle, step};

const PAGE: Page = Page(include_str!("../../../docs/every-node.md"));

/// The node that every config lists, and that loses its power.
const FIRST: usize = 0;
const WORKER: usize = 3;
const PROXIED: usize = 4;
/// How soon the worker's pod must watch again.
const RECOVERY: Duration = Duration::from_secs(5);

/// As kubespray sets it up.
const HAPROXY: &str = "defaults
  mode tcp
  timeout connect 30s
  timeout client 15m
  timeout server 15m
listen api
  bind 127.0.0.1:7445
  balance leastconn
  default-server inter 15s downinter 15s rise 2 fall 2
  option httpchk GET /healthz
  server n1 192.0.2.1:6443 check check-ssl verify none
  server n2 192.0.2.2:6443 check check-ssl verify none
  server n3 192.0.2.3:6443 check check-ssl verify none
";

/// Watches through the `kubernetes` service, and logs the event with which each watch begins.
const WATCH: &str = "while true; do
    /supplies/kubectl get --raw '/api/v1/namespaces/default/configmaps?watch=1&resourceVersion=0' >>/log/watch
done";
const WATCH_LOG: &str = "/var/log/watcher";

struct Cluster {
    nodes: Nodes,
    _proxy: Process,
}

impl Cluster {
    fn node(&self, index: usize) -> &Node {
        &self.nodes.all[index]
    }

    /// Repeats kubectl, on a control-plane node that stays, until it succeeds.
    #[track_caller]
    fn kubectl(&self, line: &str) -> String {
        let mut answer = String::new();
        settle(&format!("`kubectl {line}` succeeds"), || {
            let output = self.node(2).try_sh(&as_admin(&format!("kubectl {line}")));
            answer = output.stdout;
            output.code == Some(0)
        });
        answer
    }

    /// Waits until the worker's kubelet has been heard from anew.
    fn await_lease(&self) {
        let lease = "get lease n4 --namespace kube-node-lease --output jsonpath={.spec.renewTime}";
        let before = self.kubectl(lease);
        settle("the worker renews its lease", || self.kubectl(lease) != before);
    }

    /// Whether the node is ready, and since when.
    fn readiness(&self, index: usize) -> (Value, Value) {
        let node = self.kubectl(&format!("get node {} --output json", self.node(index).name));
        let node: Value = serde_json::from_str(&node).unwrap();
        let mut conditions = node["status"]["conditions"].as_array().unwrap().iter();
        let ready = conditions.find(|condition| condition["type"] == "Ready").unwrap();
        (ready["status"].clone(), ready["lastTransitionTime"].clone())
    }
}

fn as_admin(script: &str) -> String {
    format!("export KUBECONFIG=/etc/kubernetes/admin.conf; {script}")
}

/// The states of the apiservers in a status.
fn states(status: &Value) -> Vec<&str> {
    let backends = status["services"][0]["backends"].as_array().into_iter().flatten();
    backends.filter_map(|backend| backend["state"].as_str()).collect()
}

fn follow_the_guide(nodes: Nodes) -> Cluster {
    let first = &nodes.all[FIRST];
    nodes.all[..PROXIED].iter().for_each(|node| guide::install(node, "current"));
    let advice = first.sh(PAGE.command("sudo apilb init"));
    for node in &nodes.all[..PROXIED] {
        guide::copy(&advice, "NODE", first, node);
        node.sh(PAGE.command("sudo systemctl enable"));
    }
    let [as_control_plane, as_worker] = PAGE.init(first, "\n");
    assert!(as_worker.contains("kubeadm join 127.0.0.1:7445"), "{as_worker}");

    let may = |credentials: &str| {
        let question = format!("kubectl {credentials} auth can-i watch endpointslices");
        first.try_sh(&as_admin(&question)).stdout
    };
    let kubelet = "--kubeconfig /etc/kubernetes/kubelet.conf";
    assert_eq!(may(kubelet), "no\n");
    // kube-proxy may, but its token is no file that the node has.
    assert_eq!(may("--as system:serviceaccount:kube-system:kube-proxy"), "yes\n");
    first.sh(&as_admin(PAGE.command("kubectl apply")));
    settle("the kubelet may watch", || may(kubelet) == "yes\n");

    let config = nodes.write("haproxy.cfg", HAPROXY);
    let start_proxy = || {
        nodes.all[PROXIED]
            .host()
            .spawn(Command::new("haproxy").args(["-db", "-n", "100", "-f", &config]))
    };
    for node in &nodes.all[1..CONTROL_PLANE] {
        node.sh(&as_control_plane);
    }
    let proxy = start_proxy();
    for node in &nodes.all[CONTROL_PLANE..] {
        node.sh(&as_worker);
    }
    for node in &nodes.all[..PROXIED] {
        // An apiserver that was probed while it started has a warning until the next probe.
        settle(&format!("{} has learnt the apiservers, and has no warning", node.name), || {
            let status = node.status();
            states(&status) == ["up"; 3] && status["warnings"] == json!([])
        });
        node.sh("apilb doctor");
    }
    let cluster = Cluster { nodes, _proxy: proxy };
    cluster.kubectl("wait --for=condition=Ready nodes --all");
    cluster
}

fn watch_count(node: &Node) -> usize {
    node.try_sh(&format!("cat {WATCH_LOG}/watch")).stdout.lines().count()
}

/// Starts a pod on the node whose watch kube-proxy has sent to the first apiserver.
fn start_watcher(cluster: &Cluster, node: &Node) {
    let others = format!(
        "FORWARD -p tcp --syn --dport 6443 ! -d {} -j REJECT",
        cluster.node(FIRST).address()
    );
    settle("kube-proxy runs", || {
        node.try_sh("iptables-save | grep -q default/kubernetes").code == Some(0)
    });
    node.sh(&format!("iptables -I {others}"));
    let volume =
        |name, path| json!({"name": name, "hostPath": {"path": path, "type": "DirectoryOrCreate"}});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": node.name}, "spec": {
        "nodeName": node.name,
        "containers": [{
            "name": "watch",
            "image": "registry.k8s.io/pause:3.10.1",
            "command": ["tini", "-g", "--", "sh", "-c", WATCH],
            "volumeMounts": [{"name": "supplies", "mountPath": "/supplies"}, {"name": "log", "mountPath": "/log"}],
        }],
        "volumes": [volume("supplies", "/supplies/bin"), volume("log", WATCH_LOG)],
    }});
    cluster.node(2).write("/root/pod.json", &pod.to_string());
    cluster.kubectl("apply --filename /root/pod.json");
    settle("the pod watches", || watch_count(node) > 0);
    node.sh(&format!("iptables -D {others}"));
}

fn cut_an_apiservers_power(cluster: &mut Cluster) {
    cluster.kubectl("create clusterrolebinding watcher --clusterrole=cluster-admin --serviceaccount=default:default");
    cluster.kubectl("get configmap kube-root-ca.crt");
    for index in [WORKER, PROXIED] {
        start_watcher(cluster, cluster.node(index));
    }
    let before =
        [WORKER, PROXIED].map(|index| (watch_count(cluster.node(index)), cluster.readiness(index)));
    let cut = Instant::now();
    cluster.nodes.all[FIRST].cut_power();
    let recovery = |index, count| {
        testbed::wait_up_to(crate::SETTLE_TIMEOUT, "the pod watches again", || {
            std::thread::sleep(Duration::from_millis(100));
            watch_count(cluster.node(index)) > count
        });
        cut.elapsed()
    };
    let [(count, readiness), (proxied_count, proxied_readiness)] = before;
    let with = recovery(WORKER, count);
    assert!(with < stretched(RECOVERY), "the pod's watch took {with:?}");
    let without = recovery(PROXIED, proxied_count);
    println!("  a pod watched again after {with:.1?} with apilb, and after {without:.1?} without");

    // A node that has been silent since the cut has lost its readiness by now.
    std::thread::sleep(Duration::from_mins(1).saturating_sub(cut.elapsed()));
    cluster.await_lease();
    assert_eq!(cluster.readiness(WORKER), readiness);
    let has_stayed = cluster.readiness(PROXIED) == proxied_readiness;
    println!(
        "  the node with apilb stayed ready; the other {}",
        if has_stayed { "too" } else { "did not" }
    );
}

/// The apiserver that its config lists is still gone.
fn reboot_into_the_static_pod(cluster: &mut Cluster) {
    let worker = &mut cluster.nodes.all[WORKER];
    settle("the lost apiserver is dropped", || states(&worker.status()) == ["up"; 2]);
    guide::import_image(worker);
    worker.sh(&PAGE.from("As a static pod").block("sh").join("\n"));
    worker.cut_power();
    worker.boot();
    settle("the pod's agent serves", || states(&worker.status()) == ["up"; 2]);
    cluster.await_lease();
    settle("it watches the endpoints", || cluster.node(WORKER).status()["warnings"] == json!([]));
}

fn add_and_delete_the_daemon_set(cluster: &Cluster) {
    let (node, file) =
        (cluster.node(PROXIED), format!("--filename {SAMPLES}/kubernetes/guard.yaml"));
    // It only lists names, since a look at a pin could fail while the pins are being removed.
    let has_pins = || node.sh("ls /sys/fs/bpf").contains("apilb");
    guide::import_image(node);
    cluster.kubectl("label node n1 n2 n3 n4 apilb/guard=off");
    cluster.kubectl(&format!("apply {file}"));
    let exec = |command| {
        cluster.kubectl(&format!(
            "exec --namespace kube-system daemonset/apilb-guard -- apilb {command}"
        ))
    };
    settle("it knows the apiservers", || {
        states(&serde_json::from_str(&exec("status --json")).unwrap()) == ["up"; 2]
    });
    exec("ready");
    // Its own watch, the proxy's connections, and the pod's watch, which is older than it.
    settle("it guards connections that were open", || {
        let rows: Vec<Value> = serde_json::from_str(&exec("connections --json")).unwrap();
        rows.iter().filter(|row| row["guarded"] == true).count() >= 4
    });
    let count = watch_count(node);
    assert!(has_pins());
    cluster.kubectl(&format!("delete {file}"));
    settle("its pins are gone", || !has_pins());
    assert_eq!(watch_count(node), count, "the pod's watch was cut");
}

#[test]
fn a_cluster_with_no_vip_has_apilb_on_every_node() {
    let nodes = step("booting five nodes", || Nodes::boot(5));
    let mut cluster = step("following the guide", || follow_the_guide(nodes));
    step("cutting an apiserver's power", || cut_an_apiservers_power(&mut cluster));
    step("rebooting the worker into the static pod", || reboot_into_the_static_pod(&mut cluster));
    step("adding and deleting the DaemonSet", || add_and_delete_the_daemon_set(&cluster));
}
