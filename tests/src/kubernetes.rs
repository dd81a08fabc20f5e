//! A real control plane: etcd and three apiservers, the first on the balancer's own host.

use std::{net::SocketAddr, process::Command, time::Duration};

use crate::{Host, Lab, Process, Subnet, lab::CONTROL_PLANE, wait_up_to};

/// Three apiservers that start together on a busy machine take a while.
const START_UP: Duration = Duration::from_mins(3);

/// The running control plane. Like Charmed Kubernetes, it admits no anonymous client.
pub struct Cluster {
    /// Each apiserver's address and process.
    pub apiservers: Vec<(SocketAddr, Process)>,
    /// Each apiserver's host.
    pub hosts: Vec<Host>,
    client: Host,
    pki: String,
}

impl Cluster {
    /// Starts it in an IPv4 lab, and waits until every apiserver is ready.
    pub fn start(lab: &Lab) -> Self {
        let (pki, etcd) = (lab.pki(), lab.address(20).to_string());
        let mut store = lab
            .add_host("etcd", Subnet::Near, 20)
            .spawn(Command::new(CONTROL_PLANE).args(["etcd", &pki, &etcd]));
        let hosts = [
            (lab.balancer.clone(), 1),
            (lab.add_host("b2", Subnet::Near, 12), 12),
            (lab.add_host("b3", Subnet::Near, 13), 13),
        ];
        let start = |(host, number): (Host, u8)| {
            let address = SocketAddr::new(lab.address(number), 6443);
            let arguments =
                ["apiserver", &pki, &address.ip().to_string(), &etcd, "--anonymous-auth=false"];
            (address, host.spawn(Command::new(CONTROL_PLANE).args(arguments)))
        };
        let mut this = Self {
            hosts: hosts.iter().map(|(host, _)| host.clone()).collect(),
            apiservers: hosts.map(start).into(),
            client: lab.client.clone(),
            pki,
        };
        for index in 0..this.apiservers.len() {
            wait_up_to(START_UP, "an apiserver is ready", || {
                store.assert_running();
                this.apiservers[index].1.assert_running();
                let mut ready = this.kubectl_command(
                    this.apiservers[index].0,
                    "get --raw /readyz --request-timeout 5s",
                );
                this.client.output(&mut ready).code == Some(0)
            });
        }
        this
    }

    /// The apiservers' addresses.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.apiservers.iter().map(|(address, _)| *address).collect()
    }

    /// The service option that lets probes verify the apiservers and read `/readyz`.
    pub fn health(&self) -> String {
        format!("health: {{ca: {0}/ca.crt, cert: {0}/admin.crt, key: {0}/admin.key}}", self.pki)
    }

    /// A kubectl command that uses a client certificate and verifies `server`.
    pub fn kubectl_command(&self, server: SocketAddr, arguments: &str) -> Command {
        let mut command = Command::new("kubectl");
        command
            .arg(format!("--kubeconfig={}/kubeconfig", self.pki))
            .arg(format!("--cache-dir={}/cache", self.pki));
        command.arg(format!("--server=https://{server}")).args(arguments.split_whitespace());
        // The lab's hosts can reach no proxy.
        command.env_remove("HTTPS_PROXY").env_remove("https_proxy");
        command
    }

    /// Runs it on the client, and returns what it printed.
    #[track_caller]
    pub fn kubectl(&self, server: SocketAddr, arguments: &str) -> String {
        self.client
            .output(
                &mut self.kubectl_command(server, &format!("{arguments} --request-timeout 30s")),
            )
            .expect_success()
    }
}
