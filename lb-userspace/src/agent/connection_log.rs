//! The connection log: a line of JSON when a connection is established, and one when it ends.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Write as _},
    os::unix::fs::OpenOptionsExt as _,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
        mpsc::{self, SyncSender},
    },
    time::Duration,
};

use anyhow::{Context as _, Result};
use lb_common::layout::ConntrackEntry;
use serde::Serialize;

use super::view::View;
use crate::{
    datapath,
    model::connection::{Row, timestamp},
    worker,
};

/// Batches that may wait for a slow disk.
const BACKLOG: usize = 32;

#[derive(Serialize)]
struct Line {
    time: String,
    event: &'static str,
    #[serde(flatten)]
    connection: Row,
}

/// Writes from a thread of its own, so that a disk cannot hold up the agent.
pub(super) struct Log {
    batches: SyncSender<(PathBuf, Vec<Row>)>,
    lost: Arc<AtomicU64>,
}

/// It is opened for each batch, so that it can be rotated with no signal.
fn open(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).mode(0o640).custom_flags(libc::O_NONBLOCK).open(path)
}

impl Log {
    /// Fails if the file cannot be written.
    pub(super) fn check(path: &Path) -> Result<()> {
        open(path)
            .map(drop)
            .with_context(|| format!("cannot open the connection log {}", path.display()))
    }

    pub(super) fn start() -> Self {
        let (batches, receiver) = mpsc::sync_channel::<(PathBuf, Vec<Row>)>(BACKLOG);
        let lost = Arc::<AtomicU64>::default();
        let count = lost.clone();
        worker::spawn("connection log", move || {
            let mut is_failing = false;
            for (path, rows) in receiver {
                let lines = rows.len() as u64;
                let result = append(&path, rows);
                if let Err(error) = &result {
                    count.fetch_add(lines, Ordering::Relaxed);
                    if !is_failing {
                        log::error!("cannot write the connection log {}: {error}", path.display());
                    }
                }
                is_failing = result.is_err();
            }
        });
        Self { batches, lost }
    }

    /// Logs the datapath's reports of connections that began or ended, if the settings name a file.
    pub(super) fn write(&self, View { basis, plan, .. }: &View, entries: &[ConntrackEntry]) {
        let Some(path) = &basis.resolved.desired.settings.connection_log else { return };
        let services = basis.resolved.sources.iter();
        let names: BTreeMap<_, _> =
            services.map(|owned| (owned.id(), &owned.service.name)).collect();
        let name = |entry: &ConntrackEntry| {
            names.get(&plan.frontends.get(&entry.frontend())?.service).copied().cloned()
        };
        let (own, now) =
            (entries.iter().filter(|entry| !plan.enters_elsewhere(entry)), datapath::now());
        let rows: Vec<_> = own.map(|entry| Row::new(entry, name(entry), now)).collect();
        let lines = rows.len() as u64;
        if lines > 0 && self.batches.try_send((path.clone(), rows)).is_err() {
            self.lost.fetch_add(lines, Ordering::Relaxed);
        }
    }

    /// The count of the lines that were not written.
    pub(super) fn lost(&self) -> Arc<AtomicU64> {
        self.lost.clone()
    }
}

fn append(path: &Path, rows: Vec<Row>) -> io::Result<()> {
    let mut text = Vec::new();
    for connection in rows {
        // The report may have waited for an agent.
        let time = timestamp(Duration::from_secs_f64(connection.idle_seconds));
        let event = if connection.state == "established" { "open" } else { "close" };
        serde_json::to_writer(&mut text, &Line { time, event, connection })?;
        text.push(b'\n');
    }
    open(path)?.write_all(&text)
}
