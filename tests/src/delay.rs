//! A long cable, since a kernel may lack netem.

use std::{
    io::Read as _,
    os::fd::AsRawFd as _,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use nix::{ifaddrs::getifaddrs, sys::socket::bind};
use socket2::{Domain, Protocol, Socket, Type};

use crate::{Host, Lab};

/// Delays the frames of one host on the balancer's link, and loses them once it is dropped.
pub struct Delay(Arc<AtomicBool>);

impl Lab {
    /// Has each frame to and from the host's `eth0` take this long. It needs a wire without offloads.
    pub fn delay(&self, host: &Host, time: Duration) -> Delay {
        let name = &host.name;
        self.silence(host);
        self.switch().run(&format!(
            "ip link add {name}-near up master Near type veth peer name {name}-cable"
        ));
        self.switch().run(&format!("ip link set {name}-cable up"));
        let [one, other] = ["eth0", "cable"].map(|end| {
            let every_protocol = Protocol::from(i32::from(0x0003_u16.to_be()));
            Arc::new(
                self.switch()
                    .inside(|| packet_socket(&format!("{name}-{end}"), Some(every_protocol))),
            )
        });
        let is_cut = Arc::new(AtomicBool::new(false));
        for (from, to) in [(one.clone(), other.clone()), (other, one)] {
            let ((sender, frames), is_cut) =
                (mpsc::channel::<(Instant, Vec<u8>)>(), is_cut.clone());
            from.set_read_timeout(Some(Duration::from_millis(100))).expect("cannot set a timeout");
            thread::spawn(move || {
                let mut buffer = [0; 2048];
                while !is_cut.load(Ordering::Relaxed) {
                    if let Ok(length) = (&*from).read(&mut buffer) {
                        let _ = sender.send((Instant::now() + time, buffer[..length].to_vec()));
                    }
                }
            });
            thread::spawn(move || {
                for (due, frame) in frames {
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                    let _ = to.send(&frame);
                }
            });
        }
        Delay(is_cut)
    }
}

impl Drop for Delay {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// A socket for whole frames on an interface of the calling thread's host. With no protocol it only sends.
pub(crate) fn packet_socket(interface: &str, protocol: Option<Protocol>) -> Socket {
    let socket = Socket::new(Domain::PACKET, Type::RAW, protocol).expect("no packet socket");
    let link = getifaddrs()
        .expect("cannot list the interfaces")
        .filter(|found| found.interface_name == interface)
        .find_map(|found| found.address?.as_link_addr().copied());
    bind(socket.as_raw_fd(), &link.expect("the interface is gone")).expect("cannot bind to it");
    socket
}
