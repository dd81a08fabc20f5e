//! Who owns which service.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use anyhow::{Result, bail, ensure};
use lb_common::{
    hash,
    layout::{MAX_ALLOWED, MAX_BACKENDS, MAX_FRONTENDS},
};
use serde::{Deserialize, Serialize};

use crate::config::{Backend, Name, Service};

/// The source of the services in the config file or on the command line.
pub fn config() -> Name {
    Name::fixed("config")
}

/// A service and its owner.
#[derive(Clone, Copy)]
pub struct Owned<'a> {
    pub source: &'a Name,
    pub service: &'a Service,
}

impl Owned<'_> {
    /// What the maps know the service by. Never 0, and the same in every release.
    pub fn id(self) -> u64 {
        hash::text(&format!("{}\0{}", self.source, self.service.name)).max(1)
    }
}

/// All services. No two of them claim one frontend.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Sources(BTreeMap<Name, Vec<Service>>);

impl Sources {
    /// Replaces the services of `source`, or changes nothing.
    pub fn replace(&mut self, source: &Name, services: Vec<Service>) -> Result<()> {
        for (index, service) in services.iter().enumerate() {
            service.validate(&services[..index])?;
            self.check_frontends(source, service)?;
        }
        let others = self.iter().filter(|owned| owned.source != source).map(|owned| owned.service);
        let (mut backends, mut frontends, mut allowed) = (0, 0, 0);
        for service in others.chain(&services) {
            backends += service.backends.len();
            frontends += service.frontends.len();
            allowed += service.frontends.len() * service.allow.as_ref().map_or(0, Vec::len);
        }
        let totals = [
            (backends, MAX_BACKENDS, "backends"),
            (frontends, MAX_FRONTENDS, "frontends"),
            (allowed, MAX_ALLOWED, "`allow` entries"),
        ];
        for (count, limit, what) in totals {
            ensure!(
                count <= limit as usize,
                "that makes {count} {what} in all, and the limit is {limit}"
            );
        }
        if services.is_empty() {
            self.0.remove(source);
        } else {
            self.0.insert(source.clone(), services);
        }
        Ok(())
    }

    /// Checks that no other source has one of the service's frontends.
    pub fn check_frontends(&self, source: &Name, service: &Service) -> Result<()> {
        for other in self.iter().filter(|other| other.source != source) {
            if let Some(frontend) = service.clash(other.service) {
                let (name, other_name, other_source) =
                    (&service.name, &other.service.name, other.source);
                bail!(
                    "service `{name}`: the frontend {frontend} is taken by service `{other_name}` of source `{other_source}`"
                );
            }
        }
        Ok(())
    }

    pub fn iter(&self) -> impl Iterator<Item = Owned<'_>> {
        self.0.iter().flat_map(|(source, services)| {
            services.iter().map(move |service| Owned { source, service })
        })
    }

    /// The services of one source.
    pub fn of(&self, source: &Name) -> &[Service] {
        self.0.get(source).map_or(&[], Vec::as_slice)
    }

    /// A copy in which each service has other backends.
    pub fn with_backends(&self, backends: impl Fn(&Service) -> Vec<Backend>) -> Self {
        let mut copy = self.clone();
        for service in copy.0.values_mut().flatten() {
            service.backends = backends(service);
        }
        copy
    }

    /// The services that came by `apply`, which nothing else would bring back after a restart.
    pub fn applied(&self) -> BTreeMap<Name, Vec<Service>> {
        let mut applied = self.0.clone();
        applied.remove(&config());
        applied
    }
}

/// What the sources supply, and the drains.
#[derive(Clone, Debug, Default)]
pub struct Applied {
    pub sources: Sources,
    /// The other apilb nodes that each source knows of.
    pub peers: BTreeMap<Name, Vec<IpAddr>>,
    /// The backends that the operator has taken out of service, whether or not they are listed now.
    pub drained: BTreeSet<SocketAddr>,
}

impl Applied {
    /// Replaces what `source` supplies, or changes nothing.
    pub fn replace(
        &mut self,
        source: &Name,
        services: Vec<Service>,
        peers: Vec<IpAddr>,
    ) -> Result<()> {
        self.sources.replace(source, services)?;
        self.peers.insert(source.clone(), peers);
        self.peers.retain(|_, peers| !peers.is_empty());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn service(name: &str, frontend: &str) -> Vec<Service> {
        vec![
            serde_json::from_value(
                serde_json::json!({"name": name, "frontends": [frontend], "backends": []}),
            )
            .unwrap(),
        ]
    }

    fn names(sources: &Sources) -> Vec<String> {
        sources.iter().map(|owned| format!("{}/{}", owned.source, owned.service.name)).collect()
    }

    #[test]
    fn a_source_replaces_only_its_own() {
        let mut sources = Sources::default();
        sources.replace(&Name::fixed("a"), service("one", "192.0.2.1:1")).unwrap();
        sources.replace(&Name::fixed("b"), service("one", "192.0.2.1:2")).unwrap();
        sources.replace(&Name::fixed("a"), service("two", "192.0.2.1:1")).unwrap();
        assert_eq!(names(&sources), ["a/two", "b/one"]);
    }

    #[test]
    fn the_earlier_claim_keeps_a_frontend() {
        let mut sources = Sources::default();
        sources.replace(&Name::fixed("b"), service("first", "192.0.2.1:1")).unwrap();
        let error = sources.replace(&Name::fixed("a"), service("second", ":1")).unwrap_err();
        assert_eq!(
            error.to_string(),
            "service `second`: the frontend :1 is taken by service `first` of source `b`"
        );
        assert_eq!(names(&sources), ["b/first"]);
    }

    #[test]
    fn the_id_is_a_stored_format() {
        assert_eq!(
            Owned { source: &config(), service: &service("api", ":1")[0] }.id(),
            10_633_432_144_503_802_146
        );
    }
}
