//! Commands that go to the peers, and those that come from them.

use std::sync::Arc;

use anyhow::{Result, bail};
use futures_util::future::join_all;
use serde_json::Value;

use super::{commands::Commands, view::View};
use crate::{
    api::control::{Progress, Request},
    error,
    model::status::PeerAnswer,
    replication::{self, Requests},
};

/// An answer as it travels.
type Answer = Result<Value, String>;

/// Sends `request` to all peers at once.
pub(super) async fn ask_all(view: &View, request: &Request) -> Result<Vec<PeerAnswer<Value>>> {
    let Some(setup) = &view.replication() else {
        return Err(error::with_help(
            if view.plan.peers.is_empty() {
                "this node has no peers"
            } else {
                "this node has no key for its peers"
            },
            "set `peers` and `peer-key-file` on every node",
        ));
    };
    let command = &serde_json::to_vec(request)?;
    let ask = async |&peer| {
        let answer = replication::call(setup, peer, command).await;
        let answer = answer.and_then(|bytes| Ok(serde_json::from_slice::<Answer>(&bytes)?));
        PeerAnswer { peer, answer: answer.unwrap_or_else(|error| Err(format!("{error:#}"))) }
    };
    Ok(join_all(setup.peers.keys().map(ask)).await)
}

/// Answers the peers' commands, for as long as the agent runs.
pub(super) async fn serve(commands: Arc<Commands>, mut requests: Requests) {
    while let Some((peer, bytes, reply)) = requests.recv().await {
        let commands = commands.clone();
        let respond = async move {
            match serde_json::from_slice(&bytes) {
                Ok(Request::Status) => commands.respond(Request::Status, Progress::default()).await,
                Ok(
                    request @ (Request::Drain { backend, .. }
                    | Request::DrainWithin { backend, .. }),
                ) => {
                    log::info!(peer:% = peer; "peer {peer} changes the drain of {backend}");
                    commands.respond(request, Progress::default()).await
                }
                _ => bail!("it is unable to take this command from a peer"),
            }
        };
        tokio::spawn(async move {
            let answer: Answer = respond.await.map_err(|error| format!("{error:#}"));
            // The peer may have given up.
            let _ = serde_json::to_vec(&answer).map(|bytes| reply.send(bytes));
        });
    }
}
