//! The connection log: a line of JSON when a connection is established, and one when it ends.

use std::{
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
use serde::Serialize;

use crate::model::connection::{Row, timestamp};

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
pub struct Log {
    batches: SyncSender<(PathBuf, Vec<Row>)>,
    lost: Arc<AtomicU64>,
}

/// It is opened for each batch, so that it can be rotated with no signal.
fn open(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).mode(0o640).custom_flags(libc::O_NONBLOCK).open(path)
}

impl Log {
    /// Fails if the file cannot be written.
    pub fn check(path: &Path) -> Result<()> {
        open(path)
            .map(drop)
            .with_context(|| format!("cannot open the connection log {}", path.display()))
    }

    pub fn start() -> Self {
        let (batches, receiver) = mpsc::sync_channel::<(PathBuf, Vec<Row>)>(BACKLOG);
        let lost = Arc::<AtomicU64>::default();
        let count = lost.clone();
        std::thread::spawn(move || {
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

    pub fn write(&self, path: &Path, rows: Vec<Row>) {
        let lines = rows.len() as u64;
        if self.batches.try_send((path.to_owned(), rows)).is_err() {
            self.lost.fetch_add(lines, Ordering::Relaxed);
        }
    }

    /// Lines that were not written.
    pub fn lost(&self) -> u64 {
        self.lost.load(Ordering::Relaxed)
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
