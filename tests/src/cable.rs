//! Links between the balancer and one other host, beside those through the switch.

use std::{
    fs::File,
    io::{Read as _, Write as _},
    net::IpAddr,
    os::fd::{AsFd as _, AsRawFd as _},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
};

use nix::poll::{PollFd, PollFlags, poll};

use crate::{Family, Host, Lab, Subnet, Wire, wait_until};

/// What a [`Cable`] carries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Medium {
    /// Frames, over a veth pair.
    Ethernet,
    /// Bare IP packets, between two `tun` devices, as a VPN has them.
    Tunnel,
}

/// A link with four addresses of the routed subnet. A tunnel ends when this is dropped.
pub struct Cable {
    /// The interface's name, at both ends.
    pub name: String,
    /// The balancer's address.
    pub near: IpAddr,
    /// The other host's address.
    pub far: IpAddr,
    ends: [Host; 2],
    is_cut: Arc<AtomicBool>,
}

impl Lab {
    /// Joins the balancer and `host` by the link `linkNUMBER`, where `number` is from 1 to 15.
    pub fn add_cable(&self, number: u8, host: &Host, medium: Medium) -> Cable {
        let (name, ends) = (format!("link{number}"), [self.balancer.clone(), host.clone()]);
        let is_cut = Arc::new(AtomicBool::new(false));
        if medium == Medium::Tunnel {
            let [near, far] = ends.each_ref().map(|end| Arc::new(end.inside(|| open_tun(&name))));
            for (from, to) in [(near.clone(), far.clone()), (far, near)] {
                let is_cut = is_cut.clone();
                thread::spawn(move || relay(&from, &to, &is_cut));
            }
        } else {
            let peer = &host.namespace;
            self.balancer
                .run(&format!("ip link add {name} type veth peer name {name} netns {peer}"));
            for end in ends.iter().filter(|_| matches!(self.wire, Wire::Xdp | Wire::Tc)) {
                end.run(&format!("ethtool -K {name} tx off tso off gso off"));
            }
            // A veth loses what XDP sends unless its peer polls.
            host.run(&format!("ethtool -K {name} gro on"));
        }
        let [near, far] = [1, 2].map(|end| Subnet::Routed.address(self.family, 16 * number + end));
        let length = if self.family == Family::V4 { 30 } else { 126 };
        for (end, address) in ends.iter().zip([near, far]) {
            end.run(&format!("ip link set {name} up"));
            end.run(&format!("ip address add {address}/{length} dev {name}"));
        }
        wait_until("the cable is up", || {
            ends.iter().all(|end| {
                let shown = end.run(&format!("ip address show dev {name}"));
                shown.contains("fe80::") && !shown.contains("tentative")
            })
        });
        Cable { name, near, far, ends, is_cut }
    }
}

impl Cable {
    /// Sets the MTU at both ends.
    pub fn set_mtu(&self, mtu: u16) {
        for end in &self.ends {
            end.run(&format!("ip link set {} mtu {mtu}", self.name));
        }
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        self.is_cut.store(true, Ordering::Relaxed);
    }
}

fn relay(mut from: &File, mut to: &File, is_cut: &AtomicBool) {
    let mut packet = [0; 2048];
    while !is_cut.load(Ordering::Relaxed) {
        if poll(&mut [PollFd::new(from.as_fd(), PollFlags::POLLIN)], 100_u8) == Ok(1) {
            let Ok(length) = from.read(&mut packet) else { return };
            // The other end may be down.
            let _ = to.write(&packet[..length]);
        }
    }
}

/// Makes a `tun` device on the calling thread's host, which lasts as long as the file.
#[expect(unsafe_code, reason = "an ioctl")]
fn open_tun(name: &str) -> File {
    let file = File::options().read(true).write(true).open("/dev/net/tun");
    let file = file.expect("tunnels need /dev/net/tun");
    let flags = (libc::IFF_TUN | libc::IFF_NO_PI).try_into().expect("the flags are short");
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: flags },
    };
    for (place, byte) in request.ifr_name.iter_mut().zip(name.bytes()) {
        *place = libc::c_char::from_ne_bytes([byte]);
    }
    // SAFETY: the request reads and writes one such struct.
    let status = unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) };
    assert!(status == 0, "cannot make {name}: {}", std::io::Error::last_os_error());
    file
}
