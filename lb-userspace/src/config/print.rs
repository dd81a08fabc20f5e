//! A config as YAML, with every default filled in. Reading that back gives the same behaviour.
//!
//! Each type is taken apart field by field, so that a new key cannot be forgotten here. A key whose
//! default has no spelling is a comment.

use std::{fmt::Display, path::PathBuf};

use super::{
    Backend, Config, EndpointSlices, HealthCheck, Period, Profile, Service, Settings, Vip,
    values::Limit,
};

/// A text as YAML: as it is where that is safe, and else in quotes.
pub(crate) fn scalar(value: impl Display) -> String {
    let text = value.to_string();
    let is_plain =
        |character: char| character.is_ascii_alphanumeric() || "./:_-".contains(character);
    let reads_back =
        || super::input::yaml::<serde_json::Value>(&text).is_ok_and(|read| read == *text);
    // YAML 1.1 takes some IPv6 addresses for numbers in base 60.
    let is_plain = text.chars().all(is_plain) && text.matches(':').count() < 2;
    if is_plain && !text.starts_with([':', '-']) && reads_back() {
        text
    } else {
        serde_json::Value::from(text).to_string()
    }
}

/// Texts as a list on one line.
pub(crate) fn list(values: impl IntoIterator<Item = impl Display>) -> String {
    format!("[{}]", values.into_iter().map(scalar).collect::<Vec<_>>().join(", "))
}

#[derive(Default)]
struct Mapping(Vec<String>);

impl Mapping {
    /// Adds a key whose value is valid YAML as it is.
    fn set(&mut self, key: &str, value: impl Display) {
        self.0.push(format!("{key}: {value}"));
    }

    fn set_or(&mut self, key: &str, value: Option<impl Display>, otherwise: &str) {
        self.0.push(value.map_or(format!("# {key}: {otherwise}"), |it| format!("{key}: {it}")));
    }

    fn set_path(&mut self, key: &str, path: Option<&PathBuf>, otherwise: &str) {
        self.set_or(key, path.map(|path| scalar(path.display())), otherwise);
    }

    fn nest(&mut self, key: &str, inner: Option<Self>) {
        let Some(Self(lines)) = inner else { return self.0.push(format!("# {key}: none")) };
        self.0.push(format!("{key}:"));
        self.0.extend(lines.iter().map(|line| format!("  {line}")));
    }

    /// The first line of each item must be a key.
    fn nest_list(&mut self, key: &str, items: impl ExactSizeIterator<Item = Self>) {
        self.0.push(format!("{key}:{}", if items.len() == 0 { " []" } else { "" }));
        for (index, line) in items.flat_map(|item| item.0.into_iter().enumerate()) {
            self.0.push(format!("  {} {line}", if index == 0 { '-' } else { ' ' }));
        }
    }
}

impl Config {
    pub(crate) fn to_yaml(&self) -> String {
        let mut out = settings(&self.settings);
        match &self.services {
            Some(all) => {
                out.nest_list("services", all.iter().map(|it| service(it, self.settings.profile)));
            }
            None => out.nest("services", None),
        }
        out.0.join("\n")
    }
}

fn settings(settings: &Settings) -> Mapping {
    let Settings {
        profile,
        interfaces,
        datapath,
        max_connections,
        nat_ports,
        nat_addresses,
        local_clients,
        vip: floating,
        peers,
        peer_port,
        peer_key_file,
        metrics,
        connection_log,
    } = settings;
    let mut out = Mapping::default();
    out.set("profile", profile);
    out.set_or("interfaces", interfaces.as_ref().map(list), "chosen by the agent");
    out.set("datapath", datapath);
    out.set("max-connections", max_connections);
    out.set("nat-ports", nat_ports);
    out.set("nat-addresses", list(nat_addresses));
    out.set("local-clients", local_clients);
    out.nest("vip", floating.as_ref().map(vip));
    out.set("peers", list(peers));
    out.set("peer-port", peer_port);
    out.set_path(
        "peer-key-file",
        peer_key_file.as_ref(),
        "peer.key in the state directory, if it exists",
    );
    out.set_or("metrics", metrics.map(scalar), "none");
    out.set_path("connection-log", connection_log.as_ref(), "none");
    out
}

fn vip(vip: &Vip) -> Mapping {
    let Vip { addresses, interface, router_id: _, interval: _ } = vip;
    let mut out = Mapping::default();
    out.set("addresses", list(addresses));
    out.set_or("interface", interface.as_ref().map(scalar), "the one with each address's subnet");
    out.set("router-id", vip.router_id());
    out.set("interval", Period(vip.interval()));
    out
}

fn service(service: &Service, profile: Profile) -> Mapping {
    let Service {
        name,
        frontends,
        backends,
        algorithm,
        sticky,
        slow_start: _,
        allow,
        max_connections_per_client,
        nat_source,
        forwarding,
        own_address,
        prefer_local,
        guard,
        health,
        extra_health,
        endpoint_slices,
    } = service;
    let backend = |Backend { address, weight, backup }: &Backend| {
        Mapping(vec![format!(
            "{{address: {}, weight: {weight}, backup: {backup}}}",
            scalar(address)
        )])
    };
    let mut out = Mapping::default();
    out.set("name", scalar(name));
    out.set("frontends", list(frontends));
    out.nest_list("backends", backends.iter().map(backend));
    out.nest("endpoint-slices", endpoint_slices.as_ref().map(slices));
    out.set("algorithm", algorithm);
    out.set("sticky", sticky);
    out.set("slow-start", service.slow_start());
    out.set_or("allow", allow.as_ref().map(list), "everyone");
    out.set_or("max-connections-per-client", *max_connections_per_client, "no limit");
    out.set("forwarding", forwarding);
    out.set("nat-source", nat_source);
    out.set("own-address", own_address);
    out.set("prefer-local", prefer_local);
    out.set("guard", guard);
    out.nest("health", Some(check(health, profile)));
    out.nest_list("extra-health", extra_health.iter().map(|it| check(it, profile)));
    out
}

fn slices(EndpointSlices { kubeconfig, service, port }: &EndpointSlices) -> Mapping {
    let mut out = Mapping::default();
    out.set("service", scalar(service));
    out.set_or("port", port.as_ref().map(scalar), "the first for TCP");
    out.set_path("kubeconfig", kubeconfig.as_ref(), "the service account of the agent's pod");
    out
}

fn check(check: &HealthCheck, profile: Profile) -> Mapping {
    let HealthCheck {
        kind,
        path,
        port,
        interval: _,
        timeout,
        rise,
        fall,
        reset_after: _,
        evict_after: _,
        ca,
        cert,
        key,
        token_file,
        kubeconfig,
        server_name,
        accept_denial,
    } = check;
    let limit = |limit: Option<_>| limit.map_or(Limit::Never, |time| Limit::After(Period(time)));
    let mut out = Mapping::default();
    out.set("kind", kind);
    out.set("path", scalar(path));
    out.set_or("port", *port, "the backend's");
    out.set("interval", Period(check.interval_on(profile)));
    out.set("timeout", timeout);
    out.set("rise", rise);
    out.set("fall", fall);
    out.set("reset-after", limit(check.silence_limit()));
    out.set("evict-after", limit(check.eviction_limit()));
    let files = [
        ("ca", ca),
        ("cert", cert),
        ("key", key),
        ("token-file", token_file),
        ("kubeconfig", kubeconfig),
    ];
    for (name, path) in files {
        out.set_path(name, path.as_ref(), "none");
    }
    let otherwise = if kubeconfig.is_some() {
        "the name that kubectl would verify, or the backend's address"
    } else {
        "the backend's address"
    };
    out.set_or("server-name", server_name.as_ref().map(scalar), otherwise);
    out.set("accept-denial", accept_denial);
    out
}
