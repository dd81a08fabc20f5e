//! Commands that show what the agent is doing.

use std::path::Path;

use anyhow::Result;

use super::output::print;
use crate::{
    control::{self, Request},
    help,
    status::Status,
};

pub fn status(state_dir: &Path, json: bool) -> Result<()> {
    let status: Status = control::call(state_dir, &Request::Status)?;
    print(if json {
        serde_json::to_string_pretty(&status)?
    } else {
        status.to_string().trim_end().to_owned()
    })?;
    if status.interfaces.is_empty() && !status.services.is_empty() {
        return Err(help::error(
            "the agent is on no interface, so it forwards nothing",
            "name one in `interfaces`",
        ));
    }
    Ok(())
}
