//! Which format version `applied.json` is written with.
//!
//! A reader of version 1 takes a key that it does not know for damage, and then removes every
//! applied service. It refuses a higher version and leaves the datapath alone. So the file says 1
//! only if such a reader understands all of it.

use std::net::SocketAddr;

use serde_json::Value;

/// The highest version that this release understands whole.
pub(crate) const KNOWN: u32 = 2;

/// The keys of version 1. These lists never change.
const TOP: [&str; 5] = ["version", "sources", "peers", "drained", super::applied::DAMAGED];
const SERVICE: [&str; 11] = [
    "name",
    "frontends",
    "backends",
    "algorithm",
    "sticky",
    "slow-start",
    "allow",
    "nat-source",
    "health",
    "extra-health",
    "endpoint-slices",
];
const BACKEND: [&str; 2] = ["address", "weight"];
const HEALTH: [&str; 14] = [
    "kind",
    "path",
    "port",
    "interval",
    "timeout",
    "rise",
    "fall",
    "reset-after",
    "ca",
    "cert",
    "key",
    "token-file",
    "kubeconfig",
    "accept-denial",
];
const SLICES: [&str; 3] = ["kubeconfig", "service", "port"];

/// The lowest version that describes `file`.
pub(super) fn lowest_for(file: &Value) -> u32 {
    let sources = file["sources"].as_object().into_iter().flat_map(serde_json::Map::values);
    if has_only(file, &TOP) && sources.flat_map(items).all(is_version_1) { 1 } else { 2 }
}

fn is_version_1(service: &Value) -> bool {
    let is_check = |check: &Value| {
        has_only(check, &HEALTH) && is_one_of(&check["kind"], &["https", "http", "tcp", "none"])
    };
    let is_loopback = |frontend: &Value| {
        let address = frontend.as_str().and_then(|text| text.parse::<SocketAddr>().ok());
        address.is_some_and(|address| address.ip().is_loopback())
    };
    let slices = &service["endpoint-slices"];
    has_only(service, &SERVICE)
        && !items(&service["frontends"]).any(is_loopback)
        && is_one_of(&service["algorithm"], &["least-connections", "round-robin", "maglev"])
        && is_one_of(&service["nat-source"], &["node", "frontend"])
        && items(&service["backends"]).all(|backend| has_only(backend, &BACKEND))
        && items(&service["extra-health"]).chain([&service["health"]]).all(is_check)
        && has_only(slices, &SLICES)
        && (slices.is_null() || slices["kubeconfig"].is_string())
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn has_only(object: &Value, keys: &[&str]) -> bool {
    object.as_object().is_none_or(|object| object.keys().all(|key| keys.contains(&key.as_str())))
}

fn is_one_of(word: &Value, words: &[&str]) -> bool {
    word.as_str().is_none_or(|word| words.contains(&word))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_new_key_or_keyword_at_any_depth_raises_the_version() {
        let released: Value =
            serde_json::from_str(include_str!("../../tests/fixtures/applied-v1.json")).unwrap();
        assert_eq!(lowest_for(&released), 1);
        for (place, key) in [
            ("", "vip"),
            ("/sources/team/0", "forwarding"),
            ("/sources/team/0", "algorithm"),
            ("/sources/team/0/backends/1", "backup"),
            ("/sources/team/0/health", "evict-after"),
            ("/sources/team/0/extra-health/0", "kind"),
            ("/sources/team/0/endpoint-slices", "watch"),
        ] {
            let mut file = released.clone();
            file.pointer_mut(place).unwrap()[key] = json!("new");
            assert_eq!(lowest_for(&file), 2, "{place}/{key}");
        }
        for (key, value) in [("frontends", json!(["[::1]:7445"])), ("endpoint-slices", json!({}))] {
            let mut file = released.clone();
            file["sources"]["team"][0][key] = value;
            assert_eq!(lowest_for(&file), 2, "{key}");
        }
    }
}
