//! Rebuilds services from the maps, for an agent that cannot read their stored form.

use std::collections::BTreeMap;

use anyhow::Result;
use lb_common::layout::{BackendFlags, Policy, Pool, RoleFlags};

use super::{
    backends::Backends,
    conntrack::Table,
    frontends::{Frontends, pool_id},
    roles::RoleMaps,
};
use crate::{
    config::{
        Algorithm, Backend, BackendAddress, Bounded, Forwarding, Frontend, HealthCheck, NatSource,
        OwnAddress, Prefix, Service,
    },
    model::{health::State, sources},
};

const MAX_WEIGHT: u32 = 1000;

/// Each service, under a name that keeps its id. The maps do not say how it was probed, so it gets a
/// TCP check.
pub(super) fn services(
    table: &Table,
    frontends: &Frontends,
    backends: &Backends,
    roles: &RoleMaps,
) -> Result<Vec<Service>> {
    let installed = backends.installed();
    let mut found = BTreeMap::<u32, (Service, Vec<Pool>)>::new();
    for (address, number) in frontends.numbers() {
        let Some(pool) = table.pool(number)? else { continue };
        // A pool holds the low half of the id, and each backend the whole.
        let id = installed.keys().map(|key| key.service).find(|&id| pool_id(id) == pool.service);
        let name = sources::recovered_name(id.unwrap_or(pool.service.into()));
        let empty = || (Service::new(name, Vec::new(), Vec::new()), Vec::new());
        let (service, pools) = found.entry(pool.service).or_insert_with(empty);
        service.frontends.push(Frontend::Exact(address));
        (service.algorithm, service.sticky) = match pool.policy {
            Policy::ROUND_ROBIN => (Algorithm::RoundRobin, false),
            Policy::MAGLEV => (Algorithm::Maglev, false),
            policy => (Algorithm::LeastConnections, policy == Policy::STICKY),
        };
        if pool.restricted != 0 {
            let allow = service.allow.get_or_insert_default();
            allow.extend(frontends.allowed(number).map(Prefix));
            allow.sort_by_key(|prefix| prefix.0);
            allow.dedup();
        }
        if roles.of(address).intersects(RoleFlags::SNAT_TO_VIP | RoleFlags::STANDBY) {
            service.nat_source = NatSource::Frontend;
        }
        if roles.of(address).contains(RoleFlags::DIRECT) {
            service.forwarding = Forwarding::Direct;
        }
        if roles.of(address).contains(RoleFlags::STRICT) {
            service.own_address = OwnAddress::Strict;
        }
        pools.push(pool);
    }
    let complete = |(id, (service, pools)): (u32, (Service, Vec<Pool>))| {
        let candidates =
            || pools.iter().flat_map(|pool| &pool.candidates[..pool.candidate_count.into()]);
        let own = installed.iter().filter(|(key, _)| pool_id(key.service) == id);
        let limit = own.clone().map(|(_, backend)| backend.client_limit).find(|&limit| limit != 0);
        let has = |flag| own.clone().any(|(_, backend)| backend.flags.contains(flag));
        let service = Service {
            max_connections_per_client: limit.map(Bounded),
            guard: has(BackendFlags::GUARD),
            prefer_local: has(BackendFlags::PREFER_LOCAL),
            ..service
        };
        let backends = own.filter(|(_, backend)| backend.was_listed()).map(|(key, backend)| {
            let candidate = candidates().find(|candidate| candidate.backend == backend.index);
            // One that is up, and no candidate for no other reason, is being drained.
            let is_outranked = backend.flags.contains(BackendFlags::OUTRANKED);
            let otherwise = u32::from(backend.health != State::Up || is_outranked);
            let weight = candidate.map_or(otherwise, |candidate| candidate.weight.into());
            Backend {
                address: BackendAddress::Ip(key.address),
                weight: Bounded(weight.min(MAX_WEIGHT)),
                backup: backend.flags.contains(BackendFlags::BACKUP),
            }
        });
        Service { backends: backends.collect(), health: HealthCheck::tcp(), ..service }
    };
    Ok(found.into_iter().map(complete).collect())
}
