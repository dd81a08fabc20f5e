//! A client certificate from the `certificates` relation, with which probes may read `/readyz`.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use super::{
    model::{CERTIFICATES, Databag, Model, databag},
    response::python_json,
};
use crate::{
    https::{Credentials, Material},
    store::{PRIVATE, replace_file},
};

/// Certificate and key in one file, so that a probe never reads one renewed without the other.
const FILE: &str = "juju-probe.pem";
/// Any user may read `/readyz`, so this one is given no rights.
const USER: &str = "apilb";

#[derive(Deserialize)]
struct Issued {
    cert: String,
    key: String,
}

fn unit_name(model: &Model) -> String {
    model.unit.replace('/', "_")
}

pub(super) fn request(model: &Model) -> Databag {
    databag([
        ("unit_name", unit_name(model)),
        ("client_cert_requests", python_json(&json!({USER: {"sans": []}}))),
    ])
}

/// Writes the certificate to the state directory, and returns its path, if a usable one was issued.
pub(super) fn store(model: &Model, state_dir: &Path) -> Result<Option<PathBuf>> {
    let issued = |authority: &Databag| {
        let own = authority.get(&format!("{}.processed_client_requests", unit_name(model)));
        let own = own.and_then(|text| {
            serde_json::from_str::<BTreeMap<String, Issued>>(text).ok()?.remove(USER)
        });
        // Older authorities issue one client certificate to all.
        own.or_else(|| {
            Some(Issued {
                cert: authority.get("client.cert")?.clone(),
                key: authority.get("client.key")?.clone(),
            })
        })
    };
    let Some(Issued { cert, key }) =
        model.relations(CERTIFICATES).flat_map(|relation| relation.units.values()).find_map(issued)
    else {
        return Ok(None);
    };
    let pem = format!("{cert}\n{key}\n").into_bytes();
    let material =
        || Material { origin: "the certificates relation".to_owned(), bytes: pem.clone() };
    if let Err(error) = Credentials::new(None, Some(&(material(), material())), None) {
        log::warn!("probing without a certificate: {error:#}");
        return Ok(None);
    }
    let path = std::path::absolute(state_dir.join(FILE))?;
    if fs::read(&path).ok().as_ref() != Some(&pem) {
        replace_file(&path, &pem, PRIVATE)?;
    }
    Ok(Some(path))
}

/// Removes the key, if there is one, once no probe uses it.
pub(super) fn forget(state_dir: &Path) {
    let _ = fs::remove_file(state_dir.join(FILE));
}
