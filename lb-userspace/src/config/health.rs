//! A service's `health` block.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, ensure};
use hyper::http::uri::PathAndQuery;
use serde::{Deserialize, Serialize};

use super::values::{Bounded, Limit, Period, Port, flag, keywords, trimmed, trimmed_option};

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
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct HealthCheck {
    pub kind: ProbeKind,
    #[serde(deserialize_with = "trimmed")]
    pub path: String,
    /// `None` means the backend's own.
    pub port: Option<Port>,
    /// `None` leaves it to the profile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interval: Option<Period>,
    pub timeout: Period,
    pub rise: Bounded<1, 100>,
    pub fall: Bounded<1, 100>,
    pub reset_after: Option<Limit>,
    #[serde(skip_serializing_if = "is_never")]
    pub evict_after: Option<Limit>,
    #[serde(deserialize_with = "trimmed_option")]
    pub ca: Option<PathBuf>,
    #[serde(deserialize_with = "trimmed_option")]
    pub cert: Option<PathBuf>,
    #[serde(deserialize_with = "trimmed_option")]
    pub key: Option<PathBuf>,
    #[serde(deserialize_with = "trimmed_option")]
    pub token_file: Option<PathBuf>,
    #[serde(deserialize_with = "trimmed_option")]
    pub kubeconfig: Option<PathBuf>,
    /// Whether 401 and 403 mean alive even though there are credentials.
    #[serde(deserialize_with = "flag", skip_serializing_if = "std::ops::Not::not")]
    pub accept_denial: bool,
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
            accept_denial: false,
        }
    }
}

impl HealthCheck {
    /// The check for a service whose own is not known: any server passes it by accepting a connection.
    pub(crate) fn tcp() -> Self {
        Self { kind: ProbeKind::Tcp, ..Self::default() }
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

    /// Whether probes say who they are, so that a 401 or 403 means that something is wrong.
    pub(crate) fn has_credentials(&self) -> bool {
        self.cert.is_some() || self.token_file.is_some() || self.kubeconfig.is_some()
    }

    /// Whether probes need a file.
    pub(crate) fn names_files(&self) -> bool {
        self.ca.is_some() || self.has_credentials()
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
            self.kind == ProbeKind::Https || (self.ca.is_none() && !self.has_credentials()),
            "the health keys `ca`, `cert`, `key`, `token-file` and `kubeconfig` need `kind: https`"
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
