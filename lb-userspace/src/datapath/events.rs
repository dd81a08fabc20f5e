//! The programs' reports of connections that begin and end.

use std::{io, time::Duration};

use anyhow::{Context as _, Result};
use aya::maps::{MapData, RingBuf};
use lb_common::layout::ConntrackEntry;
use tokio::{
    io::{Interest, unix::AsyncFd},
    time::Instant,
};

use super::pins::Pins;

/// Reports are gathered for this long, so that a connection does not cost a wake-up.
const BATCH_TIME: Duration = Duration::from_millis(10);
/// More than the ring holds, and a bound while the programs fill it as fast as we read.
const BATCH_SIZE: usize = 4096;

pub(crate) struct Events {
    ring: AsyncFd<RingBuf<MapData>>,
    next_batch: Instant,
}

impl Events {
    /// Starts with what the ring has kept since the last agent.
    pub(super) fn open(pins: &Pins) -> Result<Self> {
        let open = || -> Result<_> {
            let ring: RingBuf<MapData> = pins.open("EVENTS")?;
            #[expect(unsafe_code, reason = "tokio cannot know who owns a descriptor")]
            // SAFETY: the ring owns its descriptor, and never changes it.
            Ok(unsafe { AsyncFd::register_with_interest(ring, Interest::READABLE) }
                .map_err(io::Error::from)?)
        };
        Ok(Self {
            ring: open().context("cannot read the datapath's events")?,
            next_batch: Instant::now(),
        })
    }

    /// Waits for reports: each connection as it was just after it became established, or ceased to be.
    pub(crate) async fn next(&mut self) -> Vec<ConntrackEntry> {
        tokio::time::sleep_until(self.next_batch).await;
        let Ok(mut ready) = self.ring.readable_mut().await else {
            return std::future::pending().await;
        };
        let ring = ready.get_inner_mut();
        let read = || Some(bytemuck::pod_read_unaligned(&ring.next()?));
        let batch: Vec<_> = std::iter::from_fn(read).take(BATCH_SIZE).collect();
        if batch.len() < BATCH_SIZE {
            ready.clear_ready();
        }
        self.next_batch = Instant::now() + BATCH_TIME;
        batch
    }
}
