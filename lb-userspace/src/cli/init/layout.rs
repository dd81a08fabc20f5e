//! The config and the next steps that follow from `init`'s arguments.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
};

use anyhow::{Result, ensure};
use lb_common::layout::DIRECT_PORTS;

use super::{DIRECTORY, Init};
use crate::{
    config::{
        APISERVER_PORT, BackendAddress, HostAddress, Settings, Vip,
        print::{list, scalar},
    },
    store::PEER_KEY,
};

/// Not the API's, on which an apiserver calls itself.
const WORKER_PORT: u16 = 7445;
const KUBELET_CONFIG: &str = "/etc/kubernetes/kubelet.conf";
const HEADER: &str = "\
# yaml-language-server: $schema=/usr/share/apilb/apilb.schema.json
# The same file goes on every node. `apilb check --print FILE` shows it with all the defaults.
";

pub(super) struct Layout {
    /// Empty for a worker.
    vip: Vec<IpAddr>,
    /// One address of each node. A dual-stack node may have been given by two.
    pub nodes: Vec<IpAddr>,
    frontends: Vec<SocketAddr>,
    backends: Vec<BackendAddress>,
    /// Whether a backend may be on a node, and so can have direct return.
    is_colocated: bool,
    kubeconfig: Option<PathBuf>,
}

impl Layout {
    pub(super) fn of(arguments: &Init) -> Result<Self> {
        let plain = |list: &[HostAddress]| list.iter().map(|it| it.0).collect::<Vec<_>>();
        let (vip, mut nodes) = (plain(&arguments.vip), plain(&arguments.node));
        let mut backends = arguments.backend.clone();
        if backends.is_empty() {
            backends.extend(
                nodes.iter().map(|&node| BackendAddress::Ip((node, APISERVER_PORT).into())),
            );
        }
        let addresses = || {
            backends.iter().map(|backend| match backend {
                BackendAddress::Ip(address) => Some(address.ip()),
                BackendAddress::Named(..) => None,
            })
        };
        // A name may stand for any address.
        let has_family = |is_v4| addresses().any(|it| it.is_none_or(|it| it.is_ipv4() == is_v4));
        for address in &vip {
            ensure!(
                !nodes.contains(address) && !addresses().any(|it| it == Some(*address)),
                "the VIP {address} is also a node or a backend; it must be a free address"
            );
            ensure!(
                has_family(address.is_ipv4()),
                "the VIP {address} has no backend of its address family; add the nodes' addresses of that family to --node"
            );
        }
        let is_colocated = addresses().any(|it| it.is_none_or(|it| nodes.contains(&it)));
        let port = |default| arguments.port.map_or(default, |port| port.0);
        let frontends = if arguments.worker {
            let own = if has_family(true) {
                Ipv4Addr::LOCALHOST.into()
            } else {
                IpAddr::from(Ipv6Addr::LOCALHOST)
            };
            vec![SocketAddr::new(own, port(WORKER_PORT))]
        } else {
            let is_v4 = Vip { addresses: vip.clone(), ..Vip::default() }.is_vrrp_v4(&nodes);
            if nodes.iter().any(|node| node.is_ipv4() == is_v4) {
                nodes.retain(|node| node.is_ipv4() == is_v4);
            }
            vip.iter().map(|&address| SocketAddr::new(address, port(APISERVER_PORT))).collect()
        };
        let kubeconfig = arguments.kubeconfig.as_ref().map(std::path::absolute).transpose()?;
        Ok(Self { vip, nodes, frontends, backends, is_colocated, kubeconfig })
    }

    pub(super) fn has_vip(&self) -> bool {
        !self.vip.is_empty()
    }

    fn has_peers(&self) -> bool {
        self.has_vip() && self.nodes.len() > 1
    }

    pub(super) fn config(&self) -> String {
        let service = format!(
            "services:\n  - name: api\n    frontends: {}\n    backends: {}",
            list(&self.frontends),
            list(&self.backends)
        );
        let kubeconfig = self.kubeconfig.as_ref().map(|path| scalar(path.display()));
        let health =
            kubeconfig.as_ref().map(|path| format!("    health: {{kubeconfig: {path}}}\n"));
        let health = health.unwrap_or_default();
        if !self.has_vip() {
            let kubeconfig = kubeconfig.unwrap_or(KUBELET_CONFIG.to_owned());
            return format!(
                "{HEADER}profile: worker
{service}
    # Once the node has joined, it learns all the apiservers from the cluster.
    endpoint-slices: {{kubeconfig: {kubeconfig}}}
    # A control-plane node uses its own apiserver while that is up.
    prefer-local: true
    # Pods' connections to a dead apiserver are reset too.
    guard: true
{health}"
            );
        }
        let direct = if self.is_colocated && self.has_peers() {
            "    # Apiservers see each client's own address. Where the network forbids that, apilb uses NAT.
    forwarding: direct\n"
        } else {
            ""
        };
        // A key without a peer would be warned of.
        let key = if self.has_peers() { "" } else { "# With a second node:\n# " };
        format!(
            "{HEADER}vip: {vip}
peers: {peers}
{key}peer-key-file: {PEER_KEY}
{service}
{direct}    # Connections with NAT come from the VIP, and so move with it.
    nat-source: frontend
    # The host's firewall does not apply to a frontend. To admit only some clients:
    # allow: [192.0.2.0/24]
{health}",
            vip = list(&self.vip),
            peers = list(&self.nodes),
        )
    }

    /// What is left to do with `files`, which are in place already on the nodes that `has_files` names.
    pub(super) fn steps(&self, files: &[PathBuf], has_files: impl Fn(&IpAddr) -> bool) -> String {
        let quoted = |path: &PathBuf| {
            shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into_owned()
        };
        let files = files.iter().map(quoted).collect::<Vec<_>>().join(" ");
        let copy = |host: &str| format!("\n     sudo scp -p {files} root@{host}:{DIRECTORY}/");
        let endpoint = self.frontends[0];
        let mut steps = Vec::new();
        // An apiserver calls itself on its own port of 127.0.0.1.
        let is_for_workers_only =
            !self.has_vip() && self.backends.iter().any(|it| it.port() == endpoint.port());
        let nodes = if is_for_workers_only { "each worker" } else { "every node" };
        if self.has_vip() {
            let host =
                |node: &IpAddr| if node.is_ipv4() { node.to_string() } else { format!("[{node}]") };
            let copies: Vec<_> =
                self.nodes.iter().filter(|it| !has_files(it)).map(|it| copy(&host(it))).collect();
            if !copies.is_empty() {
                steps.push(format!(
                    "Install apilb on every node, and copy both files there:{}",
                    copies.concat()
                ));
            }
        } else {
            let which =
                if is_for_workers_only { "but no control-plane node" } else { "workers too" };
            steps.push(format!(
                "Install apilb on {nodes}, {which}, and copy the file there:{}",
                copy("NODE")
            ));
        }
        if self.has_peers() {
            let (port, last) =
                (Settings::default().peer_port, DIRECT_PORTS.first + DIRECT_PORTS.count - 1);
            let direct = if self.is_colocated {
                format!(", TCP ports {} to {last}", DIRECT_PORTS.first)
            } else {
                String::new()
            };
            steps.push(format!("If the nodes have a firewall, let them reach each other by\n   TCP port {port}{direct} and VRRP (IP protocol 112)."));
        }
        steps.push(format!("Start apilb on {nodes}, and see how it does:\n     sudo systemctl enable --now apilb\n     sudo apilb status"));
        steps.extend((!is_for_workers_only).then(|| format!(
            "Use {endpoint} as the cluster's endpoint. For a new cluster:\n     sudo kubeadm init --control-plane-endpoint {endpoint} --upload-certs\n   \
             In a cluster that exists, every apiserver's certificate must name {}.",
            endpoint.ip()
        )));
        if !self.has_vip() {
            steps.push("Let the nodes read the list of apiservers:\n     kubectl apply --filename /usr/share/doc/apilb/deploy/kubernetes/worker-rbac.yaml".to_owned());
        }
        let numbered = steps.iter().zip(1..).map(|(step, number)| format!("{number}. {step}"));
        numbered.collect::<Vec<_>>().join("\n")
    }
}
