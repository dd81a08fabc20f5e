//! The agent's state, as others get to see it.

use std::collections::BTreeMap;

use anyhow::Result;
use lb_common::counters::{DropReason, Path};

use super::state::Agent;
use crate::{
    config::Mode,
    datapath::Attachment,
    plan::{BackendKey, Reach},
    sources::Owned,
    status::{self, Status},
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
        let others =
            self.failure.iter().chain(&self.desired.warnings).chain(&self.plan.warnings).chain(self.datapath.warnings()).cloned();
        others.chain(self.discovery.warnings()).chain(of_services).chain(blind).collect()
    }

    pub fn status(&self) -> Result<Status> {
        let interface = |Attachment { interface, xdp, note, .. }: &Attachment| status::Interface {
            name: interface.name.clone(),
            datapath: if *xdp { Mode::Xdp } else { Mode::Tc },
            note: note.clone(),
            other_programs: self.datapath.other_programs(interface.index),
        };
        let attachments = |inner| self.datapath.attachments().filter(move |attached| attached.inner == inner);
        let reasons = |refusals| {
            self.counters(
                DropReason::ALL.iter().filter(|(reason, _)| reason.is_refusal() == refusals),
            )
        };
        let established = |key| self.established(key).map(u64::from);
        Ok(Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            interfaces: attachments(false).map(interface).collect(),
            local_interfaces: attachments(true).map(|attached| attached.interface.name.clone()).collect(),
            pin_dir: self.datapath.pin_dir().to_owned(),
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
            peers: self.plan.peers.clone(),
            warnings: self.warnings(),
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
        Ok(status::Service {
            name: service.name.clone(),
            source: owned.source.clone(),
            frontends: frontends.map(|(&address, _)| address).collect(),
            algorithm: service.algorithm,
            sticky: service.sticky,
            backends,
            removed_backends,
        })
    }
}
