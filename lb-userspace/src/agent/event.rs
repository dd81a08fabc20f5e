//! What the workers and the commands send to the loop.

use std::{net::IpAddr, sync::Arc, time::Instant};

use anyhow::Result;
use tokio::sync::mpsc;

use super::{change::Change, direct, hook_sync::HookResult, replicas::Merged, view::PathFindings};
use crate::{datapath::Installed, host::Host, model::direct::Announcement};

pub(super) enum Event {
    /// A command asks for another desired state.
    Change(Change),
    /// The host's network was read.
    Host(Result<Arc<Host>>),
    /// A job on the hooks has ended.
    Hooks(HookResult),
    /// A plan was written to the maps.
    Written(Result<()>, Installed),
    /// The maps were tidied. With the backends that are left, if some were removed.
    Tidied(Option<Installed>),
    /// The state that a change asks for was stored.
    Stored(Result<()>),
    /// Clients get through to other backends than before.
    ClientPaths(PathFindings),
    /// A peer's messages were applied to the table.
    Merged(Merged),
    /// A peer has said what it needs and offers for direct return, or runs a release that cannot.
    Announced(IpAddr, Option<Announcement>),
    /// The tests of direct return have found something new.
    Direct(direct::Findings),
}

/// The way to the loop. Each event carries the time at which it was sent.
#[derive(Clone)]
pub(super) struct Events(mpsc::UnboundedSender<(Instant, Event)>);

impl Events {
    pub(super) fn channel() -> (Self, mpsc::UnboundedReceiver<(Instant, Event)>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), receiver)
    }

    /// Never waits. Each sender has only one job under way, which bounds the queue.
    pub(super) fn send(&self, event: Event) {
        // The loop runs for as long as the process does.
        let _ = self.0.send((Instant::now(), event));
    }
}
