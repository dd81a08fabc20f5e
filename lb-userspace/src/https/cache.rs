//! A health check's credentials, read from their files without holding up a probe.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use tokio::sync::watch;

use super::Credentials;
use crate::{config::HealthCheck, worker};

/// What the files held when they were last read, or why that was no good.
type Reading = Result<Credentials, String>;

/// How long the first probes wait for the first reading.
const FIRST_READING_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a reading may block before another is tried, since the file may have been replaced. It
/// doubles for each that still blocks, as each costs a thread.
const BLOCKED_RETRY: Duration = Duration::from_secs(2);
/// How often a file that does not exist is looked for.
const MISSING_RETRY: Duration = Duration::from_secs(1);

/// The probes of one check share it. While a file blocks, the last reading stands.
#[derive(Clone)]
pub(crate) struct CredentialCache(Arc<Inner>);

struct Inner {
    check: HealthCheck,
    created: Instant,
    last: watch::Sender<Option<Reading>>,
    /// When the last reading began, and how many are under way.
    readings: Mutex<(Instant, u32)>,
}

impl CredentialCache {
    /// Begins the first reading.
    pub(crate) fn new(check: &HealthCheck) -> Self {
        let (last, created) = (watch::Sender::new(None), Instant::now());
        let readings = Mutex::new((created, 0));
        let this = Self(Arc::new(Inner { check: check.clone(), created, last, readings }));
        if check.names_files() {
            this.read_if_older(Duration::ZERO);
        } else {
            this.0.last.send_replace(Some(reading(check)));
        }
        this
    }

    /// The last reading. Waits only for the first, and not long. If it is older than `max_age`,
    /// begins the next, so that files may be rotated.
    pub(crate) async fn get(&self, max_age: Duration) -> Reading {
        if self.0.check.names_files() {
            self.read_if_older(max_age);
        }
        let (mut readings, deadline) =
            (self.0.last.subscribe(), self.0.created + FIRST_READING_TIMEOUT);
        let last =
            tokio::time::timeout_at(deadline.into(), readings.wait_for(Option::is_some)).await;
        let last = last.ok().and_then(|last| last.ok()?.clone());
        last.unwrap_or_else(|| {
            Err("the files of its credentials block when they are read".to_owned())
        })
    }

    /// Why the probes are anonymous, while a file does not exist. Asking has it looked for again.
    pub(crate) fn missing(&self) -> Option<String> {
        let missing = self.0.last.borrow().as_ref()?.as_ref().ok()?.missing.clone()?;
        self.read_if_older(MISSING_RETRY);
        Some(missing)
    }

    fn read_if_older(&self, max_age: Duration) {
        let (began, under_way) = &mut *worker::lock(&self.0.readings);
        let wait = under_way.checked_sub(1).map_or(max_age, |more| BLOCKED_RETRY * 2u32.pow(more));
        if began.elapsed() < wait {
            return;
        }
        (*began, *under_way) = (Instant::now(), *under_way + 1);
        let inner = self.0.clone();
        worker::spawn("files", move || {
            let _waiting = worker::waiting_for("the files of a health check's credentials");
            inner.last.send_replace(Some(reading(&inner.check)));
            worker::lock(&inner.readings).1 -= 1;
        });
    }
}

fn reading(check: &HealthCheck) -> Reading {
    Credentials::of_or_anonymous(check).map_err(|error| format!("{error:#}"))
}

#[cfg(test)]
mod tests {
    use nix::{sys::stat::Mode, unistd::mkfifo};

    use super::*;

    #[tokio::test]
    async fn a_first_reading_that_blocks_is_an_error_until_the_file_is_replaced() {
        let directory = tempfile::tempdir().unwrap();
        let [token, draft] = ["token", "draft"].map(|name| directory.path().join(name));
        mkfifo(&token, Mode::S_IRWXU).unwrap();
        let check = HealthCheck { token_file: Some(token.clone()), ..HealthCheck::default() };
        let cache = CredentialCache::new(&check);
        assert!(cache.get(Duration::ZERO).await.err().unwrap().contains("block"));

        std::fs::write(&draft, "secret").and_then(|()| std::fs::rename(draft, token)).unwrap();
        let recovery = async {
            while cache.get(Duration::ZERO).await.is_err() {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::time::timeout(Duration::from_mins(1), recovery).await.unwrap();
    }
}
