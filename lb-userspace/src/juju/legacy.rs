//! The relations of charms up to Kubernetes 1.28: `apiserver`, `website` and `loadbalancer`.

use std::path::Path;

use serde_json::{Map, Value};

use super::{
    model::{APISERVER, Databag, Model, Relation, WEBSITE, application_of, databag},
    options::Options,
    provider::{Answer, Decision},
    translate::{self, front_port},
};
use crate::config::{BackendAddress, Service};

/// The apiservers of all `apiserver` relations, behind the option `port`, once there is one.
pub(super) fn service(
    model: &Model,
    options: &Options,
    certificate: Option<&Path>,
) -> Option<Service> {
    let backends: Vec<_> = model
        .relations(APISERVER)
        .flat_map(|relation| relation.units.values())
        .flat_map(backends)
        .collect();
    let relation = model.relations(APISERVER).next().filter(|_| !backends.is_empty())?;
    let service = translate::service(APISERVER, relation, options.port, backends);
    Some(Service { health: translate::apiserver_check(certificate), ..service })
}

/// Whether the same control plane also makes a request for the service's port.
pub(super) fn is_superseded(service: &Service, model: &Model, answers: &[Answer]) -> bool {
    let application =
        |relation: &Relation| Some(application_of(relation.units.keys().next()?).to_owned());
    let own: Vec<_> = model.relations(APISERVER).filter_map(application).collect();
    answers.iter().any(|answer| {
        let asker = model
            .relations
            .iter()
            .find(|relation| relation.id == answer.relation)
            .and_then(application);
        let is_same = |rival: &Service| {
            asker.as_ref().is_some_and(|asker| own.contains(asker))
                || rival.backends.iter().any(|backend| service.backends.contains(backend))
        };
        answer
            .outcome
            .iter()
            .flatten()
            .any(|rival| rival.frontends == service.frontends && is_same(rival))
    })
}

/// A unit names one backend by its own keys, and any further ones in `extended_data`.
fn backends(unit: &Databag) -> Vec<BackendAddress> {
    let own: Map<_, _> =
        unit.iter().map(|(key, value)| (key.clone(), value.as_str().into())).collect();
    let further: Vec<Value> = unit
        .get("extended_data")
        .and_then(|text| serde_json::from_str(text).ok())
        .unwrap_or_default();
    let backend = |entry: Value| {
        let host = ["hostname", "private-address"]
            .iter()
            .find_map(|key| entry[key].as_str().filter(|host| !host.is_empty()))?;
        BackendAddress::new(host, entry["port"].to_string().trim_matches('"').parse().ok()?).ok()
    };
    [Value::Object(own)].into_iter().chain(further).filter_map(backend).collect()
}

/// Where a `website` or `loadbalancer` relation finds us.
pub(super) fn announce(
    endpoint: &str,
    model: &Model,
    options: &Options,
    decision: &Decision,
) -> Databag {
    let port_of = |public| {
        let granted = decision
            .answers
            .iter()
            .filter(|answer| answer.public == public)
            .filter_map(|answer| answer.outcome.as_ref().ok());
        granted.flatten().next().map(front_port)
    };
    let port =
        |public: bool| port_of(public).or(port_of(!public)).unwrap_or(options.port).to_string();
    let shared = options.shared_address(model);
    if endpoint == WEBSITE {
        let address = shared.unwrap_or(model.ingress_address()).to_owned();
        databag([
            ("hostname", address.clone()),
            ("private-address", address),
            ("port", port(false)),
        ])
    } else {
        databag([
            ("public-address", shared.unwrap_or(&model.public_address).to_owned()),
            ("port", port(true)),
        ])
    }
}
