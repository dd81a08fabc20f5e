//! The current context of a kubeconfig, read as kubectl reads it.
//!
//! kubectl looks only at the entries that the current context names, and takes a key that is absent,
//! null or empty for unset.

use std::{collections::BTreeMap, env, path::Path, sync::Arc};

use anyhow::{Context as _, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use hyper::{Uri, header::HeaderName};
use rustls::pki_types::ServerName;
use serde::{Deserialize, de::IgnoredAny};
use tokio::net::TcpStream;

use super::{Connection, Credentials, Material, proxy, verifier::Trust};
use crate::config::{
    self,
    input::{self, Input},
};

/// Where the kubelet puts a pod's credentials.
const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// A text that is `None` if it is empty.
#[derive(Default, Deserialize)]
#[serde(from = "Option<String>")]
struct Text(Option<String>);

impl From<Option<String>> for Text {
    fn from(text: Option<String>) -> Self {
        Self(text.filter(|text| !text.is_empty()))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Document {
    current_context: Text,
    clusters: Option<Vec<Named<Cluster>>>,
    users: Option<Vec<Named<User>>>,
    contexts: Option<Vec<Named<Context>>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Named<T> {
    name: Text,
    #[serde(alias = "cluster", alias = "user", alias = "context")]
    value: Option<T>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Context {
    cluster: Text,
    user: Text,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Cluster {
    server: Text,
    certificate_authority: Text,
    certificate_authority_data: Text,
    tls_server_name: Text,
    insecure_skip_tls_verify: Option<bool>,
    proxy_url: Text,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct User {
    client_certificate: Text,
    client_certificate_data: Text,
    client_key: Text,
    client_key_data: Text,
    token: Text,
    #[serde(rename = "tokenFile")]
    token_file: Text,
    username: Text,
    password: Text,
    auth_provider: Option<AuthProvider>,
    exec: Option<IgnoredAny>,
    r#as: Text,
    as_uid: Text,
    as_groups: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct AuthProvider {
    config: Option<BTreeMap<String, Text>>,
}

/// How to reach an API.
pub(crate) struct Kubeconfig {
    /// An address without brackets, or a name.
    host: String,
    pub port: u16,
    /// What comes before `/apis` in a path.
    pub prefix: String,
    /// What the server's certificate must name. `None` for plain HTTP.
    pub(super) server_name: Option<ServerName<'static>>,
    pub(super) credentials: Credentials,
    proxy: Option<String>,
}

impl Kubeconfig {
    pub(crate) fn load(path: &Path) -> Result<Self> {
        let input = Input::read(path)?;
        Self::parse(&input).with_context(|| format!("kubeconfig {}", input.name))
    }

    /// With no path, the service account of the pod that this process runs in.
    pub(crate) fn load_or_in_cluster(path: Option<&Path>) -> Result<Self> {
        path.map_or_else(Self::in_cluster, Self::load)
    }

    /// Opens a TCP connection to its server.
    pub(crate) async fn connect(&self) -> Result<TcpStream> {
        let Some(proxy) = &self.proxy else {
            return Ok(TcpStream::connect((self.host.as_str(), self.port)).await?);
        };
        proxy::connect(proxy, format!("https://{}", self.authority()).parse()?).await
    }

    /// Begins to speak with the API, on a connection to its server or to one that stands in for it.
    pub(crate) async fn open(&self, stream: TcpStream) -> Result<Connection> {
        let secure = self.server_name.clone().map(|name| (self.credentials.clone(), name));
        Connection::open(stream, &self.authority(), secure).await
    }

    fn authority(&self) -> String {
        config::authority(&self.host, self.port)
    }

    fn in_cluster() -> Result<Self> {
        let variable = |name| {
            env::var(name).ok().with_context(|| {
                format!(
                    "`endpoint-slices` has no `kubeconfig`, and this is no pod: {name} is not set"
                )
            })
        };
        let (host, port) =
            (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
        let file = |name| Material::read(&Path::new(SERVICE_ACCOUNT).join(name));
        let name = host.clone().try_into().context("KUBERNETES_SERVICE_HOST is no host")?;
        Ok(Self {
            port: port.parse().context("KUBERNETES_SERVICE_PORT is no port")?,
            prefix: String::new(),
            server_name: Some(name),
            credentials: Credentials::new(Some(&file("ca.crt")?), None, Some(&file("token")?))?,
            host,
            proxy: None,
        })
    }

    fn parse(input: &Input) -> Result<Self> {
        let document = input::yaml::<Option<Document>>(&input.text)?.unwrap_or_default();
        let current = document.current_context.0.context("it has no current-context")?;
        let context = named(document.contexts, "context", &current)?;
        let cluster = context.cluster.0.context("its current context names no cluster")?;
        let cluster = named(document.clusters, "cluster", &cluster)?;
        let user = context.user.0.map(|name| named(document.users, "user", &name));
        let (user, files) = (user.transpose()?.unwrap_or_default(), Files(&input.directory));

        let ca = files.either(
            "certificate-authority",
            &cluster.certificate_authority_data,
            &cluster.certificate_authority,
        )?;
        let is_unverified = cluster.insecure_skip_tls_verify == Some(true);
        let server = url(&cluster.server.0.context("its cluster has no server")?)?;
        let host = server.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        let (server_name, credentials) = if server.scheme_str() == Some("https") {
            let name = cluster.tls_server_name.0.unwrap_or_else(|| host.clone());
            let trust = ca.as_ref().map(Trust::of).transpose()?;
            let trust = trust.or_else(|| (!is_unverified).then(Trust::system));
            (
                Some(name.try_into().context("the server's name is invalid")?),
                user.credentials(trust, files)?,
            )
        } else {
            // kubectl sends no credentials without TLS.
            (None, Credentials::new(None, None, None)?)
        };
        Ok(Self {
            port: server.port_u16().unwrap_or(if server_name.is_some() { 443 } else { 80 }),
            prefix: server.path().trim_end_matches('/').to_owned(),
            server_name,
            credentials,
            host,
            proxy: cluster.proxy_url.0,
        })
    }
}

fn url(server: &str) -> Result<Uri> {
    let scheme = if server.contains("://") { "" } else { "http://" };
    let url = format!("{scheme}{server}").parse::<Uri>().ok();
    url.filter(|url| matches!(url.scheme_str(), Some("https" | "http")))
        .with_context(|| format!("the server {server:?} is not an https URL"))
}

impl User {
    fn credentials(self, trust: Option<Arc<Trust>>, files: Files) -> Result<Credentials> {
        let cert = files.either(
            "client-certificate",
            &self.client_certificate_data,
            &self.client_certificate,
        )?;
        let key = files.either("client-key", &self.client_key_data, &self.client_key)?;
        ensure!(cert.is_none() || key.is_some(), "its client-certificate lacks a client-key");
        let needs_plugin = self.exec.is_some() || self.auth_provider.is_some();
        let id_token =
            self.auth_provider.and_then(|provider| provider.config?.remove("id-token")?.0);
        let inline = self.token.0.or(id_token);
        let inline =
            inline.map(|token| Material { origin: "token".to_owned(), bytes: token.into() });
        // The file wins for as long as it can be read.
        let token = match (files.read(&self.token_file), inline) {
            (Ok(None) | Err(_), inline @ Some(_)) => inline,
            (from_file, _) => from_file?,
        };
        let mut credentials = Credentials::trusting(trust, cert.zip(key).as_ref(), token.as_ref())?;
        if let Some(name) = self.username.0.filter(|_| token.is_none()) {
            let pair = format!("{name}:{}", self.password.0.unwrap_or_default());
            credentials.authorize(format!("Basic {}", BASE64_STANDARD.encode(pair)).as_bytes())?;
        }
        if needs_plugin && !credentials.has_identity() {
            bail!(
                "its user needs a plugin, which apilb does not run; give it a certificate or a token"
            );
        }
        let groups =
            self.as_groups.into_iter().flatten().map(|group| ("impersonate-group", Some(group)));
        let own = [("impersonate-user", self.r#as.0), ("impersonate-uid", self.as_uid.0)];
        for (header, value) in own.into_iter().chain(groups) {
            if let Some(value) = value {
                let value = value.try_into().context("it impersonates an invalid name")?;
                credentials.headers.append(HeaderName::from_static(header), value);
            }
        }
        Ok(credentials)
    }
}

/// The directory that a kubeconfig's paths are relative to.
#[derive(Clone, Copy)]
struct Files<'a>(&'a Path);

impl Files<'_> {
    fn read(self, path: &Text) -> Result<Option<Material>> {
        path.0.as_ref().map(|path| Material::read(&self.0.join(path))).transpose()
    }

    /// What `KEY-data` holds, or else the file that `KEY` names.
    fn either(self, key: &str, data: &Text, path: &Text) -> Result<Option<Material>> {
        let Some(data) = &data.0 else { return self.read(path) };
        let origin = format!("{key}-data");
        let bytes = BASE64_STANDARD.decode(data.split_whitespace().collect::<String>());
        let bytes = bytes.ok().with_context(|| format!("{origin} is not base64"))?;
        Ok(Some(Material { origin, bytes }))
    }
}

fn named<T: Default>(list: Option<Vec<Named<T>>>, kind: &str, name: &str) -> Result<T> {
    let found = list.into_iter().flatten().find(|entry| entry.name.0.as_deref() == Some(name));
    Ok(found.with_context(|| format!("it has no {kind} named {name:?}"))?.value.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "
current-context: b
contexts: [{name: a, context: {cluster: x, user: x}}, {name: b, context: {cluster: c, user: u}}]
clusters: [{name: c, cluster: {server: 'https://[2001:db8::1]:6443/proxy/', insecure-skip-tls-verify: true}}]
users: [{name: u, user: {token: secret}}]
";

    fn parse(text: &str) -> Result<Kubeconfig> {
        Kubeconfig::parse(&Input {
            name: String::new(),
            directory: "/nowhere".into(),
            text: text.to_owned(),
        })
    }

    #[test]
    fn reads_the_current_context() {
        let config = parse(TEXT).unwrap();
        assert_eq!((&*config.host, config.port, &*config.prefix), ("2001:db8::1", 6443, "/proxy"));
        assert_eq!(config.credentials.headers["authorization"], "Bearer secret");
    }

    #[test]
    fn says_who_it_is_as_kubectl_does() {
        let cases = [
            ("username: a, password: b", "authorization", "Basic YTpi"),
            ("token: a, tokenFile: gone", "authorization", "Bearer a"),
            ("token: a, exec: {command: login}", "authorization", "Bearer a"),
            ("auth-provider: {name: oidc, config: {id-token: a}}", "authorization", "Bearer a"),
            ("token: a, as: b", "impersonate-user", "b"),
            ("token: a, as: b, as-groups: [c]", "impersonate-group", "c"),
        ];
        for (user, header, value) in cases {
            let config = parse(&TEXT.replace("token: secret", user)).unwrap();
            assert_eq!(config.credentials.headers[header], value, "{user}");
        }
    }

    #[test]
    fn sends_no_token_without_tls() {
        let config = parse(&TEXT.replace("https:", "http:")).unwrap();
        assert!(config.server_name.is_none() && !config.credentials.has_identity());
    }

    #[test]
    fn says_what_it_cannot_use() {
        let cases = [
            ("context: b", "context: a", "no cluster named \"x\""),
            ("token: secret", "exec: {command: login}", "needs a plugin"),
            ("token: secret", "tokenFile: t", "cannot read /nowhere/t"),
            (
                "token: secret",
                "client-certificate-data: '%'",
                "client-certificate-data is not base64",
            ),
            ("user: u}", "user: v}", "no user named \"v\""),
            ("https:", "ftp:", "not an https URL"),
        ];
        for (right, wrong, cause) in cases {
            let error = format!("{:#}", parse(&TEXT.replace(right, wrong)).err().unwrap());
            assert!(error.contains(cause), "{error}");
        }
    }
}
