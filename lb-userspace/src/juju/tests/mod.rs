//! The provider's decisions, without Juju or an agent.

mod addresses;
mod others;
mod placement;
mod requests;
mod rule;
mod vectors;
mod world;

use serde_json::{Value, json};

use super::{
    decision::Decision,
    facts::{Facts, Server, Sightings},
    ledger::Ledger,
    memory::Memory,
    model::{CONSUMERS, HA, Model, Network, Relation, Scope},
    options::Options,
    provider, source,
};
use crate::{host::machine::Machine, model::sources::Sources};

const PEERS_ID: u32 = 50;
const HA_ID: u32 = 99;

/// A unit and its machine, from one hook to the next.
struct Case {
    model: Model,
    machine: Machine,
    sources: Sources,
    memory: Memory,
    sightings: Sightings,
    server: Server,
}

impl Case {
    /// The only unit, on 192.0.2.5, where nothing else runs.
    fn new() -> Self {
        let model = Model {
            unit: "apilb/0".to_owned(),
            leader: true,
            network: Network {
                bind: vec!["192.0.2.5".to_owned()],
                ingress: Vec::new(),
                public: "198.51.100.5".to_owned(),
            },
            living: Some(["apilb/0".to_owned()].into()),
            ..Model::default()
        };
        let subnets = vec!["192.0.2.5/24".parse().unwrap()];
        let machine = Machine { subnets, ..Machine::default() };
        let (sources, memory, sightings) = Default::default();
        Self { model, machine, sources, memory, sightings, server: Server::Agent }
    }

    /// Adds a relation, or replaces what its other side says.
    fn relate(
        &mut self,
        endpoint: &str,
        id: u32,
        application: Value,
        units: Value,
    ) -> &mut Relation {
        let relations = &mut self.model.relations;
        let place =
            relations.binary_search_by_key(&id, |relation| relation.id).unwrap_or_else(|place| {
                relations.insert(
                    place,
                    Relation { endpoint: endpoint.to_owned(), id, ..Relation::default() },
                );
                place
            });
        relations[place].application = serde_json::from_value(application).unwrap();
        relations[place].units = serde_json::from_value(units).unwrap();
        &mut relations[place]
    }

    fn relation(&self, id: u32) -> &Relation {
        self.model.relations.iter().find(|relation| relation.id == id).unwrap()
    }

    /// A relation with a private TCP request named `api`, and a unit on each of these addresses.
    fn ask(&mut self, id: u32, fields: &Value, addresses: &[&str]) {
        let mut request = json!({"id": "1", "name": "api", "protocol": "tcp", "public": false, "port_mapping": {"443": 6443}});
        request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let unit =
            |(number, address)| (format!("app/{number}"), json!({"ingress-address": address}));
        self.relate(
            CONSUMERS,
            id,
            json!({"version": "1", "request_api": request.to_string()}),
            addresses.iter().enumerate().map(unit).collect(),
        );
    }

    fn configure(&mut self, option: &str, value: &str) {
        self.model.config.insert(option.to_owned(), value.into());
    }

    /// A hacluster that has floated what the options name.
    fn add_hacluster(&mut self) {
        self.relate(HA, HA_ID, json!({}), json!({"hacluster/0": {"clustered": "yes"}}));
        let options = Options::read(&self.model.config).unwrap();
        self.machine.addresses.extend(options.vips.iter().filter_map(super::host::Host::ip));
        self.sightings.names_here.extend(options.dns);
    }

    /// Runs a hook, whose services, memory and databags the next one finds.
    fn decide(&mut self) -> Decision {
        self.decide_with(&Ledger::read(&self.model, &self.memory))
    }

    fn decide_with(&mut self, ledger: &Ledger) -> Decision {
        let Self { model, machine, sources, memory, sightings, server } = &*self;
        let options = &Options::read(&model.config).unwrap();
        let (certificate, server) = (None, *server);
        let facts = Facts {
            model,
            options,
            machine,
            sources,
            memory,
            ledger,
            sightings,
            certificate,
            server,
        };
        let decision = provider::decide(facts);
        let written: Vec<_> =
            model.relations.iter().map(|it| decision.databags(facts, it)).collect();
        for (relation, databags) in self.model.relations.iter_mut().zip(written) {
            for (scope, entries) in databags {
                let databag = if scope == Scope::Unit {
                    &mut relation.own
                } else {
                    &mut relation.own_application
                };
                databag.extend(entries);
                databag.retain(|_, value| !value.is_empty());
            }
        }
        if server != Server::Nginx {
            self.sources.replace(&source(), decision.services.clone()).unwrap();
        }
        self.memory = decision.memory.clone();
        decision
    }

    fn frontends(&mut self) -> Vec<String> {
        self.decide()
            .services
            .iter()
            .flat_map(|service| &service.frontends)
            .map(ToString::to_string)
            .collect()
    }

    fn response(&mut self, id: u32) -> Value {
        self.decide();
        let response = self.relation(id).own_application.get("response_api");
        response.map_or(Value::Null, |text| serde_json::from_str(text).unwrap())
    }
}
