//! Whether this kernel, and this process, can run the datapath at all.

use std::{fs, path::Path};

use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use super::Finding;
use crate::datapath;

const OLDEST_KERNEL: (u32, u32) = (5, 15);

pub(super) fn check(state_dir: &Path, pin_dir: &Path) -> Vec<Finding> {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    vec![kernel(release.trim()), privileges(), pins(state_dir, pin_dir)]
}

fn kernel(release: &str) -> Finding {
    const CHECK: &str = "kernel";
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().ok());
    let (major, minor) = OLDEST_KERNEL;
    let fix = format!("run Linux {major}.{minor} or later");
    match numbers.next().flatten().zip(numbers.next().flatten()) {
        Some(version) if version >= OLDEST_KERNEL => Finding::ok(CHECK, format!("Linux {release}")),
        Some(_) => Finding::error(CHECK, format!("Linux {release} is too old"), fix),
        None => Finding::warning(CHECK, "cannot tell the kernel's version", fix),
    }
}

fn privileges() -> Finding {
    const CHECK: &str = "privileges";
    match datapath::check_privilege().and_then(|()| datapath::inspect::try_bpf()) {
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

#[cfg(test)]
mod tests {
    #[test]
    fn versions_compare_as_numbers() {
        let cases =
            [("5.4.0-150-generic", "error"), ("5.15.0-91", "ok"), ("6.1", "ok"), ("", "warning")];
        for (release, level) in cases {
            assert_eq!(serde_json::json!(super::kernel(release))["level"], level, "{release}");
        }
    }
}
