//! The built-in backend, from outside. `bin/lab/serve.rs` is the server.

use std::{fs, net::SocketAddr, process::Command, time::Duration};

use nix::sys::signal::Signal;

use socket2::Socket;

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
        self.answer_probes_late(status, Duration::ZERO);
    }

    /// The same, after a delay.
    pub fn answer_probes_late(&self, status: u16, delay: Duration) {
        let draft =
            self.host.sandbox.write("readyz.new", &format!("{status} {}", delay.as_millis()));
        let path = self.host.sandbox.path(&format!("{}.readyz", self.host.name));
        fs::rename(draft, path).expect("cannot replace a file");
    }

    /// How many HTTP requests it has had that start so.
    pub fn requests(&self, start: &str) -> usize {
        self.process.log().lines().filter(|line| line.starts_with(start)).count()
    }

    /// Stops the process, and fills its accept queue from `from`, so that its kernel drops SYNs.
    /// Returns the connections that fill it.
    pub fn pause_in_a_storm(&self, from: &Host) -> Vec<Socket> {
        self.process.signal(Signal::SIGSTOP);
        from.fill_accept_queue(&self.host, self.address)
    }

    /// Has its host forget the connections that an `ss` filter matches, and tell nobody.
    pub fn forget(&self, filter: &str) {
        self.host.add_rules("table inet mute { chain out { type filter hook output priority 0; tcp flags & (rst | fin) != 0 drop; }; }");
        self.host.run(&format!("ss --kill --tcp state connected {filter}"));
        self.host.run("nft delete table inet mute");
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
