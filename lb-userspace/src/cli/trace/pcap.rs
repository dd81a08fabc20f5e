//! The classic capture file, which every tool reads.

use std::{
    io::{self, Write},
    time::UNIX_EPOCH,
};

use lb_common::layout::Capture;

use super::Event;

/// In the writer's byte order, which tells a reader that order.
const MAGIC: u32 = 0xa1b2_c3d4;
const VERSION: [u16; 2] = [2, 4];
const ETHERNET: u32 = 1;

pub(super) struct Pcap<W>(W);

impl<W: Write> Pcap<W> {
    pub(super) fn start(mut out: W) -> io::Result<Self> {
        out.write_all(bytemuck::bytes_of(&[
            MAGIC,
            bytemuck::cast(VERSION),
            0,
            0,
            narrow(Capture::BYTES as u64),
            ETHERNET,
        ]))?;
        out.flush().map(|()| Self(out))
    }

    /// Writes the packet as it came, and as it left if that differs.
    pub(super) fn write(&mut self, event: &Event) -> io::Result<()> {
        let time = event.time.duration_since(UNIX_EPOCH).unwrap_or_default();
        for frame in event.frames() {
            let header = [
                narrow(time.as_secs()),
                time.subsec_micros(),
                narrow(frame.bytes.len() as u64),
                frame.about.length,
            ];
            self.0.write_all(&[bytemuck::bytes_of(&header), &frame.bytes[..]].concat())?;
        }
        self.0.flush()
    }
}

fn narrow(number: u64) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}
