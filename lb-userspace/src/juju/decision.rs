//! What a hook has decided, and the databags that say it.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use super::{
    answer::Reply,
    claims::{Claim, GRANTED, Owners},
    facts::Facts,
    fleet::{self, Fleet},
    hacluster,
    host::{Endpoint, Host},
    ledger::{self, Ledger},
    legacy,
    memory::Memory,
    model::{CONSUMERS, Databag, HA, PEERS, Relation, Scope, databag},
    response,
    translate::front_port,
};
use crate::config::Service;

pub(super) struct Decision {
    pub services: Vec<Service>,
    /// The addresses that the unit balances on when nothing is in front of it.
    pub base: Vec<IpAddr>,
    pub claims: Vec<Claim>,
    /// For `website` and `loadbalancer` relations, by their id.
    pub announcements: Vec<(u32, Endpoint)>,
    pub owners: Owners,
    pub ledger: Ledger,
    pub fleet: Fleet,
    pub memory: Memory,
    /// What consumers are told now, by the leader or by this unit.
    pub in_use: BTreeSet<Endpoint>,
    /// Whether anything that was granted has a backend.
    pub has_endpoints: bool,
    /// What must happen before consumers get the address that the options name.
    pub awaited: BTreeSet<String>,
    /// Requests that are refused or unreadable.
    pub problems: Vec<String>,
    /// Other users of our ports.
    pub notes: Vec<String>,
}

impl Decision {
    /// The entries that this decision wants in a relation.
    pub(super) fn databags(&self, facts: Facts, relation: &Relation) -> Vec<(Scope, Databag)> {
        let mut databags = Vec::new();
        match &*relation.endpoint {
            CONSUMERS if facts.model.leader => {
                databags.push((Scope::Application, self.responses(relation)));
            }
            PEERS => {
                databags.push((Scope::Unit, databag([(fleet::ENTRY, encode(&self.fleet.report))])));
                let entries =
                    [(GRANTED, self.owners.encode()), (ledger::ENTRY, encode(&self.ledger))];
                databags.extend(facts.model.leader.then(|| (Scope::Application, databag(entries))));
            }
            HA => databags.push((Scope::Unit, hacluster::resources(facts, self, &relation.own))),
            _ => {}
        }
        for (_, (host, port)) in self.announcements.iter().filter(|(id, _)| *id == relation.id) {
            databags.push((Scope::Unit, legacy::announce(relation, host, *port)));
        }
        databags
    }

    /// The entries for a consumer's relation. Responses to requests that are gone become empty.
    pub(super) fn responses(&self, relation: &Relation) -> Databag {
        let earlier =
            relation.own_application.keys().filter(|key| key.starts_with(response::PREFIX));
        let mut entries: Databag = earlier.map(|key| (key.clone(), String::new())).collect();
        for claim in self.claims.iter().filter(|claim| claim.relation == relation.id) {
            let (key, hash) = (response::key(&claim.name), claim.sent_hash.as_deref());
            match &claim.reply {
                Reply::Address(host) => entries.insert(key, response::encode(Ok(&host.0), hash)),
                Reply::Refused(refusal) => {
                    entries.insert(key, response::encode(Err(refusal), hash))
                }
                Reply::Unchanged => entries.remove(&key),
                Reply::Withheld => None,
            };
        }
        entries
    }

    /// The front ports that this unit serves.
    pub(super) fn ports(&self) -> BTreeSet<u16> {
        self.services.iter().map(front_port).collect()
    }

    /// The past answers that this unit serves only because clients may still use them.
    pub(super) fn retired(&self, Facts { model, options, .. }: Facts) -> BTreeSet<&Host> {
        let mut retired: BTreeSet<_> = self.ledger.shared().collect();
        let is_served_anyway = |host: &Host, frontend: SocketAddr| {
            options.shared(model).next().is_none()
                && self.fleet.report.own.contains(host)
                && self.base.contains(&frontend.ip())
                && !self.takes_from_backend(frontend)
        };
        let promises = self.memory.promises.iter();
        retired.extend(promises.filter(|(host, it)| !is_served_anyway(host, *it)).map(|it| &it.0));
        retired.retain(|&host| {
            !options.shared(model).any(|wanted| wanted == host)
                && !self.in_use.iter().any(|(answer, _)| answer == host)
        });
        retired
    }

    fn takes_from_backend(&self, frontend: SocketAddr) -> bool {
        self.services.iter().flat_map(Service::addresses).any(|backend| backend == frontend)
    }
}

fn encode(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("its keys are text")
}
