//! The log on standard error, for people or for programs.

use std::{
    io::{self, Write},
    sync::mpsc::{self, SyncSender},
    time::Duration,
};

use clap::ValueEnum;
use env_logger::{Builder, Env, Logger, Target};
use log::{
    Log,
    kv::{self, Key, VisitSource},
};
use serde_json::{Map, Value};

use crate::worker;

/// Upper bound on the lines that wait for a blocked standard error.
const BACKLOG: usize = 4096;
/// How long the end of the process waits for them.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Default, ValueEnum)]
pub(super) enum Format {
    #[default]
    Text,
    /// An object on each line
    Json,
}

struct Fields(Map<String, Value>);

impl VisitSource<'_> for Fields {
    fn visit_pair(&mut self, key: Key, value: kv::Value) -> Result<(), kv::Error> {
        self.0.insert(
            key.to_string(),
            value.to_u64().map_or_else(|| value.to_string().into(), Value::from),
        );
        Ok(())
    }
}

/// Logs straight to standard error, for a command that runs once.
pub(super) fn start() {
    builder(Format::Text).init();
}

/// Logs through a thread of its own, so that a full pipe or a stuck disk holds up nobody.
pub(super) fn start_for_agent(format: Format) {
    let (sender, lines) = mpsc::sync_channel(BACKLOG);
    worker::spawn("log", move || {
        let direct = builder(format).build();
        for line in lines {
            if let Line::Text { bytes, lost_before } = line {
                let _waiting = worker::waiting_for("standard error, to write the log");
                if lost_before > 0 {
                    let message = format_args!(
                        "{lost_before} lines of the log were lost, since standard error blocked"
                    );
                    direct.log(
                        &log::Record::builder().level(log::Level::Error).args(message).build(),
                    );
                }
                let _ = io::stderr().write_all(&bytes);
            }
        }
    });
    let queue = Queue { lines: sender.clone(), lost: 0 };
    let logger = builder(format).target(Target::Pipe(Box::new(queue))).build();
    log::set_max_level(logger.filter());
    log::set_logger(Box::leak(Box::new(Queued { logger, lines: sender })))
        .expect("there is no other logger");
}

enum Line {
    Text {
        bytes: Vec<u8>,
        lost_before: u64,
    },
    /// Dropped once the lines before it are written.
    Flush {
        _done: mpsc::Sender<()>,
    },
}

/// Takes one formatted line with each write.
struct Queue {
    lines: SyncSender<Line>,
    lost: u64,
}

impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let sent = self.lines.try_send(Line::Text { bytes: line.to_vec(), lost_before: self.lost });
        self.lost = if sent.is_ok() { 0 } else { self.lost + 1 };
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A logger that writes to a [`Queue`], and whose flush waits for the thread behind that.
struct Queued {
    logger: Logger,
    lines: SyncSender<Line>,
}

impl Log for Queued {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        self.logger.enabled(metadata)
    }

    fn log(&self, record: &log::Record) {
        self.logger.log(record);
    }

    fn flush(&self) {
        let (done, is_done) = mpsc::channel();
        drop(self.lines.try_send(Line::Flush { _done: done }));
        let _ = is_done.recv_timeout(FLUSH_TIMEOUT);
    }
}

fn builder(format: Format) -> Builder {
    // The netlink crates warn of every attribute that is newer than they are.
    let mut builder = Builder::from_env(
        Env::new().filter_or("APILB_LOG", "error,lb_userspace=info,lb_ebpf=info"),
    );
    builder.format(move |out, record| {
        let (time, level, message) =
            (out.timestamp_millis(), record.level(), record.args().to_string());
        if matches!(format, Format::Text) {
            return writeln!(out, "[{time} {level:5}] {}", crate::error::one_line(&message));
        }
        let fixed = [
            ("time", time.to_string()),
            ("level", level.as_str().to_lowercase()),
            ("message", message),
        ];
        let mut fields =
            Fields(fixed.into_iter().map(|(key, value)| (key.to_owned(), value.into())).collect());
        let _ = record.key_values().visit(&mut fields);
        writeln!(out, "{}", Value::Object(fields.0))
    });
    builder
}
