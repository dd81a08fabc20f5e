//! Reads the [`Model`] with Juju's hook tools.

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
};

use anyhow::{Context as _, Result};
use serde::Deserialize;

use super::{
    model::{CONSUMERS, Databag, ENDPOINTS, Model, Network, PEERS, Relation},
    tools::{Loss, ask, unless_lost},
};

/// Reads everything, or fails: a partial model would look like backends that left.
pub(super) fn read_model(unit: String, is_breaking: bool, network: Network) -> Result<Model> {
    let mut model = Model {
        name: env::var("JUJU_MODEL_NAME").unwrap_or_default(),
        uuid: env::var("JUJU_MODEL_UUID").unwrap_or_default(),
        unit,
        leader: ask("is-leader", &[])?,
        config: ask("config-get", &[])?,
        network,
        living: living_units(),
        ..Model::default()
    };
    // Juju may still list the relation that it is breaking.
    let breaking = env::var("JUJU_RELATION_ID").ok().filter(|_| is_breaking);
    let breaking = breaking.as_deref().map(number).transpose()?;
    for endpoint in ENDPOINTS {
        for name in ask::<Vec<String>>("relation-ids", &[endpoint])? {
            let id = number(&name)?;
            if Some(id) == breaking {
                continue;
            }
            match read_relation(&model, endpoint, id) {
                Ok(relation) => model.relations.push(relation),
                Err(error) => match Loss::of(&error) {
                    Some(Loss::Gone) => {}
                    Some(Loss::Unreadable | Loss::UnitGone) => model.unreadable.push(id),
                    None => return Err(error),
                },
            }
        }
    }
    model.relations.sort_by_key(|relation| relation.id);
    Ok(model)
}

fn number(relation: &str) -> Result<u32> {
    let last = relation.rsplit(':').next().unwrap_or_default();
    last.parse().with_context(|| format!("{relation:?} is not a relation id"))
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct NetworkInfo {
    bind_addresses: Option<Vec<Binding>>,
    ingress_addresses: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Binding {
    addresses: Option<Vec<Address>>,
}

#[derive(Deserialize)]
struct Address {
    value: Option<String>,
    /// The same before Juju 2.9.
    address: Option<String>,
}

/// `network-get` asks about the hook's own relation, and so fails in the hooks of one that is lost.
pub(super) fn read_network(remembered: &Network) -> Result<Option<Network>> {
    let Some(info) = unless_lost(ask::<NetworkInfo>("network-get", &[CONSUMERS]))? else {
        return Ok((*remembered != Network::default()).then(|| remembered.clone()));
    };
    let bindings = info.bind_addresses.into_iter().flatten();
    let bound = bindings.filter_map(|binding| binding.addresses).flatten();
    let bound = bound.filter_map(|entry| entry.value.or(entry.address));
    let public = unless_lost(ask("unit-get", &["public-address"]))?;
    Ok(Some(Network {
        bind: bound.filter(|value| !value.is_empty()).collect(),
        ingress: info.ingress_addresses.unwrap_or_default(),
        public: public.unwrap_or_else(|| remembered.public.clone()),
    }))
}

#[derive(Default, Deserialize)]
struct GoalState {
    units: BTreeMap<String, Goal>,
}

#[derive(Deserialize)]
struct Goal {
    status: String,
}

/// `goal-state` fails as a whole while any related application is being removed.
fn living_units() -> Option<BTreeSet<String>> {
    let goals = ask::<GoalState>("goal-state", &[]).inspect_err(|error| log::warn!("{error:#}"));
    let living = goals.ok()?.units.into_iter().filter(|(_, goal)| goal.status != "dying");
    Some(living.map(|(unit, _)| unit).collect())
}

fn read_relation(model: &Model, endpoint: &str, id: u32) -> Result<Relation> {
    let mut relation = Relation { endpoint: endpoint.to_owned(), id, ..Relation::default() };
    let name = &format!("{endpoint}:{id}");
    let get =
        |owner: &[&str]| match ask::<Databag>("relation-get", &[&["-r", name], owner].concat()) {
            Err(error) if Loss::of(&error) == Some(Loss::UnitGone) => Ok(None),
            result => result.map(Some),
        };
    for unit in ask::<Vec<String>>("relation-list", &["-r", name])? {
        if let Some(databag) = get(&["-", &unit])? {
            relation.units.insert(unit, databag);
        }
    }
    if endpoint == CONSUMERS {
        let remote: String = ask("relation-list", &["-r", name, "--app"])?;
        if !remote.is_empty() {
            relation.application = get(&["--app", "-", &remote])?.unwrap_or_default();
        }
    } else {
        relation.own = get(&["-", &model.unit])?.unwrap_or_default();
    }
    // Among peers, every unit may read the application's databag.
    if endpoint == PEERS || (endpoint == CONSUMERS && model.leader) {
        relation.own_application = get(&["--app", "-", model.application()])?.unwrap_or_default();
    }
    Ok(relation)
}
