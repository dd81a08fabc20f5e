//! Who owns which service.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use lb_common::{
    hash,
    layout::{MAX_ALLOWED, MAX_BACKENDS, MAX_FRONTENDS},
};
use serde::{Deserialize, Serialize};

use crate::config::{Backend, Name, Service};

/// The source of the services in the config file or on the command line.
pub(crate) fn config() -> Name {
    Name::fixed("config")
}

/// The source of the services that were rebuilt from the datapath, since their stored form could
/// not be read. They yield their frontends to any other source.
pub(crate) const RECOVERED: &str = "recovered";

/// [`RECOVERED`] as a name.
pub(crate) fn recovered() -> Name {
    Name::fixed(RECOVERED)
}

/// What the maps know a service by. Never 0, and the same in every release.
pub(crate) fn service_id(source: &Name, service: &Name) -> u64 {
    let kept = || u64::from_str_radix(service.to_string().strip_prefix("service-")?, 16).ok();
    let kept = (*source == recovered()).then(kept).flatten();
    kept.unwrap_or_else(|| hash::text(&format!("{source}\0{service}"))).max(1)
}

/// The name under which a recovered service keeps its id, and with it its connections and counts.
pub(crate) fn recovered_name(id: u64) -> Name {
    format!("service-{id:016x}").parse().expect("that is a valid name")
}

/// A service and its owner.
#[derive(Clone, Copy)]
pub(crate) struct Owned<'a> {
    pub source: &'a Name,
    pub service: &'a Service,
}

impl Owned<'_> {
    pub(crate) fn id(self) -> u64 {
        service_id(self.source, &self.service.name)
    }
}

/// All services. No two of them claim one frontend.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Sources(BTreeMap<Name, Vec<Service>>);

impl Sources {
    /// Replaces the services of `source`, or changes nothing.
    pub(crate) fn replace(&mut self, source: &Name, services: Vec<Service>) -> Result<()> {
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
        if let Some(recovered) = self.0.get_mut(&recovered()) {
            for service in recovered.iter_mut() {
                service.frontends.retain(|&own| !services.iter().any(|new| new.claims(own)));
            }
            let is_back = |name| {
                let id = service_id(&self::recovered(), name);
                services.iter().any(|new| service_id(source, &new.name) == id)
            };
            *recovered = (recovered.iter())
                .filter(|service| !service.frontends.is_empty() && !is_back(&service.name))
                .cloned()
                .collect();
        }
        self.0.insert(source.clone(), services);
        self.0.retain(|_, services| !services.is_empty());
        Ok(())
    }

    /// Checks that no other source has one of the service's frontends.
    pub(crate) fn check_frontends(&self, source: &Name, service: &Service) -> Result<()> {
        let yielding = recovered();
        for other in self.iter().filter(|other| ![source, &yielding].contains(&other.source)) {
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

    pub(crate) fn iter(&self) -> impl Iterator<Item = Owned<'_>> {
        self.0.iter().flat_map(|(source, services)| {
            services.iter().map(move |service| Owned { source, service })
        })
    }

    /// The services of one source.
    pub(crate) fn of(&self, source: &Name) -> &[Service] {
        self.0.get(source).map_or(&[], Vec::as_slice)
    }

    /// A copy in which each service has other backends.
    pub(crate) fn with_backends(&self, backends: impl Fn(Owned) -> Vec<Backend>) -> Self {
        let mut copy = self.clone();
        for (source, services) in &mut copy.0 {
            for service in services {
                service.backends = backends(Owned { source, service });
            }
        }
        copy
    }

    /// The services that came by `apply`, which nothing else would bring back after a restart.
    pub(crate) fn applied(&self) -> BTreeMap<Name, Vec<Service>> {
        let mut applied = self.0.clone();
        applied.remove(&config());
        applied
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
    fn a_recovered_service_yields_its_frontend() {
        let mut sources = Sources::default();
        let both = [service("one", "192.0.2.1:1"), service("two", "192.0.2.1:2")].concat();
        sources.replace(&recovered(), both).unwrap();
        sources.replace(&Name::fixed("a"), service("api", ":1")).unwrap();
        assert_eq!(names(&sources), ["a/api", "recovered/two"]);
    }

    #[test]
    fn a_recovered_service_keeps_its_id_until_the_real_one_is_back() {
        let (mut sources, team) = (Sources::default(), Name::fixed("team"));
        let id = service_id(&team, &Name::fixed("api"));
        sources.replace(&recovered(), service(&recovered_name(id).to_string(), ":1")).unwrap();
        assert_eq!(sources.iter().map(Owned::id).collect::<Vec<_>>(), [id]);
        sources.replace(&team, service("api", ":2")).unwrap();
        assert_eq!(names(&sources), ["team/api"]);
    }

    #[test]
    fn the_id_is_a_stored_format() {
        assert_eq!(
            Owned { source: &config(), service: &service("api", ":1")[0] }.id(),
            10_633_432_144_503_802_146
        );
    }
}
