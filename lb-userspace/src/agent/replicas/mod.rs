//! What this node tells its peers of its connections, and how it applies what they tell.
//! [`crate::plan::replicas`] has the rules.

mod merge;

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_common::{
    layout::{ConntrackEntry, Verb},
    tcp::{Mode, StateFlags},
};
use merge::{Merger, Outcome, Tenures};
use tokio::sync::mpsc;

use super::{
    event::{Event, Events},
    map_sync::MapSync,
    resets::ResetCounts,
    survey::Inquiries,
    view::View,
};
use crate::{
    datapath::{self, Conntrack, Installed},
    model::{
        BackendKey,
        direct::Announcement,
        health::{Cause, State},
    },
    plan::{Plan, VipRole, replicas::Authority},
    replication::{Condition, Message, PeerEvent, PeerStatus, Peers, Requests},
    worker::{self, Worker},
};

/// How long the active node gets to learn of what its table lacked, before that is forgotten here.
const SWEEP_DELAY: Duration = Duration::from_secs(5);
/// Lower bound on the time between two requests for the connections that found no room.
const REFETCH_INTERVAL: Duration = Duration::from_secs(5);
/// The slots whose connections go to a peer as one batch.
const SLOTS_PER_BATCH: u32 = 4096;

/// A peer's latest full sync.
struct FullSync {
    began: lb_common::time::Instant,
    authority: Authority,
    ended: Option<Instant>,
    without_room: u64,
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

pub(super) struct SyncState {
    peers: Peers,
    conntrack: Conntrack,
    scanner: Worker<Conntrack>,
    inquiries: Inquiries,
    resets: ResetCounts,
    events: Events,
    /// The view that replication was last set up for.
    followed: Option<Arc<View>>,
    /// Whether the table is new, so that the peers may know of connections that it lacks.
    is_newcomer: bool,
    full_syncs: HashMap<IpAddr, FullSync>,
    /// The part of each peer's announcement that has come.
    announcements: HashMap<IpAddr, Announcement>,
    /// The frontends that the peers last heard that we are active for.
    active: Tenures,
    last_refetch: Option<Instant>,
    /// How many of each backend's connections had been given up when its node was last asked for them.
    given_up: HashMap<BackendKey, u64>,
    lost_events: u32,
    is_merging: bool,
}

impl SyncState {
    /// Pass what the receiver yields to [`on_peer_event`](Self::on_peer_event), unless [`is_merging`](Self::is_merging).
    pub(super) fn new(
        conntrack: Conntrack,
        inquiries: Inquiries,
        resets: ResetCounts,
        events: Events,
        is_newcomer: bool,
    ) -> (Self, mpsc::Receiver<PeerEvent>, Requests) {
        let (peers, receiver, requests) = Peers::new();
        let this = Self {
            peers,
            scanner: Worker::spawn("scanner", conntrack.clone()),
            conntrack,
            inquiries,
            resets,
            events,
            followed: None,
            is_newcomer,
            full_syncs: HashMap::new(),
            announcements: HashMap::new(),
            active: Tenures::new(),
            last_refetch: None,
            given_up: HashMap::new(),
            lost_events: 0,
            is_merging: false,
        };
        (this, receiver, requests)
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
        self.peers.announce(&view.plan.direct.announcement);
        self.peers
            .set_up(view.replication())
            .unwrap_or_else(|error| log::error!("cannot replicate: {error:#}"));
        let blocked = view.paths.keys().any(|key| view.is_blocked(key.service));
        self.peers.set_condition(Condition { blocked, holds_vip: view.holds_vip() });
        let active = view.plan.frontends_in(&[VipRole::Active]);
        for frontend in active.symmetric_difference(&self.active.keys().copied().collect()) {
            let role = if active.contains(frontend) { "active" } else { "no longer active" };
            log::info!(frontend:% = frontend; "this node is {role} for {frontend}");
            self.peers.request_full_sync();
        }
        let since = |frontend| (frontend, self.active.get(&frontend).copied().unwrap_or(now));
        self.active = active.into_iter().map(since).collect();
    }

    /// Passes on the datapath's reports of connections that began or ended.
    pub(super) fn tell_peers(&mut self, plan: &Plan, entries: &[ConntrackEntry]) {
        let now = datapath::now();
        let message = |entry: &ConntrackEntry| {
            let is_active = plan.vip_role(entry.frontend()) == VipRole::Active;
            if entry.state.is_established() {
                Message::open(entry, now, is_active)
            } else {
                Message::Ended {
                    tuples: entry.tuples,
                    direct: entry.state.contains(StateFlags::DIRECT),
                }
            }
        };
        self.peers.tell(&plan.news(entries).map(message).collect::<Vec<_>>());
        if let Ok(lost) = self.conntrack.read().lost_events()
            && std::mem::replace(&mut self.lost_events, lost) != lost
        {
            self.peers.request_full_sync();
        }
    }

    pub(super) fn on_peer_event(&mut self, event: PeerEvent, maps: &MapSync) {
        match (event, maps.latest().cloned()) {
            (PeerEvent::IsOlder(peer), _) => self.events.send(Event::Announced(peer, None)),
            (PeerEvent::FullSyncWanted(batches), view) => {
                let authority = Authority {
                    frontends: self.active.keys().copied().collect(),
                    backends: view.map(|view| view.plan.local_backends()).unwrap_or_default(),
                };
                let conntrack = self.conntrack.clone();
                // On a thread of its own, since it goes only as fast as the peer reads.
                worker::spawn("full sync", move || {
                    list_all(&conntrack, &authority, &batches)
                        .unwrap_or_else(|error| log::error!("cannot replicate: {error:#}"));
                });
            }
            (PeerEvent::Received(peer, messages), Some(view)) => {
                self.is_merging = true;
                let (conntrack, events, received) =
                    (self.conntrack.clone(), self.events.clone(), datapath::now());
                let tenures = self.active.clone();
                maps.worker().submit(move |maps| {
                    let (known, table) = (maps.backend_count(), conntrack.write());
                    let mut merger =
                        Merger { maps, table: &table, view: &view, outcome: Outcome::default() };
                    merger
                        .merge_all(&messages, &tenures)
                        .unwrap_or_else(|error| log::error!("cannot replicate: {error:#}"));
                    let outcome = merger.outcome;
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
            // They may have ended while no node could tell us.
            self.inquiries.hurry();
        }
        if outcome.without_room > 0 && self.peers.without_room() == 0 {
            log::warn!(peer:% = peer; "some connections of {peer} find no room here; raise `max-connections`");
        }
        self.peers.note_without_room(peer, |count| count + outcome.without_room);
        if let Some(sync) = self.full_syncs.get_mut(&peer) {
            sync.without_room += outcome.without_room;
        }
        let is_frontend =
            |address| maps.latest().is_some_and(|view| view.plan.frontends.contains_key(&address));
        for message in messages {
            match (message, self.full_syncs.get_mut(&peer)) {
                (Message::Begin, _) => {
                    self.full_syncs.insert(
                        peer,
                        FullSync {
                            began: received,
                            authority: Authority::default(),
                            ended: None,
                            without_room: outcome.without_room,
                        },
                    );
                }
                (Message::Active(frontend), Some(sync)) if is_frontend(frontend) => {
                    sync.authority.frontends.insert(frontend);
                }
                (Message::Local(backend), Some(sync)) => {
                    sync.authority.backends.insert(backend);
                }
                (Message::Direct(part), _) => {
                    let whole = part.add_to(self.announcements.entry(peer).or_default());
                    if whole.is_some() {
                        self.events.send(Event::Announced(peer, whole));
                    }
                }
                (Message::End, Some(sync)) => {
                    sync.ended = Some(now);
                    self.peers.note_caught_up(peer);
                    self.peers.note_without_room(peer, |_| sync.without_room);
                }
                _ => {}
            }
        }
        installed
    }

    /// Asks again for the connections that found no room, once there is room for them or for many.
    pub(super) fn refetch(&mut self, now: Instant) {
        let (lacking, table) = (self.peers.without_room(), self.conntrack.read());
        if lacking == 0 || self.last_refetch.is_some_and(|last| now - last < REFETCH_INTERVAL) {
            return;
        }
        let (Ok(settings), Ok(established)) = (table.settings(), table.established()) else {
            return;
        };
        let room = settings.max_connections.saturating_sub(established);
        if u64::from(room) >= lacking.min(settings.max_connections.div_ceil(10).into()) {
            self.last_refetch = Some(now);
            self.peers.refetch(|peer| peer.without_room > 0);
        }
    }

    /// Asks a backend's node for its direct connections, once that backend is back from seeming lost.
    /// Those that this node gave up meanwhile may have lived on through another.
    pub(super) fn regain(&mut self, plan: &Plan) {
        self.given_up.retain(|key, _| plan.backends.contains_key(key));
        for &(key, _) in plan.direct.routes.keys() {
            let count =
                self.resets.get(Some(key), Cause::Silent) + self.resets.get(Some(key), Cause::Hung);
            if !matches!(plan.backends[&key].health, State::Down | State::Hung)
                && self.given_up.insert(key, count).unwrap_or(0) != count
            {
                self.peers.refetch(|peer| peer.address == key.address.ip());
            }
        }
    }

    /// Has the connections forgotten that were not in the full sync of the node that is right about them.
    pub(super) fn sweep(&mut self, plan: &Arc<Plan>, now: Instant) {
        let is_due = |_: &IpAddr, sync: &mut FullSync| {
            sync.ended.is_some_and(|ended| now - ended > SWEEP_DELAY)
        };
        let due = self.full_syncs.extract_if(is_due).map(|(_, sync)| sync);
        for FullSync { began, authority, .. } in due {
            if authority.frontends.is_empty() && authority.backends.is_empty() {
                continue;
            }
            let plan = plan.clone();
            self.scanner.submit(move |conntrack| {
                let sweep = || {
                    let (table, now) = (conntrack.write(), datapath::now());
                    let slots = table.slots()?;
                    let mut left_out = slots
                        .iter()
                        .filter(|(_, entry)| plan.was_left_out(entry, &authority, began, now));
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
    Authority { frontends: active, backends }: &Authority,
    batches: &mpsc::Sender<Vec<Message>>,
) -> Result<()> {
    let slots = conntrack.read().slots()?;
    let heading = ([Message::Begin].into_iter())
        .chain(active.iter().copied().map(Message::Active))
        .chain(backends.iter().copied().map(Message::Local))
        .collect();
    let connections = (0..slots.count()).step_by(SLOTS_PER_BATCH as usize).map(|first| {
        let now = datapath::now();
        (first..first + SLOTS_PER_BATCH)
            .filter_map(|slot| slots.get(slot))
            .filter(|entry| entry.state.is_established())
            .filter(|entry| matches!(entry.state.mode(), Mode::SnatToVip | Mode::DirectLocal))
            .map(|entry| Message::open(&entry, now, active.contains(&entry.frontend())))
            .collect()
    });
    let mut all = [heading].into_iter().chain(connections).chain([vec![Message::End]]);
    let _ = all.try_for_each(|batch| batches.blocking_send(batch));
    Ok(())
}
