//! The programs' reports of handshakes that they have given up after the backend's SYN-ACK.

use std::os::fd::AsFd as _;

use anyhow::Result;
use aya::maps::{MapData, RingBuf};
use lb_common::layout::HalfOpen;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::pins::Pins;

pub(crate) struct HalfOpenReports(RingBuf<MapData>);

impl HalfOpenReports {
    pub(super) fn open(pins: &Pins) -> Result<Self> {
        pins.open("HALF_OPEN").map(Self)
    }

    /// Blocks until there may be a report.
    pub(crate) fn wait(&self) {
        // A signal only ends the wait early.
        let _ = poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
    }

    /// The next report, if one is there.
    pub(crate) fn take(&mut self) -> Option<HalfOpen> {
        Some(bytemuck::pod_read_unaligned(&self.0.next()?))
    }
}
