//! The keepalived process, and its files.

use std::{
    env,
    fs::{self, DirBuilder, File, OpenOptions, TryLockError},
    io::Write as _,
    os::unix::fs::DirBuilderExt as _,
    path::{Path, PathBuf},
    process::{ExitStatus, Stdio},
    time::Duration,
};

use anyhow::{Context as _, Result};
use nix::{
    sys::{
        prctl,
        signal::{Signal, kill},
    },
    unistd::Pid,
};
use tokio::{
    process::{Child, Command},
    time::timeout,
};

use super::{Instance, instance};
use crate::{error, host::Netlink};

const DIRECTORY: &str = "vip";
/// It exists for as long as this host may have its addresses.
const CONFIG: &str = "keepalived.conf";
/// Holds 0 while this node may have the VIP, and else 1.
const FAULT: &str = "fault";
/// keepalived takes a second to stop.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// Finds the program.
pub(crate) fn program() -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let directories = env::split_paths(&path).chain(["/usr/sbin".into()]);
    let found = directories.map(|it| it.join("keepalived")).find(|file| file.is_file());
    found.ok_or_else(|| {
        error::with_help(
            "keepalived is not installed, and nothing else floats the VIP",
            "run `apt install keepalived` or `dnf install keepalived`; it needs no config of its own",
        )
    })
}

/// The directory `vip` in the state directory, locked so that a host runs only one keepalived of ours.
pub(super) struct Directory {
    path: PathBuf,
    _lock: File,
}

impl Directory {
    /// Cleans up after an earlier run that was killed together with its keepalived.
    pub(super) async fn recover(state_dir: &Path) -> Result<()> {
        if state_dir.join(DIRECTORY).join(CONFIG).exists() {
            Self::lock(state_dir)?.clean_up().await?;
        }
        Ok(())
    }

    /// Removes the addresses that a keepalived leaves behind if it is killed.
    pub(super) async fn clean_up(&self) -> Result<()> {
        let path = self.path.join(CONFIG);
        let config =
            fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let (netlink, _changes) = Netlink::open()?;
        for address in instance::addresses_in(&config) {
            netlink.remove_floating_address(address).await?;
        }
        fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))
    }

    pub(super) fn lock(state_dir: &Path) -> Result<Self> {
        let path = std::path::absolute(state_dir.join(DIRECTORY))?;
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&path);
        let lock = made.and_then(|()| File::open(&path));
        let lock = lock.with_context(|| format!("cannot use {}", path.display()))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path, _lock: lock }),
            Err(TryLockError::WouldBlock) => Err(error::with_help(
                format!(
                    "another `apilb vip` runs with the state directory {}",
                    state_dir.display()
                ),
                "stop that first, as with `systemctl stop apilb-vip`",
            )),
            Err(TryLockError::Error(error)) => {
                Err(error).context(format!("cannot lock {}", path.display()))
            }
        }
    }

    fn write_config(&self, instance: &Instance) -> Result<()> {
        let path = self.path.join(CONFIG);
        fs::write(&path, instance.config(&self.path.join(FAULT)))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// Writes in place, so that keepalived never reads an empty file, and a full disk does no harm.
    pub(super) fn set_eligible(&self, is_eligible: bool) -> Result<()> {
        let path = self.path.join(FAULT);
        let file = OpenOptions::new().write(true).create(true).truncate(false).open(&path);
        file.and_then(|mut file| file.write_all(if is_eligible { b"0\n" } else { b"1\n" }))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

pub(super) struct Keepalived<'a> {
    directory: &'a Directory,
    child: Child,
    pub instance: Instance,
}

impl<'a> Keepalived<'a> {
    /// It starts as not eligible.
    pub(super) fn start(directory: &'a Directory, instance: Instance) -> Result<Self> {
        let mut command = Command::new(program()?);
        directory.set_eligible(false)?;
        directory.write_config(&instance)?;
        command.args(["--dont-fork", "--log-console", "--no-syslog", "--vrrp", "--use-file"]);
        command.arg(directory.path.join(CONFIG)).stdin(Stdio::null());
        for (flag, name) in [("--pid", "main.pid"), ("--vrrp_pid", "vrrp.pid")] {
            // After a boot, it would take whoever has the old process's id for itself.
            let _ = fs::remove_file(directory.path.join(name));
            command.arg(flag).arg(directory.path.join(name));
        }
        #[expect(unsafe_code, reason = "nothing else runs code in the child")]
        // SAFETY: `prctl` is async-signal-safe, and the closure does nothing else.
        unsafe {
            // Without us it would keep the VIP whatever became of the agent.
            command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGTERM)?));
        }
        let child = command.spawn().context("cannot start keepalived")?;
        Ok(Self { directory, child, instance })
    }

    /// Has it take another config. It stays the holder or a standby, as it was.
    pub(super) fn reload(&mut self, instance: Instance) -> Result<()> {
        if instance != self.instance {
            self.directory.write_config(&instance)?;
            self.instance = instance;
            self.signal(Signal::SIGHUP);
        }
        Ok(())
    }

    /// Waits until it has ended. Safe to cancel.
    pub(super) async fn ended(&mut self) -> Result<ExitStatus> {
        self.child.wait().await.context("cannot wait for keepalived")
    }

    /// Stops it, which makes it tell the others to take over.
    pub(super) async fn stop(&mut self) {
        self.signal(Signal::SIGTERM);
        if timeout(STOP_TIMEOUT, self.ended()).await.is_err() {
            let _ = self.child.kill().await;
        }
    }

    fn signal(&self, signal: Signal) {
        // It has no id once it has been waited for.
        if let Some(id) = self.child.id() {
            let _ = kill(Pid::from_raw(id.cast_signed()), signal);
        }
    }
}
