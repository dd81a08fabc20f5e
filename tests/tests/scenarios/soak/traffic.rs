//! Clients that send random bytes, check the echo, and note each connection that breaks.

use std::{
    io::{self, Read as _, Write as _},
    net::SocketAddr,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;
use testbed::{Lab, Stream};

/// Clients that keep a connection for as long as it works, and leave it idle for seconds.
const WATCHERS: usize = 12;
/// Clients that keep one for a few transfers.
const VISITORS: usize = 12;
/// Longer than TCP's back-off after the longest fault.
const TIMEOUT: Duration = Duration::from_mins(1);
/// Fits the sockets' buffers, so that one thread can write it all before it reads.
const CHUNK: usize = 1 << 15;

/// A connection that failed.
#[derive(Debug)]
pub(super) struct Break {
    /// The name of the backend, if it has greeted.
    pub backend: Option<String>,
    /// From when it last worked until the failure.
    pub time: Range<Instant>,
    #[expect(dead_code, reason = "shown when the test fails")]
    error: io::Error,
}

#[derive(Default)]
pub(super) struct Report {
    pub opened: usize,
    pub bytes: usize,
    pub breaks: Vec<Break>,
    /// The connections that are still open. Each has worked after the last fault.
    pub open: Vec<Stream>,
}

/// Runs the clients for as long as `work` takes. Panics on a corrupt byte.
pub(super) fn during<T>(lab: &Lab, mut random: Rng, work: impl FnOnce() -> T) -> (T, Report) {
    let over = AtomicBool::new(false);
    thread::scope(|scope| {
        let start = |number| {
            let client = Client {
                frontend: lab.frontend(),
                watches: number < WATCHERS,
                random: random.fork(),
                over: &over,
                report: Report::default(),
            };
            scope.spawn(|| lab.client.inside(|| client.run()))
        };
        let clients: Vec<_> = (0..WATCHERS + VISITORS).map(start).collect();
        let result = catch_unwind(AssertUnwindSafe(work));
        over.store(true, Ordering::Relaxed);
        let mut total = Report::default();
        for client in clients {
            let report = client.join().unwrap_or_else(|panic| resume_unwind(panic));
            total.opened += report.opened;
            total.bytes += report.bytes;
            total.breaks.extend(report.breaks);
            total.open.extend(report.open);
        }
        (result.unwrap_or_else(|panic| resume_unwind(panic)), total)
    })
}

struct Client<'a> {
    frontend: SocketAddr,
    watches: bool,
    random: Rng,
    over: &'a AtomicBool,
    report: Report,
}

impl Client<'_> {
    fn run(mut self) -> Report {
        while !self.over.load(Ordering::Relaxed) {
            let start = Instant::now();
            match Stream::open(None, self.frontend, TIMEOUT) {
                Ok(stream) => self.use_connection(stream, start),
                Err(error) => self.note(None, start, error),
            }
            self.pause();
        }
        self.report
    }

    fn use_connection(&mut self, stream: Stream, mut worked: Instant) {
        self.report.opened += 1;
        loop {
            let (start, is_last) = (Instant::now(), self.over.load(Ordering::Relaxed));
            if let Err(error) = self.transfer(&stream) {
                return self.note(Some(stream.backend), worked, error);
            }
            worked = start;
            if is_last {
                return self.report.open.push(stream);
            }
            match self.random.u8(..8) {
                0 if !self.watches => return stream.abort(),
                1 | 2 if !self.watches => return drop(stream),
                _ => self.pause(),
            }
        }
    }

    fn transfer(&mut self, stream: &Stream) -> io::Result<()> {
        let magnitude = self.random.u32(..18);
        let mut sent = vec![0; self.random.usize(1..=1 << magnitude)];
        self.random.fill(&mut sent);
        for chunk in sent.chunks(CHUNK) {
            let mut echo = vec![0; chunk.len()];
            stream.io().write_all(chunk)?;
            stream.io().read_exact(&mut echo)?;
            assert!(echo == chunk, "corrupt bytes on {stream:?}");
            self.report.bytes += chunk.len();
        }
        Ok(())
    }

    fn pause(&mut self) {
        let longest = if self.watches { 2000 } else { 50 };
        thread::sleep(Duration::from_millis(self.random.u64(..longest)));
    }

    fn note(&mut self, backend: Option<String>, since: Instant, error: io::Error) {
        self.report.breaks.push(Break { backend, time: since..Instant::now(), error });
    }
}
