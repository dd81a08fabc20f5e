//! Asks hacluster to float the VIPs, or to keep DNS names in MAAS.
//!
//! The agent is no Pacemaker resource: the datapath forwards without it, so its restart must move nothing.
//!
//! hacluster applies only the databag on its own leader's machine, so every unit writes the same. It
//! never updates a group or a constraint, so each constraint names one resource. It takes a name to
//! exist if any other contains it. When it deletes `res_NAME`, it kills a process called `NAME`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write as _,
};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;

use super::{
    decision::Decision,
    facts::Facts,
    fleet::{Fleet, UnitState},
    host::Host,
    model::{Databag, HA, Model, databag},
    response::python_json,
};

const COROSYNC_PORT: &str = "4440";
const VIP_BEHAVIOUR: &str = r#"meta migration-threshold="INFINITY" failure-timeout="5s" op monitor timeout="20s" interval="10s" depth="0""#;

/// The resource that runs `deploy/charm/readiness` on every node.
const READINESS: &str = "res_apilb_readiness";
const READINESS_CLONE: &str = "cl_apilb_readiness";
const READINESS_BEHAVIOUR: &str =
    r#"op monitor timeout="40s" interval="5s" op start timeout="40s" op stop timeout="40s""#;
/// It outweighs a resource's stickiness of 100. A negative score for the others would stop the VIP
/// when no node is ready.
const PREFERENCE: &str = "rule 1000: apilb-ready eq 1";

/// The old charm's resource, and its entries that may name it.
const NGINX: &str = "res_nginx_nginx";
const NGINX_ENTRIES: [&str; 4] =
    ["json_systemd_services", "json_init_services", "json_orders", "json_colocations"];

type Entries = BTreeMap<String, String>;

/// Whether the hacluster unit on this machine has ever been ready.
pub(super) fn is_clustered(model: &Model) -> bool {
    let mut words = model.relations(HA).flat_map(|relation| relation.unit_values("clustered"));
    words.any(|word| ["yes", "true"].contains(&&*word.to_ascii_lowercase()))
}

/// What this unit asked for before `clustered`, and still does. That word is said only once.
pub(super) fn asked_early(Facts { model, options, memory, .. }: Facts) -> BTreeSet<Host> {
    let is_early = |host: &&Host| !is_clustered(model) || memory.asked_early.contains(host);
    options.floated(model).iter().filter(is_early).cloned().collect()
}

/// What this unit has asked hacluster to float, with the name of each one's resource.
pub(super) fn names(model: &Model) -> BTreeMap<Host, String> {
    let host = |parameters: &str| {
        let mut pairs = parameters.split_whitespace().filter_map(|word| word.split_once('='));
        let (_, value) = pairs.find(|(key, _)| ["ip", "ipv6addr", "fqdn"].contains(key))?;
        value.trim_matches('"').parse().ok()
    };
    let all = model.relations(HA).flat_map(|it| read::<Entries>(&it.own, "json_resource_params"));
    all.filter_map(|(name, parameters)| Some((host(&parameters)?, name))).collect()
}

/// Whether Pacemaker is to go on running nginx. It stops a resource on all units at once.
pub(super) fn keeps_nginx(model: &Model, fleet: &Fleet) -> bool {
    let has_nginx = |databag| read::<Entries>(databag, "json_resources").contains_key(NGINX);
    model.relations(HA).any(|relation| has_nginx(&relation.own))
        && !fleet.all(|report| report.state == UnitState::Serving)
}

/// The entries for the `ha` relation, where we wrote `before`.
pub(super) fn resources(facts: Facts, decision: &Decision, before: &Databag) -> Databag {
    let (Facts { model, options, .. }, Decision { ledger, fleet, .. }) = (facts, decision);
    let [old_agents, old_parameters, old_clones] =
        ["json_resources", "json_resource_params", "json_clones"]
            .map(|key| read::<Entries>(before, key));
    let (mut agents, mut parameters, mut clones, mut groups, mut locations): (
        Entries,
        Entries,
        Entries,
        Entries,
        Entries,
    ) = Default::default();

    let (application, known) = (model.application(), names(model));
    let hosts: BTreeSet<_> = ledger.floated.iter().chain(options.floated(model)).collect();
    for host in hosts {
        let (agent, name, fresh, group) = describe(model, host);
        let name = known.get(host).or(ledger.resources.get(host)).cloned().unwrap_or(name);
        // A VIP whose parameters change is stopped and started.
        let old = old_parameters.get(&name).filter(|_| host.ip().is_some());
        parameters.insert(name.clone(), old.cloned().unwrap_or(fresh));
        agents.insert(name.clone(), agent.to_owned());
        let members = groups.entry(format!("grp_{application}_{group}")).or_default();
        *members = if members.is_empty() { name } else { format!("{members} {name}") };
    }

    // A node without the resource agent cannot start it, and one with nginx would lose the VIP.
    let is_everywhere = old_agents.is_empty() || fleet.all(|_| true);
    let has_nginx = fleet.any(|report| report.state == UnitState::Nginx);
    if !agents.is_empty() && (old_agents.contains_key(READINESS) || (is_everywhere && !has_nginx)) {
        for name in agents.keys() {
            locations
                .insert(format!("loc_apilb_{}", short_hash(name)), format!("{name} {PREFERENCE}"));
        }
        agents.insert(READINESS.to_owned(), "ocf:apilb:readiness".to_owned());
        parameters.insert(READINESS.to_owned(), READINESS_BEHAVIOUR.to_owned());
        clones.insert(READINESS_CLONE.to_owned(), READINESS.to_owned());
    }

    let mut entries = databag([("corosync_mcastport", COROSYNC_PORT.to_owned())]);
    if keeps_nginx(model, fleet) {
        let is_nginx = |(name, _): &(String, String)| name.ends_with(NGINX);
        agents.extend(old_agents.clone().into_iter().filter(is_nginx));
        parameters.extend(old_parameters.into_iter().filter(is_nginx));
        clones.extend(old_clones.into_iter().filter(is_nginx));
    } else {
        entries.extend(NGINX_ENTRIES.map(|key| (key.to_owned(), String::new())));
    }

    // Pacemaker keeps a resource until it is told to delete it. Its clone and constraints go with it.
    let mut deleted: BTreeSet<String> = read(before, "json_delete_resources");
    deleted.extend(old_agents.into_keys());
    deleted.retain(|name| !agents.contains_key(name));
    entries.extend(databag([
        ("json_resources", write(&agents)),
        ("json_resource_params", write(&parameters)),
        ("json_groups", write(&groups)),
        ("json_clones", write(&clones)),
        ("json_locations", write(&locations)),
        ("json_delete_resources", write(&deleted)),
    ]));
    entries
}

/// The resource agent, the name, the parameters and the group's kind for a host that is new.
fn describe(model: &Model, host: &Host) -> (&'static str, String, String, &'static str) {
    let (application, hash) = (model.application(), short_hash(&host.0));
    let Some(address) = host.ip() else {
        let name = format!("res_{}_{hash}_hostname", application.replace('-', "_"));
        let parameters =
            format!(r#"params fqdn="{host}" ip_address="{}""#, model.ingress_address());
        return ("ocf:maas:dns", name, parameters, "hostnames");
    };
    let (agent, key) = if address.is_ipv4() {
        ("ocf:heartbeat:IPaddr2", "ip")
    } else {
        ("ocf:heartbeat:IPv6addr", "ipv6addr")
    };
    let parameters = format!(r#"params {key}="{host}" {VIP_BEHAVIOUR}"#);
    (agent, format!("res_{application}_{hash}_vip"), parameters, "vips")
}

fn read<T: DeserializeOwned + Default>(databag: &Databag, key: &str) -> T {
    databag.get(key).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

/// An empty collection is left out of the databag.
fn write<T: Serialize + Default + PartialEq>(value: &T) -> String {
    if *value == T::default() { String::new() } else { python_json(&json!(value)) }
}

/// The first seven hex digits of the SHA-1, by which hacluster's own library names a VIP.
pub(super) fn short_hash(text: &str) -> String {
    let mut hex = String::new();
    for byte in digest(&SHA1_FOR_LEGACY_USE_ONLY, text.as_bytes()).as_ref() {
        let _ = write!(hex, "{byte:02x}");
    }
    hex[..7].to_owned()
}
