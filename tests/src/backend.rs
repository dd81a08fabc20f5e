//! The built-in backend, from outside. `bin/lab/serve.rs` is the server.

use std::{net::SocketAddr, process::Command};

use nix::sys::signal::Signal;

use crate::{Host, Process, sibling, wait_until};

/// A server that answers health probes like an apiserver, and echoes for [`Stream`](crate::Stream).
pub struct Backend {
    /// Where it runs. It greets clients with this host's name.
    pub host: Host,
    /// Where it listens.
    pub address: SocketAddr,
    /// Its process.
    pub process: Process,
}

impl Backend {
    pub(crate) fn start(host: &Host, address: SocketAddr) -> Self {
        let mut command = Command::new(sibling("lab"));
        command.args(["serve", &host.name, &address.port().to_string()]).arg(host.sandbox.path(""));
        let mut process = host.spawn(&mut command);
        wait_until("the backend listens", || {
            process.assert_running();
            process.log().contains("listening")
        });
        Self { host: host.clone(), address, process }
    }

    /// Has `/readyz` answer with this status from now on.
    pub fn answer_probes_with(&self, status: u16) {
        self.host.sandbox.write(&format!("{}.readyz", self.host.name), &status.to_string());
    }

    /// Ends it at once.
    pub fn kill(&mut self) {
        self.process.stop(Signal::SIGKILL);
    }

    /// Starts it again.
    pub fn restart(&mut self) {
        *self = Self::start(&self.host, self.address);
    }
}
