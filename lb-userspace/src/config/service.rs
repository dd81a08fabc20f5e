//! One service, as a config file, the control socket and the state directory all spell it.

use std::{collections::HashSet, fmt, net::SocketAddr, path::Path, time::Duration};

use anyhow::{Context as _, Result, bail, ensure};
use lb_common::layout::{MAX_CANDIDATES, MAX_FRONTENDS};
use serde::{Deserialize, Deserializer, Serialize, de};

use super::{
    BackendAddress, EndpointSlices, Frontend, HealthCheck, Prefix, ProbeKind,
    values::{Bounded, Limit, Name, Period, flag, keywords, list},
};

const MAX_EXTRA_CHECKS: usize = 7;

keywords! {
    /// How a backend is chosen.
    pub enum Algorithm {
        #[default]
        LeastConnections = "least-connections",
        RoundRobin = "round-robin",
        Maglev = "maglev",
    }
}

keywords! {
    /// The address that backends see connections come from.
    pub enum NatSource {
        #[default]
        Node = "node",
        Frontend = "frontend",
    }
}

keywords! {
    /// Whether local clients go to another backend while the one on a frontend's own address and port does not listen.
    pub enum OwnAddress {
        #[default]
        Fallback = "fallback",
        Strict = "strict",
    }
}

keywords! {
    /// How a remote client's connection gets to its backend, and back.
    pub enum Forwarding {
        #[default]
        Nat = "nat",
        Direct = "direct",
    }
}

impl Forwarding {
    pub(crate) const NEEDS_PEERS: &str = "`forwarding: direct` needs `peers` and `peer-key-file`";
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Frontends, and the backends behind them.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Service {
    /// A name of your choice, which no other service of this source has.
    pub name: Name,
    /// Where clients connect: `ADDRESS:PORT`, or `:PORT` for every address. Only a service with `guard` may have none.
    #[serde(default)]
    pub frontends: Vec<Frontend>,
    /// Where their connections go: `ADDRESS:PORT`, `NAME:PORT`, or a mapping.
    #[cfg_attr(test, schemars(with = "Vec<super::schema::AnyBackend>"))]
    pub backends: Vec<Backend>,
    #[serde(default)]
    pub algorithm: Algorithm,
    /// Whether one client address keeps one backend. It overrides `algorithm`.
    #[serde(default, deserialize_with = "flag")]
    pub sticky: bool,
    /// How long a backend that is up again takes to reach its full weight, or `never`. Default: 10s.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slow_start: Option<Limit>,
    /// The addresses and prefixes that may connect. By default everyone may, and with an empty list nobody.
    #[serde(default, deserialize_with = "list", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(with = "Vec<Prefix>"))]
    pub allow: Option<Vec<Prefix>>,
    /// How many connections one client address may have. By default there is no limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_connections_per_client: Option<Bounded<1, 16_000_000>>,
    #[serde(default)]
    pub nat_source: NatSource,
    #[serde(default, skip_serializing_if = "is_default")]
    pub forwarding: Forwarding,
    #[serde(default, skip_serializing_if = "is_default")]
    pub own_address: OwnAddress,
    /// Whether this host and its pods get this host's backend while that is up.
    #[serde(default, deserialize_with = "flag", skip_serializing_if = "is_default")]
    pub prefer_local: bool,
    /// Whether this host's and its pods' straight connections to a lost backend are reset too.
    #[serde(default, deserialize_with = "flag", skip_serializing_if = "is_default")]
    pub guard: bool,
    #[serde(default)]
    pub health: HealthCheck,
    /// More checks that a backend must pass.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub extra_health: Vec<HealthCheck>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub endpoint_slices: Option<EndpointSlices>,
}

impl Service {
    /// A service with all defaults.
    pub(crate) fn new(name: Name, frontends: Vec<Frontend>, backends: Vec<BackendAddress>) -> Self {
        Self {
            name,
            frontends,
            backends: backends.into_iter().map(Backend::from).collect(),
            algorithm: Algorithm::default(),
            sticky: false,
            slow_start: None,
            allow: None,
            max_connections_per_client: None,
            nat_source: NatSource::default(),
            forwarding: Forwarding::default(),
            own_address: OwnAddress::default(),
            prefer_local: false,
            guard: false,
            health: HealthCheck::default(),
            extra_health: Vec::new(),
            endpoint_slices: None,
        }
    }

    /// Checks the service by itself, and against the `earlier` ones of its source.
    pub(crate) fn validate(&self, earlier: &[Self]) -> Result<()> {
        self.check(earlier).with_context(|| format!("service `{}`", self.name))
    }

    fn check(&self, earlier: &[Self]) -> Result<()> {
        ensure!(self.guard || !self.frontends.is_empty(), "it has no `frontends`");
        // First, since the comparisons that follow take the square of this.
        let count: usize =
            earlier.iter().chain([self]).map(|service| service.frontends.len()).sum();
        ensure!(
            count <= MAX_FRONTENDS as usize,
            "that makes {count} frontends in all, and the limit is {MAX_FRONTENDS}"
        );
        for (index, frontend) in self.frontends.iter().enumerate() {
            if let Some(other) =
                self.frontends[..index].iter().find(|other| other.overlaps(*frontend))
            {
                bail!("the frontend {frontend} repeats {other}");
            }
        }
        let count = self.backends.len();
        ensure!(
            count <= MAX_CANDIDATES,
            "it has {count} backends, and the limit is {MAX_CANDIDATES}"
        );
        let mut seen = HashSet::new();
        if let Some(repeated) = self
            .backends
            .iter()
            .map(|backend| &backend.address)
            .find(|address| !seen.insert(*address))
        {
            bail!("the backend {repeated} is listed twice; use `weight` to give it a larger share");
        }
        for other in earlier {
            ensure!(other.name != self.name, "an earlier service has the same name");
            if let Some(frontend) = self.clash(other) {
                bail!("the frontend {frontend} is taken by service `{}`", other.name);
            }
        }
        ensure!(
            self.extra_health.len() <= MAX_EXTRA_CHECKS,
            "it has more than {MAX_EXTRA_CHECKS} checks in `extra-health`"
        );
        ensure!(
            self.extra_health.iter().all(|check| check.eviction_limit().is_none()),
            "`evict-after` belongs in `health`, from where it follows `extra-health` too"
        );
        self.endpoint_slices.iter().try_for_each(EndpointSlices::validate)?;
        self.checks().try_for_each(HealthCheck::validate)
    }

    pub(super) fn anchor_paths(&mut self, directory: &Path) {
        for check in self.extra_health.iter_mut().chain([&mut self.health]) {
            check.anchor_paths(directory);
        }
        if let Some(path) = self.endpoint_slices.as_mut().and_then(|it| it.kubeconfig.as_mut()) {
            *path = directory.join(&path);
        }
    }

    /// How long a backend that is up again takes to reach its full weight.
    pub(crate) fn ramp(&self) -> Option<Duration> {
        match self.slow_start() {
            _ if self.sticky || self.algorithm != Algorithm::LeastConnections => None,
            Limit::Never => None,
            Limit::After(period) => Some(period.0),
        }
    }

    pub(super) fn slow_start(&self) -> Limit {
        self.slow_start.unwrap_or(Limit::After(Period(Duration::from_secs(10))))
    }

    /// All that a backend must pass.
    pub(crate) fn checks(&self) -> impl Iterator<Item = &HealthCheck> {
        std::iter::once(&self.health).chain(&self.extra_health)
    }

    /// A frontend of this service that `other` claims too.
    pub(crate) fn clash(&self, other: &Self) -> Option<Frontend> {
        self.frontends.iter().copied().find(|&own| other.claims(own))
    }

    /// Whether one of the service's frontends overlaps `frontend`.
    pub(crate) fn claims(&self, frontend: Frontend) -> bool {
        self.frontends.iter().any(|own| own.overlaps(frontend))
    }

    /// Whether it has a frontend that other hosts and pods can connect to.
    pub(crate) fn is_exposed(&self) -> bool {
        self.frontends.iter().any(|frontend| !frontend.is_loopback())
    }

    /// The backends that are given by IP address, with their weights.
    pub(crate) fn weighted(&self) -> impl Iterator<Item = (SocketAddr, u32)> {
        self.backends.iter().filter_map(|backend| match backend.address {
            BackendAddress::Ip(address) => Some((address, backend.weight.0)),
            BackendAddress::Named(..) => None,
        })
    }

    /// Whether the backend with this address is listed as `backup`.
    pub(crate) fn is_backup(&self, address: SocketAddr) -> bool {
        self.backends.iter().any(|it| it.backup && it.address == BackendAddress::Ip(address))
    }

    /// The backends that are given by IP address.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.weighted().map(|(address, _)| address)
    }

    /// Whether some of its backends come from DNS or from `EndpointSlices`.
    pub(crate) fn has_look_ups(&self) -> bool {
        self.endpoint_slices.is_some() || self.addresses().count() < self.backends.len()
    }

    /// What is valid here, but will not do what its author expects.
    pub(crate) fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.allow.is_some() && !self.is_exposed() {
            warnings.push("only this host can connect to it, so `allow` has no effect".to_owned());
        } else if self.allow.as_ref().is_some_and(Vec::is_empty) {
            warnings.push("`allow` is empty, so it admits nobody".to_owned());
        }
        if self.health.kind == ProbeKind::None && self.backends.iter().any(|backend| backend.backup)
        {
            warnings.push(
                "with `kind: none` every backend counts as up, so a `backup` is never used"
                    .to_owned(),
            );
        }
        let is_probed = self.health.kind != ProbeKind::None || !self.extra_health.is_empty();
        if !is_probed && self.health.eviction_limit().is_some() {
            warnings.push(
                "with `kind: none` every backend counts as up, so `evict-after` evicts nobody"
                    .to_owned(),
            );
        }
        if self.guard
            && (self.health.kind == ProbeKind::None || self.health.silence_limit().is_none())
        {
            warnings.push(
                "with `kind: none` or `reset-after: never` no backend counts as lost, so `guard` resets nobody"
                    .to_owned(),
            );
        }
        let is_complete = !self.has_look_ups();
        for frontend in &self.frontends {
            if let Frontend::Exact(frontend) = frontend
                && is_complete
                && !self.addresses().any(|backend| backend.is_ipv4() == frontend.is_ipv4())
            {
                warnings.push(format!(
                    "{frontend} has no backend of its address family, so it refuses everyone"
                ));
            }
        }
        warnings.into_iter().map(|warning| format!("service `{}`: {warning}", self.name)).collect()
    }
}

/// A server that gets connections. It is written as its address alone, or as a mapping.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(!remote))]
#[serde(deny_unknown_fields, remote = "Self")]
pub(crate) struct Backend {
    pub address: BackendAddress,
    /// The backend's share of the connections. 0 gives it no new ones.
    #[serde(default = "default_weight")]
    pub weight: Bounded<0, 1000>,
    /// Whether it is used only while no other backend is up.
    #[serde(default, deserialize_with = "flag", skip_serializing_if = "std::ops::Not::not")]
    pub backup: bool,
}

fn default_weight() -> Bounded<0, 1000> {
    Bounded(1)
}

impl From<BackendAddress> for Backend {
    fn from(address: BackendAddress) -> Self {
        Self { address, weight: default_weight(), backup: false }
    }
}

impl Serialize for Backend {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, serializer)
    }
}

// An untagged enum would hide both the line and the cause of a mistake.
impl<'de> Deserialize<'de> for Backend {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;
        impl<'de> de::Visitor<'de> for Either {
            type Value = Backend;
            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter
                    .write_str("ADDRESS:PORT, or a mapping with `address`, `weight` and `backup`")
            }
            fn visit_str<E: de::Error>(self, text: &str) -> Result<Backend, E> {
                text.trim().parse::<BackendAddress>().map(Backend::from).map_err(E::custom)
            }
            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Backend, A::Error> {
                Backend::deserialize(de::value::MapAccessDeserializer::new(map))
            }
        }
        deserializer.deserialize_any(Either)
    }
}
