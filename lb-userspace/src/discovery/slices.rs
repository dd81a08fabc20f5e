//! Lists the ready endpoints of a Kubernetes service.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context as _, Result, ensure};
use serde::Deserialize;
use tokio::{net::TcpStream, time::timeout};

use crate::{
    config::{BackendAddress, EndpointSlices, Frontend, Service},
    https::{Connection, Kubeconfig},
    worker,
};

const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_BODY: usize = 8 << 20;

/// What to list, and the service that it is for.
#[derive(Clone, Eq, Hash, PartialEq)]
pub(super) struct Query {
    pub spec: EndpointSlices,
    frontends: Vec<Frontend>,
    listed: Vec<BackendAddress>,
}

impl Query {
    pub(super) fn of(service: &Service) -> Option<Self> {
        let listed = service.backends.iter().map(|backend| backend.address.clone()).collect();
        Some(Self {
            spec: service.endpoint_slices.clone()?,
            frontends: service.frontends.clone(),
            listed,
        })
    }
}

pub(super) struct Client {
    /// The connection, and the path to ask it for.
    kept: Option<(Connection, String)>,
    last: Vec<SocketAddr>,
}

impl Client {
    /// `last` are the endpoints that were found before.
    pub(super) fn new(last: Vec<SocketAddr>) -> Self {
        Self { kept: None, last }
    }

    pub(super) async fn list(&mut self, query: &Query) -> Result<Vec<SocketAddr>> {
        if let Some((connection, path)) = self.kept.take()
            && let Ok(Ok(found)) = timeout(TIMEOUT, self.ask(connection, path, query)).await
        {
            return Ok(found);
        }
        let path = query.spec.kubeconfig.clone();
        let what = format!("the kubeconfig {}", path.display());
        let api = worker::read_files(what, move || Kubeconfig::load(&path)).await?;
        let first = self.ask_anew(&api, (api.host.as_str(), api.port), query).await;
        // The API may be behind this very service, which does not balance the host's own
        // connections. Its backends must show the same certificate, so they are as safe to ask.
        if first.is_err() && query.frontends.iter().any(|frontend| frontend.port() == api.port) {
            let known = self
                .last
                .iter()
                .copied()
                .map(BackendAddress::Ip)
                .chain(query.listed.iter().cloned());
            for backend in known.map(|backend| backend.to_string()).collect::<Vec<_>>() {
                if let Ok(found) = self.ask_anew(&api, backend, query).await {
                    return Ok(found);
                }
            }
        }
        first
    }

    async fn ask_anew(
        &mut self,
        api: &Kubeconfig,
        server: impl tokio::net::ToSocketAddrs,
        query: &Query,
    ) -> Result<Vec<SocketAddr>> {
        let (namespace, name) = query.spec.namespace_and_name();
        // `resourceVersion=0` is answered from the apiserver's cache, also while etcd stalls.
        let path = format!(
            "{}/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices?labelSelector=kubernetes.io%2Fservice-name%3D{name}&resourceVersion=0",
            api.prefix
        );
        let exchange = async {
            let secure = (api.credentials.clone(), api.server_name.clone());
            let connection =
                Connection::open(TcpStream::connect(server).await?, Some(secure)).await?;
            self.ask(connection, path, query).await
        };
        timeout(TIMEOUT, exchange).await.ok().context("the API does not answer")?
    }

    async fn ask(
        &mut self,
        mut connection: Connection,
        path: String,
        query: &Query,
    ) -> Result<Vec<SocketAddr>> {
        let (status, body) = connection.get(&path, MAX_BODY).await?;
        ensure!(status.is_success(), "the API answers {status}");
        let list: List = serde_json::from_slice(&body.context("the API's answer is cut off")?)
            .context("the API's answer is no list")?;
        let found = list.ready(query.spec.port.as_deref());
        if !found.is_empty() {
            self.last.clone_from(&found);
        }
        self.kept = Some((connection, path));
        Ok(found)
    }
}

#[derive(Deserialize)]
struct List {
    items: Vec<Slice>,
}

#[derive(Deserialize)]
struct Slice {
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
    fn ready(&self, port_name: Option<&str>) -> Vec<SocketAddr> {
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
}
