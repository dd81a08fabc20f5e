//! What a command reads from the pins by itself, so that the agent is not held up.

use std::path::Path;

use anyhow::{Context as _, Result};
use aya::{
    maps::{
        Array, Map, MapData, PerfEventArray,
        perf::{PerfEvent, PerfEventArrayBuffer},
    },
    util::online_cpus,
};
use lb_common::layout::Capture;

use super::{now, pins::PREFIX, raw_map::RawMap, slots::Slots};

/// Each CPU's buffer holds about 3,000 packets as they came and as they left.
const BUFFER_BYTES: usize = 1 << 20;

/// The pages of [`BUFFER_BYTES`]. On arm64 a page may have 16 or 64 KiB, and the kernel locks them all.
fn buffer_pages() -> Result<usize> {
    #[expect(unsafe_code, reason = "a C function")]
    // SAFETY: it takes only a number.
    let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) };
    Ok(BUFFER_BYTES / usize::try_from(page_size).context("cannot read the page size")?)
}

fn open(pin_dir: &Path, name: &str) -> Result<MapData> {
    let path = pin_dir.join(format!("{PREFIX}{name}"));
    MapData::from_pin(&path).with_context(|| format!("cannot open {}", path.display()))
}

pub(crate) fn slots(pin_dir: &Path) -> Result<Slots> {
    Slots::map(&RawMap::of(&open(pin_dir, "CONNECTIONS")?)?)
}

/// The start of a frame, and where and when it was seen.
pub(crate) struct Frame {
    pub about: Capture,
    pub bytes: Vec<u8>,
}

/// A frame of ours as it came, and as the program left it.
pub(crate) struct Passage {
    pub before: Frame,
    pub after: Frame,
}

/// Has the programs copy their frames for as long as it is read. There can be only one.
pub(crate) struct Tap {
    lease: Array<MapData, u32>,
    /// Each CPU's buffer, and its frame whose verdict has not come yet.
    cpus: Vec<(PerfEventArrayBuffer<MapData>, Option<Frame>)>,
    /// Copies for which a buffer had no room.
    pub lost: u64,
}

impl Tap {
    pub(crate) fn open(pin_dir: &Path) -> Result<Self> {
        let mut captures: PerfEventArray<_> =
            Map::from_map_data(open(pin_dir, "CAPTURES")?)?.try_into()?;
        let pages = buffer_pages()?;
        let cpus = online_cpus().map_err(|(_, error)| error)?.into_iter();
        let cpus =
            cpus.map(|cpu| Ok((captures.open(cpu, Some(pages))?, None))).collect::<Result<_>>()?;
        let mut this = Self {
            lease: Map::from_map_data(open(pin_dir, "TRACING")?)?.try_into()?,
            cpus,
            lost: 0,
        };
        this.renew().map(|()| this)
    }

    fn renew(&mut self) -> Result<()> {
        Ok(self.lease.set(0, now().0.max(1), 0)?)
    }

    /// What has come since the last call, oldest first.
    pub(crate) fn read(&mut self) -> Result<Vec<Passage>> {
        self.renew()?;
        let mut passages = Vec::new();
        for (buffer, pending) in &mut self.cpus {
            buffer.for_each(|event| match event {
                PerfEvent::Lost { count } => (self.lost, *pending) = (self.lost + count, None),
                PerfEvent::Sample { head, tail } => match frame(&[head, tail].concat()) {
                    Some(after) if after.about.verdict != Capture::BEFORE => {
                        passages.extend(pending.take().map(|before| Passage { before, after }));
                    }
                    before => *pending = before,
                },
            });
        }
        passages.sort_by_key(|passage| passage.before.about.time);
        Ok(passages)
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        // Otherwise the lease runs out.
        let _ = self.lease.set(0, 0, 0);
    }
}

fn frame(sample: &[u8]) -> Option<Frame> {
    let (about, bytes) = sample.split_at_checked(size_of::<Capture>())?;
    let about: Capture = bytemuck::pod_read_unaligned(about);
    Some(Frame { about, bytes: bytes.get(..Capture::BYTES.min(about.length as usize))?.to_vec() })
}
