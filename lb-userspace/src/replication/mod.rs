//! Carries connections between nodes. Each node sends on the TCP connections that it opens, and
//! listens on the others. `agent::replicas` decides what to tell, and what to make of it.

mod commands;
mod key;
mod message;
mod receive;
mod send;

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{BuildHasher as _, RandomState},
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, MutexGuard, OnceLock},
    time::{Duration, Instant},
};

use anyhow::Result;
pub(crate) use commands::{Requests, call};
pub(crate) use key::Key;
use lb_common::ports::Ports;
pub(crate) use message::{Condition, Message};
use tokio::{
    sync::{Notify, broadcast, mpsc},
    task::JoinSet,
};

use crate::{
    model::{
        direct::Announcement,
        status::{Peer, Replication},
    },
    worker::lock,
};

/// A peer that takes or says nothing for this long is gone.
const TIMEOUT: Duration = Duration::from_secs(2);
/// How long a node with an empty table waits for a full sync that has begun to come.
const FULL_SYNC_TIMEOUT: Duration = Duration::from_secs(32);
/// Upper bound on the messages that are queued, or handled, as one.
const BATCH: usize = 256;
/// Upper bound on the batches that wait for a slow peer, 10 MiB. It then gets a full sync instead.
const BACKLOG: usize = 512;

/// Whom to talk with, and about what. Any change starts all sessions anew.
#[derive(Clone, PartialEq)]
pub(crate) struct Setup {
    /// With the address from which to connect to each.
    pub peers: BTreeMap<IpAddr, Option<IpAddr>>,
    pub port: u16,
    pub key: Key,
    /// This node's slice of the NAT ports.
    pub ports: Ports,
    pub frontends: BTreeSet<SocketAddr>,
}

/// What the sessions need from the agent.
pub(crate) enum PeerEvent {
    /// A batch of a peer's messages.
    Received(IpAddr, Vec<Message>),
    /// The peer speaks version 1, and so knows no direct return.
    IsOlder(IpAddr),
    /// Answered with the messages of a full sync in batches, from `Begin` to `End`.
    FullSyncWanted(mpsc::Sender<Vec<Message>>),
}

/// What every peer is to be told.
#[derive(Clone)]
enum Outbound {
    Messages(Arc<[[u8; message::SIZE]]>),
    Announcement,
    FullSync,
}

/// What all sessions share.
struct Common {
    node: u32,
    events: mpsc::Sender<PeerEvent>,
    requests: mpsc::Sender<commands::Request>,
    outbound: broadcast::Sender<Outbound>,
    /// Has a full sync fetched from each peer whose connections found no room.
    refetch: Notify,
    to_refetch: Mutex<BTreeSet<IpAddr>>,
    condition: Mutex<Condition>,
    announcement: Mutex<Announcement>,
    status: Mutex<Replication>,
    /// When this node started with an empty table, if it did.
    newcomer_since: OnceLock<Instant>,
}

impl Common {
    fn keepalive(&self) -> Message {
        Message::Keepalive(*lock(&self.condition))
    }

    fn status(&self) -> MutexGuard<'_, Replication> {
        lock(&self.status)
    }

    fn note(&self, peer: IpAddr, change: impl FnOnce(&mut Peer)) {
        if let Some(found) = self.status().peers.iter_mut().find(|found| found.address == peer) {
            change(found);
        }
    }
}

pub(crate) struct Peers {
    common: Arc<Common>,
    setup: Option<Setup>,
    tasks: JoinSet<()>,
}

impl Peers {
    pub(crate) fn new() -> (Self, mpsc::Receiver<PeerEvent>, Requests) {
        let ((events, receiver), (requests, commands)) = (mpsc::channel(4), mpsc::channel(4));
        let node = (RandomState::new().hash_one(()) >> 32) as u32;
        let common = Common {
            node,
            events,
            requests,
            refetch: Notify::new(),
            to_refetch: Mutex::default(),
            condition: Mutex::default(),
            announcement: Mutex::default(),
            outbound: broadcast::Sender::new(BACKLOG),
            status: Mutex::default(),
            newcomer_since: OnceLock::new(),
        };
        (Self { common: Arc::new(common), setup: None, tasks: JoinSet::new() }, receiver, commands)
    }

    /// Starts, changes or, with `None`, ends replication.
    pub(crate) fn set_up(&mut self, setup: Option<Setup>) -> Result<()> {
        if self.setup == setup {
            return Ok(());
        }
        (self.tasks, self.setup) = (JoinSet::new(), None);
        let mut status = self.common.status();
        status.problem = None;
        status.peers = setup
            .iter()
            .flat_map(|setup| setup.peers.keys())
            .map(|&address| Peer::new(address))
            .collect();
        let Some(setup) = setup else { return Ok(()) };
        let (connector, acceptor) = setup.key.tls(&message::PROTOCOLS)?;
        self.tasks.spawn(receive::listen(self.common.clone(), setup.clone(), acceptor));
        for (&peer, &from) in &setup.peers {
            let peer = send::Peer { address: SocketAddr::new(peer, setup.port), from };
            self.tasks.spawn(send::keep_informed(
                self.common.clone(),
                peer,
                setup.ports,
                connector.clone(),
            ));
        }
        self.setup = Some(setup);
        Ok(())
    }

    pub(crate) fn tell(&self, messages: &[Message]) {
        for batch in messages.chunks(BATCH) {
            // It fails while no peer is connected, and each gets a full sync when it is.
            let _ = self
                .common
                .outbound
                .send(Outbound::Messages(batch.iter().map(|message| message.encode()).collect()));
        }
    }

    /// Tells the peers what this node needs and offers for direct return, if that has changed.
    pub(crate) fn announce(&self, announcement: &Announcement) {
        let mut last = lock(&self.common.announcement);
        if *last != *announcement {
            last.clone_from(announcement);
            let _ = self.common.outbound.send(Outbound::Announcement);
        }
    }

    /// Has a full sync sent to every peer soon.
    pub(crate) fn request_full_sync(&self) {
        let _ = self.common.outbound.send(Outbound::FullSync);
    }

    pub(crate) fn count_skipped(&self, count: u64) {
        self.common.status().skipped += count;
    }

    /// Notes how many of the peer's connections have found no room.
    pub(crate) fn note_without_room(&self, peer: IpAddr, count: impl FnOnce(u64) -> u64) {
        self.common.note(peer, |peer| peer.without_room = count(peer.without_room));
    }

    /// How many of the peers' connections have found no room.
    pub(crate) fn without_room(&self) -> u64 {
        self.common.status().peers.iter().map(|peer| peer.without_room).sum()
    }

    /// Has the peers that are `wanted` send their whole tables again.
    pub(crate) fn refetch(&self, wanted: impl Fn(&Peer) -> bool) {
        let named: Vec<_> = self
            .common
            .status()
            .peers
            .iter()
            .filter(|it| wanted(it))
            .map(|it| it.address)
            .collect();
        lock(&self.common.to_refetch).extend(named);
        self.common.refetch.notify_one();
    }

    /// Tells the peers how this node is, if that has changed.
    pub(crate) fn set_condition(&self, condition: Condition) {
        if std::mem::replace(&mut *lock(&self.common.condition), condition) != condition {
            self.tell(&[self.common.keepalive()]);
        }
    }

    pub(crate) fn note_caught_up(&self, peer: IpAddr) {
        self.common.note(peer, |peer| peer.caught_up = true);
    }

    /// Notes that the table is new, so that the peers may know of connections that it lacks.
    pub(crate) fn start_as_newcomer(&self, now: Instant) {
        let _ = self.common.newcomer_since.set(now);
    }

    pub(crate) fn status(&self) -> PeerStatus {
        PeerStatus(self.common.clone())
    }
}

/// Shows the state of replication to any thread.
pub(crate) struct PeerStatus(Arc<Common>);

impl PeerStatus {
    /// The state unless replication is off, and whether this node still waits for a peer's full sync.
    pub(crate) fn read(&self, now: Instant) -> (Option<Replication>, bool) {
        let status = Some(self.0.status().clone()).filter(|status| !status.peers.is_empty());
        let age = self.0.newcomer_since.get().map(|&since| now - since);
        let mut peers = status.iter().flat_map(|status| &status.peers);
        let is_catching_up = age.is_some_and(|age| peers.any(|peer| is_awaited(peer, age)));
        (status, is_catching_up)
    }
}

/// Whether a node that started with an empty table `age` ago still waits for this peer's full sync.
/// One that has begun to come is waited for longer.
fn is_awaited(peer: &Peer, age: Duration) -> bool {
    !peer.caught_up && age < if peer.receiving { FULL_SYNC_TIMEOUT } else { TIMEOUT }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newcomer_waits_briefly_for_a_silent_peer_and_longer_for_one_that_is_sending() {
        let silent = Peer::new([192, 0, 2, 2].into());
        let sending = Peer { receiving: true, ..silent.clone() };
        let done = Peer { caught_up: true, ..sending.clone() };
        let awaited =
            |peer| [1, 3, 33].map(|seconds| is_awaited(peer, Duration::from_secs(seconds)));
        assert_eq!(awaited(&silent), [true, false, false]);
        assert_eq!(awaited(&sending), [true, true, false]);
        assert_eq!(awaited(&done), [false; 3]);
    }
}
