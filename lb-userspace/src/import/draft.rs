//! A service as either reader understood it, and the notes that they take.

use std::{collections::BTreeSet, fmt::Display};

use serde_json::Value;

use super::clients::Clients;
use crate::config::{
    Algorithm, Backend, BackendAddress, Bounded, Frontend, HealthCheck, Name, Prefix, ProbeKind,
    Service,
};

#[derive(Default)]
pub(super) struct Notes {
    lines: Vec<String>,
    needless: BTreeSet<String>,
}

impl Notes {
    /// Never pass a directive's arguments, which may be a password.
    pub(super) fn add(&mut self, place: &str, text: impl Display) {
        self.lines.push(format!("{place}: {text}"));
    }

    pub(super) fn not_carried(&mut self, place: &str, keyword: &str) {
        self.add(place, format_args!("`{keyword}` is not carried over"));
    }

    /// For what only tunes a proxy.
    pub(super) fn needless(&mut self, keyword: &str) {
        self.needless.insert(keyword.to_owned());
    }

    pub(super) fn into_lines(mut self) -> Vec<String> {
        if !self.needless.is_empty() {
            self.lines.push(format!(
                "left out, since apilb has no use for them: {}",
                Vec::from_iter(self.needless).join(", ")
            ));
        }
        self.lines
    }
}

pub(super) struct Draft {
    pub place: String,
    pub name: String,
    pub frontends: Vec<Frontend>,
    pub backends: Vec<Backend>,
    pub algorithm: Algorithm,
    pub sticky: bool,
    pub allow: Clients,
    pub health: HealthCheck,
    /// Whether the proxy itself spoke TLS with clients, and with backends.
    pub tls: [bool; 2],
}

impl Draft {
    /// Both proxies go round robin unless told otherwise.
    pub(super) fn new(place: &str, name: &str) -> Self {
        Self {
            place: place.to_owned(),
            name: name.to_owned(),
            frontends: Vec::new(),
            backends: Vec::new(),
            algorithm: Algorithm::RoundRobin,
            sticky: false,
            allow: Clients::everyone(),
            health: HealthCheck { kind: ProbeKind::Tcp, ..HealthCheck::default() },
            tls: [false; 2],
        }
    }

    /// `host` has no brackets, and may be a wildcard.
    pub(super) fn listen(&mut self, place: &str, host: &str, port: &str, notes: &mut Notes) {
        let written = match host {
            "" | "*" | "0.0.0.0" | "::" => format!(":{port}"),
            _ if host.contains(':') => format!("[{host}]:{port}"),
            _ => format!("{host}:{port}"),
        };
        match written.parse::<Frontend>() {
            Ok(new @ Frontend::Exact(_)) if self.frontends.iter().any(|old| old.overlaps(new)) => {}
            Ok(new) => {
                self.frontends.retain(|old| !old.overlaps(new));
                self.frontends.push(new);
            }
            Err(problem) => {
                notes
                    .add(place, format_args!("a listening address is not carried over: {problem}"));
            }
        }
    }

    pub(super) fn serve(
        &mut self,
        place: &str,
        host: &str,
        port: &str,
        (weight, backup): (u32, bool),
        notes: &mut Notes,
    ) {
        let port = port.parse().map_err(|_| format!("{port:?} is not a port"));
        let weight = Bounded(weight.min(1000));
        match port.and_then(|port| BackendAddress::new(host, port)) {
            Ok(address) => match self.backends.iter_mut().find(|known| known.address == address) {
                Some(known) => known.weight.0 = (known.weight.0 + weight.0).min(1000),
                None => self.backends.push(Backend { address, weight, backup }),
            },
            Err(problem) => {
                notes.add(place, format_args!("a server is not carried over: {problem}"));
            }
        }
    }

    /// Narrows `allow`. `None` stands for a rule that it cannot express.
    pub(super) fn restrict(
        &mut self,
        place: &str,
        keyword: &str,
        admitted: Option<Clients>,
        notes: &mut Notes,
    ) {
        self.allow = admitted.and_then(|admitted| self.allow.and(&admitted)).unwrap_or_else(|| {
            let name = &self.name;
            notes.add(place, format_args!("the access rule `{keyword}` is not carried over, so `{name}` admits nobody until you fill in `allow`"));
            Clients::default()
        });
    }

    pub(super) fn finish(self, earlier: &[Service], notes: &mut Notes) -> Option<Service> {
        let (place, name) = (self.place.clone(), self.name.clone());
        let [with_clients, with_backends] = self.tls;
        let service = match self.into_service(earlier) {
            _ if with_clients != with_backends => {
                Err("only one side of it uses TLS, and apilb passes bytes through".to_owned())
            }
            service => service,
        };
        let service = service
            .inspect_err(|why| notes.add(&place, format_args!("`{name}` is left out: {why}")))
            .ok()?;
        if with_clients {
            notes.add(
                &place,
                "TLS now passes through, so each backend's certificate must name the frontends",
            );
        }
        if service.addresses().any(|backend| backend.port() == 6443)
            && (service.health.kind, &*service.health.path) != (ProbeKind::Https, "/readyz")
        {
            notes.add(&place, format_args!("if `{name}` leads to apiservers, remove its `health`: the default asks /readyz, and so notices a shutdown in time"));
        }
        if !service.is_exposed() {
            notes.add(&place, "if every node of a cluster gets this config, add `profile: worker`");
        }
        // Its own notes say why a service admits nobody.
        for warning in (Service { allow: None, ..service.clone() }).warnings() {
            notes.add(&place, warning);
        }
        Some(service)
    }

    fn into_service(self, earlier: &[Service]) -> Result<Service, String> {
        if self.backends.is_empty() {
            return Err("it has no backend".to_owned());
        }
        let mut name: Name = self.name.trim().parse()?;
        if earlier.iter().any(|other| other.name == name) {
            name = format!("{name}-{}", earlier.len() + 1).parse()?;
        }
        let service = Service {
            backends: self.backends,
            algorithm: self.algorithm,
            sticky: self.sticky,
            allow: (self.allow != Clients::everyone())
                .then(|| self.allow.networks().iter().copied().map(Prefix).collect()),
            health: self.health,
            ..Service::new(name, self.frontends, Vec::new())
        };
        service.validate(earlier).map_err(|error| error.root_cause().to_string()).map(|()| service)
    }
}

/// An entry of `services`, without the defaults.
pub(super) fn yaml(service: &Service) -> String {
    // YAML takes JSON's strings, but for a few characters that a name may have.
    let quoted = |text: &dyn Display| {
        Value::from(text.to_string())
            .to_string()
            .replace(['\u{2028}', '\u{2029}', '\u{feff}', '\u{fffe}', '\u{ffff}'], "_")
    };
    let list = |items: Vec<String>| format!("[{}]", items.join(", "));
    let mut lines = vec![
        format!("name: {}", quoted(&service.name)),
        format!(
            "frontends: {}",
            list(service.frontends.iter().map(|frontend| quoted(frontend)).collect())
        ),
        "backends:".to_owned(),
    ];
    lines.extend(service.backends.iter().map(|Backend { address, weight, backup }| {
        let weight = if weight.0 == 1 { String::new() } else { format!(", weight: {}", weight.0) };
        match weight + if *backup { ", backup: true" } else { "" } {
            options if options.is_empty() => format!("  - {}", quoted(address)),
            options => format!("  - {{address: {}{options}}}", quoted(address)),
        }
    }));
    lines.push(if service.sticky {
        "sticky: true".to_owned()
    } else {
        format!("algorithm: {}", service.algorithm)
    });
    lines.extend(service.allow.iter().map(|allow| {
        format!("allow: {}", list(allow.iter().map(|prefix| quoted(prefix)).collect()))
    }));
    let (health, default) =
        (serde_json::json!(service.health), serde_json::json!(HealthCheck::default()));
    let changed =
        health.as_object().into_iter().flatten().filter(|(key, value)| default[key] != **value);
    let changed: Vec<_> = changed
        .map(|(key, value)| {
            match value
                .as_str()
                .filter(|text| text.bytes().all(|byte| byte.is_ascii_alphanumeric()))
            {
                Some(word) => format!("{key}: {word}"),
                None => format!("{key}: {value}"),
            }
        })
        .collect();
    lines.extend((!changed.is_empty()).then(|| format!("health: {{{}}}", changed.join(", "))));
    format!("  - {}\n", lines.join("\n    "))
}
