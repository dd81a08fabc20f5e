//! An idle watch on a real apiserver.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, Mutex, OnceLock},
    time::{Duration, Instant},
};

use anyhow::Result;
use h2::{Ping, RecvStream};
use tokio::{
    net::TcpStream,
    task::JoinHandle,
    time::{error::Elapsed, timeout},
};

use crate::{
    Api,
    api::{REQUEST_TIMEOUT, Session, next_part},
    stretched, wait_until,
};

const PATH: &str = "/api/v1/namespaces/default/configmaps?watch=1&resourceVersion=0";
/// client-go pings after this much silence,
const PING_AFTER: Duration = Duration::from_secs(30);
/// and gives the connection up if the answer takes this long.
const PING_TIMEOUT: Duration = Duration::from_secs(15);

/// A watch of the default namespace's config maps, on a connection of its own until it is dropped.
pub struct Watch {
    /// The apiserver that serves it.
    pub apiserver: SocketAddr,
    seen: Arc<Seen>,
    task: JoinHandle<()>,
}

#[derive(Default)]
struct Seen {
    events: Mutex<String>,
    /// When it ended, and whether for want of an answer to a ping.
    end: OnceLock<(Instant, bool)>,
}

impl Api {
    /// Opens watches through `frontend` until each of `count` apiservers has one, and returns those
    /// in the order of the apiservers' addresses.
    #[track_caller]
    pub fn watch_each(&self, frontend: SocketAddr, count: usize) -> Vec<Watch> {
        // The spare ones stay open meanwhile, or the apiserver with the most clients would get none.
        let (mut watches, mut spare) = (BTreeMap::new(), Vec::new());
        wait_until(&format!("{frontend} leads a watch to each apiserver"), || {
            if let Ok(watch) = self.watch(frontend) {
                spare.extend(watches.insert(watch.apiserver, watch));
            }
            watches.len() == count
        });
        watches.into_values().collect()
    }

    fn watch(&self, frontend: SocketAddr) -> Result<Watch> {
        let tls = self.tls.clone();
        let open = async move {
            let session = Session::open(&tls, TcpStream::connect(frontend).await?).await?;
            let apiserver = session.apiserver().await?;
            let body = session.stream(PATH).await?;
            let seen = Arc::<Seen>::default();
            let shared = seen.clone();
            let task = tokio::spawn(async move {
                // A client has to start again however its watch ends.
                let outcome = follow(session, body, &shared).await;
                let has_timed_out = outcome.is_err_and(|error| error.is::<Elapsed>());
                shared.end.get_or_init(|| (Instant::now(), has_timed_out));
            });
            Ok(Watch { apiserver, seen, task })
        };
        self.join(self.spawn(async { timeout(stretched(REQUEST_TIMEOUT), open).await? }))
    }
}

async fn follow(mut session: Session, mut body: RecvStream, seen: &Seen) -> Result<()> {
    loop {
        if let Ok(part) = timeout(PING_AFTER, next_part(&mut body)).await {
            let Some(part) = part? else { return Ok(()) };
            *seen.events.lock().expect("a reader panicked") += &part;
        } else {
            let pong = session.pings.ping(Ping::opaque());
            timeout(PING_TIMEOUT, pong).await??;
        }
    }
}

impl Watch {
    /// When the client noticed that it is over.
    pub fn end(&self) -> Option<Instant> {
        self.seen.end.get().map(|&(time, _)| time)
    }

    /// Whether the client had to find out by itself that the apiserver was gone.
    pub fn has_timed_out(&self) -> bool {
        self.seen.end.get().is_some_and(|&(_, has_timed_out)| has_timed_out)
    }

    /// Waits until it reports the config map with this name.
    #[track_caller]
    pub fn await_event(&self, name: &str) {
        wait_until(&format!("the watch on {} reports {name}", self.apiserver), || {
            assert!(self.end().is_none(), "the watch on {} was cut", self.apiserver);
            self.seen.events.lock().expect("the watch panicked").contains(&format!("\"{name}\""))
        });
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.task.abort();
    }
}
