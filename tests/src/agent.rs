//! The real `apilb` binary, as an operator uses it.

use std::{net::SocketAddr, os::unix::net::UnixStream, path::PathBuf, process::Command};

use serde_json::Value;

use crate::{Host, Output, Process, Stream, released_binary, sibling, wait_until};

impl Host {
    /// The same host, with this `apilb` for its commands and for the agents that start on it.
    pub fn with_binary(&self, binary: PathBuf) -> Self {
        Self { binary: Some(binary), ..self.clone() }
    }

    /// The same host, with the `apilb` of the last release.
    pub fn with_release(&self) -> Self {
        self.with_binary(released_binary())
    }

    /// The path of its `apilb`.
    pub fn binary(&self) -> PathBuf {
        self.binary.clone().unwrap_or_else(|| sibling("apilb"))
    }

    /// Its state directory.
    pub fn state_dir(&self) -> PathBuf {
        self.sandbox.path(&format!("{}-state", self.name))
    }

    /// An `apilb` command with this host's state and pin directories.
    pub fn apilb_command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(self.binary());
        command.args(arguments).arg("--state-dir").arg(self.state_dir());
        if matches!(arguments[0], "run" | "detach" | "vip") {
            command.arg("--pin-dir").arg(self.sandbox.path("bpf").join(&self.name));
        }
        command
    }

    /// Runs such a command to its end.
    pub fn apilb(&self, arguments: &[&str]) -> Output {
        self.output(&mut self.apilb_command(arguments))
    }
}

/// A running agent.
pub struct Agent {
    /// Its process.
    pub process: Process,
    host: Host,
}

impl Agent {
    /// Runs `apilb run` with these arguments, and waits until it forwards.
    pub fn start(host: &Host, arguments: &[&str]) -> Self {
        Self::start_by(host, &mut host.apilb_command(&[&["run"], arguments].concat()))
    }

    /// The same with a resolver of its own, which reads the sandbox's file `hosts` and asks no server.
    pub fn start_with_hosts_file(host: &Host, arguments: &[&str]) -> Self {
        let run = host.apilb_command(&[&["run"], arguments].concat());
        let script = format!(
            "mount --bind {} /etc/hosts && mount --bind {} /etc/nsswitch.conf && exec \"$0\" \"$@\"",
            host.sandbox.path("hosts").display(),
            host.sandbox.write("nsswitch", "hosts: files\n"),
        );
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-c", &script]).arg(run.get_program()).args(run.get_args());
        Self::start_by(host, &mut command)
    }

    /// Runs a command that becomes the agent, and waits until it forwards.
    pub fn start_by(host: &Host, command: &mut Command) -> Self {
        let mut process = host.spawn(command);
        wait_until("the agent answers", || {
            process.assert_running();
            // A look at the socket is far cheaper than a command, and the verifier needs the core.
            UnixStream::connect(host.state_dir().join("control.sock")).is_ok()
                && host.apilb(&["status"]).code == Some(0)
        });
        let agent = Self { process, host: host.clone() };
        host.sandbox.path_check.include(&agent);
        agent
    }

    /// Rewrites the config file, and runs `apilb reload`.
    pub fn reload(&self, config: &str) -> Output {
        self.host.sandbox.write("apilb.yaml", config);
        self.host.apilb(&["reload"])
    }

    /// Runs `apilb apply` with `config` on its standard input.
    pub fn apply(&self, source: &str, config: &str) -> Output {
        let input = std::fs::File::open(self.host.sandbox.write("input.yaml", config))
            .expect("it was just written");
        self.host.output(self.host.apilb_command(&["apply", "--source", source, "-"]).stdin(input))
    }

    /// What `apilb status --json` prints.
    pub fn status(&self) -> Value {
        serde_json::from_str(&self.host.apilb(&["status", "--json"]).expect_success())
            .expect("the status is not JSON")
    }

    /// A number in the status, by its path, such as `packets/xdp`.
    #[track_caller]
    pub fn counter(&self, path: &str) -> u64 {
        let status = self.status();
        status
            .pointer(&format!("/{path}"))
            .and_then(Value::as_u64)
            .unwrap_or_else(|| panic!("no {path} in {status:#}"))
    }

    /// How many packets took each of these paths, from one status.
    pub fn packets<const N: usize>(&self, paths: [&str; N]) -> [u64; N] {
        let status = self.status();
        paths.map(|path| status["packets"][path].as_u64().expect("the status lacks a counter"))
    }

    /// The status of each backend of each service.
    pub fn backends(&self) -> Vec<Value> {
        let list = |value: &Value| value.as_array().expect("the status lacks a list").clone();
        list(&self.status()["services"])
            .iter()
            .flat_map(|service| list(&service["backends"]))
            .collect()
    }

    /// A number of each backend, such as `connections`.
    pub fn each_backend(&self, field: &str) -> Vec<u64> {
        self.backends()
            .iter()
            .map(|backend| backend[field].as_u64().expect("a backend lacks the field"))
            .collect()
    }

    /// Waits until the backend is in this state.
    #[track_caller]
    pub fn await_state(&self, address: SocketAddr, state: &str) {
        let matches = |backend: &Value| {
            backend["address"] == address.to_string() && backend["state"] == state
        };
        wait_until(&format!("{address} is {state}"), || self.backends().iter().any(matches));
    }

    /// Waits until every backend is up.
    #[track_caller]
    pub fn await_all_up(&self) {
        wait_until("all backends are up", || {
            self.backends().iter().all(|backend| backend["state"] == "up")
        });
    }

    /// Waits until this many connections are established.
    #[track_caller]
    pub fn await_connections(&self, count: u64) {
        wait_until(&format!("there are {count} connections"), || {
            self.counter("connections") == count
        });
    }

    /// Waits until it and its first peer have exchanged their connections.
    #[track_caller]
    pub fn await_peer(&self) {
        wait_until("the peer is in step", || {
            let peer = &self.status()["replication"]["peers"][0];
            ["sending", "receiving", "caught_up"].iter().all(|field| peer[field] == true)
        });
    }

    /// Waits until a field of the backend with this index has this value.
    #[track_caller]
    pub fn await_backend(&self, index: usize, field: &str, value: impl Into<Value>) {
        let value = value.into();
        wait_until(&format!("`{field}` of backend {index} is {value}"), || {
            self.backends()[index][field] == value
        });
    }

    /// Waits until the agent has reset this many connections for a cause.
    #[track_caller]
    pub fn await_resets(&self, cause: &str, count: u64) {
        wait_until(&format!("{count} were reset as {cause}"), || {
            self.counter(&format!("resets/{cause}")) == count
        });
    }

    /// Asserts that the streams work once all backends are up, and that the agent has reset none at all.
    #[track_caller]
    pub fn assert_none_was_reset(&self, streams: &[Stream]) {
        self.await_all_up();
        for stream in streams {
            stream.assert_echoes(1000);
        }
        assert!(!self.process.log().contains("connections reset"));
    }

    /// Whether a warning in the status has this text.
    pub fn warns_of(&self, text: &str) -> bool {
        self.status()["warnings"].to_string().contains(text)
    }

    /// Waits for a line in the log, and returns the whole lines so far.
    ///
    /// A thread of its own writes the log, so a line may come after the effect that it tells of.
    #[track_caller]
    pub fn await_log(&self, text: &str) -> String {
        self.await_log_lines(text, 1)
    }

    /// Waits until the log says something `count` times, and asserts that it says so no more often.
    #[track_caller]
    pub fn await_log_exactly(&self, text: &str, count: usize) {
        assert_eq!(self.await_log_lines(text, count).matches(text).count(), count, "{text}");
    }

    #[track_caller]
    fn await_log_lines(&self, text: &str, count: usize) -> String {
        let mut log = String::new();
        wait_until(&format!("the log says {text:?}, {count} times or more"), || {
            log = self.process.log();
            log.truncate(log.rfind('\n').map_or(0, |end| end + 1));
            log.matches(text).count() >= count
        });
        log
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "--- the agent's log\n{}--- its status\n{}",
                self.process.log(),
                self.host.apilb(&["status"]).stdout
            );
        }
    }
}
