//! Commands that only read a file.

use std::path::Path;

use anyhow::Result;

use super::output::{count, done};
use crate::{
    config::{Config, input::Input},
    import::{self, Imported},
    model::sources::{self, Sources},
};

pub(super) fn check(file: &Path, print: bool) -> Result<()> {
    let config = Config::load(file)?;
    let services = config.services.as_deref().unwrap_or_default();
    Sources::default().replace(&sources::config(), services.to_vec())?;
    if print {
        return done(config.all_warnings(), config.to_yaml());
    }
    let frontends = count(services.iter().map(|service| service.frontends.len()).sum(), "frontend");
    let backends = count(services.iter().map(|service| service.backends.len()).sum(), "backend");
    done(
        config.all_warnings(),
        format!("valid: {}, {frontends}, {backends}", count(services.len(), "service")),
    )
}

pub(super) fn import(file: &Path) -> Result<()> {
    let Imported { config, notes } = import::import(&Input::read(file)?)?;
    done(notes, config.trim_end())
}
