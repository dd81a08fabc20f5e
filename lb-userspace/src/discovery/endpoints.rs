//! The `EndpointSlices` of one Kubernetes service, as a list gives them and a watch changes them.

use std::net::SocketAddr;

use anyhow::{Context as _, Result, bail};
use serde::Deserialize;

#[derive(Deserialize)]
pub(super) struct List {
    #[serde(default)]
    metadata: Metadata,
    items: Vec<Slice>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    resource_version: String,
}

#[derive(Deserialize)]
struct Event {
    r#type: String,
    object: Slice,
}

#[derive(Deserialize)]
struct Slice {
    #[serde(default)]
    metadata: Metadata,
    endpoints: Option<Vec<Endpoint>>,
    ports: Option<Vec<Port>>,
}

#[derive(Deserialize)]
struct Endpoint {
    addresses: Vec<String>,
    #[serde(default)]
    conditions: Conditions,
}

#[derive(Default, Deserialize)]
struct Conditions {
    /// Absent means ready.
    ready: Option<bool>,
}

#[derive(Deserialize)]
struct Port {
    name: Option<String>,
    #[serde(rename = "port")]
    number: Option<u16>,
    protocol: Option<String>,
}

impl List {
    /// The version from which a watch goes on.
    pub(super) fn version(&self) -> &str {
        &self.metadata.resource_version
    }

    /// Takes in one line of a watch. After an error, the slices must be listed anew.
    pub(super) fn apply(&mut self, line: &[u8]) -> Result<()> {
        let Event { r#type: kind, object } =
            serde_json::from_slice(line).context("the API's event cannot be read")?;
        if !["ADDED", "MODIFIED", "DELETED", "BOOKMARK"].contains(&&*kind) {
            bail!("the API has ended the watch");
        }
        self.metadata.resource_version.clone_from(&object.metadata.resource_version);
        if kind != "BOOKMARK" {
            self.items.retain(|slice| slice.metadata.name != object.metadata.name);
            self.items.extend((kind != "DELETED").then_some(object));
        }
        Ok(())
    }

    pub(super) fn ready(&self, port_name: Option<&str>) -> Vec<SocketAddr> {
        let is_wanted = |port: &&Port| {
            port.protocol.as_deref().is_none_or(|protocol| protocol == "TCP")
                && (port_name.is_none() || port.name.as_deref() == port_name)
        };
        let mut found = Vec::new();
        for slice in &self.items {
            let Some(port) =
                slice.ports.iter().flatten().find(is_wanted).and_then(|port| port.number)
            else {
                continue;
            };
            let ready = slice
                .endpoints
                .iter()
                .flatten()
                .filter(|endpoint| endpoint.conditions.ready != Some(false));
            // Only an endpoint's first address has a meaning.
            found.extend(ready.filter_map(|endpoint| {
                Some(SocketAddr::new(endpoint.addresses.first()?.parse().ok()?, port))
            }));
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_the_ready_endpoints_of_the_wanted_port() {
        let ports = serde_json::json!([{"port": 53, "protocol": "UDP"}, {"name": "a", "port": 1}, {"name": "b", "port": 2}]);
        let list: List = serde_json::from_value(serde_json::json!({"items": [
            {"ports": ports, "endpoints": [
                {"addresses": ["192.0.2.1", "192.0.2.9"]},
                {"addresses": ["192.0.2.2"], "conditions": {"ready": false}}]},
            {"ports": ports, "endpoints": [{"addresses": ["2001:db8::1"], "conditions": {"ready": true}}]},
            {"ports": null, "endpoints": null},
        ]}))
        .unwrap();
        let ready = |name| list.ready(name).iter().map(ToString::to_string).collect::<Vec<_>>();
        assert_eq!(ready(None), ["192.0.2.1:1", "[2001:db8::1]:1"]);
        assert_eq!(ready(Some("b")), ["192.0.2.1:2", "[2001:db8::1]:2"]);
        assert!(ready(Some("c")).is_empty());
    }

    #[test]
    fn events_change_the_list_and_its_version() {
        let mut list: List = serde_json::from_str(r#"{"items": []}"#).unwrap();
        let mut after = |kind: &str, name: &str, address: &str, version: &str| {
            let object = serde_json::json!({
                "metadata": {"name": name, "resourceVersion": version},
                "ports": [{"port": 1}],
                "endpoints": [{"addresses": [address]}],
            });
            let line = serde_json::json!({"type": kind, "object": object}).to_string();
            list.apply(line.as_bytes()).ok()?;
            Some(format!("{:?} at {}", list.ready(None), list.version()))
        };
        assert_eq!(after("ADDED", "a", "192.0.2.1", "1").unwrap(), "[192.0.2.1:1] at 1");
        assert_eq!(after("MODIFIED", "a", "192.0.2.2", "2").unwrap(), "[192.0.2.2:1] at 2");
        assert_eq!(
            after("ADDED", "b", "192.0.2.3", "3").unwrap(),
            "[192.0.2.2:1, 192.0.2.3:1] at 3"
        );
        assert_eq!(after("DELETED", "a", "192.0.2.2", "4").unwrap(), "[192.0.2.3:1] at 4");
        assert_eq!(after("BOOKMARK", "", "192.0.2.9", "5").unwrap(), "[192.0.2.3:1] at 5");
        assert_eq!(after("ERROR", "", "192.0.2.9", ""), None);
    }
}
