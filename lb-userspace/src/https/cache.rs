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

/// The probes of one check share it. A file that blocks costs one thread, and the last reading stands.
#[derive(Clone)]
pub(crate) struct CredentialCache(Arc<Inner>);

struct Inner {
    check: HealthCheck,
    last: watch::Sender<Option<Reading>>,
    /// When the last reading ended. `None` while one is under way.
    read_at: Mutex<Option<Instant>>,
}

impl CredentialCache {
    /// Begins the first reading.
    pub(crate) fn new(check: &HealthCheck) -> Self {
        let (last, read_at) = (watch::Sender::new(None), Mutex::new(None));
        let this = Self(Arc::new(Inner { check: check.clone(), last, read_at }));
        if check.names_files() {
            this.read();
        } else {
            this.0.last.send_replace(Some(reading(check)));
        }
        this
    }

    /// The last reading. Waits only for the first. If it is older than `max_age`, begins the next,
    /// so that files may be rotated.
    pub(crate) async fn get(&self, max_age: Duration) -> Reading {
        if worker::lock(&self.0.read_at).take_if(|time| time.elapsed() >= max_age).is_some() {
            self.read();
        }
        let mut readings = self.0.last.subscribe();
        let last = readings.wait_for(Option::is_some).await.ok().and_then(|last| last.clone());
        last.expect("this handle keeps the sender")
    }

    fn read(&self) {
        let inner = self.0.clone();
        worker::spawn("files", move || {
            let _waiting = worker::waiting_for("the files of a health check's credentials");
            inner.last.send_replace(Some(reading(&inner.check)));
            *worker::lock(&inner.read_at) = Some(Instant::now());
        });
    }
}

fn reading(check: &HealthCheck) -> Reading {
    Credentials::of(check).map_err(|error| format!("{error:#}"))
}
