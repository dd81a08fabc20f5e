//! Resets the connections of backends that are lost.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_common::{layout::Connection, tcp::Side};

use super::state::Agent;
use crate::{
    datapath,
    datapath::rst::{self, Reset},
    health::loss::{self, Egress, Evidence, Loss},
    model::BackendKey,
    plan::Reach,
};

/// How long an interface is in doubt after it gets its carrier. A switch may block the port at first.
const NEW_CARRIER: Duration = Duration::from_secs(3);

/// How long a lost backend whose connections are all a peer's is left alone, since a look scans the table.
const STANDBY_PAUSE: Duration = Duration::from_millis(250);

/// What is remembered between two looks.
#[derive(Default)]
pub struct Lookout {
    /// When each interface was last seen to get its carrier.
    pub carriers: HashMap<u32, Instant>,
    /// Silent backends whose connections still spoke, and when that ceases to count.
    reprieves: HashMap<BackendKey, Instant>,
}

impl Agent {
    pub fn reset_lost(&mut self) {
        for (key, loss, limit) in self.lost() {
            if let Err(error) = self.reset_connections(key, loss, limit) {
                log::error!("cannot reset the connections of {}: {error:#}", key.address);
                self.lookout.reprieves.insert(key, Instant::now() + Duration::from_secs(10));
            }
        }
    }

    fn lost(&mut self) -> Vec<(BackendKey, Loss, Duration)> {
        let now = Instant::now();
        self.lookout.reprieves.retain(|_, until| *until > now);
        let unresponsive: BTreeSet<_> = self.monitor.unresponsive().collect();
        let suspects: BTreeSet<_> = (self.plan.backends.keys())
            .filter(|key| {
                unresponsive.contains(&key.address) && !self.lookout.reprieves.contains_key(key)
            })
            .filter(|&&key| self.datapath.load_of(key).is_ok_and(|load| load.established > 0))
            .collect();
        if suspects.is_empty() {
            return Vec::new();
        }
        let signs: Vec<_> = self.plan.backends.keys().filter_map(|&key| self.sign(key)).collect();
        let judge = |sign: &Evidence| {
            let limit = self.checks.get(&sign.key.service)?.silence_limit()?;
            Some((sign.key, loss::judge(sign, limit, &signs, now)?, limit))
        };
        signs.iter().filter(|sign| suspects.contains(&sign.key)).filter_map(judge).collect()
    }

    fn sign(&self, key: BackendKey) -> Option<Evidence> {
        let backend = self.plan.backends.get(&key)?;
        let (state, liveness) =
            self.monitor.liveness(key.address, self.checks.get(&key.service)?)?;
        let is_steady = |index| {
            self.host.links.get(&index).is_some_and(|link| link.is_running)
                && self
                    .lookout
                    .carriers
                    .get(&index)
                    .is_none_or(|since| since.elapsed() > NEW_CARRIER)
        };
        let way = match backend.reach {
            Reach::Local => Egress::Local,
            Reach::Remote { hop, .. } if is_steady(hop.interface) => {
                Egress::Interface(hop.interface)
            }
            _ => Egress::Unreliable,
        };
        Some(Evidence { key, listed: backend.listed, way, state, liveness })
    }

    fn reset_connections(&mut self, key: BackendKey, loss: Loss, limit: Duration) -> Result<()> {
        let is_its = |connection: &Connection| {
            connection.server() == key.address
                && !connection.state.is_opening()
                && !self.is_standby_for(connection)
        };
        let connections: Vec<_> =
            self.datapath.table()?.iter().filter(|(_, found)| is_its(found)).collect();
        let now = datapath::now();
        let quiet = |(_, connection): &(u32, Connection)| {
            now.since(connection.marks[Side::Backend as usize].seen)
        };
        if loss == Loss::Silent
            && let Some(left) = connections
                .iter()
                .map(quiet)
                .min()
                .and_then(|quiet| limit.checked_sub(quiet.into()))
        {
            self.lookout.reprieves.insert(key, Instant::now() + left);
            return Ok(());
        }

        let (index, epoch) = (self.datapath.index_of(key), self.datapath.hop_epoch()?);
        let (mut resets, mut count) = (Vec::new(), 0);
        for (slot, connection) in
            connections.iter().filter(|(_, found)| Some(found.backend) == index)
        {
            if self.datapath.abort(*slot, *connection)? {
                count += 1;
                resets.extend(Reset::of(connection, Side::Client, epoch));
                if loss == Loss::Hung {
                    resets.extend(Reset::of(connection, Side::Backend, epoch));
                }
            }
        }
        if count == 0 {
            // The rest are a peer's, unless their address moves here.
            self.lookout.reprieves.insert(key, Instant::now() + STANDBY_PAUSE);
            return Ok(());
        }
        rst::send(resets)?;
        let why = if loss == Loss::Hung { "hung" } else { "silent" };
        log::warn!(backend:% = key.address, reset = count; "backend {} is {why}; connections reset: {count}", key.address);
        Ok(())
    }
}
