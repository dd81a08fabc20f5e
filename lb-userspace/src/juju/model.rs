//! What Juju tells a unit.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use serde::{Deserialize, Serialize};

/// The endpoints, as in `deploy/charm/metadata.yaml`.
pub(super) const CONSUMERS: &str = "lb-consumers";
pub(super) const APISERVER: &str = "apiserver";
pub(super) const WEBSITE: &str = "website";
pub(super) const LOADBALANCER: &str = "loadbalancer";
pub(super) const HA: &str = "ha";
pub(super) const CERTIFICATES: &str = "certificates";
pub(super) const PEERS: &str = "peers";
pub(super) const COS_AGENT: &str = "cos-agent";
pub(super) const ENDPOINTS: [&str; 8] =
    [CONSUMERS, APISERVER, WEBSITE, LOADBALANCER, HA, CERTIFICATES, PEERS, COS_AGENT];

/// May hold secrets, so nothing that contains one implements `Debug`.
pub(super) type Databag = BTreeMap<String, String>;

/// Whose databag we write.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    Unit,
    /// Only the leader may.
    Application,
}

#[derive(Clone, Default)]
pub(super) struct Relation {
    pub endpoint: String,
    pub id: u32,
    /// The remote application's databag.
    pub application: Databag,
    /// The remote units' databags, in the text order of their names.
    pub units: BTreeMap<String, Databag>,
    /// This unit's databag.
    pub own: Databag,
    /// Our application's databag, if this unit may read it.
    pub own_application: Databag,
}

impl Relation {
    /// The entries of `wanted` that are not in our databag yet. An empty value deletes its key.
    pub(super) fn changes(&self, scope: Scope, mut wanted: Databag) -> Databag {
        let written = if scope == Scope::Unit { &self.own } else { &self.own_application };
        wanted.retain(|key, value| written.get(key).map_or("", String::as_str) != value);
        wanted
    }

    /// Each remote unit's value for `key`.
    pub(super) fn unit_values(&self, key: &str) -> impl Iterator<Item = &str> {
        self.units
            .values()
            .filter_map(move |unit| unit.get(key).map(String::as_str))
            .filter(|value| !value.is_empty())
    }
}

/// The unit's addresses. Each may be a host name too.
#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
pub(super) struct Network {
    pub bind: Vec<String>,
    pub ingress: Vec<String>,
    pub public: String,
}

#[derive(Default)]
pub(super) struct Model {
    pub name: String,
    pub uuid: String,
    /// Such as `apilb/0`.
    pub unit: String,
    pub leader: bool,
    pub config: serde_json::Map<String, serde_json::Value>,
    pub network: Network,
    /// The application's units that are not being removed, if Juju tells.
    pub living: Option<BTreeSet<String>>,
    /// By ascending id.
    pub relations: Vec<Relation>,
    /// Relations that Juju lists but does not let us read. Their services stay as they are.
    pub unreadable: Vec<u32>,
}

impl Model {
    pub(super) fn application(&self) -> &str {
        application_of(&self.unit)
    }

    pub(super) fn relations(&self, endpoint: &str) -> impl Iterator<Item = &Relation> {
        self.relations.iter().filter(move |relation| relation.endpoint == endpoint)
    }

    /// The address at which other units reach this one.
    pub(super) fn ingress_address(&self) -> &str {
        self.network.ingress.first().map_or(self.bind_address(), String::as_str)
    }

    pub(super) fn bind_address(&self) -> &str {
        let Network { bind, ingress, public } = &self.network;
        bind.first().or(ingress.first()).unwrap_or(public)
    }

    pub(super) fn public_address(&self) -> &str {
        if self.network.public.is_empty() { self.bind_address() } else { &self.network.public }
    }

    /// It is so for all units at once, while each gets its subordinate in its own time.
    pub(super) fn has_hacluster(&self) -> bool {
        self.relations(HA).next().is_some()
    }

    /// What a leader has told the units under `key`. A refresh can leave two peer relations.
    pub(super) fn leaders_entry(&self, key: &str) -> Option<&str> {
        let entries = self.relations(PEERS).filter_map(|peers| peers.own_application.get(key));
        entries.map(String::as_str).filter(|entry| !entry.is_empty()).last()
    }

    /// The application's other units.
    pub(super) fn peers(&self) -> Vec<IpAddr> {
        self.relations(PEERS)
            .flat_map(|relation| relation.unit_values("ingress-address"))
            .flat_map(str::parse)
            .collect()
    }
}

/// The `apilb` of `apilb/0`.
pub(super) fn application_of(unit: &str) -> &str {
    unit.split('/').next().unwrap_or_default()
}

/// Builds a databag.
pub(super) fn databag<const N: usize>(entries: [(&str, String); N]) -> Databag {
    entries.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}
