//! Asks hacluster to float the VIPs, or to keep DNS names in MAAS.
//!
//! The agent is no Pacemaker resource: the datapath forwards without it, so its restart must move nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write as _,
};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use serde_json::json;

use super::{
    model::{Databag, Model, databag},
    options::{Host, Options},
    response::python_json,
};

const COROSYNC_PORT: &str = "4440";
const VIP_BEHAVIOUR: &str = r#"meta migration-threshold="INFINITY" failure-timeout="5s" op monitor timeout="20s" interval="10s" depth="0""#;

/// The entries for the `ha` relation, where we wrote `before`.
pub(super) fn resources(model: &Model, options: &Options, before: &Databag) -> Databag {
    let application = model.application();
    let (mut agents, mut parameters) = (BTreeMap::new(), BTreeMap::new());
    for Host(vip) in &options.vips {
        let (agent, key) = if vip.contains(':') {
            ("ocf:heartbeat:IPv6addr", "ipv6addr")
        } else {
            ("ocf:heartbeat:IPaddr2", "ip")
        };
        let name = format!("res_{application}_{}_vip", short_hash(vip));
        parameters.insert(name.clone(), format!(r#"params {key}="{vip}" {VIP_BEHAVIOUR}"#));
        agents.insert(name, agent);
    }
    // hacluster takes one kind or the other, and the VIP is the one that we answer.
    for Host(fqdn) in options.dns.iter().filter(|_| options.vips.is_empty()) {
        let name = format!("res_{}_{}_hostname", application.replace('-', "_"), short_hash(fqdn));
        parameters.insert(
            name.clone(),
            format!(r#"params fqdn="{fqdn}" ip_address="{}""#, model.ingress_address()),
        );
        agents.insert(name, "ocf:maas:dns");
    }
    let group =
        format!("grp_{application}_{}", if options.vips.is_empty() { "hostnames" } else { "vips" });
    let members = agents.keys().map(String::as_str).collect::<Vec<_>>().join(" ");
    let groups: BTreeMap<_, _> =
        (!agents.is_empty()).then_some((group, members)).into_iter().collect();

    // Pacemaker keeps a resource until it is told to delete it.
    let earlier = |key| before.get(key).map_or("", String::as_str);
    let mut deleted: BTreeSet<String> =
        serde_json::from_str(earlier("json_delete_resources")).unwrap_or_default();
    deleted.extend(
        serde_json::from_str::<BTreeMap<String, String>>(earlier("json_resources"))
            .unwrap_or_default()
            .into_keys(),
    );
    deleted.retain(|name| !agents.contains_key(name));

    let entry = |is_empty: bool, value| if is_empty { String::new() } else { python_json(&value) };
    databag([
        ("corosync_mcastport", COROSYNC_PORT.to_owned()),
        ("json_resources", entry(agents.is_empty(), json!(agents))),
        ("json_resource_params", entry(agents.is_empty(), json!(parameters))),
        ("json_groups", entry(agents.is_empty(), json!(groups))),
        ("json_delete_resources", entry(deleted.is_empty(), json!(deleted))),
    ])
}

/// The first seven hex digits of the SHA-1, by which hacluster's own library names a VIP.
fn short_hash(text: &str) -> String {
    let mut hex = String::new();
    for byte in digest(&SHA1_FOR_LEGACY_USE_ONLY, text.as_bytes()).as_ref() {
        let _ = write!(hex, "{byte:02x}");
    }
    hex[..7].to_owned()
}
