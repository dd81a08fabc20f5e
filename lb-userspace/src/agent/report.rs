//! The agent's state, as others get to see it.

use std::collections::BTreeMap;

use anyhow::Result;
use lb_common::{
    counters::{DropReason, Path},
    layout::Connection,
};

use super::state::Agent;
use crate::{
    config::Mode,
    datapath::{self, Attachment},
    model::{
        BackendKey,
        connection::Row,
        sources::Owned,
        status::{self, Status},
    },
    plan::{Reach, VipRole},
};

impl Agent {
    /// Everything that is not as the operator asked.
    pub fn warnings(&self) -> Vec<String> {
        let blind = self.resolved.iter().map(|owned| owned.service).filter(|service| {
            !service.health.accept_denial
                && service
                    .addresses()
                    .any(|backend| self.monitor.health(backend, service).readiness_unknown)
        });
        let blind = blind.map(|service| {
            format!(
                "service `{}`: probes are denied, which shows that a backend is alive but not whether it is ready; give `health` a client certificate",
                service.name
            )
        });
        let of_services = self.resolved.iter().flat_map(|owned| owned.service.warnings());
        let others = self
            .failure
            .iter()
            .chain(&self.desired.warnings)
            .chain(&self.plan.warnings)
            .chain(self.datapath.warnings())
            .cloned();
        let shares =
            self.plan.frontends.values().any(|frontend| frontend.vip_role != VipRole::None);
        let replication = match (
            self.desired.settings.peer_key_file.is_some(),
            !self.plan.peers.is_empty(),
            shares,
        ) {
            (true, false, _) => Some("`peer-key-file` is set, but `peers` names no other node"),
            (true, true, false) => {
                Some("no service has `nat-source: frontend`, so no connection is replicated")
            }
            (false, true, true) if self.desired.peer_key.is_none() => Some(
                "there is no `peer-key-file`, so no connection survives a move of its frontend",
            ),
            _ => None,
        };
        others
            .chain(self.discovery.warnings())
            .chain(of_services)
            .chain(blind)
            .chain(replication.map(str::to_owned))
            .collect()
    }

    /// These come and go with the peers, and are logged where they arise.
    fn peer_warnings(&self) -> Vec<String> {
        let Some(replication) = self.peers.status() else { return Vec::new() };
        let mut warnings = Vec::from_iter(replication.problem);
        for status::Peer { address, problem, ports_overlap, .. } in replication.peers {
            warnings
                .extend(problem.map(|problem| format!("cannot replicate to {address}: {problem}")));
            warnings.extend(ports_overlap.then(|| {
                format!("{address} takes some of the same NAT ports; give every node the same `peers` and `nat-ports`")
            }));
        }
        warnings
    }

    /// Writes the datapath's reports to the connection log, if there is one.
    pub fn log_connections(&self, reports: &[Connection]) {
        let Some(path) = &self.desired.settings.connection_log else { return };
        let names: BTreeMap<_, _> =
            self.resolved.iter().map(|owned| (owned.id(), &owned.service.name)).collect();
        let name = |connection: &Connection| {
            names.get(&self.plan.frontends.get(&connection.frontend())?.service).copied().cloned()
        };
        let now = datapath::now();
        let own = reports.iter().filter(|connection| !self.is_standby_for(connection));
        let rows: Vec<_> =
            own.map(|connection| Row::new(connection, name(connection), now)).collect();
        if !rows.is_empty() {
            self.log.write(path, rows);
        }
    }

    pub fn status(&self) -> Result<Status> {
        let interface = |Attachment { interface, xdp, note, .. }: &Attachment| status::Interface {
            name: interface.name.clone(),
            datapath: if *xdp { Mode::Xdp } else { Mode::Tc },
            note: note.clone(),
            other_programs: self.datapath.other_programs(interface.index),
        };
        let attachments =
            |inner| self.datapath.attachments().filter(move |attached| attached.inner == inner);
        let reasons = |refusals| {
            self.counters(
                DropReason::ALL.iter().filter(|(reason, _)| reason.is_refusal() == refusals),
            )
        };
        let established = |key| self.established(key).map(u64::from);
        Ok(Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            interfaces: attachments(false).map(interface).collect(),
            local_interfaces: attachments(true)
                .map(|attached| attached.interface.name.clone())
                .collect(),
            pin_dir: std::path::absolute(self.datapath.pin_dir())?,
            services: self
                .resolved
                .iter()
                .map(|owned| self.service(owned))
                .collect::<Result<_>>()?,
            connections: self.datapath.held().into_iter().map(established).sum::<Result<_>>()?,
            max_connections: self.desired.settings.max_connections.min(self.datapath.capacity()),
            packets: self.counters(Path::ALL.iter())?,
            refused: reasons(true)?,
            dropped: reasons(false)?,
            programs: self.datapath.program_ids().map(|(name, id)| (name.to_owned(), id)).collect(),
            peers: self.plan.peers.keys().copied().collect(),
            replication: self.peers.status(),
            catching_up: self.peers.is_catching_up(),
            lost_events: u64::from(self.datapath.lost_events()?) + self.log.lost(),
            warnings: self.warnings().into_iter().chain(self.peer_warnings()).collect(),
        })
    }

    fn counters<T: Copy + Into<u32> + 'static>(
        &self,
        counters: impl Iterator<Item = &'static (T, &'static str)>,
    ) -> Result<BTreeMap<String, u64>> {
        counters
            .map(|&(counter, name)| Ok((name.to_owned(), self.datapath.counter(counter)?)))
            .collect()
    }

    /// Two CPUs' steps can be counted out of order, which shows for a moment as -1.
    fn established(&self, key: BackendKey) -> Result<u32> {
        Ok(self.datapath.load_of(key)?.established.cast_signed().max(0).cast_unsigned())
    }

    fn service(&self, owned: Owned) -> Result<status::Service> {
        let (id, service) = (owned.id(), owned.service);
        let mut backends = Vec::new();
        for (address, weight) in service.weighted() {
            let key = BackendKey { service: id, address };
            let health = self.monitor.health(address, service);
            backends.push(status::Backend {
                address,
                state: health.state,
                reason: health.reason,
                since: humantime::format_rfc3339_millis(self.monitor.since(address, service))
                    .to_string(),
                readiness_unknown: health.readiness_unknown,
                draining: weight == 0 || self.desired.supplied.drained.contains(&address),
                weight,
                local: self
                    .plan
                    .backends
                    .get(&key)
                    .is_some_and(|backend| backend.reach == Reach::Local),
                connections: self.established(key)?,
                connections_total: self.datapath.load_of(key)?.total,
            });
        }
        let mut removed_backends = Vec::new();
        for (&key, _) in
            self.plan.backends.iter().filter(|(key, backend)| key.service == id && !backend.listed)
        {
            let connections = self.established(key)?;
            removed_backends.extend(
                (connections > 0)
                    .then_some(status::RemovedBackend { address: key.address, connections }),
            );
        }
        let frontends = self.plan.frontends.iter().filter(|(_, frontend)| frontend.service == id);
        let standby =
            frontends.clone().filter(|(_, frontend)| frontend.vip_role == VipRole::Standby);
        Ok(status::Service {
            name: service.name.clone(),
            source: owned.source.clone(),
            frontends: frontends.clone().map(|(&address, _)| address).collect(),
            standby_frontends: standby.map(|(&address, _)| address).collect(),
            serving: frontends.clone().any(|(_, frontend)| !frontend.candidates.is_empty()),
            algorithm: service.algorithm,
            sticky: service.sticky,
            backends,
            removed_backends,
        })
    }
}
