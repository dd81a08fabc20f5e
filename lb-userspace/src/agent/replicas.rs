//! What this node tells its peers of its connections, and how it applies what they tell.
//! [`crate::plan::replicas`] has the rules.

use std::{
    collections::{BTreeSet, HashMap},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_common::{
    layout::{ConntrackEntry, Verb},
    net::Tuple,
    tcp::Mode,
};
use tokio::sync::mpsc;

use super::{
    event::{Event, Events},
    map_sync::MapSync,
    view::View,
};
use crate::{
    datapath::{self, Conntrack, Installed, Maps, TableGuard},
    plan::{Plan, VipRole, replicas::Merge},
    replication::{Message, PeerEvent, PeerStatus, Peers, Setup},
    worker::{self, Worker},
};

/// How long the active node gets to learn of what its table lacked, before that is forgotten here.
const SWEEP_DELAY: Duration = Duration::from_secs(5);
/// The slots whose connections go to a peer as one batch.
const SLOTS_PER_BATCH: u32 = 4096;

/// A peer's latest full sync.
struct FullSync {
    began: lb_common::time::Instant,
    /// The frontends that the peer is active for.
    active: BTreeSet<SocketAddr>,
    ended: Option<Instant>,
}

/// A batch of a peer's messages, after its connections were applied to the table.
pub(super) struct Merged {
    peer: IpAddr,
    messages: Vec<Message>,
    /// When the batch came.
    received: lb_common::time::Instant,
    outcome: Outcome,
    /// The backends in the table, if the batch has added some.
    installed: Option<Installed>,
}

#[derive(Default)]
struct Outcome {
    /// Connections that have no frontend here, no room, or a rival.
    skipped: u64,
    /// Whether this node took a connection for a frontend that it is active for, which other peers may lack.
    took_over: bool,
}

pub(super) struct SyncState {
    peers: Peers,
    conntrack: Conntrack,
    scanner: Worker<Conntrack>,
    events: Events,
    /// The view that replication was last set up for.
    followed: Option<Arc<View>>,
    /// Whether the table is new, so that the peers may know of connections that it lacks.
    is_newcomer: bool,
    full_syncs: HashMap<IpAddr, FullSync>,
    /// The frontends that the peers last heard that we are active for.
    active: BTreeSet<SocketAddr>,
    lost_events: u32,
    is_merging: bool,
}

impl SyncState {
    /// Pass what the receiver yields to [`on_peer_event`](Self::on_peer_event), unless [`is_merging`](Self::is_merging).
    pub(super) fn new(
        conntrack: Conntrack,
        scanner: Worker<Conntrack>,
        events: Events,
        is_newcomer: bool,
    ) -> (Self, mpsc::Receiver<PeerEvent>) {
        let (peers, receiver) = Peers::new();
        let this = Self {
            peers,
            conntrack,
            scanner,
            events,
            followed: None,
            is_newcomer,
            full_syncs: HashMap::new(),
            active: BTreeSet::new(),
            lost_events: 0,
            is_merging: false,
        };
        (this, receiver)
    }

    pub(super) fn status(&self) -> PeerStatus {
        self.peers.status()
    }

    /// Whether a batch is being applied. The next one waits in its peer's socket.
    pub(super) fn is_merging(&self) -> bool {
        self.is_merging
    }

    /// Makes replication follow the view that the maps hold.
    pub(super) fn follow(&mut self, view: &Arc<View>, now: Instant) {
        if self.followed.replace(view.clone()).is_some_and(|before| Arc::ptr_eq(&before, view)) {
            return;
        }
        if std::mem::take(&mut self.is_newcomer) {
            self.peers.start_as_newcomer(now);
        }
        let (plan, desired) = (&view.plan, &view.basis.resolved.desired);
        let setup = desired.peer_key.clone().filter(|_| !plan.peers.is_empty()).map(|key| Setup {
            peers: plan.peers.clone(),
            port: desired.settings.peer_port,
            key,
            ports: plan.nat.vip_ports,
            frontends: plan.frontends_in(&[VipRole::Active, VipRole::Standby]),
        });
        self.peers.set_up(setup).unwrap_or_else(|error| log::error!("cannot replicate: {error:#}"));
        let active = plan.frontends_in(&[VipRole::Active]);
        for frontend in active.symmetric_difference(&self.active) {
            let role = if active.contains(frontend) { "active" } else { "no longer active" };
            log::info!(frontend:% = frontend; "this node is {role} for {frontend}");
            self.peers.request_full_sync();
        }
        self.active = active;
    }

    /// Passes on the datapath's reports of connections that began or ended.
    pub(super) fn tell_peers(&mut self, plan: &Plan, entries: &[ConntrackEntry]) {
        let now = datapath::now();
        let message = |entry: &ConntrackEntry| {
            let is_active = plan.vip_role(entry.frontend()) == VipRole::Active;
            if entry.state.is_established() {
                Some(Message::open(entry, now, is_active))
            } else {
                // What a standby merely forgets may live on elsewhere.
                (is_active || entry.state.is_over())
                    .then_some(Message::Ended { tuples: entry.tuples })
            }
        };
        let replicated = entries.iter().filter(|entry| entry.state.mode() == Mode::SnatToVip);
        self.peers.tell(&replicated.filter_map(message).collect::<Vec<_>>());
        if let Ok(lost) = self.conntrack.read().lost_events()
            && std::mem::replace(&mut self.lost_events, lost) != lost
        {
            self.peers.request_full_sync();
        }
    }

    pub(super) fn on_peer_event(&mut self, event: PeerEvent, maps: &MapSync) {
        match (event, maps.latest().cloned()) {
            (PeerEvent::FullSyncWanted(batches), _) => {
                let (conntrack, active) = (self.conntrack.clone(), self.active.clone());
                // On a thread of its own, since it goes only as fast as the peer reads.
                worker::spawn("full sync", move || {
                    list_all(&conntrack, &active, &batches)
                        .unwrap_or_else(|error| log::error!("cannot replicate: {error:#}"));
                });
            }
            (PeerEvent::Received(peer, messages), Some(view)) => {
                self.is_merging = true;
                let (conntrack, events, received) =
                    (self.conntrack.clone(), self.events.clone(), datapath::now());
                maps.worker().submit(move |maps| {
                    let (known, mut outcome) = (maps.backend_count(), Outcome::default());
                    merge_all(maps, &conntrack.write(), &view, &messages, &mut outcome)
                        .unwrap_or_else(|error| log::error!("cannot replicate: {error:#}"));
                    let installed = (maps.backend_count() != known).then(|| maps.installed());
                    events.send(Event::Merged(Merged {
                        peer,
                        messages,
                        received,
                        outcome,
                        installed,
                    }));
                });
            }
            (PeerEvent::Received(..), None) => {}
        }
    }

    /// Takes in the rest of a batch. Returns the backends in the table, if it has added some.
    pub(super) fn record(
        &mut self,
        merged: Merged,
        maps: &MapSync,
        now: Instant,
    ) -> Option<Installed> {
        let Merged { peer, messages, received, outcome, installed } = merged;
        self.is_merging = false;
        self.peers.count_skipped(outcome.skipped);
        if outcome.took_over {
            self.peers.request_full_sync();
        }
        let is_frontend =
            |address| maps.latest().is_some_and(|view| view.plan.frontends.contains_key(&address));
        for message in messages {
            match (message, self.full_syncs.get_mut(&peer)) {
                (Message::Begin, _) => {
                    self.full_syncs.insert(
                        peer,
                        FullSync { began: received, active: BTreeSet::new(), ended: None },
                    );
                }
                (Message::Active(frontend), Some(sync)) if is_frontend(frontend) => {
                    sync.active.insert(frontend);
                }
                (Message::End, Some(sync)) => {
                    sync.ended = Some(now);
                    self.peers.note_caught_up(peer);
                }
                _ => {}
            }
        }
        installed
    }

    /// Has the connections forgotten that their active node's full sync did not have.
    pub(super) fn sweep(&mut self, plan: &Arc<Plan>, now: Instant) {
        let is_due = |_: &IpAddr, sync: &mut FullSync| {
            sync.ended.is_some_and(|ended| now - ended > SWEEP_DELAY)
        };
        let due = self.full_syncs.extract_if(is_due).map(|(_, sync)| sync);
        for FullSync { began, active, .. } in due.filter(|sync| !sync.active.is_empty()) {
            let plan = plan.clone();
            self.scanner.submit(move |conntrack| {
                let sweep = || {
                    let (table, now) = (conntrack.write(), datapath::now());
                    let slots = table.slots()?;
                    let mut left_out = slots
                        .iter()
                        .filter(|(_, entry)| plan.was_left_out(entry, &active, began, now));
                    left_out.try_for_each(|(slot, entry)| {
                        table.execute(Verb::Release, slot, entry).map(drop)
                    })
                };
                sweep().unwrap_or_else(|error| log::error!("cannot replicate: {error:#}"));
            });
        }
    }
}

/// Sends a full sync in batches, until the receiver is gone.
fn list_all(
    conntrack: &Conntrack,
    active: &BTreeSet<SocketAddr>,
    batches: &mpsc::Sender<Vec<Message>>,
) -> Result<()> {
    let slots = conntrack.read().slots()?;
    let heading =
        [Message::Begin].into_iter().chain(active.iter().copied().map(Message::Active)).collect();
    let connections = (0..slots.count()).step_by(SLOTS_PER_BATCH as usize).map(|first| {
        let now = datapath::now();
        (first..first + SLOTS_PER_BATCH)
            .filter_map(|slot| slots.get(slot))
            .filter(|entry| entry.state.is_established() && entry.state.mode() == Mode::SnatToVip)
            .map(|entry| Message::open(&entry, now, active.contains(&entry.frontend())))
            .collect()
    });
    let mut all = [heading].into_iter().chain(connections).chain([vec![Message::End]]);
    let _ = all.try_for_each(|batch| batches.blocking_send(batch));
    Ok(())
}

fn merge_all(
    maps: &mut Maps,
    table: &TableGuard,
    view: &View,
    messages: &[Message],
    outcome: &mut Outcome,
) -> Result<()> {
    for message in messages {
        match *message {
            Message::Open { tuples, age, active } => {
                let is_known =
                    merge(maps, table, view, (tuples, age, active), &mut outcome.took_over)?;
                outcome.skipped += u64::from(!is_known);
            }
            Message::Ended { tuples } => {
                if let Some((slot, found)) = table.find(&tuples[0])?
                    && found.tuples == tuples
                    && view.plan.yields_to_peers(&found)
                {
                    table.execute(Verb::Release, slot, found)?;
                }
            }
            _ => {}
        }
    }
    Ok(())
}

/// Says whether the table has the reported connection now, or knows better.
fn merge(
    maps: &mut Maps,
    table: &TableGuard,
    View { plan, basis, .. }: &View,
    (tuples, age, from_active): ([Tuple; 2], Duration, bool),
    took_over: &mut bool,
) -> Result<bool> {
    let Some((backend, replica)) = plan.replica(&basis.host, tuples, age, datapath::now()) else {
        return Ok(false);
    };
    for tuple in &tuples {
        let Some((slot, found)) = table.find(tuple)? else { continue };
        match plan.merge(&found, &replica, from_active) {
            Merge::Keep => return Ok(true),
            Merge::Reject => return Ok(false),
            Merge::Refresh => {
                return table.execute(
                    Verb::Refresh,
                    slot,
                    ConntrackEntry { client_hop: replica.client_hop, ..found },
                );
            }
            Merge::Replace => table.execute(Verb::Release, slot, found)?,
        };
    }
    *took_over |= plan.vip_role(replica.frontend()) == VipRole::Active;
    maps.insert(table, backend, replica)
}
