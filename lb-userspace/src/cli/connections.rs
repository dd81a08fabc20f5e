//! The command that lists connections.

use std::{path::Path, time::Duration};

use anyhow::Result;
use comfy_table::{Table, presets};
use lb_common::{layout::ConntrackEntry, tcp::Mode};

use super::{filter::Filter, output::print};
use crate::{
    api::control::{self, Request},
    cli::status::text::brief,
    config::Forwarding,
    datapath::{self, observe},
    error::printable,
    model::{connection::Row, status::Status},
};

pub(super) fn list(state_dir: &Path, filter: &Filter, all: bool, json: bool) -> Result<()> {
    let status: Status = control::call(state_dir, &Request::Status)?;
    filter.check(&status)?;
    let is_wanted = |found: &ConntrackEntry| {
        let parts =
            [found.client(), found.frontend(), found.snat_source(), found.backend_address()];
        (all || found.state.is_established())
            && found.state.mode() != Mode::PortReservation
            && filter.admits(parts, &status)
    };
    let now = datapath::now();
    let mut rows: Vec<_> = (observe::slots(&status.pin_dir)?.iter())
        .filter(|(_, found)| is_wanted(found))
        .map(|(_, found)| Row::new(&found, status.service_of(found.frontend()).cloned(), now))
        .collect();
    rows.sort_by(|one, other| other.age_seconds.total_cmp(&one.age_seconds));
    if json {
        return print(serde_json::to_string_pretty(&rows)?);
    }
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(["SERVICE", "CLIENT", "FRONTEND", "NAT", "BACKEND", "STATE", "AGE", "IDLE"]);
    for row in rows {
        table.add_row([
            row.service.map_or("-".to_owned(), |name| printable(&name.to_string())),
            row.client.to_string(),
            row.frontend.to_string(),
            match row.forwarding {
                _ if row.guarded => "guarded".to_owned(),
                Forwarding::Nat => row.nat.to_string(),
                direct @ Forwarding::Direct => direct.to_string(),
            },
            row.backend.to_string(),
            if row.replica { "replica" } else { row.state }.to_owned(),
            brief(Duration::from_secs_f64(row.age_seconds)),
            brief(Duration::from_secs_f64(row.idle_seconds)),
        ]);
    }
    print(table.trim_fmt())
}
