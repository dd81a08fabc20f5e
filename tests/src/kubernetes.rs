//! A real control plane: etcd and three apiservers.

use std::{net::SocketAddr, process::Command, time::Duration};

use crate::{Api, Host, Lab, Process, Subnet, TIMEOUT, lab::CONTROL_PLANE, stretched, wait_up_to};

/// Three apiservers that start together on a busy machine take a while.
const START_TIMEOUT: Duration = Duration::from_mins(3);

/// The running control plane.
pub struct Cluster {
    /// Each apiserver's address and process.
    pub apiservers: Vec<(SocketAddr, Process)>,
    /// Each apiserver's host.
    pub hosts: Vec<Host>,
    /// The one etcd.
    pub etcd: Process,
    /// A client on the lab's client host.
    pub api: Api,
    client: Host,
    launch: Launch,
}

/// What all apiservers are started with.
struct Launch {
    pki: String,
    etcd: String,
    flags: String,
}

impl Launch {
    fn apiserver(&self, host: &Host, address: SocketAddr) -> Process {
        let arguments = ["apiserver", &self.pki, &address.ip().to_string(), &self.etcd];
        host.spawn(Command::new(CONTROL_PLANE).args(arguments).args(self.flags.split_whitespace()))
    }
}

impl Cluster {
    /// Starts it in an IPv4 lab, with the first apiserver on the balancer's own host, and waits
    /// until all are ready. Like Charmed Kubernetes, it admits no anonymous client.
    pub fn start(lab: &Lab) -> Self {
        Self::start_from(lab, (lab.balancer.clone(), 1), "--anonymous-auth=false")
    }

    /// Starts an apiserver on each of these hosts, which have the numbers 1, 2 and 3.
    pub fn start_on(lab: &Lab, [one, two, three]: [Host; 3]) -> Self {
        Self::launch(lab, [(one, 1), (two, 2), (three, 3)], "")
    }

    /// Starts it with a host for each apiserver, and with these flags.
    pub fn start_apart(lab: &Lab, flags: &str) -> Self {
        Self::start_from(lab, (lab.add_host("b1", Subnet::Near, 11), 11), flags)
    }

    fn start_from(lab: &Lab, first: (Host, u8), flags: &str) -> Self {
        let other =
            |number: u8| (lab.add_host(&format!("b{}", number - 10), Subnet::Near, number), number);
        Self::launch(lab, [first, other(12), other(13)], flags)
    }

    fn launch(lab: &Lab, hosts: [(Host, u8); 3], flags: &str) -> Self {
        let launch =
            Launch { pki: lab.pki(), etcd: lab.address(20).to_string(), flags: flags.to_owned() };
        let etcd = lab
            .add_host("etcd", Subnet::Near, 20)
            .spawn(Command::new(CONTROL_PLANE).args(["etcd", &launch.pki, &launch.etcd]));
        let start = |(host, number): (Host, u8)| {
            let address = SocketAddr::new(lab.address(number), 6443);
            (address, launch.apiserver(&host, address))
        };
        let mut this = Self {
            hosts: hosts.iter().map(|(host, _)| host.clone()).collect(),
            apiservers: hosts.map(start).into(),
            etcd,
            api: Api::new(lab),
            client: lab.client.clone(),
            launch,
        };
        for index in 0..this.apiservers.len() {
            this.await_ready(index);
        }
        this
    }

    /// Starts an apiserver that has ended, and waits until it is ready.
    pub fn restart(&mut self, index: usize) {
        let (address, process) = &mut self.apiservers[index];
        *process = self.launch.apiserver(&self.hosts[index], *address);
        self.await_ready(index);
    }

    /// Waits until an apiserver, asked directly, says that it is ready.
    pub fn await_ready(&mut self, index: usize) {
        let (address, process) = &mut self.apiservers[index];
        wait_up_to(START_TIMEOUT, "an apiserver is ready", || {
            self.etcd.assert_running();
            process.assert_running();
            self.api.get(*address, "/readyz").is_ok()
        });
    }

    /// The apiservers' addresses.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.apiservers.iter().map(|(address, _)| *address).collect()
    }

    /// The service option that lets probes verify the apiservers and read `/readyz`.
    pub fn health(&self) -> String {
        format!(
            "health: {{ca: {0}/ca.crt, cert: {0}/admin.crt, key: {0}/admin.key}}",
            self.launch.pki
        )
    }

    /// A kubectl command that uses a client certificate and verifies `server`.
    pub fn kubectl_command(&self, server: SocketAddr, arguments: &str) -> Command {
        let mut command = Command::new("kubectl");
        command
            .arg(format!("--kubeconfig={}/kubeconfig", self.launch.pki))
            .arg(format!("--cache-dir={}/cache", self.launch.pki));
        command.arg(format!("--server=https://{server}")).args(arguments.split_whitespace());
        // The lab's hosts can reach no proxy.
        command.env_remove("HTTPS_PROXY").env_remove("https_proxy");
        command
    }

    /// Runs it on the client, and returns what it printed.
    #[track_caller]
    pub fn kubectl(&self, server: SocketAddr, arguments: &str) -> String {
        let seconds = stretched(TIMEOUT).as_secs();
        self.client
            .output(
                &mut self
                    .kubectl_command(server, &format!("{arguments} --request-timeout {seconds}s")),
            )
            .expect_success()
    }
}
