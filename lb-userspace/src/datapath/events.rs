//! The programs' reports of connections that begin and end.

use std::{io, time::Duration};

use anyhow::{Context as _, Result};
use aya::maps::{Map, MapData, RingBuf};
use lb_common::{layout::Connection, tcp::State};
use tokio::{
    io::{Interest, unix::AsyncFd},
    time::Instant,
};

use super::Datapath;
use crate::{config::Settings, plan::Plan};

/// Reports are gathered for this long, so that a connection does not cost a wake-up.
const BATCH_TIME: Duration = Duration::from_millis(10);
/// More than the ring holds, and a bound while the programs fill it as fast as we read.
const BATCH_SIZE: usize = 4096;

/// The [`State`] bits of the connections that somebody wants to hear of.
pub(super) fn reported(settings: &Settings, plan: &Plan) -> u32 {
    match settings.connection_log {
        Some(_) => u32::MAX,
        None if plan.peers.is_empty() => 0,
        None => State::SHARED,
    }
}

pub struct Events {
    ring: AsyncFd<RingBuf<MapData>>,
    next_batch: Instant,
}

impl Datapath {
    /// Starts with what the ring has kept since the last agent.
    pub fn events(&self) -> Result<Events> {
        let open = || -> Result<_> {
            let map = Map::from_map_data(MapData::from_pin(self.pins.path("EVENTS"))?)?;
            let ring = RingBuf::try_from(map)?;
            #[expect(unsafe_code, reason = "tokio cannot know who owns a descriptor")]
            // SAFETY: the ring owns its descriptor, and never changes it.
            Ok(unsafe { AsyncFd::register_with_interest(ring, Interest::READABLE) }
                .map_err(io::Error::from)?)
        };
        Ok(Events {
            ring: open().context("cannot read the datapath's events")?,
            next_batch: Instant::now(),
        })
    }

    /// How many reports have found the ring full. It wraps.
    pub fn lost_events(&self) -> Result<u32> {
        Ok(self.totals()?.lost_events)
    }
}

impl Events {
    /// Waits for reports: each connection as it was just after it became established, or ceased to be.
    pub async fn next(&mut self) -> Vec<Connection> {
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
