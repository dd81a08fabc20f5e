//! What this node tells its peers of its connections, and what it makes of theirs.
//!
//! The node that has a frontend's address is right about that frontend's connections. From others
//! it only takes what it lacks, so that a split brain heals with nothing lost or mixed up.

use std::{
    collections::{BTreeSet, HashMap},
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::Result;
use bytemuck::Zeroable as _;
use lb_common::{
    layout::Connection,
    net::{Hop, Mac, Tuple},
    tcp::{Marks, Side, State},
    time::{Instant, Ticks},
};

use super::state::Agent;
use crate::{
    datapath,
    model::BackendKey,
    plan::VipRole,
    replication::{Message, PeerEvent, Setup},
};

/// How long the holder gets to learn of what its table lacked, before that is forgotten here.
const SWEEP_DELAY: Duration = Duration::from_secs(5);

/// What is remembered between two messages.
#[derive(Default)]
pub struct Ledger {
    /// Each peer's latest table.
    tables: HashMap<IpAddr, TheirTable>,
    /// The frontends that the peers last heard that we hold.
    held: BTreeSet<SocketAddr>,
    lost_events: u32,
}

struct TheirTable {
    began: Instant,
    held: BTreeSet<SocketAddr>,
    ended: Option<std::time::Instant>,
}

impl Agent {
    fn vip_role(&self, frontend: SocketAddr) -> VipRole {
        self.plan.frontends.get(&frontend).map_or(VipRole::None, |frontend| frontend.vip_role)
    }

    /// Whether the connection is another node's to carry, and to end.
    pub fn is_standby_for(&self, connection: &Connection) -> bool {
        connection.state.has(State::SHARED)
            && self.vip_role(connection.frontend()) == VipRole::Standby
    }

    /// Makes replication follow the plan.
    pub fn follow_peers(&mut self) -> Result<()> {
        let frontends = |wanted: &[VipRole]| -> BTreeSet<_> {
            let all = self.plan.frontends.iter();
            all.filter(|(_, frontend)| wanted.contains(&frontend.vip_role))
                .map(|(&address, _)| address)
                .collect()
        };
        let key = self.desired.peer_key.clone().filter(|_| !self.plan.peers.is_empty());
        self.peers.set_up(key.map(|key| Setup {
            peers: self.plan.peers.clone(),
            port: self.desired.settings.peer_port,
            key,
            ports: self.plan.nat.shared_ports,
            frontends: frontends(&[VipRole::Active, VipRole::Standby]),
        }))?;
        let held = frontends(&[VipRole::Active]);
        for frontend in held.symmetric_difference(&self.ledger.held) {
            let role = if held.contains(frontend) { "active" } else { "no longer active" };
            log::info!(frontend:% = frontend; "this node is {role} for {frontend}");
            self.peers.request_full_sync();
        }
        self.ledger.held = held;
        Ok(())
    }

    /// Passes on the datapath's reports.
    pub fn tell_peers(&mut self, reports: &[Connection]) {
        let now = datapath::now();
        let message = |connection: &Connection| {
            let held = self.vip_role(connection.frontend()) == VipRole::Active;
            if connection.state.is_established() {
                Some(Message::open(connection, now, held))
            } else {
                // What a standby merely forgets may live on elsewhere.
                (held || connection.state.is_over())
                    .then_some(Message::Ended { tuples: connection.tuples })
            }
        };
        let shared = reports.iter().filter(|connection| connection.state.has(State::SHARED));
        self.peers.tell(&shared.filter_map(message).collect::<Vec<_>>());
        if let Ok(lost) = self.datapath.lost_events()
            && std::mem::replace(&mut self.ledger.lost_events, lost) != lost
        {
            self.peers.request_full_sync();
        }
    }

    pub async fn hear_peer(&mut self, news: PeerEvent) {
        let result = match news {
            // The task may have ended.
            PeerEvent::WantsTable(answer) => self
                .datapath
                .table()
                .map(|table| drop(answer.send((table, self.ledger.held.clone())))),
            PeerEvent::Heard(peer, messages) => self.take_in(peer, messages).await,
        };
        if let Err(error) = result {
            log::error!("cannot replicate: {error:#}");
        }
    }

    async fn take_in(&mut self, peer: IpAddr, messages: Vec<Message>) -> Result<()> {
        let known = self.datapath.backend_count();
        for message in messages {
            match (message, self.ledger.tables.get_mut(&peer)) {
                (Message::Open { tuples, age, held }, _) => {
                    let is_known = self.open_replica(&tuples, age, held)?;
                    self.peers.count_skipped((!is_known).into());
                }
                (Message::Ended { tuples }, _) => {
                    if let Some((slot, found)) = self.datapath.find(&tuples[0])?
                        && found.tuples == tuples
                        && self.yields(&found)
                    {
                        self.datapath.release(slot, found)?;
                    }
                }
                (Message::Begin, _) => {
                    self.ledger.tables.insert(
                        peer,
                        TheirTable { began: datapath::now(), held: BTreeSet::new(), ended: None },
                    );
                }
                (Message::Holds(frontend), Some(table))
                    if self.plan.frontends.contains_key(&frontend) =>
                {
                    table.held.insert(frontend);
                }
                (Message::End, Some(table)) => {
                    table.ended = Some(std::time::Instant::now());
                    self.peers.note_caught_up(peer);
                }
                _ => {}
            }
        }
        if self.datapath.backend_count() != known {
            // The peer uses a backend that we do not list, and that needs its route.
            self.catch_up(false).await;
        }
        Ok(())
    }

    /// Whether a peer's word counts for more than this entry.
    fn yields(&self, found: &Connection) -> bool {
        self.is_standby_for(found) || found.state.has(State::REPLICA)
    }

    /// Says whether the table has the connection now, or knows better.
    fn open_replica(
        &mut self,
        tuples: &[Tuple; 2],
        age: Duration,
        from_holder: bool,
    ) -> Result<bool> {
        let now = datapath::now();
        let marks = Marks { end: 0, acknowledged: 0, seen: now };
        let opened =
            now.before(Ticks::milliseconds(age.as_millis().try_into().unwrap_or(u32::MAX)));
        let mut replica =
            Connection { tuples: *tuples, marks: [marks; 2], opened, ..Connection::zeroed() };
        let Some(frontend) = self
            .plan
            .frontends
            .get(&replica.frontend())
            .filter(|found| found.vip_role != VipRole::None)
        else {
            return Ok(false);
        };
        let (is_holder, backend) = (
            frontend.vip_role == VipRole::Active,
            BackendKey { service: frontend.service, address: replica.server() },
        );
        replica.client_hop = self.way_to_clients(replica.frontend().ip());

        for tuple in tuples {
            let Some((slot, found)) = self.datapath.find(tuple)? else { continue };
            let is_same = found.tuples == *tuples;
            if is_same && (is_holder || !from_holder) {
                return Ok(true);
            }
            if is_same && found.state.is_established() {
                return self
                    .datapath
                    .refresh(slot, Connection { client_hop: replica.client_hop, ..found });
            }
            if !(found.state.is_over() || (from_holder && self.yields(&found))) {
                return Ok(false);
            }
            self.datapath.release(slot, found)?;
        }
        // The holder may have seen it end, so it gets ten minutes to show a sign of life.
        replica.state =
            State(State::SHARED | State::REPLICA | if is_holder { State::DOUBTED } else { 0 });
        if is_holder {
            self.peers.request_full_sync();
        }
        self.datapath.insert(backend, replica)
    }

    /// A guess that the kernel's routes complete, and that the client's first segment puts right.
    fn way_to_clients(&self, frontend: IpAddr) -> Hop {
        let attached =
            |index: u32| self.plan.interfaces.iter().find(|interface| interface.index == index);
        let mut likely =
            self.host.links_with_subnet(frontend).chain(self.host.default_links.iter().copied());
        let interface = likely.find_map(attached).or(self.plan.interfaces.first());
        interface.map_or(Hop::zeroed(), |found| Hop {
            interface: found.index,
            neighbour: Mac::UNKNOWN,
            own: found.mac,
        })
    }

    /// Forgets the connections that their holder's table did not have.
    pub fn sweep_replicas(&mut self) -> Result<()> {
        let is_due = |_: &IpAddr, table: &mut TheirTable| {
            table.ended.is_some_and(|time| time.elapsed() > SWEEP_DELAY)
        };
        let due: Vec<_> = self.ledger.tables.extract_if(is_due).map(|(_, table)| table).collect();
        for TheirTable { began, held, .. } in due.iter().filter(|table| !table.held.is_empty()) {
            let now = datapath::now();
            for (slot, found) in self.datapath.table()?.iter() {
                if self.is_standby_for(&found)
                    && held.contains(&found.frontend())
                    && now.since(found.marks[Side::Client as usize].seen) > now.since(*began)
                {
                    self.datapath.release(slot, found)?;
                }
            }
        }
        Ok(())
    }
}
