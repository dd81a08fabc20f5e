//! A service's `endpoint-slices` block.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::values::{trimmed, trimmed_option};

/// Takes a service's backends from those of a Kubernetes service.
#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(crate) struct EndpointSlices {
    /// The credentials for the API. By default, the service account of the pod that the agent runs in.
    #[serde(default, deserialize_with = "trimmed_option", skip_serializing_if = "Option::is_none")]
    pub kubeconfig: Option<PathBuf>,
    /// The Kubernetes service, as `NAMESPACE/NAME`.
    #[serde(default = "apiservers", deserialize_with = "trimmed")]
    pub service: String,
    /// The name of its port. By default, the first for TCP.
    #[serde(default, deserialize_with = "trimmed_option")]
    pub port: Option<String>,
}

fn apiservers() -> String {
    "default/kubernetes".to_owned()
}

impl EndpointSlices {
    pub(crate) fn namespace_and_name(&self) -> (&str, &str) {
        self.service.split_once('/').unwrap_or_default()
    }

    pub(super) fn validate(&self) -> Result<()> {
        let is_label = |part: &str| {
            !part.is_empty()
                && part.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        };
        let (namespace, name) = self.namespace_and_name();
        ensure!(
            is_label(namespace) && is_label(name),
            "{:?} is not NAMESPACE/NAME, such as default/kubernetes",
            self.service
        );
        Ok(())
    }
}
