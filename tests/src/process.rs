//! Commands that run to their end, and servers that run on.

use std::{
    env, fs,
    os::unix::process::CommandExt as _,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::wait_until;

/// A binary of this workspace, from the build that this process comes from.
pub fn sibling(name: &str) -> PathBuf {
    let own = env::current_exe().expect("cannot find the running binary");
    // A test binary lies one directory deeper than the others.
    let found = own
        .ancestors()
        .skip(1)
        .take(2)
        .map(|directory| directory.join(name))
        .find(|path| path.is_file());
    found
        .unwrap_or_else(|| panic!("the binary `{name}` is not built; `cargo xtask test` builds it"))
}

/// A file or directory in cargo's target directory, if it is there.
pub(crate) fn in_target(path: impl AsRef<Path>) -> Option<PathBuf> {
    let own = env::current_exe().expect("cannot find the running binary");
    own.ancestors().skip(2).take(2).map(|target| target.join(&path)).find(|path| path.exists())
}

/// The `apilb` of the last release, which `cargo xtask` builds from git history.
pub fn released_binary() -> PathBuf {
    in_target("released/apilb").expect(
        "target/released/apilb is not built; `cargo xtask test` and `cargo xtask bench` build it",
    )
}

/// The Python that has the packages of `tests/peers`.
pub fn python() -> PathBuf {
    in_target("tools/python/bin/python")
        .expect("target/tools/python is missing; `cargo xtask test` installs it")
}

/// The binary with the `next-layout` feature, whose pins have layout version 2.
pub fn next_layout_binary() -> PathBuf {
    in_target("next-layout/apilb")
        .expect("target/next-layout/apilb is not built; `cargo xtask test` builds it")
}

pub(crate) fn start(command: &mut Command) -> Child {
    // In a group of its own, a Ctrl-C reaches it only through our orderly clean-up.
    command.process_group(0).spawn().unwrap_or_else(|error| {
        panic!(
            "cannot run {}: {error}; `cargo xtask` installs what its tasks need",
            command.get_program().display()
        )
    })
}

/// What a command left behind.
#[derive(Debug)]
pub struct Output {
    command: String,
    /// The exit status, unless a signal ended it.
    pub code: Option<i32>,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Output {
    /// Runs a command to its end.
    pub fn of(command: &mut Command) -> Self {
        let child = start(command.stdout(Stdio::piped()).stderr(Stdio::piped()));
        let output = child.wait_with_output().expect("cannot wait for a command");
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self {
            command: format!("{command:?}"),
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    /// Returns the standard output of a command that must have succeeded.
    #[track_caller]
    pub fn expect_success(self) -> String {
        assert!(
            self.code == Some(0),
            "{} ended with {:?}: {}",
            self.command,
            self.code,
            self.stderr
        );
        self.stdout
    }

    /// Asserts status 1 and exactly one error, which contains `text`.
    #[track_caller]
    pub fn expect_error(self, text: &str) {
        let errors = self.stderr.lines().filter(|line| line.starts_with("error: ")).count();
        assert!(
            self.code == Some(1) && errors == 1 && self.stderr.contains(text),
            "expected {text:?} in {self:#?}"
        );
    }
}

/// A running server. Its sandbox ends it.
pub struct Process {
    pub(crate) child: Child,
    pub(crate) log: PathBuf,
}

impl Process {
    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends a signal.
    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id().cast_signed()), signal).expect("the process is gone");
    }

    /// Sends a signal to it and to its children.
    pub fn signal_group(&self, signal: Signal) {
        kill(Pid::from_raw(-self.child.id().cast_signed()), signal).expect("the process is gone");
    }

    /// Sends a signal, waits for the end, and returns the exit status.
    pub fn stop(&mut self, signal: Signal) -> Option<i32> {
        self.signal(signal);
        self.wait()
    }

    /// Waits for the end, and returns the exit status.
    pub fn wait(&mut self) -> Option<i32> {
        wait_until("the process ends", || !self.is_running());
        self.child.wait().expect("cannot wait for a process").code()
    }

    /// Whether it has not ended.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().expect("cannot wait for a process").is_none()
    }

    /// Panics with its output if it has ended.
    #[track_caller]
    pub fn assert_running(&mut self) {
        assert!(self.is_running(), "a server has ended:\n{}", self.log());
    }

    /// All that it has printed.
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }
}
