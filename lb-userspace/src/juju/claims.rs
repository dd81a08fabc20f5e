//! The consumers' requests, and which of them gets each port.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    answer::{Earlier, Reply},
    facts::Facts,
    legacy,
    model::{APISERVER, CONSUMERS},
    request,
    response::{self, Refusal},
    source,
    translate::{self, front_port},
};
use crate::config::{Name, Service};

/// The key in the peers' databag under which the leader lists the services that it granted.
pub(super) const GRANTED: &str = "granted";

/// A request, and what became of it.
pub(super) struct Claim {
    pub relation: u32,
    pub name: String,
    pub public: bool,
    pub sent_hash: Option<String>,
    /// Only the leader can read it.
    pub earlier: Option<Earlier>,
    /// One service for each pair of ports, not yet placed on addresses.
    pub outcome: Result<Vec<Service>, Refusal>,
    pub reply: Reply,
}

impl Claim {
    pub(super) fn origin(&self) -> String {
        format!("{} (relation {})", self.name.escape_debug(), self.relation)
    }
}

/// All that asks for a port.
pub(super) struct Claims {
    pub requests: Vec<Claim>,
    /// The service of the `apiserver` relation.
    pub legacy: Option<Service>,
    /// The services of relations that cannot be read, as they were last placed.
    pub kept: Vec<Service>,
    pub owners: Owners,
    pub problems: Vec<String>,
}

impl Claims {
    /// Each port goes first to whoever has it, even if a rival is in an older relation.
    pub(super) fn read(facts: Facts) -> Self {
        let Facts { model, options, sources, certificate, .. } = facts;
        let mut problems = Vec::new();
        let requests = requests(facts, &mut problems);
        let legacy = legacy::service(model, options, certificate)
            .filter(|service| !legacy::is_superseded(service, model, &requests));
        let asked = requests.iter().flat_map(|claim| {
            claim.outcome.iter().flatten().map(|service| (service, claim.origin()))
        });
        let asked: Vec<_> =
            legacy.iter().map(|it| (it, APISERVER.to_owned())).chain(asked).collect();

        let (mut kept, mut owners) = (Vec::new(), Owners::default());
        for &id in &model.unreadable {
            // The same control plane may have been related anew.
            let is_left = |service: &&Service| {
                translate::is_from(service, id)
                    && !asked.iter().any(|(heir, _)| translate::is_same_cluster(heir, service))
            };
            let left: Vec<_> = sources.of(&source()).iter().filter(is_left).cloned().collect();
            if !left.is_empty() {
                problems.push(format!(
                    "relation {id} cannot be read, and is served until forget-relation"
                ));
            }
            owners.take(&left, &format!("relation {id}"));
            kept.extend(left);
        }
        let incumbents = incumbents(facts);
        for (service, origin) in asked {
            if incumbents.contains(&service.name) {
                owners.0.entry(front_port(service)).or_insert((service.name.clone(), origin));
            }
        }
        Self { requests, legacy, kept, owners, problems }
    }
}

/// The leader's word if there is one, so that a new unit decides as the others do.
fn incumbents(Facts { model, sources, .. }: Facts) -> BTreeSet<Name> {
    let granted = model.leaders_entry(GRANTED).and_then(|text| serde_json::from_str(text).ok());
    granted.unwrap_or_else(|| sources.of(&source()).iter().map(translate::plain_name).collect())
}

fn requests(Facts { model, certificate, .. }: Facts, problems: &mut Vec<String>) -> Vec<Claim> {
    let mut claims = Vec::<Claim>::new();
    for relation in model.relations(CONSUMERS) {
        for request in request::requests(relation) {
            let request = match request {
                Ok(request) => request,
                Err(complaint) => {
                    problems.push(complaint);
                    continue;
                }
            };
            // The two would share one response.
            if claims.iter().any(|it| it.relation == relation.id && it.name == request.name) {
                problems
                    .push(format!("relation {} repeats the name {:?}", relation.id, request.name));
                continue;
            }
            let outcome = translate::services(&request, relation, certificate);
            let request::Request { name, public, sent_hash, .. } = request;
            let earlier = relation.own_application.get(&response::key(&name));
            let earlier = earlier.and_then(|text| response::decode(text));
            let earlier =
                earlier.map(|(host, hash)| Earlier { host, is_current: hash == sent_hash });
            let (relation, reply) = (relation.id, Reply::Unchanged);
            claims.push(Claim { relation, name, public, sent_hash, earlier, outcome, reply });
        }
    }
    claims
}

/// Who has each front port: the service, and what to call its origin.
#[derive(Default)]
pub(super) struct Owners(BTreeMap<u16, (Name, String)>);

impl Owners {
    /// Fails if another origin has a port of these services.
    pub(super) fn check(&self, services: &[Service], origin: &str) -> Result<(), String> {
        for port in services.iter().map(front_port) {
            if let Some((_, owner)) = self.0.get(&port).filter(|(_, owner)| owner != origin) {
                return Err(format!("port {port} is taken by {owner}"));
            }
        }
        Ok(())
    }

    pub(super) fn take(&mut self, services: &[Service], origin: &str) {
        for service in services {
            self.0.insert(front_port(service), (translate::plain_name(service), origin.to_owned()));
        }
    }

    pub(super) fn give_up(&mut self, origin: &str) {
        self.0.retain(|_, (_, owner)| owner != origin);
    }

    pub(super) fn has(&self, port: u16) -> bool {
        self.0.contains_key(&port)
    }

    /// The value for [`GRANTED`].
    pub(super) fn encode(&self) -> String {
        let names: Vec<_> = self.0.values().map(|(service, _)| service.to_string()).collect();
        serde_json::Value::from(names).to_string()
    }
}
