//! `apilb status --peers`: every node in one table.

use std::{collections::BTreeSet, iter, path::Path};

use anyhow::{Result, ensure};
use comfy_table::{Table, presets};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    api::control::{self, Request},
    cli::output::print,
    error::{one_line, printable},
    model::status::{PeerAnswer, Status},
};

/// What the node that runs the command is called.
const OWN: &str = "this node";

/// Has the agent pass a request to all of its peers.
pub(in crate::cli) fn ask_peers<T: DeserializeOwned>(
    state_dir: &Path,
    request: Request,
) -> Result<Vec<PeerAnswer<T>>> {
    control::call(state_dir, &Request::Peers(request.into()))
}

/// Fails, after showing the others, if a peer gives no status.
pub(in crate::cli) fn show(state_dir: &Path, json: bool) -> Result<()> {
    // A newer peer's fields are passed on.
    let peers = ask_peers::<Value>(state_dir, Request::Status)?;
    let own = control::call::<Value>(state_dir, &Request::Status)?;
    let silent: Vec<_> =
        peers.iter().filter(|it| it.answer.is_err()).map(|it| it.peer.to_string()).collect();
    let nodes =
        iter::once((None, Ok(own))).chain(peers.into_iter().map(|it| (Some(it.peer), it.answer)));
    if json {
        let node = |(peer, answer): (_, Result<Value, String>)| json!({"peer": peer, "error": answer.as_ref().err(), "status": answer.as_ref().ok()});
        print(serde_json::to_string_pretty(
            &json!({"nodes": nodes.map(node).collect::<Vec<_>>()}),
        )?)?;
    } else {
        let read = |answer: Value| {
            serde_json::from_value(answer)
                .map_err(|error| format!("its status cannot be read: {error}"))
        };
        let name =
            |peer: Option<std::net::IpAddr>| peer.map_or(OWN.to_owned(), |peer| peer.to_string());
        print(text(
            &nodes.map(|(peer, answer)| (name(peer), answer.and_then(read))).collect::<Vec<_>>(),
        ))?;
    }
    ensure!(silent.is_empty(), "there is no status of {}", silent.join(", "));
    Ok(())
}

/// A column for each node.
fn text(nodes: &[(String, Result<Status, String>)]) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).force_no_tty();
    table.set_header(iter::once("NODE").chain(nodes.iter().map(|(name, _)| name.as_str())));
    let mut row = |title: &str, cell: &dyn Fn(&Status) -> Option<String>| {
        let cells = nodes.iter().map(|(_, status)| {
            status.as_ref().map_or("?".to_owned(), |it| cell(it).unwrap_or("-".to_owned()))
        });
        table.add_row(iter::once(title.to_owned()).chain(cells).map(|text| printable(&text)));
    };
    row("version", &|status| Some(status.version.clone()));
    row("ready", &|status| {
        Some(if status.check_ready(&[]).is_ok() { "yes" } else { "no" }.to_owned())
    });
    row("connections", &|status| Some(status.connections.to_string()));
    let services =
        || nodes.iter().flat_map(|(_, status)| status).flat_map(|status| &status.services);
    for frontend in services().flat_map(|service| &service.frontends).collect::<BTreeSet<_>>() {
        row(&format!("frontend {frontend}"), &|status| {
            let service =
                status.services.iter().find(|service| service.frontends.contains(frontend))?;
            Some(
                if service.held_frontends.contains(frontend) {
                    "holds the address"
                } else if service.standby_frontends.contains(frontend) {
                    "standby"
                } else {
                    "lacks the address"
                }
                .to_owned(),
            )
        });
    }
    let backends = services().flat_map(|service| {
        service.backends.iter().map(|backend| (&service.name, backend.address))
    });
    for (name, address) in backends.collect::<BTreeSet<_>>() {
        row(&format!("{name} {address}"), &|status| {
            let named = status.services.iter().filter(|service| service.name == *name);
            let backend = named
                .flat_map(|service| &service.backends)
                .find(|backend| backend.address == address)?;
            Some(format!("{} ({})", super::text::state(backend), backend.connections))
        });
    }
    let remarks = nodes.iter().flat_map(|(name, status)| {
        let lines = status
            .as_ref()
            .map_or_else(|error| vec![one_line(error)], |status| status.warnings.clone());
        lines.into_iter().map(move |line| printable(&format!("{name}: {line}")))
    });
    iter::once(table.trim_fmt()).chain(remarks).collect::<Vec<_>>().join("\n")
}
