//! A node that runs systemd, and keeps its disk when it loses power.

use std::{
    fs::{self, File},
    net::{IpAddr, SocketAddr},
    path::Path,
    process::{Command, Stdio},
    sync::Arc,
    time::Duration,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;

use super::{FILES, Site, cgroups, prepared};
use crate::{Family, Host, Output, Process, Subnet, wait_until, wait_up_to};

/// systemd gives a process 90 s to end.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_mins(3);
/// Each node's pods have a /27 of the far subnet.
const PODS_PER_NODE: u8 = 32;

/// A machine with Debian, containerd, the kubelet and keepalived.
pub struct Node {
    /// Its host name, and its name in Kubernetes.
    pub name: String,
    number: u8,
    site: Arc<Site>,
    boots: u32,
    running: Option<Running>,
}

/// What a boot makes, and the next does not find.
struct Running {
    host: Host,
    process: Process,
    systemd: Pid,
}

impl Node {
    pub(super) fn new(site: &Arc<Site>, number: u8) -> Self {
        Self { name: format!("n{number}"), number, site: site.clone(), boots: 0, running: None }
    }

    /// Its address.
    pub fn address(&self) -> IpAddr {
        Subnet::Near.address(Family::V4, self.number)
    }

    /// Where its apiserver listens, if it has one.
    pub fn apiserver(&self) -> SocketAddr {
        SocketAddr::new(self.address(), 6443)
    }

    /// Its network namespace, until it is switched off.
    pub fn host(&self) -> &Host {
        &self.running().host
    }

    /// Whether it is switched on.
    pub fn is_on(&self) -> bool {
        self.running.is_some()
    }

    fn running(&self) -> &Running {
        self.running.as_ref().expect("the node is switched off")
    }

    /// Switches it on, and waits until systemd takes commands.
    pub fn boot(&mut self) {
        self.boots += 1;
        let (sandbox, host) = (&self.site.sandbox, self.plug());
        let mut boot = Command::new(format!("{FILES}/boot"));
        boot.args([prepared("tools/nodes/root"), self.site.disks.join(&self.name)]);
        boot.arg(prepared("cluster")).arg(&self.name);
        let mut process = host.spawn(boot.args(cgroups::add(sandbox, &host.name).concat()));
        let mut systemd = None;
        wait_until("systemd listens", || {
            process.assert_running();
            let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", process.id()));
            systemd = children.ok().and_then(|children| children.trim().parse().ok());
            systemd.is_some_and(|pid| {
                let comm = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
                comm == "systemd\n"
                    && Path::new(&format!("/proc/{pid}/root/run/systemd/private")).exists()
            })
        });
        let systemd = Pid::from_raw(systemd.expect("it was waited for"));
        self.running = Some(Running { host, process, systemd });
    }

    /// Makes its network anew, with a route to each other node's pods.
    fn plug(&self) -> Host {
        let host = Host::new(&self.site.sandbox, &format!("lb{}-{}", self.number, self.boots));
        self.site.switch.plug(&host, "eth0", Subnet::Near, self.number);
        host.forward();
        // kubeadm and the kubelet find their address by the default route. Nobody has this gateway's.
        host.run("ip route add default via 192.0.2.254");
        for other in (1..=self.site.node_count).filter(|&other| other != self.number) {
            host.run(&format!("ip route add {} via 192.0.2.{other}", pod_subnet(other)));
        }
        host
    }

    /// Imports the container images, and sets up the reference CNI plugins: a bridge, or a route to each pod.
    pub(super) fn provision(&self, is_bridged: bool) {
        let (kind, subnet) = (if is_bridged { "bridge" } else { "ptp" }, pod_subnet(self.number));
        let network = serde_json::json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [{
            "type": kind,
            "isGateway": true,
            "ipMasq": true,
            // Leases end with a boot, as the pods do.
            "ipam": {"type": "host-local", "dataDir": "/run/cni", "subnet": subnet, "routes": [{"dst": "0.0.0.0/0"}]},
        }]});
        self.write("/etc/cni/net.d/10-pods.conflist", &network.to_string());
        self.sh("systemctl start containerd
            ctr --namespace k8s.io images import /supplies/images.tar
            systemctl enable kubelet");
    }

    /// Shuts it down in good order, as `systemctl poweroff` does.
    pub fn shut_down(&mut self) {
        let running = self.running.as_mut().expect("the node is switched off");
        Output::of(
            Command::new("bash").args(["-c", &format!("kill -RTMIN+4 {}", running.systemd)]),
        )
        .expect_success();
        wait_up_to(SHUTDOWN_TIMEOUT, "the node has shut down", || !running.process.is_running());
        self.cut_power();
    }

    /// Ends all its processes, with no last word from them or from its kernel.
    pub fn cut_power(&mut self) {
        let Running { host, mut process, systemd } =
            self.running.take().expect("the node is switched off");
        self.site.switch.host.run(&format!("ip link delete {}-eth0", host.name));
        if process.is_running() {
            kill(systemd, Signal::SIGKILL).expect("systemd is gone");
            process.wait();
        }
    }

    fn command(&self, script: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--target={}", self.running().systemd));
        command.args([
            "--mount",
            "--uts",
            "--ipc",
            "--net",
            "--pid",
            "env",
            "--ignore-environment",
        ]);
        command.args(["HOME=/root", "PATH=/usr/local/bin:/usr/sbin:/usr/bin"]);
        command.args(["DEBIAN_FRONTEND=noninteractive", "bash", "-ec", script]);
        // apt would set up the terminal, and be stopped for that in a background process group.
        command.stdin(Stdio::null());
        command
    }

    /// Runs a shell script on it as root.
    pub fn try_sh(&self, script: &str) -> Output {
        Output::of(&mut self.command(script))
    }

    /// The same for one that must succeed. Returns what it printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).expect_success()
    }

    /// Writes a file on it.
    pub fn write(&self, path: &str, text: &str) {
        let input = self.site.sandbox.write(&format!("{}-input", self.name), text);
        let mut install = self.command(&format!("mkdir -p $(dirname {path}); cat > {path}"));
        Output::of(install.stdin(File::open(input).expect("it was just written"))).expect_success();
    }

    /// What `apilb status --json` prints, or null while no agent answers.
    pub fn status(&self) -> Value {
        serde_json::from_str(&self.try_sh("apilb status --json").stdout).unwrap_or_default()
    }
}

fn pod_subnet(number: u8) -> String {
    format!("{}/27", Subnet::Far.address(Family::V4, number * PODS_PER_NODE))
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() && self.is_on() {
            let report = self.try_sh(
                "set +e; apilb status; ip -brief address
                journalctl --no-pager --output short-precise --lines 40 --unit apilb --unit apilb-vip --unit keepalived
                tail -n 20 /var/log/pods/kube-system_apilb*/*/*.log
                journalctl --no-pager --unit kubelet | grep -E ': [EF][0-9]{4} ' | tail -n 8 | cut -c -400",
            );
            eprintln!("--- {}\n{}", self.name, report.stdout);
        }
    }
}
