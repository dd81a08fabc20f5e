//! The provider's decisions, without Juju or an agent.

mod others;
mod placement;
mod requests;
mod vectors;

use serde_json::{Value, json};

use super::{
    model::{CONSUMERS, HA, Model, Relation},
    options::Options,
    provider::{self, Decision},
    source,
};
use crate::{host::machine::Machine, model::sources::Sources};

/// A leader on 192.0.2.5, on a machine where nothing else runs.
struct Case {
    model: Model,
    machine: Machine,
    sources: Sources,
}

impl Case {
    fn new() -> Self {
        let model = Model {
            unit: "apilb/0".to_owned(),
            leader: true,
            bind_addresses: vec!["192.0.2.5".to_owned()],
            public_address: "198.51.100.5".to_owned(),
            ..Model::default()
        };
        Self { model, machine: Machine::default(), sources: Sources::default() }
    }

    fn relate(&mut self, endpoint: &str, id: u32, application: Value, units: Value) {
        let (application, units) =
            (serde_json::from_value(application).unwrap(), serde_json::from_value(units).unwrap());
        self.model.relations.retain(|relation| relation.id != id);
        self.model.relations.push(Relation {
            endpoint: endpoint.to_owned(),
            id,
            application,
            units,
            ..Relation::default()
        });
        self.model.relations.sort_by_key(|relation| relation.id);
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

    fn add_hacluster(&mut self) {
        self.relate(HA, 99, json!({}), json!({"hacluster/0": {}}));
    }

    fn options(&self) -> Options {
        Options::read(&self.model.config).unwrap()
    }

    /// Runs a hook, whose services the next one finds.
    fn decide(&mut self) -> Decision {
        let decision =
            provider::decide(&self.model, &self.options(), &self.machine, &self.sources, None);
        self.sources.replace(&source(), decision.services.clone()).unwrap();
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
        let decision = self.decide();
        let relation = self.model.relations.iter().find(|relation| relation.id == id).unwrap();
        serde_json::from_str(&decision.responses(relation)["response_api"]).unwrap()
    }
}
