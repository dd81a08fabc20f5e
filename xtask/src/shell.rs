//! Finding and running other programs.

use std::{
    env,
    ffi::{OsStr, OsString},
    fmt::Display,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context as _, Result, ensure};

pub(crate) fn say(text: impl Display) {
    eprintln!("xtask: {text}");
}

pub(crate) fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the crate is in a workspace")
}

/// Cargo's target directory, wherever it is configured: this binary is `TARGET/debug/xtask`.
pub(crate) fn target_dir() -> PathBuf {
    let own = env::current_exe().ok().and_then(|own| Some(own.parent()?.parent()?.to_owned()));
    own.unwrap_or_else(|| workspace().join("target"))
}

/// Where programs are unpacked that we do not install for the whole system.
pub(crate) fn tools_dir() -> PathBuf {
    target_dir().join("tools")
}

/// The user's `PATH`, then root's directories, then our own.
fn search_path() -> Vec<PathBuf> {
    let own = ["debian/usr/bin", "debian/usr/sbin", "debian/sbin", "kubernetes/bin"]
        .map(|directory| tools_dir().join(directory));
    let users = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&users).chain(["/usr/sbin", "/sbin"].map(PathBuf::from)).chain(own).collect()
}

pub(crate) fn joined_path() -> OsString {
    env::join_paths(search_path()).expect("the checkout's path holds a colon")
}

pub(crate) fn find(program: &str) -> Result<PathBuf> {
    let mut paths = search_path().into_iter().map(|directory| directory.join(program));
    paths.find(|path| path.is_file()).with_context(|| format!("`{program}` is not on PATH"))
}

pub(crate) fn exists(program: &str) -> bool {
    find(program).is_ok()
}

pub(crate) fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", joined_path()).current_dir(workspace());
    // `cargo run` set these for us. Some build scripts watch them, and would run again each time.
    for (name, _) in env::vars_os().filter(|(name, _)| {
        ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
    }) {
        command.env_remove(name);
    }
    command
}

/// A cargo command whose words hold no spaces.
pub(crate) fn cargo(line: &str) -> Command {
    let mut cargo = command(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.args(line.split_whitespace());
    cargo
}

/// The words to put before a program to run it as root, unless we are root.
pub(crate) fn sudo(why: &str) -> Result<Option<[String; 3]>> {
    if nix::unistd::geteuid().is_root() {
        return Ok(None);
    }
    ensure!(exists("sudo"), "root is needed {why}, and there is no sudo");
    say(format!("using sudo {why}"));
    Ok(Some(["sudo".to_owned(), "env".to_owned(), format!("PATH={}", joined_path().display())]))
}

pub(crate) fn as_root(program: impl AsRef<OsStr>, why: &str) -> Result<Command> {
    let Some([sudo, words @ ..]) = sudo(why)? else { return Ok(command(program)) };
    let mut command = command(sudo);
    command.args(words).arg(program);
    Ok(command)
}

pub(crate) trait Run {
    /// Runs it to success.
    fn run(&mut self) -> Result<()>;

    /// Runs it to success, and returns what it printed.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        self.stdout(Stdio::inherit()).read().map(drop)
    }

    fn read(&mut self) -> Result<String> {
        let words =
            std::iter::once(self.get_program()).chain(self.get_args()).map(OsStr::to_string_lossy);
        let line = words.collect::<Vec<_>>().join(" ");
        let output = self
            .stdin(Stdio::inherit())
            .stderr(Stdio::inherit())
            .output()
            .with_context(|| format!("cannot run `{line}`"))?;
        ensure!(output.status.success(), "`{line}` failed ({})", output.status);
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }
}
