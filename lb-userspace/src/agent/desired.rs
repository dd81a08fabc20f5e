//! What the operator asked for, with every file that it names checked.

use std::{collections::BTreeSet, net::IpAddr, path::Path};

use anyhow::{Context as _, Result};

use crate::{
    agent::connection_log::Log,
    config::{Config, Name, Service, Settings},
    https::{Credentials, Kubeconfig},
    model::sources::{self, Applied},
    replication::Key,
    store::PEER_KEY,
};

#[derive(Clone, Default)]
pub struct Desired {
    pub settings: Settings,
    pub supplied: Applied,
    pub peer_key: Option<Key>,
    /// About the config file.
    pub warnings: Vec<String>,
}

impl Desired {
    pub fn set_config(&mut self, config: Config, state_dir: &Path) -> Result<()> {
        config.settings.connection_log.as_deref().map_or(Ok(()), Log::check)?;
        self.peer_key = config.settings.peer_key_file.as_deref().map(Key::read).transpose()?;
        self.set_source(&sources::config(), config.services.unwrap_or_default(), Vec::new())?;
        (self.settings, self.warnings) = (config.settings, config.warnings);
        self.read_default_key(state_dir)
    }

    /// Unless the config names a key, takes the one that the charm may have left.
    pub fn read_default_key(&mut self, state_dir: &Path) -> Result<()> {
        if self.settings.peer_key_file.is_none() {
            let path = state_dir.join(PEER_KEY);
            self.peer_key = path.exists().then(|| Key::read(&path)).transpose()?;
        }
        Ok(())
    }

    /// The apilb nodes that the config and the sources name, perhaps with this one.
    pub fn peers(&self) -> BTreeSet<IpAddr> {
        self.supplied.peers.values().flatten().chain(&self.settings.peers).copied().collect()
    }

    pub fn set_source(
        &mut self,
        source: &Name,
        services: Vec<Service>,
        peers: Vec<IpAddr>,
    ) -> Result<()> {
        for service in &services {
            check_files(service).with_context(|| format!("service `{}`", service.name))?;
        }
        self.supplied.replace(source, services, peers)
    }
}

fn check_files(service: &Service) -> Result<()> {
    service.checks().try_for_each(|check| Credentials::of(check).map(drop))?;
    service
        .endpoint_slices
        .iter()
        .try_for_each(|slices| Kubeconfig::load(&slices.kubeconfig).map(drop))
}
