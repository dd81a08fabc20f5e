//! Commands that change what the running agent does.

use std::{net::IpAddr, path::Path};

use anyhow::{Result, bail, ensure};

use super::output::{count, done};
use crate::{
    api::control::{self, Request},
    config::{Config, Name, Settings, input::Input},
    error, juju,
};

pub(super) fn reload(state_dir: &Path) -> Result<()> {
    done(control::call(state_dir, &Request::Reload)?, "reloaded")
}

pub(super) fn apply(
    state_dir: &Path,
    source: Name,
    addresses: &[IpAddr],
    file: &Path,
) -> Result<()> {
    let input = Input::read(file)?;
    let (services, mut warnings) = if let Some(shown) = juju::show_unit::read(&input, addresses)? {
        shown
    } else {
        ensure!(
            addresses.is_empty(),
            "--frontend-address is only for the output of `juju show-unit`"
        );
        let config = Config::read(&input)?;
        let Some(services) = config.services else {
            bail!(error::with_help(
                "the file has no `services`",
                "to remove all services of the source, write `services: []`"
            ));
        };
        let ignored = (config.settings != Settings::default())
            .then_some("`apply` takes only `services` from the file");
        (services, ignored.into_iter().map(str::to_owned).collect())
    };
    let message = format!("source `{source}` now has {}", count(services.len(), "service"));
    warnings.extend(control::call::<Vec<String>>(
        state_dir,
        &Request::Apply { source, services, peers: Vec::new() },
    )?);
    done(warnings, message)
}
