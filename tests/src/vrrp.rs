//! The real keepalived, and a host's loss of power.

use std::{env, net::IpAddr, process::Command};

use nix::sys::signal::Signal;

use crate::{Host, Lab, Process};

/// The directory of the files that we ship.
pub const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy");

impl Host {
    /// A command whose scripts find this host's `apilb`, as they would on a real one.
    pub fn command_with_apilb(&self, program: &str) -> Command {
        let own = self.binary().parent().expect("a binary has a directory").to_owned();
        let path = env::var_os("PATH").unwrap_or_default();
        let path = env::join_paths([own].into_iter().chain(env::split_paths(&path)))
            .expect("PATH was split");
        let mut command = Command::new(program);
        command.env("PATH", path).env("APILB_STATE_DIR", self.state_dir());
        command
    }

    /// Starts keepalived with this config file.
    pub fn keepalived(&self, config: &str) -> Process {
        let mut command = self.command_with_apilb("keepalived");
        command.args([
            "--dont-fork",
            "--log-console",
            "--no-syslog",
            "--vrrp",
            "--use-file",
            config,
        ]);
        for (flag, name) in [("--pid", "main"), ("--vrrp_pid", "vrrp")] {
            let file = self.sandbox.path(&format!("{}-keepalived-{name}.pid", self.name));
            let _ = std::fs::remove_file(&file);
            command.arg(flag).arg(file);
        }
        self.spawn(&mut command)
    }

    /// Whether one of its interfaces has the address.
    pub fn has_address(&self, address: IpAddr) -> bool {
        !self.run(&format!("ip -oneline address show to {address}")).is_empty()
    }
}

impl Lab {
    /// Ends these processes of a host, with no last word from them or from its kernel.
    pub fn power_off(&self, host: &Host, processes: &mut [&mut Process]) {
        self.silence(host);
        for process in processes {
            process.signal_group(Signal::SIGKILL);
            process.wait();
        }
    }
}
