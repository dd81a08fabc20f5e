//! A steady stream of new TLS connections to real apiservers, with a request on each.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use tokio::{
    net::TcpStream,
    task::{JoinHandle, JoinSet},
    time::{interval, timeout_at},
};
use tokio_rustls::TlsConnector;

use crate::{
    Api,
    api::{REQUEST_TIMEOUT, Session},
};

/// A load that nobody stops ends after this long.
const LOAD_TIMEOUT: Duration = Duration::from_mins(10);

/// One connection and its request.
#[derive(Clone, Debug)]
pub struct Attempt {
    /// When its SYN left.
    pub start: Instant,
    /// When the outcome was known.
    pub end: Instant,
    /// What became of it.
    pub outcome: Outcome,
}

/// What became of an [`Attempt`]. None is repeated.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// This apiserver answered.
    Served(SocketAddr),
    /// The TCP handshake failed, for this reason.
    FailedConnect(String),
    /// TLS or the request failed, for this reason.
    FailedRequest(String),
}

/// A running load.
pub struct Load {
    record: Arc<Record>,
    task: JoinHandle<()>,
}

#[derive(Default)]
struct Record {
    attempts: Mutex<Vec<Attempt>>,
    stopped: AtomicBool,
}

impl Api {
    /// Starts `rate` connections a second to `frontend`, whether or not earlier ones have finished.
    pub fn load(&self, frontend: SocketAddr, rate: u32) -> Load {
        self.load_with_timeout(frontend, rate, REQUEST_TIMEOUT)
    }

    /// The same with another limit on the time of an attempt.
    pub fn load_with_timeout(&self, frontend: SocketAddr, rate: u32, timeout: Duration) -> Load {
        let (tls, record) = (self.tls.clone(), Arc::<Record>::default());
        let shared = record.clone();
        let task = self.spawn(async move {
            let mut ticks = interval(Duration::from_secs(1) / rate);
            let (mut attempts, start) = (JoinSet::new(), Instant::now());
            while !shared.stopped.load(Ordering::Relaxed) && start.elapsed() < LOAD_TIMEOUT {
                ticks.tick().await;
                attempts.spawn(attempt(tls.clone(), frontend, timeout, shared.clone()));
            }
            attempts.join_all().await;
        });
        Load { record, task }
    }
}

async fn attempt(tls: TlsConnector, frontend: SocketAddr, timeout: Duration, record: Arc<Record>) {
    let start = Instant::now();
    let deadline = (start + timeout).into();
    let connected = timeout_at(deadline, TcpStream::connect(frontend)).await;
    let outcome = match connected.unwrap_or_else(|late| Err(late.into())) {
        Err(error) => Outcome::FailedConnect(error.to_string()),
        Ok(socket) => {
            let request = async { Session::open(&tls, socket).await?.apiserver().await };
            match timeout_at(deadline, request).await.unwrap_or_else(|late| Err(late.into())) {
                Ok(apiserver) => Outcome::Served(apiserver),
                Err(error) => Outcome::FailedRequest(error.to_string()),
            }
        }
    };
    let attempt = Attempt { start, end: Instant::now(), outcome };
    record.attempts.lock().expect("a reader panicked").push(attempt);
}

impl Load {
    /// When `apiserver` first answered a request after `time`, if it has.
    pub fn first_answer(&self, apiserver: SocketAddr, time: Instant) -> Option<Instant> {
        let attempts = self.record.attempts.lock().expect("the load panicked");
        let answers = attempts.iter().filter(|one| one.outcome == Outcome::Served(apiserver));
        answers.map(|one| one.end).find(|&end| end > time)
    }

    /// Starts no more connections.
    pub fn stop(&self) {
        self.record.stopped.store(true, Ordering::Relaxed);
    }

    /// Stops, waits for the attempts that are under way, and returns all.
    pub fn finish(self, api: &Api) -> Vec<Attempt> {
        self.stop();
        api.join(self.task);
        self.record.attempts.lock().expect("the load panicked").clone()
    }
}
