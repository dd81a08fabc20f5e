//! Whether this kernel, and this process, can run the datapath at all.

use std::{fs, path::Path};

use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use super::Finding;
use crate::{datapath, store::start_error::VERIFIER_LOG};

pub(super) fn check(state_dir: &Path, pin_dir: &Path) -> Vec<Finding> {
    let privilege = datapath::check_privilege().and_then(|()| datapath::inspect::try_bpf());
    vec![kernel(privilege.is_ok(), state_dir), privileges(privilege), pins(state_dir, pin_dir)]
}

/// Asks the verifier, since a version number says nothing of backports and build options.
fn kernel(may_load: bool, state_dir: &Path) -> Finding {
    const CHECK: &str = "kernel";
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let linux = format!("Linux {}", release.trim());
    match may_load.then(datapath::try_loading) {
        None => Finding::note(CHECK, format!("{linux} was not tried"), "run it as root"),
        Some(Ok(())) => Finding::ok(CHECK, format!("{linux} takes the programs")),
        Some(Err(error)) => {
            let (needs, log) = (datapath::KERNEL_NEEDS, state_dir.join(VERIFIER_LOG));
            let log = log.display();
            let fix =
                format!("apilb needs {needs}; `apilb run` writes the verifier's log to {log}");
            Finding::failure(CHECK, &error.context(linux), &fix)
        }
    }
}

fn privileges(privilege: anyhow::Result<()>) -> Finding {
    const CHECK: &str = "privileges";
    match privilege {
        Ok(()) => Finding::ok(CHECK, "this process may use eBPF and configure the network"),
        Err(error) => Finding::failure(
            CHECK,
            &error,
            "run it as root, on the host or in a privileged container",
        ),
    }
}

fn pins(state_dir: &Path, pin_dir: &Path) -> Finding {
    const CHECK: &str = "bpffs";
    let place = pin_dir.display();
    let nearest = std::path::absolute(pin_dir)
        .ok()
        .and_then(|directory| directory.ancestors().find_map(|path| statfs(path).ok()));
    if nearest.is_none_or(|filesystem| filesystem.filesystem_type() != BPF_FS_MAGIC) {
        return Finding::error(
            CHECK,
            format!("{place} is not on a BPF filesystem"),
            "mount one with `mount -t bpf bpf /sys/fs/bpf`, or choose another --pin-dir",
        );
    }
    match datapath::inspect::has_pins(pin_dir, state_dir) {
        Ok(true) => Finding::ok(CHECK, format!("{place} holds this state directory's datapath")),
        Ok(false) => Finding::ok(CHECK, format!("{place} is on a BPF filesystem")),
        Err(error) => Finding::failure(CHECK, &error, "run it as root"),
    }
}
