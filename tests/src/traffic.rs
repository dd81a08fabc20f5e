//! Clients that must notice nothing of what a scenario does meanwhile.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use crate::{Host, Stream};

/// Upper bound on the connections of one load.
const MAX_ROUNDS: usize = 10_000;
const PAUSE: Duration = Duration::from_millis(10);
const ECHO_LENGTH: usize = 5000;

impl Host {
    /// Does `work` while this host keeps echoing on `open`, and making short connections to `frontend`.
    ///
    /// Panics if a connect fails or a connection breaks. Returns the result of `work`, and how many
    /// of the short connections each backend took.
    pub fn under_traffic<T>(
        &self,
        frontend: SocketAddr,
        open: &[Stream],
        work: impl FnOnce() -> T,
    ) -> (T, BTreeMap<String, u64>) {
        let done = AtomicBool::new(false);
        let load = || {
            let mut counts = BTreeMap::new();
            for _ in 0..MAX_ROUNDS {
                // Read first, so that one whole round follows the work.
                let is_last = done.load(Ordering::Relaxed);
                let short = self.connect(frontend);
                for stream in open.iter().chain([&short]) {
                    stream.assert_echoes(ECHO_LENGTH);
                }
                *counts.entry(short.backend.clone()).or_default() += 1;
                short.close();
                if is_last {
                    return counts;
                }
                thread::sleep(PAUSE);
            }
            panic!("the work outlasted {MAX_ROUNDS} connections")
        };
        thread::scope(|scope| {
            let load = scope.spawn(load);
            let result = catch_unwind(AssertUnwindSafe(work));
            done.store(true, Ordering::Relaxed);
            let both = result.and_then(|result| Ok((result, load.join()?)));
            both.unwrap_or_else(|panic| resume_unwind(panic))
        })
    }
}
