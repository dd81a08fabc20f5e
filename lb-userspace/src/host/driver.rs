//! An interface's driver. `/sys/class/net` would show another namespace's after `nsenter`.

#![expect(unsafe_code, reason = "an ioctl")]

use std::{
    ffi::CStr,
    os::{fd::AsRawFd as _, unix::net::UnixDatagram},
};

const ETHTOOL_GDRVINFO: u32 = 3;
/// The size of `struct ethtool_drvinfo`, and where the driver's name is in it.
const INFO_BYTES: usize = 196;
const NAME: std::ops::Range<usize> = 4..36;

/// Drivers that have had native XDP since Linux 5.15. Only an attempt to attach gives certainty.
const WITH_XDP: [&str; 22] = [
    "bnxt_en",
    "bonding",
    "ena",
    "fsl_dpaa2_eth",
    "hv_netvsc",
    "i40e",
    "ice",
    "igb",
    "igc",
    "ixgbe",
    "ixgbevf",
    "mlx4_en",
    "mlx5_core",
    "mvneta",
    "mvpp2",
    "nfp",
    "nicvf",
    "qede",
    "sfc",
    "tun",
    "veth",
    "virtio_net",
];

/// Drivers whose XDP cannot redirect to another interface, on some kernel from Linux 5.15 on. Nothing
/// tells that before Linux 6.3, and they drop such a frame silently.
const WITHOUT_REDIRECT: [&str; 4] = ["hv_netvsc", "ixgbevf", "mlx4_en", "nfp"];

pub(super) fn can_redirect(driver: &str) -> bool {
    !WITHOUT_REDIRECT.contains(&driver)
}

pub(crate) fn is_known_for_xdp(driver: &str) -> bool {
    WITH_XDP.contains(&driver)
}

/// The name of the driver, if it tells.
pub(crate) fn of(interface: &str) -> Option<String> {
    let mut info = [0_u8; INFO_BYTES];
    info[..4].copy_from_slice(&ETHTOOL_GDRVINFO.to_ne_bytes());
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: info.as_mut_ptr().cast() },
    };
    let name = bytemuck::cast_slice(interface.as_bytes());
    request.ifr_name[..libc::IFNAMSIZ - 1].get_mut(..name.len())?.copy_from_slice(name);
    let socket = UnixDatagram::unbound().ok()?;
    // SAFETY: the name ends in a zero, and `info` has the size that this command writes.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) } != 0 {
        return None;
    }
    Some(CStr::from_bytes_until_nul(&info[NAME]).ok()?.to_string_lossy().into_owned())
}
