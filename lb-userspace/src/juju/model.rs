//! What Juju tells a unit.

use std::{collections::BTreeMap, net::IpAddr};

/// The endpoints, as in `deploy/charm/metadata.yaml`.
pub(super) const CONSUMERS: &str = "lb-consumers";
pub(super) const APISERVER: &str = "apiserver";
pub(super) const WEBSITE: &str = "website";
pub(super) const LOADBALANCER: &str = "loadbalancer";
pub(super) const HA: &str = "ha";
pub(super) const CERTIFICATES: &str = "certificates";
pub(super) const PEERS: &str = "peers";
pub(super) const ENDPOINTS: [&str; 7] =
    [CONSUMERS, APISERVER, WEBSITE, LOADBALANCER, HA, CERTIFICATES, PEERS];

/// May hold secrets, so nothing that contains one implements `Debug`.
pub(super) type Databag = BTreeMap<String, String>;

#[derive(Default)]
pub(super) struct Relation {
    pub endpoint: String,
    pub id: u32,
    /// The remote application's databag.
    pub application: Databag,
    /// The remote units' databags, in the text order of their names.
    pub units: BTreeMap<String, Databag>,
    /// What we last wrote, as far as we may read it.
    pub own: Databag,
}

impl Relation {
    /// Whether we write to our application's databag here, rather than to our unit's.
    pub(super) fn is_between_applications(&self) -> bool {
        [CONSUMERS, PEERS].contains(&&*self.endpoint)
    }

    /// Each remote unit's value for `key`.
    pub(super) fn unit_values(&self, key: &str) -> impl Iterator<Item = &str> {
        self.units
            .values()
            .filter_map(move |unit| unit.get(key).map(String::as_str))
            .filter(|value| !value.is_empty())
    }
}

#[derive(Default)]
pub(super) struct Model {
    /// Such as `apilb/0`.
    pub unit: String,
    pub leader: bool,
    pub config: serde_json::Map<String, serde_json::Value>,
    /// These three may hold host names too.
    pub bind_addresses: Vec<String>,
    pub ingress_addresses: Vec<String>,
    pub public_address: String,
    /// By ascending id.
    pub relations: Vec<Relation>,
    /// Consumers' relations that Juju does not let us read. Their services stay as they are.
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
        self.ingress_addresses.first().map_or(self.bind_address(), String::as_str)
    }

    pub(super) fn bind_address(&self) -> &str {
        self.bind_addresses
            .first()
            .or(self.ingress_addresses.first())
            .unwrap_or(&self.public_address)
    }

    pub(super) fn has_hacluster(&self) -> bool {
        self.relations(HA).any(|relation| !relation.units.is_empty())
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
