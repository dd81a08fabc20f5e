//! Tells a missing privilege from the many other causes of `EPERM`.

use std::fs;

use anyhow::Result;

use crate::error;

const SYS_ADMIN: u32 = 21;
/// Each capability's name and bit, and whether `CAP_SYS_ADMIN` includes it.
const NEEDED: [(&str, u32, bool); 4] = [
    ("CAP_BPF", 39, true),
    ("CAP_PERFMON", 38, true),
    ("CAP_NET_ADMIN", 12, false),
    ("CAP_NET_RAW", 13, false),
];

/// Fails if this process cannot load and attach programs.
pub(crate) fn check() -> Result<()> {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    // Without /proc, let the kernel decide.
    let has = |bit: u32| mask.is_none_or(|mask| mask >> bit & 1 == 1);
    let lacks =
        |&&(_, bit, in_admin): &&(&str, u32, bool)| !(has(bit) || (in_admin && has(SYS_ADMIN)));
    let missing: Vec<_> = NEEDED.iter().filter(lacks).map(|(name, ..)| *name).collect();
    if missing.is_empty() {
        return Ok(());
    }
    Err(error::with_help(
        format!("missing privilege: this process lacks {}", missing.join(", ")),
        "run it as root",
    ))
}
