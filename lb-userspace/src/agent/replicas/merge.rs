//! Applies a peer's messages to the table, on the maps' thread.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_common::{
    layout::{ConntrackEntry, Verb},
    net::Tuple,
};

use crate::{
    agent::view::View,
    datapath::{self, Maps, TableGuard},
    plan::{VipRole, replicas::Merge},
    replication::Message,
};

/// Since when this node has been active for each frontend that it is active for.
pub(super) type Tenures = BTreeMap<SocketAddr, Instant>;

#[derive(Default)]
pub(super) struct Outcome {
    /// Connections that have no frontend here, no room, or a rival.
    pub skipped: u64,
    /// Those of them that the peer carries, and that have no room.
    pub without_room: u64,
    /// Whether this node took a connection for a frontend that it is active for, which other peers may lack.
    pub took_over: bool,
}

pub(super) struct Merger<'a> {
    pub maps: &'a mut Maps,
    pub table: &'a TableGuard<'a>,
    pub view: &'a View,
    pub outcome: Outcome,
}

impl Merger<'_> {
    pub(super) fn merge_all(&mut self, messages: &[Message], tenures: &Tenures) -> Result<()> {
        for message in messages {
            match *message {
                Message::Open { tuples, age, active, second_hand, direct } => {
                    // The peer has it from us, so if the table lacks it, it has ended.
                    let tenure = tenures.get(&tuples[0].receiver().into()).map(Instant::elapsed);
                    if !(second_hand && tenure.is_some_and(|tenure| age < tenure)) {
                        self.outcome.skipped +=
                            u64::from(!self.merge((tuples, direct), age, active || direct)?);
                    }
                }
                Message::Ended { tuples, direct } => {
                    if let Some((slot, found)) = self.table.find(&tuples[0])?
                        && self.view.plan.is_ended_by(&found, (tuples, direct), datapath::now())
                    {
                        self.table.execute(Verb::Release, slot, found)?;
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Says whether the table has the reported connection now, or knows better.
    fn merge(
        &mut self,
        reported @ (tuples, is_direct): ([Tuple; 2], bool),
        age: Duration,
        from_active: bool,
    ) -> Result<bool> {
        let (table, View { plan, basis, .. }) = (self.table, self.view);
        let Some((backend, replica)) = plan.replica(&basis.host, reported, age, datapath::now())
        else {
            return Ok(false);
        };
        for tuple in &tuples[..if is_direct { 1 } else { 2 }] {
            let Some((slot, found)) = table.find(tuple)? else { continue };
            match plan.merge(&found, &replica, from_active) {
                Merge::Keep => return Ok(true),
                Merge::Reject => return Ok(false),
                Merge::Refresh => {
                    let refreshed = ConntrackEntry { client_hop: replica.client_hop, ..found };
                    return table.execute(Verb::Refresh, slot, refreshed);
                }
                Merge::Replace => table.execute(Verb::Release, slot, found)?,
            };
        }
        let has_room = self.maps.insert(table, backend, replica)?;
        self.outcome.took_over |=
            has_room && !is_direct && plan.vip_role(replica.frontend()) == VipRole::Active;
        self.outcome.without_room += u64::from(!has_room && from_active);
        Ok(has_room)
    }
}
