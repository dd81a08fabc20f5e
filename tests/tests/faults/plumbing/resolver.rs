//! A private resolver for the agent: a hosts file, and then a DNS server that never answers.

use std::{fs, net::UdpSocket, process::Command};

use testbed::{Lab, TIMEOUT, stretched};

use super::commands::wrapped;

pub(crate) struct Resolver {
    hosts: String,
    script: String,
    server: UdpSocket,
}

impl Resolver {
    pub(crate) fn new(lab: &Lab) -> Self {
        let address = lab.client_address();
        let server = lab.client.inside(|| UdpSocket::bind((address, 53))).unwrap();
        server.set_read_timeout(Some(stretched(TIMEOUT))).unwrap();
        // glibc's largest values: a look-up takes minutes.
        let resolv_conf = format!("nameserver {address}\noptions timeout:30 attempts:5\n");
        let files =
            [("hosts", ""), ("nsswitch.conf", "hosts: files dns\n"), ("resolv.conf", &resolv_conf)];
        let mounts = files.map(|(name, text)| {
            format!("mount --bind {} /etc/{name}", lab.sandbox.write(name, text))
        });
        let script = format!(r#"{} && exec "$0" "$@""#, mounts.join(" && "));
        Self { hosts: lab.sandbox.path("hosts").display().to_string(), script, server }
    }

    /// Runs `command` in a mount namespace that has this resolver.
    pub(crate) fn around(&self, command: &Command) -> Command {
        wrapped(&["unshare", "--mount", "--propagation=private", "sh", "-c", &self.script], command)
    }

    /// Replaces the hosts file's content. Any other name goes to the silent server.
    pub(crate) fn set_hosts(&self, text: &str) {
        fs::write(&self.hosts, text).unwrap();
    }

    #[track_caller]
    pub(crate) fn await_query(&self) {
        self.server.recv(&mut [0; 512]).expect("the agent did not ask the DNS server");
    }
}
