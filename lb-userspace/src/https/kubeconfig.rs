//! The current context of a kubeconfig.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use hyper::Uri;
use rustls::pki_types::ServerName;
use serde::{Deserialize, de::IgnoredAny};

use super::{Credentials, Material};
use crate::config::input::{self, Input};

/// Where the kubelet puts a pod's credentials.
const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Document {
    current_context: Option<String>,
    clusters: Option<Vec<Named<Cluster>>>,
    users: Option<Vec<Named<User>>>,
    contexts: Option<Vec<Named<Context>>>,
}

#[derive(Deserialize)]
struct Named<T> {
    name: String,
    #[serde(alias = "cluster", alias = "user", alias = "context")]
    value: T,
}

#[derive(Deserialize)]
struct Context {
    cluster: String,
    user: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Cluster {
    server: String,
    certificate_authority: Option<PathBuf>,
    certificate_authority_data: Option<String>,
    tls_server_name: Option<String>,
    #[serde(default)]
    insecure_skip_tls_verify: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct User {
    client_certificate: Option<PathBuf>,
    client_certificate_data: Option<String>,
    client_key: Option<PathBuf>,
    client_key_data: Option<String>,
    token: Option<String>,
    #[serde(rename = "tokenFile")]
    token_file: Option<PathBuf>,
    #[serde(alias = "auth-provider")]
    exec: Option<IgnoredAny>,
}

/// How to reach an API.
pub(crate) struct Kubeconfig {
    /// An address without brackets, or a name.
    pub host: String,
    pub port: u16,
    /// What comes before `/apis` in a path.
    pub prefix: String,
    /// What the server's certificate must name.
    pub server_name: ServerName<'static>,
    pub credentials: Credentials,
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
        let file = |name| Material::read(&Path::new(SERVICE_ACCOUNT).join(name)).map(Some);
        Ok(Self {
            port: port.parse().context("KUBERNETES_SERVICE_PORT is no port")?,
            prefix: String::new(),
            server_name: host.clone().try_into().context("KUBERNETES_SERVICE_HOST is no host")?,
            credentials: Credentials::new(file("ca.crt")?, None, file("token")?)?,
            host,
        })
    }

    fn parse(input: &Input) -> Result<Self> {
        let document: Document = input::yaml(&input.text)?;
        let current = document
            .current_context
            .filter(|name| !name.is_empty())
            .context("it has no current-context")?;
        let context = named(document.contexts, "context", &current)?;
        let cluster = named(document.clusters, "cluster", &context.cluster)?;
        let user = named(document.users, "user", &context.user)?;
        ensure!(
            user.exec.is_none(),
            "its user needs a plugin, which apilb does not run; give it a certificate or a token"
        );

        let file = |path: Option<PathBuf>| {
            path.map(|path| Material::read(&input.directory.join(path))).transpose()
        };
        let either = |key: &str, data: Option<String>, path| {
            let Some(data) = data else { return file(path) };
            let origin = format!("{key}-data");
            let bytes = BASE64_STANDARD.decode(data.split_whitespace().collect::<String>());
            Ok(Some(Material {
                bytes: bytes.ok().with_context(|| format!("{origin} is not base64"))?,
                origin,
            }))
        };
        let ca = either(
            "certificate-authority",
            cluster.certificate_authority_data,
            cluster.certificate_authority,
        )?;
        ensure!(
            ca.is_some() || cluster.insecure_skip_tls_verify,
            "its cluster has no certificate-authority"
        );
        let cert =
            either("client-certificate", user.client_certificate_data, user.client_certificate)?;
        let key = either("client-key", user.client_key_data, user.client_key)?;
        ensure!(
            cert.is_some() == key.is_some(),
            "client-certificate and client-key need each other"
        );
        let inline_token =
            user.token.map(|token| Material { origin: "token".to_owned(), bytes: token.into() });

        let server = cluster
            .server
            .parse::<Uri>()
            .ok()
            .filter(|server| server.scheme_str() == Some("https"));
        let server = server
            .with_context(|| format!("the server {:?} is not an https URL", cluster.server))?;
        let host = server.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        Ok(Self {
            port: server.port_u16().unwrap_or(443),
            prefix: server.path().trim_end_matches('/').to_owned(),
            server_name: cluster
                .tls_server_name
                .unwrap_or_else(|| host.clone())
                .try_into()
                .context("the server's name is invalid")?,
            credentials: Credentials::new(
                ca,
                cert.zip(key),
                file(user.token_file)?.or(inline_token),
            )?,
            host,
        })
    }
}

fn named<T>(list: Option<Vec<Named<T>>>, kind: &str, name: &str) -> Result<T> {
    let found = list.into_iter().flatten().find(|entry| entry.name == name);
    Ok(found.with_context(|| format!("it has no {kind} named {name:?}"))?.value)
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
        assert_eq!(config.credentials.authorization.unwrap(), "Bearer secret");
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
            ("verify: true", "verify: false", "no certificate-authority"),
            ("https:", "http:", "not an https URL"),
        ];
        for (right, wrong, cause) in cases {
            let error = format!("{:#}", parse(&TEXT.replace(right, wrong)).err().unwrap());
            assert!(error.contains(cause), "{error}");
        }
    }
}
