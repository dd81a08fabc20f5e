//! The relations of charms up to Kubernetes 1.28: `apiserver`, `website` and `loadbalancer`.

use std::path::Path;

use serde_json::{Map, Value};

use super::{
    answer::Earlier,
    claims::Claim,
    host::Host,
    model::{APISERVER, Databag, Model, Relation, WEBSITE, application_of, databag},
    options::Options,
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
pub(super) fn is_superseded(service: &Service, model: &Model, claims: &[Claim]) -> bool {
    let application =
        |relation: &Relation| Some(application_of(relation.units.keys().next()?).to_owned());
    let own: Vec<_> = model.relations(APISERVER).filter_map(application).collect();
    claims.iter().any(|claim| {
        let asker = model.relations.iter().find(|relation| relation.id == claim.relation);
        let is_own = asker.and_then(application).is_some_and(|asker| own.contains(&asker));
        claim.outcome.iter().flatten().any(|rival| {
            (is_own && rival.frontends == service.frontends)
                || translate::is_same_cluster(rival, service)
        })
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

/// The port to tell a `website` or `loadbalancer` relation.
pub(super) fn port(relation: &Relation, options: &Options, claims: &[Claim]) -> u16 {
    let port_of = |public| {
        let claims = claims.iter().filter(|claim| claim.public == public);
        claims.flat_map(|claim| claim.outcome.iter().flatten()).next().map(front_port)
    };
    let is_public = relation.endpoint != WEBSITE;
    port_of(is_public).or(port_of(!is_public)).unwrap_or(options.port)
}

/// Juju's address of this unit for such a relation.
pub(super) fn jujus_address<'a>(relation: &Relation, model: &'a Model) -> &'a str {
    if relation.endpoint == WEBSITE { model.ingress_address() } else { model.public_address() }
}

/// The keys under which such a relation has our address.
fn address_keys(relation: &Relation) -> &'static [&'static str] {
    if relation.endpoint == WEBSITE {
        &["hostname", "private-address"]
    } else {
        &["public-address"]
    }
}

/// What such a relation was told before.
pub(super) fn earlier(relation: &Relation, port: u16) -> Option<Earlier> {
    let host = relation.own.get(address_keys(relation)[0])?.parse().ok()?;
    Some(Earlier { host, is_current: relation.own.get("port") == Some(&port.to_string()) })
}

/// The entries that tell such a relation where it finds us.
pub(super) fn announce(relation: &Relation, host: &Host, port: u16) -> Databag {
    let mut entries = databag([("port", port.to_string())]);
    entries.extend(address_keys(relation).iter().map(|&key| (key.to_owned(), host.to_string())));
    entries
}
