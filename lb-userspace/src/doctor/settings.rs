//! Settings and files that must fit the host.

use std::{fs, net::IpAddr, os::unix::fs::PermissionsExt as _, path::Path};

use anyhow::Context as _;

use super::{Finding, Survey};
use crate::{
    config::{HealthCheck, Name, PortRange},
    error,
    health::ANONYMOUS_MEANWHILE,
    host::Route,
    https::Credentials,
    replication::Key,
};

/// The permission bits of the group and of others.
const NOT_OWNER: u32 = 0o077;

pub(super) fn check(survey: &Survey) -> Vec<Finding> {
    let settings = &survey.settings;
    let mut findings = vec![ports(settings.nat_ports, survey.host.ephemeral_ports)];
    findings.extend(settings.nat_addresses.iter().map(|&address| nat_address(survey, address)));
    findings.extend(settings.peer_key_file.as_deref().map(peer_key));
    for service in survey.sources.iter().map(|owned| owned.service) {
        findings.extend(service.checks().filter_map(|check| credentials(&service.name, check)));
    }
    findings
}

fn credentials(service: &Name, check: &HealthCheck) -> Option<Finding> {
    const CHECK: &str = "health";
    match Credentials::of_or_anonymous(check).with_context(|| format!("service `{service}`")) {
        Ok(Credentials { missing, .. }) => Some(Finding::warning(
            CHECK,
            format!("service `{service}`: {}; {ANONYMOUS_MEANWHILE}", missing?),
            "unless this node has yet to join its cluster, correct the path in `health`",
        )),
        Err(error) => {
            Some(Finding::failure(CHECK, &error, "correct the file, or its path in `health`"))
        }
    }
}

fn ports(nat: PortRange, ephemeral: Option<PortRange>) -> Finding {
    const CHECK: &str = "ports";
    const SYSCTL: &str = "net.ipv4.ip_local_port_range";
    match ephemeral {
        Some(own) if own.first <= nat.last && nat.first <= own.last => Finding::warning(
            CHECK,
            format!(
                "nat-ports {nat} overlaps {SYSCTL} {own}, so peers can take this host's own connections for balanced ones"
            ),
            format!("change `nat-ports` on all peers, or {SYSCTL}, until they are apart"),
        ),
        Some(own) => {
            Finding::ok(CHECK, format!("nat-ports {nat} is apart from the host's own {own}"))
        }
        None => Finding::note(
            CHECK,
            format!("cannot read {SYSCTL}"),
            format!("keep it apart from nat-ports {nat}"),
        ),
    }
}

fn nat_address(survey: &Survey, address: IpAddr) -> Finding {
    const CHECK: &str = "nat-address";
    if survey.host.route(address) == Some(Route::Local) {
        return Finding::ok(CHECK, format!("{address} is this host's"));
    }
    Finding::warning(
        CHECK,
        format!(
            "{address} is not this host's, so the backends' replies arrive only if it is routed here"
        ),
        format!("add it with `ip address add {address} dev INTERFACE`, or route it to this host"),
    )
}

fn peer_key(path: &Path) -> Finding {
    const CHECK: &str = "peer-key";
    let file = path.display();
    let create = format!(
        "put the same secret on every peer; `(umask 077; openssl rand -base64 32 > {file})` makes one"
    );
    match Key::read(path).and_then(|_| Ok(fs::metadata(path)?)) {
        Err(error) => Finding::error(CHECK, error::split(&error).0, create),
        Ok(metadata) if metadata.permissions().mode() & NOT_OWNER != 0 => Finding::error(
            CHECK,
            format!("{file} is open to others than its owner"),
            format!("run `chmod 600 {file}`"),
        ),
        Ok(_) => Finding::ok(CHECK, format!("only its owner can read {file}")),
    }
}
