//! A service's `health` block.

use std::{
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use anyhow::{Result, ensure};
use hyper::http::uri::PathAndQuery;
use rustls::pki_types::ServerName;
use serde::{Deserialize, Serialize};

use super::{
    Profile,
    values::{Bounded, Limit, Period, Port, as_text, flag, keywords, trimmed, trimmed_option},
};

keywords! {
    /// What a probe does.
    pub enum ProbeKind {
        #[default]
        Https = "https",
        Http = "http",
        Tcp = "tcp",
        None = "none",
    }
}

/// How a service's backends are probed.
#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct HealthCheck {
    /// What a probe does. `tcp` is only a handshake, and `none` counts every backend as up.
    pub kind: ProbeKind,
    /// What a probe asks for. A 2xx answer means up.
    #[serde(deserialize_with = "trimmed")]
    pub path: String,
    /// The port to probe. By default, the backend's own.
    pub port: Option<Port>,
    /// The time between two probes. Default: 250ms, or 30s on a worker.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interval: Option<Period>,
    /// A probe that is unanswered for `fall` times this long takes the backend out.
    pub timeout: Period,
    /// How many probes in a row must pass before a backend is up.
    pub rise: Bounded<1, 100>,
    /// How many probes in a row must fail before a backend ceases to be up.
    pub fall: Bounded<1, 100>,
    /// How long a backend may be silent before its clients are reset, or `never`. Default: 750ms.
    pub reset_after: Option<Limit>,
    /// How long a backend may be other than up before its clients are reset. Default: `never`.
    #[serde(skip_serializing_if = "is_never")]
    pub evict_after: Option<Limit>,
    /// The CA that a backend's certificate must lead to. Without it, any certificate is accepted.
    #[serde(deserialize_with = "trimmed_option")]
    pub ca: Option<PathBuf>,
    /// A client certificate, in PEM.
    #[serde(deserialize_with = "trimmed_option")]
    pub cert: Option<PathBuf>,
    /// That certificate's key.
    #[serde(deserialize_with = "trimmed_option")]
    pub key: Option<PathBuf>,
    /// A file with a bearer token. It needs `ca`.
    #[serde(deserialize_with = "trimmed_option")]
    pub token_file: Option<PathBuf>,
    /// A kubeconfig, in place of `ca`, `cert`, `key` and `token-file`. It need not exist yet.
    #[serde(deserialize_with = "trimmed_option")]
    pub kubeconfig: Option<PathBuf>,
    /// The name that a probe asks for, and that a backend's certificate must have.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server_name: Option<TlsName>,
    /// Whether 401 and 403 mean alive even though there are credentials.
    #[serde(deserialize_with = "flag", skip_serializing_if = "std::ops::Not::not")]
    pub accept_denial: bool,
}

/// A DNS name or an address, as a certificate may have it.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(crate) struct TlsName(pub ServerName<'static>);
as_text!(TlsName);

impl FromStr for TlsName {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.to_owned().try_into().map(Self);
        name.map_err(|_| format!("{text:?} is not a DNS name or an IP address, such as kubernetes"))
    }
}

impl fmt::Display for TlsName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0.to_str())
    }
}

/// The default is not stored, so that an older release can read the file.
#[expect(clippy::ref_option, reason = "serde passes the field")]
fn is_never(limit: &Option<Limit>) -> bool {
    !matches!(limit, Some(Limit::After(_)))
}

impl Default for HealthCheck {
    fn default() -> Self {
        Self {
            kind: ProbeKind::default(),
            path: "/readyz".to_owned(),
            port: None,
            interval: None,
            timeout: Period(Duration::from_millis(300)),
            rise: Bounded(2),
            fall: Bounded(2),
            reset_after: None,
            evict_after: None,
            ca: None,
            cert: None,
            key: None,
            token_file: None,
            kubeconfig: None,
            server_name: None,
            accept_denial: false,
        }
    }
}

impl HealthCheck {
    /// The check for a service whose own is not known: any server passes it by accepting a connection.
    pub(crate) fn tcp() -> Self {
        Self { kind: ProbeKind::Tcp, ..Self::default() }
    }

    /// The time between two probes on this kind of node.
    pub(crate) fn interval_on(&self, profile: Profile) -> Duration {
        let default = match profile {
            Profile::Standard => Duration::from_millis(250),
            Profile::Worker => Duration::from_secs(30),
        };
        self.interval.map_or(default, |period| period.0)
    }

    /// How long a probe may go unanswered before the backend ceases to be up.
    pub(crate) fn fall_timeout(&self) -> Duration {
        self.timeout.0 * self.fall.0
    }

    /// How long the backend may be silent before its connections are reset, unless never.
    pub(crate) fn silence_limit(&self) -> Option<Duration> {
        match self.reset_after {
            None => Some(Duration::from_millis(750)),
            Some(Limit::Never) => None,
            Some(Limit::After(period)) => Some(period.0),
        }
    }

    /// How long the backend may be unready before its connections are reset, unless for ever.
    pub(crate) fn eviction_limit(&self) -> Option<Duration> {
        if let Some(Limit::After(period)) = self.evict_after { Some(period.0) } else { None }
    }

    /// Whether probes need a file.
    pub(crate) fn names_files(&self) -> bool {
        [&self.ca, &self.cert, &self.token_file, &self.kubeconfig].into_iter().any(Option::is_some)
    }

    pub(super) fn validate(&self) -> Result<()> {
        let is_path = self.path.starts_with('/') && self.path.parse::<PathAndQuery>().is_ok();
        ensure!(is_path, "the health `path` {:?} is not a URL path, such as /readyz", self.path);
        ensure!(
            self.cert.is_some() == self.key.is_some(),
            "the health keys `cert` and `key` need each other"
        );
        ensure!(
            self.token_file.is_none() || self.ca.is_some(),
            "the health key `token-file` needs `ca`, or the token would go to whoever answers"
        );
        ensure!(
            self.kind == ProbeKind::Https || (!self.names_files() && self.server_name.is_none()),
            "the health keys `ca`, `cert`, `key`, `token-file`, `kubeconfig` and `server-name` need `kind: https`"
        );
        ensure!(
            self.kubeconfig.is_none() || (self.ca.is_none() && self.cert.is_none()),
            "the health key `kubeconfig` replaces `ca`, `cert`, `key` and `token-file`"
        );
        Ok(())
    }

    pub(super) fn anchor_paths(&mut self, directory: &Path) {
        let paths = [
            &mut self.ca,
            &mut self.cert,
            &mut self.key,
            &mut self.token_file,
            &mut self.kubeconfig,
        ];
        for path in paths.into_iter().flatten() {
            *path = directory.join(&path);
        }
    }
}
