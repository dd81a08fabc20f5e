//! The proxies and servers that the benchmarks run beside apilb.

use std::{
    env,
    net::{SocketAddr, TcpStream},
    path::PathBuf,
    process::Command,
};

use nix::sys::signal::Signal;
use testbed::{Host, Lab, Process, Subnet, wait_until};

/// A server that listens on port 6443. It has a host of its own, so that its packets do
/// not pay for passing our programs.
pub(crate) struct Peer {
    pub host: Host,
    pub address: SocketAddr,
    command: Command,
    file: String,
    preamble: String,
    pub process: Process,
}

impl Peer {
    /// Adds the host with this name and number, and starts `haproxy` there.
    pub(crate) fn haproxy(lab: &Lab, name: &str, number: u8, config: &str) -> Self {
        Self::haproxy_on(lab, lab.add_host(name, Subnet::Near, number), number, config)
    }

    /// The same on a host that is there.
    pub(crate) fn haproxy_on(lab: &Lab, host: Host, number: u8, config: &str) -> Self {
        let mut command = Command::new("haproxy");
        // The benchmark connects 5,000 clients at once.
        command.args(["-W", "-db", "-n", "6000", "-f"]);
        Self::start(lab, host, number, command, String::new(), config)
    }

    /// Adds a host likewise, and starts `nginx` there. `config` needs its `events` block.
    pub(crate) fn nginx(lab: &Lab, name: &str, number: u8, config: &str) -> Self {
        let pid = lab.sandbox.path(&format!("{name}.pid"));
        let preamble = format!("daemon off; user root; pid {}; error_log stderr;\n", pid.display());
        let mut command = Command::new("nginx");
        command.args(["-e", "stderr", "-c"]);
        Self::start(
            lab,
            lab.add_host(name, Subnet::Near, number),
            number,
            command,
            preamble,
            config,
        )
    }

    fn start(
        lab: &Lab,
        host: Host,
        number: u8,
        mut command: Command,
        preamble: String,
        config: &str,
    ) -> Self {
        let file =
            lab.sandbox.write(&format!("{}.conf", host.name), &format!("{preamble}{config}"));
        let process = host.spawn(command.arg(&file));
        let mut this = Self {
            host,
            address: (lab.address(number), 6443).into(),
            command,
            process,
            file,
            preamble,
        };
        this.await_listener();
        this
    }

    /// Replaces its config file.
    pub(crate) fn rewrite(&self, config: &str) {
        std::fs::write(&self.file, format!("{}{config}", self.preamble))
            .expect("cannot write a config");
    }

    pub(crate) fn kill(&mut self) {
        self.process.signal_group(Signal::SIGKILL);
        self.process.wait();
    }

    pub(crate) fn restart(&mut self) {
        self.process = self.host.spawn(&mut self.command);
        self.await_listener();
    }

    fn await_listener(&mut self) {
        let address = self.address;
        wait_until(&format!("{} listens", self.host.name), || {
            self.process.assert_running();
            self.host.inside(|| TcpStream::connect(address).is_ok())
        });
    }
}

/// The directive that gives nginx its `stream` block, unless that is built in.
pub(crate) fn nginx_stream_module() -> String {
    let build = Command::new("nginx").arg("-V").output().expect("cannot run nginx").stderr;
    if String::from_utf8_lossy(&build).split_whitespace().any(|flag| flag == "--with-stream") {
        return String::new();
    }
    // Beside an installed nginx, or where `cargo xtask` has unpacked it.
    let path = env::var_os("PATH").unwrap_or_default();
    let beside = |directory: PathBuf| directory.join("../lib/nginx/modules/ngx_stream_module.so");
    let module = env::split_paths(&path).map(beside).find(|module| module.is_file());
    let module = module.expect("nginx lacks its stream module; install libnginx-mod-stream");
    format!("load_module {};", module.display())
}
