//! The command that examines the host.

use std::path::Path;

use anyhow::{Result, ensure};

use super::{
    Doctor,
    output::{count, print},
};
use crate::doctor;

pub(super) fn doctor(Doctor { config, json, pins }: &Doctor, state_dir: &Path) -> Result<()> {
    // What a look-up finds is in the report.
    log::set_max_level(log::LevelFilter::Error);
    let report = super::block_on(doctor::examine(config.as_deref(), state_dir, &pins.pin_dir))?;
    print(if *json {
        serde_json::to_string_pretty(&report)?
    } else {
        report.to_string().trim_end().to_owned()
    })?;
    ensure!(report.errors() == 0, "found {}", count(report.errors(), "error"));
    Ok(())
}
