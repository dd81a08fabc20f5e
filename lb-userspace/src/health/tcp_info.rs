//! What the kernel knows of a probe's connection.

use std::{
    io,
    os::fd::{AsFd, AsRawFd as _, OwnedFd},
    time::Duration,
};

/// `TCP_CLOSE`, which a connection that is still held reaches by a RST.
const CLOSED: u8 = 7;

/// A second handle on a socket that the HTTP client owns.
pub(super) struct Meter(OwnedFd);

#[derive(Clone, Copy)]
pub(super) struct TcpInfo {
    /// The bytes that the other end's kernel has acknowledged.
    pub bytes_acked: u64,
    /// The shortest round trip of late, which no delayed ACK has stretched.
    pub rtt: Duration,
    /// How long ago the other end last acknowledged anything, a keep-alive included.
    pub since_last_ack: Duration,
    pub was_reset: bool,
}

impl Meter {
    pub(super) fn new(socket: &impl AsFd) -> io::Result<Self> {
        socket.as_fd().try_clone_to_owned().map(Self)
    }

    #[expect(unsafe_code, reason = "neither nix nor socket2 has TCP_INFO")]
    pub(super) fn read(&self) -> TcpInfo {
        // SAFETY: it has only numbers.
        let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
        let mut length = size_of_val(&info).try_into().unwrap_or_default();
        // SAFETY: the kernel writes at most `length` bytes. It cannot fail on a TCP socket.
        unsafe {
            libc::getsockopt(
                self.0.as_raw_fd(),
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                (&raw mut info).cast(),
                &raw mut length,
            );
        }
        TcpInfo {
            bytes_acked: info.tcpi_bytes_acked,
            rtt: Duration::from_micros(info.tcpi_min_rtt.min(info.tcpi_rtt).into()),
            since_last_ack: Duration::from_millis(info.tcpi_last_ack_recv.into()),
            was_reset: info.tcpi_state == CLOSED,
        }
    }
}
