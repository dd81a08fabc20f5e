//! Many watches of one collection, each on a connection of its own, as a cluster's nodes have them.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context as _, Result, ensure};
use h2::RecvStream;
use serde_json::Value;
use tokio::{net::TcpStream, task::JoinSet, time::timeout};

use crate::{
    Api,
    api::{Session, next_part},
    stretched,
};

/// How long all the watches may take to open, and then to get their events.
const FANOUT_TIMEOUT: Duration = Duration::from_mins(1);
/// An event starts so, and ends with its line.
const ADDED: &str = r#"{"type":"ADDED""#;

/// Watches that wait for their events. They close when this is dropped.
pub struct Fanout(JoinSet<Result<Watched>>);

/// A watch that has had its events. It closes when this is dropped.
pub struct Watched {
    _session: Session,
    _body: RecvStream,
}

impl Api {
    /// Opens `count` watches through `frontend`, each of which waits for `events` new objects.
    ///
    /// # Errors
    ///
    /// Unless all open in time.
    pub fn watch_from_now(
        &self,
        frontend: SocketAddr,
        collection: &'static str,
        count: u32,
        events: u32,
    ) -> Result<Fanout> {
        let tls = self.tls.clone();
        let open = async move {
            let connect = async || Session::open(&tls, TcpStream::connect(frontend).await?).await;
            let list = connect().await?.get(&format!("{collection}?limit=1")).await?;
            let list: Value = serde_json::from_str(&list)?;
            let now = list["metadata"]["resourceVersion"].as_str().context("no resourceVersion")?;
            let path = format!("{collection}?watch=1&resourceVersion={now}");
            let mut watches = JoinSet::new();
            for _ in 0..count {
                let session = connect().await?;
                let body = session.stream(&path).await?;
                watches.spawn(follow(session, body, events));
            }
            Ok(Fanout(watches))
        };
        self.join(self.spawn(async { timeout(stretched(FANOUT_TIMEOUT), open).await? }))
    }

    /// Waits until each watch has had its events.
    ///
    /// # Errors
    ///
    /// If one ends early, gets another kind of event, or waits too long.
    pub fn await_events(&self, Fanout(watches): Fanout) -> Result<Vec<Watched>> {
        let all = async { timeout(stretched(FANOUT_TIMEOUT), watches.join_all()).await };
        self.join(self.spawn(all))?.into_iter().collect()
    }
}

async fn follow(session: Session, mut body: RecvStream, events: u32) -> Result<Watched> {
    let mut text = String::new();
    for _ in 0..events {
        let end = loop {
            match text.find('\n') {
                Some(end) => break end,
                None => text += &next_part(&mut body).await?.context("the watch has ended")?,
            }
        };
        ensure!(text.starts_with(ADDED), "the watch got {}", &text[..end]);
        text.drain(..=end);
    }
    Ok(Watched { _session: session, _body: body })
}
