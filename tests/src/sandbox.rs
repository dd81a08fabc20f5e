//! Owns what a lab puts on the machine, and removes it: on drop, on a signal, or in a later run.

use std::{
    fmt::Display,
    fs::{self, File},
    io::Write as _,
    os::unix::fs::{MetadataExt as _, symlink},
    path::{Path, PathBuf},
    process::{self, Command},
    sync::{
        Mutex, MutexGuard, Once, PoisonError,
        atomic::{AtomicU32, Ordering},
    },
    thread,
    time::Duration,
};

use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sys::signal::{Signal, kill},
    unistd::{Pid, geteuid},
};
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGTERM},
    iterator::Signals,
};

use crate::{deadline, paths::PathCheck, process::Output};

/// Holds one directory for each sandbox, named `apilb-PID-NUMBER`. Its namespaces start with that name.
const ROOT: &str = "/run/apilb-lab";
const NAMESPACES: &str = "/run/netns";
/// A file that keeps a sandbox after its process has ended.
const KEEP: &str = "keep";
/// A file that lists the cgroups that a sandbox has made.
const CGROUPS: &str = "cgroups";
/// A link to a sandbox's directory on disk.
const DISK: &str = "disk";

/// Held while something is created or removed, so that nothing appears behind a clean-up's back.
static CHANGES: Mutex<()> = Mutex::new(());

fn exclusive() -> MutexGuard<'static, ()> {
    CHANGES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A directory, a BPF filesystem, and the namespaces and processes made through it.
pub struct Sandbox {
    name: String,
    pub(crate) path_check: PathCheck,
}

impl Sandbox {
    pub(crate) fn new() -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        static SET_UP: Once = Once::new();
        assert!(
            geteuid().is_root(),
            "network namespaces and eBPF need root; `cargo xtask` uses sudo for that"
        );
        SET_UP.call_once(|| {
            remove_leftovers(false);
            remove_on_signal();
            deadline::start_clock();
        });

        let guard = exclusive();
        let this = Self {
            name: format!("apilb-{}-{}", process::id(), COUNT.fetch_add(1, Ordering::Relaxed)),
            path_check: PathCheck::default(),
        };
        let mounted = fs::create_dir_all(this.path("bpf")).and_then(|()| {
            Ok(mount(Some("bpf"), &this.path("bpf"), Some("bpf"), MsFlags::empty(), None::<&str>)?)
        });
        drop(guard);
        mounted.expect("cannot mount a BPF filesystem");
        this
    }

    /// A file in the sandbox's directory.
    pub fn path(&self, name: &str) -> PathBuf {
        Path::new(ROOT).join(&self.name).join(name)
    }

    /// Writes a file in one step, and returns its path.
    pub fn write(&self, name: &str, text: &str) -> String {
        let (draft, path) = (self.path(&format!("{name}.new")), self.path(name));
        fs::write(&draft, text)
            .and_then(|()| fs::rename(draft, &path))
            .expect("cannot write to the sandbox");
        path.display().to_string()
    }

    /// Leaves everything in place when this process ends, until [`remove_leftovers`].
    pub fn keep(&self) {
        self.write(KEEP, "");
    }

    pub(crate) fn add_namespace(&self, host: &str) -> String {
        let name = format!("{}-{host}", self.name);
        let _guard = exclusive();
        Output::of(Command::new("ip").args(["netns", "add", &name])).expect_success();
        name
    }

    /// Starts a process and puts it on record.
    pub(crate) fn spawn(&self, start: impl FnOnce() -> process::Child) -> process::Child {
        let _guard = exclusive();
        let child = start();
        self.record("pids", child.id());
        child
    }

    /// Makes a cgroup, which is removed with all below it.
    pub(crate) fn add_cgroup_below(&self, parent: &Path, name: &str) -> PathBuf {
        let (path, _guard) = (parent.join(format!("{}-{name}", self.name)), exclusive());
        self.record(CGROUPS, path.display());
        fs::create_dir(&path).expect("cannot make a cgroup");
        path
    }

    /// Makes a directory for what is too large for `/run`.
    pub(crate) fn add_disk_below(&self, parent: &Path) -> PathBuf {
        let (path, _guard) = (parent.join(&self.name), exclusive());
        symlink(&path, self.path(DISK))
            .and_then(|()| fs::create_dir(&path))
            .expect("cannot make a directory");
        path
    }

    fn record(&self, file: &str, line: impl Display) {
        let record = File::options().create(true).append(true).open(self.path(file));
        record
            .and_then(|mut record| writeln!(record, "{line}"))
            .expect("cannot write to the sandbox");
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let _guard = exclusive();
        if !self.path(KEEP).exists() {
            remove(&self.name);
        }
    }
}

pub(crate) fn namespace_path(name: &str) -> PathBuf {
    Path::new(NAMESPACES).join(name)
}

/// Removes the sandboxes of processes that have ended, and returns how many there were.
pub fn remove_leftovers(kept_too: bool) -> usize {
    let _guard = exclusive();
    let is_over = |name: &String| {
        name.split('-').nth(1).is_some_and(|pid| !Path::new("/proc").join(pid).exists())
    };
    let is_kept = |name: &String| Path::new(ROOT).join(name).join(KEEP).exists();
    let leftovers: Vec<_> = names(ROOT, "apilb-")
        .into_iter()
        .filter(|name| if is_kept(name) { kept_too } else { is_over(name) })
        .collect();
    for name in &leftovers {
        remove(name);
    }
    leftovers.len()
}

fn remove_on_signal() {
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP]).expect("cannot handle signals");
    thread::spawn(move || {
        let signal = signals.forever().next().unwrap_or(SIGTERM);
        let _guard = exclusive();
        // The other threads are about to lose their hosts, which is no news.
        std::panic::set_hook(Box::new(|_| {}));
        for name in names(ROOT, &format!("apilb-{}-", process::id())) {
            remove(&name);
        }
        process::exit(128 + signal);
    });
}

fn names(directory: &str, prefix: &str) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(|name| name.starts_with(prefix))
        .collect()
}

/// Goes on after any failure, since a part may never have been made.
fn remove(name: &str) {
    let directory = Path::new(ROOT).join(name);
    let namespaces: Vec<_> =
        names(NAMESPACES, &format!("{name}-")).iter().map(|name| namespace_path(name)).collect();
    let inode = |path: &Path| fs::metadata(path).map(|metadata| metadata.ino()).ok();
    for pid in fs::read_to_string(directory.join("pids"))
        .unwrap_or_default()
        .lines()
        .flat_map(str::parse::<i32>)
    {
        // The number may have been reused, but not by a process in one of our namespaces.
        let theirs = inode(Path::new(&format!("/proc/{pid}/ns/net")));
        if theirs.is_some() && namespaces.iter().any(|namespace| inode(namespace) == theirs) {
            // Each leads a group, with any workers that it forked.
            let _ = kill(Pid::from_raw(-pid), Signal::SIGKILL);
        }
    }
    for cgroup in fs::read_to_string(directory.join(CGROUPS)).unwrap_or_default().lines() {
        // Its processes may take a while to end.
        let _ = (0..300).any(|_| {
            remove_cgroup(Path::new(cgroup));
            let is_gone = !Path::new(cgroup).exists();
            thread::sleep(Duration::from_millis(if is_gone { 0 } else { 100 }));
            is_gone
        });
    }
    let _ = fs::read_link(directory.join(DISK)).and_then(fs::remove_dir_all);
    for mounted in namespaces.iter().chain(&["bpf", "cgroup"].map(|name| directory.join(name))) {
        let _ = umount2(mounted, MntFlags::MNT_DETACH);
        let _ = fs::remove_file(mounted);
    }
    // The machine's other cgroups are behind that mount point, for as long as it is one.
    if fs::read_dir(directory.join("cgroup")).is_ok_and(|mut entries| entries.next().is_some()) {
        return;
    }
    // A dying process may write one last file.
    let _ = (0..10).any(|_| fs::remove_dir_all(&directory).is_ok());
}

fn remove_cgroup(path: &Path) {
    let below = fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    below.filter(|below| below.is_dir()).for_each(|below| remove_cgroup(&below));
    let _ = fs::remove_dir(path);
}
