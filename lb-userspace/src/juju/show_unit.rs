//! Services from the output of `juju show-unit` for a balancer's unit, with no charm of ours.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use anyhow::{Context as _, Result, bail, ensure};
use serde::{Deserialize, de::IgnoredAny};

use super::{
    legacy,
    model::{APISERVER, CONSUMERS, Databag, Model, Relation},
    options::Options,
    request, translate,
};
use crate::{
    config::{
        Frontend, Service,
        input::{self, Input},
    },
    error,
};

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Unit {
    relation_info: Option<Vec<Shown>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Shown {
    /// Old versions leave it out.
    relation_id: Option<u32>,
    endpoint: String,
    application_data: Option<Databag>,
    related_units: Option<BTreeMap<String, Related>>,
}

#[derive(Deserialize)]
struct Related {
    data: Option<Databag>,
}

/// The services and any warnings, or `None` if the input is something else.
///
/// With no `addresses`, the frontends are on every address.
pub(crate) fn read(
    input: &Input,
    addresses: &[IpAddr],
) -> Result<Option<(Vec<Service>, Vec<String>)>> {
    // Its keys are unit names, and no key of a config has a slash.
    #[expect(clippy::zero_sized_map_values, reason = "serde reads a set from a list")]
    let keys = input::yaml::<BTreeMap<String, IgnoredAny>>(&input.text).unwrap_or_default();
    if !keys.keys().any(|key| key.contains('/')) {
        return Ok(None);
    }
    model(&input.text)
        .and_then(|model| services(&model, addresses))
        .map(Some)
        .with_context(|| input.name.clone())
}

fn model(text: &str) -> Result<Model> {
    let mut relations = BTreeMap::new();
    for unit in input::yaml::<BTreeMap<String, Unit>>(text)?.into_values() {
        for (position, shown) in (0..).zip(unit.relation_info.into_iter().flatten()) {
            let id = shown.relation_id.unwrap_or(position);
            let units = shown
                .related_units
                .into_iter()
                .flatten()
                .map(|(name, unit)| (name, unit.data.unwrap_or_default()));
            let application = shown.application_data.unwrap_or_default();
            if [CONSUMERS, APISERVER].contains(&&*shown.endpoint) {
                // Several units of the balancer show the same relation.
                relations.insert(
                    id,
                    Relation {
                        endpoint: shown.endpoint,
                        id,
                        application,
                        units: units.collect(),
                        ..Relation::default()
                    },
                );
            }
        }
    }
    if relations.is_empty() {
        bail!(error::with_help(
            format!("it shows no {CONSUMERS} or {APISERVER} relation"),
            "show a unit of the balancer, not of the control plane"
        ));
    }
    if relations
        .values()
        .any(|relation| relation.application.keys().any(|key| key.starts_with("response_")))
    {
        bail!(error::with_help(
            "it shows the balancer's responses rather than the requests, as Juju 4 does",
            "write the services as a config file"
        ));
    }
    Ok(Model { relations: relations.into_values().collect(), ..Model::default() })
}

fn services(model: &Model, addresses: &[IpAddr]) -> Result<(Vec<Service>, Vec<String>)> {
    let (mut services, mut warnings) = (Vec::new(), Vec::new());
    for relation in model.relations(CONSUMERS) {
        for request in request::requests(relation) {
            let accepted = request.and_then(|request| {
                let refused =
                    |cause: &str| format!("refused {}: {cause}", request.name.escape_debug());
                let wanted = translate::services(&request, relation, None)
                    .map_err(|refusal| refused(refusal.message()))?;
                wanted
                    .iter()
                    .try_for_each(|service| service.validate(&services))
                    .map_err(|clash| refused(&format!("{clash:#}")))?;
                Ok(wanted)
            });
            match accepted {
                Ok(wanted) => services.extend(wanted),
                Err(warning) => warnings.push(warning),
            }
        }
    }
    let legacy = legacy::service(model, &Options::read(&model.config)?, None);
    services.extend(legacy.filter(|service| service.validate(&services).is_ok()));
    // More likely the wrong moment, or a Juju that leaves out the units, than a wish to serve nothing.
    ensure!(
        services.iter().any(|service| !service.backends.is_empty()),
        "it shows no request with backends{}",
        warnings.iter().fold(String::new(), |all, warning| format!("{all}; {warning}"))
    );

    for service in services.iter_mut().filter(|_| !addresses.is_empty()) {
        let port = translate::front_port(service);
        let frontend = |&address| {
            SocketAddr::new(address, port)
                .to_string()
                .parse::<Frontend>()
                .map_err(anyhow::Error::msg)
        };
        service.frontends = addresses.iter().map(frontend).collect::<Result<_>>()?;
    }
    Ok((services, warnings))
}
