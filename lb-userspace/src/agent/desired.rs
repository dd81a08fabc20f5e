//! What the operator asked for, with every file that it names checked.

use std::{collections::BTreeSet, net::IpAddr, path::Path};

use anyhow::{Context as _, Result};

use super::connection_log::Log;
use crate::{
    config::{BackendAddress, Config, Frontend, Service, Settings},
    datapath::Maps,
    https::{self, Credentials, Kubeconfig},
    model::{Answers, applied::Applied, sources},
    replication::Key,
    store::{self, PEER_KEY, StateDir},
    worker::Worker,
};

#[derive(Clone, Default)]
pub(super) struct Desired {
    pub settings: Settings,
    pub applied: Applied,
    pub peer_key: Option<Key>,
    /// About the config file.
    pub warnings: Vec<String>,
    /// What is to be said of damaged state files, as of the last apply or reload.
    pub damage: Vec<String>,
    /// How often the config has been loaded.
    pub loads: u32,
}

/// A config whose files have been read.
pub(super) struct CheckedConfig {
    config: Config,
    peer_key: Option<Key>,
    damage: Vec<String>,
}

impl CheckedConfig {
    /// Reads every file that `config` names, which may block.
    pub(super) fn new(config: Config, state_dir: &Path) -> Result<Self> {
        config.settings.connection_log.as_deref().map_or(Ok(()), Log::check)?;
        let peer_key = match &config.settings.peer_key_file {
            Some(path) => Some(Key::read(path)?),
            None => default_key(state_dir)?,
        };
        check_files(config.services.as_deref().unwrap_or_default())?;
        Ok(Self { config, peer_key, damage: store::damaged_copies(state_dir) })
    }

    pub(super) fn has_services(&self) -> bool {
        self.config.services.is_some()
    }
}

impl Desired {
    /// Joins the config with what was applied. That came earlier, so it keeps its frontends. Also
    /// returns the stored answers, unless they are lost.
    pub(super) fn at_start(
        mut config: Config,
        state_dir: &StateDir,
    ) -> Result<(Self, Option<Answers>)> {
        let ((applied, damage), answers) = (state_dir.load()?, state_dir.load_answers());
        if let Some(services) = &mut config.services {
            services.retain(|service| {
                let clash = applied.sources.check_frontends(&sources::config(), service).err();
                let warning = |clash| format!("{clash}; it is left out until a reload");
                config.warnings.extend(clash.as_ref().map(warning));
                clash.is_none()
            });
        }
        let mut this = Self { applied, ..Self::default() };
        this.set_config(CheckedConfig::new(config, state_dir.path())?)?;
        let has_look_ups = this.applied.sources.iter().any(|owned| owned.service.has_look_ups());
        let lost = answers.as_ref().err().filter(|_| has_look_ups);
        this.damage.extend(damage.into_iter().chain(lost.map(|error| format!("{error:#}"))));
        Ok((this, answers.ok()))
    }

    pub(super) fn set_config(
        &mut self,
        CheckedConfig { config, peer_key, damage }: CheckedConfig,
    ) -> Result<()> {
        self.applied.replace(
            &sources::config(),
            config.services.unwrap_or_default(),
            Vec::new(),
        )?;
        (self.settings, self.warnings, self.peer_key, self.damage) =
            (config.settings, config.warnings, peer_key, damage);
        self.loads = self.loads.wrapping_add(1);
        Ok(())
    }

    /// Takes over from the datapath the services whose stored form could not be read, and stores them.
    pub(super) fn recover(&mut self, maps: &Maps, store: &Worker<StateDir>) -> Result<()> {
        let Applied { sources, unknown, drained, .. } = &mut self.applied;
        if !unknown.has_lost(|_| true) {
            return Ok(());
        }
        let mut recovered = sources.of(&sources::recovered()).to_vec();
        for mut service in maps.recover_services()? {
            let id = sources::service_id(&sources::recovered(), &service.name);
            let is_claimed =
                |frontend: Frontend| sources.iter().any(|owned| owned.service.claims(frontend));
            service.frontends.retain(|&frontend| !is_claimed(frontend));
            let is_known = sources.iter().any(|owned| owned.id() == id);
            if is_known || service.frontends.is_empty() || !unknown.has_lost(|lost| lost == id) {
                continue;
            }
            // The maps show a drain as a weight of 0. As a drain it outlasts the next apply.
            for backend in service.backends.iter_mut().filter(|backend| backend.weight.0 == 0) {
                let BackendAddress::Ip(address) = backend.address else { continue };
                drained.extend(unknown.needs_recovery.then_some(address));
                backend.weight.0 = drained.contains(&address).into();
            }
            recovered.push(service);
        }
        sources
            .replace(&sources::recovered(), recovered)
            .context("cannot take over the services that the datapath has; they keep forwarding")?;
        unknown.needs_recovery = false;
        let applied = self.applied.clone();
        // If this fails, the next start finds the file as this one did.
        store.submit(move |state_dir| {
            state_dir.save(&applied).unwrap_or_else(|error| log::error!("{error:#}"));
        });
        Ok(())
    }

    /// The apilb nodes that the config and the sources name, perhaps with this one.
    pub(super) fn peers(&self) -> BTreeSet<IpAddr> {
        self.applied.peers.values().flatten().chain(&self.settings.peers).copied().collect()
    }

    /// A line for each part of the stored state that was not understood.
    pub(super) fn not_understood(&self) -> Vec<String> {
        let recovered = (!self.applied.sources.of(&sources::recovered()).is_empty()).then(|| {
            format!(
                "applied.json: the services of source `{}` stand in for some that could not be read. They were rebuilt from the datapath, and are probed by TCP only; apply the real ones again, and remove any that is left with `services: []`",
                sources::RECOVERED
            )
        });
        let notes = self.applied.unknown.notes(store::KNOWN_VERSION);
        self.damage.iter().cloned().chain(notes).chain(recovered).collect()
    }
}

/// Reads the key that the charm may have left in the state directory.
pub(super) fn default_key(state_dir: &Path) -> Result<Option<Key>> {
    let path = state_dir.join(PEER_KEY);
    path.exists().then(|| Key::read(&path)).transpose()
}

/// Reads every file that the services name, which may block. A kubeconfig need not exist, since a node
/// gets it by joining a cluster, for which it needs apilb. The status warns until then.
pub(super) fn check_files(services: &[Service]) -> Result<()> {
    services.iter().try_for_each(|service| {
        let paths = service.endpoint_slices.iter().map(|slices| slices.kubeconfig.as_deref());
        let kubeconfigs = paths.filter_map(|path| {
            let error = Kubeconfig::load_or_in_cluster(path).err()?;
            (path.is_none() || !https::is_missing_file(&error)).then_some(error)
        });
        let checks = service.checks().filter_map(|check| Credentials::of_or_anonymous(check).err());
        let error = checks.chain(kubeconfigs).next();
        error.map_or(Ok(()), Err).with_context(|| format!("service `{}`", service.name))
    })
}
