//! Carries connections between nodes. Each node sends on the TCP connections that it opens, and
//! listens on the others. `agent::replicas` decides what to tell, and what to make of it.

mod key;
mod message;
mod receive;
mod send;

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{BuildHasher as _, RandomState},
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anyhow::Result;
pub use key::Key;
use lb_common::ports::Ports;
pub use message::Message;
use tokio::{
    sync::{broadcast, mpsc, oneshot},
    task::JoinSet,
};

use crate::{
    datapath::Table,
    model::status::{Peer, Replication},
};

/// A peer that takes or says nothing for this long is gone.
const TIMEOUT: Duration = Duration::from_secs(2);
/// The most messages that are queued, or handled, as one.
const BATCH: usize = 256;
/// The most batches that wait for a slow peer, 10 MiB. It then gets the whole table instead.
const BACKLOG: usize = 512;

/// Whom to talk with, and about what. Any change starts all conversations anew.
#[derive(Clone, PartialEq)]
pub struct Setup {
    /// With the address from which to connect to each.
    pub peers: BTreeMap<IpAddr, Option<IpAddr>>,
    pub port: u16,
    pub key: Key,
    /// This node's slice of the NAT ports.
    pub ports: Ports,
    pub frontends: BTreeSet<SocketAddr>,
}

/// What the conversations need from the agent.
pub enum PeerEvent {
    Heard(IpAddr, Vec<Message>),
    /// Answered with the table, and the frontends whose address this node has.
    WantsTable(oneshot::Sender<(Table, BTreeSet<SocketAddr>)>),
}

/// What every peer is to be told.
#[derive(Clone)]
enum Outbound {
    Messages(Arc<[[u8; message::SIZE]]>),
    FullSync,
}

/// What all conversations share.
struct Shared {
    node: u32,
    news: mpsc::Sender<PeerEvent>,
    outbound: broadcast::Sender<Outbound>,
    board: Mutex<Replication>,
}

impl Shared {
    fn board(&self) -> MutexGuard<'_, Replication> {
        self.board.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn note(&self, peer: IpAddr, change: impl FnOnce(&mut Peer)) {
        if let Some(found) = self.board().peers.iter_mut().find(|found| found.address == peer) {
            change(found);
        }
    }
}

pub struct Peers {
    shared: Arc<Shared>,
    setup: Option<Setup>,
    tasks: JoinSet<()>,
    /// Until when a node that starts with an empty table waits to hear from its peers.
    newcomer_until: Instant,
}

impl Peers {
    pub fn new() -> (Self, mpsc::Receiver<PeerEvent>) {
        let (news, receiver) = mpsc::channel(4);
        let node = (RandomState::new().hash_one(()) >> 32) as u32;
        let shared = Shared {
            node,
            news,
            outbound: broadcast::Sender::new(BACKLOG),
            board: Mutex::default(),
        };
        (
            Self {
                shared: Arc::new(shared),
                setup: None,
                tasks: JoinSet::new(),
                newcomer_until: Instant::now(),
            },
            receiver,
        )
    }

    /// Starts, changes or, with `None`, ends replication.
    pub fn set_up(&mut self, setup: Option<Setup>) -> Result<()> {
        if self.setup == setup {
            return Ok(());
        }
        (self.tasks, self.setup) = (JoinSet::new(), None);
        let mut board = self.shared.board();
        board.problem = None;
        board.peers = setup
            .iter()
            .flat_map(|setup| setup.peers.keys())
            .map(|&address| Peer::new(address))
            .collect();
        let Some(setup) = setup else { return Ok(()) };
        let (connector, acceptor) = setup.key.tls()?;
        self.tasks.spawn(receive::listen(self.shared.clone(), setup.clone(), acceptor));
        for (&peer, &from) in &setup.peers {
            let peer = send::Peer { address: SocketAddr::new(peer, setup.port), from };
            self.tasks.spawn(send::keep_informed(
                self.shared.clone(),
                peer,
                setup.ports,
                connector.clone(),
            ));
        }
        self.setup = Some(setup);
        Ok(())
    }

    pub fn tell(&self, messages: &[Message]) {
        for batch in messages.chunks(BATCH) {
            // It fails while no peer is connected, and each gets the whole table when it is.
            let _ = self
                .shared
                .outbound
                .send(Outbound::Messages(batch.iter().map(|message| message.encode()).collect()));
        }
    }

    /// Has the whole table sent soon.
    pub fn request_full_sync(&self) {
        let _ = self.shared.outbound.send(Outbound::FullSync);
    }

    pub fn count_skipped(&self, count: u64) {
        self.shared.board().skipped += count;
    }

    pub fn note_caught_up(&self, peer: IpAddr) {
        self.shared.note(peer, |peer| peer.caught_up = true);
    }

    /// Notes that the table is new, so that the peers may know of connections that it lacks.
    pub fn start_as_newcomer(&mut self) {
        self.newcomer_until = Instant::now() + TIMEOUT;
    }

    /// Whether a newcomer still waits for a peer's table. One that has begun to come is waited for longer.
    pub fn is_catching_up(&self) -> bool {
        let is_awaited = |peer: &Peer| {
            !peer.caught_up
                && Instant::now() < self.newcomer_until + TIMEOUT * 15 * u32::from(peer.receiving)
        };
        self.shared.board().peers.iter().any(is_awaited)
    }

    /// `None` unless replication is on.
    pub fn status(&self) -> Option<Replication> {
        self.setup.as_ref().map(|_| self.shared.board().clone())
    }
}
