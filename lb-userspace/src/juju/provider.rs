//! What to serve, and what to answer. Pure.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use super::{
    legacy,
    model::{APISERVER, CONSUMERS, Databag, Model, PEERS, Relation, databag},
    options::Options,
    placement::Site,
    request,
    response::{self, Refusal},
    source,
    translate::{self, front_port},
};
use crate::{
    config::{Name, Service},
    host::machine::Machine,
    model::sources::Sources,
};

/// The key in the peers' databag under which the leader lists the services that it granted.
const GRANTED: &str = "granted";

/// A request, and what became of it.
pub(super) struct Answer {
    pub relation: u32,
    pub name: String,
    pub public: bool,
    sent_hash: Option<String>,
    /// The address for the consumer. On a follower, what it would answer as the leader.
    address: String,
    /// One service for each pair of ports, not yet placed on addresses.
    pub outcome: Result<Vec<Service>, Refusal>,
}

#[derive(Default)]
pub(super) struct Decision {
    pub services: Vec<Service>,
    pub answers: Vec<Answer>,
    /// What the operator should know: requests that are refused or unreadable.
    pub problems: Vec<String>,
    /// Whether anything that was granted has a backend.
    pub has_endpoints: bool,
    /// Who has each front port: the service, and what to call its origin.
    owners: BTreeMap<u16, (Name, String)>,
}

pub(super) fn decide(
    model: &Model,
    options: &Options,
    machine: &Machine,
    sources: &Sources,
    certificate: Option<&Path>,
) -> Decision {
    let mut decision = Decision::default();
    let mut answers = decision.read_requests(model, options, certificate);
    let incumbents = incumbents(model, sources);
    let site = Site::new(model, options, machine, &incumbents);
    let shared = options.shared_address(model);
    // A follower does not know the leader's own address, and needs only to know that it is not its own.
    let grant = |decision: &mut Decision, services: &[Service], origin: &str, address: &str| {
        decision.grant(
            services,
            origin,
            &site,
            (model.leader || shared.is_some()).then_some(address),
            options,
            sources,
        )
    };

    // First each port goes to whoever has it, even if a rival is in an older relation.
    for id in &model.unreadable {
        decision.keep_relation(*id, sources);
    }
    let legacy = legacy::service(model, options, certificate)
        .filter(|service| !legacy::is_superseded(service, model, &answers));
    if let Some(service) = legacy.as_ref().filter(|service| incumbents.contains(&service.name)) {
        decision.owners.insert(options.port, (service.name.clone(), APISERVER.to_owned()));
    }
    for answer in &answers {
        for service in
            answer.outcome.iter().flatten().filter(|service| incumbents.contains(&service.name))
        {
            decision
                .owners
                .entry(front_port(service))
                .or_insert((service.name.clone(), answer.origin()));
        }
    }
    for answer in &mut answers {
        if let Ok(services) = &answer.outcome
            && let Err(obstacle) = grant(&mut decision, services, &answer.origin(), &answer.address)
        {
            decision.owners.retain(|_, (_, origin)| *origin != answer.origin());
            answer.outcome = Err(Refusal::Obstacle(obstacle));
        }
        if let Err(refusal) = &answer.outcome {
            decision.problems.push(format!("refused {}: {}", answer.origin(), refusal.message()));
        }
    }
    if let Some(service) = legacy
        && let Err(obstacle) =
            grant(&mut decision, &[service], APISERVER, shared.unwrap_or(model.ingress_address()))
    {
        decision.problems.push(format!("refused {APISERVER}: {obstacle}"));
    }
    decision.answers = answers;
    decision
}

/// The leader's word if there is one, so that a new unit decides as the others do.
fn incumbents(model: &Model, sources: &Sources) -> BTreeSet<Name> {
    let granted =
        model.relations(PEERS).find_map(|peers| serde_json::from_str(peers.own.get(GRANTED)?).ok());
    granted.unwrap_or_else(|| {
        sources.of(&source()).iter().map(|service| service.name.clone()).collect()
    })
}

impl Answer {
    fn origin(&self) -> String {
        format!("{} (relation {})", self.name.escape_debug(), self.relation)
    }
}

impl Decision {
    fn read_requests(
        &mut self,
        model: &Model,
        options: &Options,
        certificate: Option<&Path>,
    ) -> Vec<Answer> {
        let mut answers = Vec::<Answer>::new();
        for relation in model.relations(CONSUMERS) {
            for request in request::requests(relation) {
                match request {
                    // The two would share one response.
                    Ok(request)
                        if answers.iter().any(|other| {
                            other.relation == relation.id && other.name == request.name
                        }) =>
                    {
                        self.problems.push(format!(
                            "relation {} repeats the name {:?}",
                            relation.id, request.name
                        ));
                    }
                    Ok(request) => {
                        let own = if request.public && !model.public_address.is_empty() {
                            &model.public_address
                        } else {
                            model.bind_address()
                        };
                        let address = options.shared_address(model).unwrap_or(own).to_owned();
                        let outcome = if address.is_empty() {
                            Err(Refusal::Obstacle("no address configured".to_owned()))
                        } else {
                            translate::services(&request, relation, certificate)
                        };
                        let request::Request { name, public, sent_hash, .. } = request;
                        answers.push(Answer {
                            relation: relation.id,
                            name,
                            public,
                            sent_hash,
                            address,
                            outcome,
                        });
                    }
                    Err(complaint) => self.problems.push(complaint),
                }
            }
        }
        answers
    }

    /// Goes on serving what a relation had when it could last be read.
    fn keep_relation(&mut self, id: u32, sources: &Sources) {
        self.problems.push(format!("relation {id} cannot be read"));
        for service in
            sources.of(&source()).iter().filter(|service| translate::is_from(service, id))
        {
            self.owners
                .insert(front_port(service), (service.name.clone(), format!("relation {id}")));
            self.has_endpoints |= !service.backends.is_empty();
            self.services.push(service.clone());
        }
    }

    /// Serves all of `wanted`, or none.
    fn grant(
        &mut self,
        wanted: &[Service],
        origin: &str,
        site: &Site,
        answered: Option<&str>,
        options: &Options,
        sources: &Sources,
    ) -> Result<(), String> {
        let (mut services, mut notes) = (self.services.clone(), Vec::new());
        for service in wanted {
            let port = front_port(service);
            if let Some((_, owner)) = self.owners.get(&port).filter(|(_, owner)| owner != origin) {
                return Err(format!("port {port} is taken by {owner}"));
            }
            let frontends = site.frontends(service, answered, &mut notes)?;
            let allow = (!options.allow.is_empty()).then(|| options.allow.clone());
            services.extend((!frontends.is_empty()).then(|| Service {
                nat_source: site.nat_source(&frontends),
                frontends,
                allow,
                ..service.clone()
            }));
        }
        // Other sources and the limits, which would otherwise make the agent refuse all requests together.
        sources
            .clone()
            .replace(&source(), services.clone())
            .map_err(|error| format!("{error:#}"))?;
        self.services = services;
        self.problems.extend(notes);
        for service in wanted {
            self.owners.insert(front_port(service), (service.name.clone(), origin.to_owned()));
            self.has_endpoints |= !service.backends.is_empty();
        }
        Ok(())
    }

    /// The entries for a consumer's relation. Responses to requests that are gone become empty.
    pub(super) fn responses(&self, relation: &Relation) -> Databag {
        let stale = relation
            .own
            .keys()
            .filter(|key| key.starts_with("response_"))
            .map(|key| (key.clone(), String::new()));
        let current =
            self.answers.iter().filter(|answer| answer.relation == relation.id).map(|answer| {
                let outcome = answer.outcome.as_ref().map(|_| &*answer.address);
                (
                    format!("response_{}", answer.name),
                    response::encode(outcome, answer.sent_hash.as_deref()),
                )
            });
        stale.chain(current).collect()
    }

    pub(super) fn for_peers(&self) -> Databag {
        let granted: Vec<_> =
            self.owners.values().map(|(service, _)| service.to_string()).collect();
        databag([(GRANTED, serde_json::Value::from(granted).to_string())])
    }

    /// The front ports that this unit serves.
    pub(super) fn ports(&self) -> BTreeSet<u16> {
        self.services.iter().map(front_port).collect()
    }
}
