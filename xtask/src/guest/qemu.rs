//! The virtual machine, in a network namespace that ends with it.

use std::{
    path::Path,
    process::{Command, Stdio},
};

use anyhow::Result;

use super::packages::Packages;
use crate::{
    arch::Arch,
    shell::{self, as_root},
};

/// Joins the guest's two NICs, as a cable would. Nothing else is on that link.
const CABLE: &str = r#"
    echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6
    ip link add cable up type bridge mcast_snooping 0
    for tap in tap0 tap1; do
        ip tuntap add $tap mode tap
        ip link set $tap up master cable
    done
    exec "$@"
"#;

/// Any warning of the kernel ends the run. Code at fixed addresses is translated only once.
const KERNEL_OPTIONS: &str = "quiet panic=-1 oops=panic panic_on_warn=1 \
    norandmaps mitigations=off init_on_alloc=0 cryptomgr.notests";

/// The hardware that QEMU emulates.
struct Board {
    machine: &'static str,
    cpu: &'static str,
    /// The kernel's name for the serial port.
    console: &'static str,
}

impl Board {
    fn of(arch: Arch) -> Self {
        match arch {
            Arch::Amd64 => Self { machine: "pc", cpu: "Nehalem", console: "ttyS0" },
            // A server's core with LSE atomics, and without pointer authentication, which is slow to emulate.
            Arch::Arm64 => Self { machine: "virt", cpu: "neoverse-n1", console: "ttyAMA0" },
        }
    }
}

/// The command that boots the tests' guest, with the console on its standard input and output.
pub(super) fn command(packages: &Packages, initramfs: &Path) -> Result<Command> {
    let emulator = without_nics(packages, initramfs)?;
    let mut command = in_new_namespace()?;
    command.args(["sh", "-ec", CABLE, "sh"]).arg(emulator.get_program()).args(emulator.get_args());
    for end in 0..2 {
        // `tests/tests/guest/virtio.rs` finds them by these addresses.
        let nic = format!("virtio-net-pci,netdev=end{end},mac=02:00:00:00:ff:0{end},romfile=");
        let tap = format!("tap,id=end{end},ifname=tap{end},script=no,downscript=no");
        command.args(["-netdev", &tap, "-device", &nic]);
    }
    Ok(command)
}

/// The command that boots a guest with no network. Its words say all, so another program may run them.
pub(super) fn without_nics(packages: &Packages, initramfs: &Path) -> Result<Command> {
    let (machine, board) = (&packages.machine, Board::of(packages.arch));
    let mut command = Command::new("env");
    command.arg(format!("LD_LIBRARY_PATH={}", machine.libraries()));
    let modules = machine.path.join("usr/lib/x86_64-linux-gnu/qemu");
    command.arg(format!("QEMU_MODULE_DIR={}", modules.display()));
    command.arg(machine.program(&format!("qemu-system-{}", packages.arch.cpu()))?);
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        command.arg("-L").arg(machine.path.join(firmware));
    }
    // The guest's clock counts instructions, as on a core of 1 GHz. So neither emulation nor a busy
    // host makes a probe or a test run out of time. That allows only one CPU.
    command.args(["-icount", "shift=0"]);
    command.args(["-accel", "tcg", "-machine", board.machine, "-cpu", board.cpu, "-m", "2G"]);
    command.args(["-nodefaults", "-no-reboot", "-display", "none", "-serial", "mon:stdio"]);
    command.args([
        "-virtfs",
        "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
    ]);
    command.arg("-kernel").arg(packages.kernel.join(format!("boot/vmlinuz-{}", packages.release)));
    command.arg("-initrd").arg(initramfs);
    command.arg("-append").arg(format!("console={} {KERNEL_OPTIONS}", board.console));
    Ok(command)
}

/// Uses a user namespace instead of root, where that may make a tap.
fn in_new_namespace() -> Result<Command> {
    let unprivileged = || {
        let mut command = shell::command("unshare");
        command.args(["--map-root-user", "--net"]);
        command
    };
    let may_make_tap = || {
        let mut trial = unprivileged();
        trial.args(["ip", "tuntap", "add", "mode", "tap"]).stderr(Stdio::null());
        trial.status().is_ok_and(|status| status.success())
    };
    if !nix::unistd::geteuid().is_root() && may_make_tap() {
        return Ok(unprivileged());
    }
    let mut command = as_root("unshare", "to make a network namespace for QEMU")?;
    command.arg("--net");
    Ok(command)
}
