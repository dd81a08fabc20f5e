//! Config keys and keywords. The release's own errors say which there are.

use std::{collections::BTreeMap, path::Path, process::Command};

use serde_json::{Value, json};
use testbed::{Output, released_binary, sibling};

use super::Facts;

/// Too far from any key or keyword to be taken for a slip, so that the error lists them all.
const UNKNOWN: &str = "zzzzzzzzzz";

/// A config with every key. Keys that exclude each other are in different services.
fn full_config() -> Value {
    let with_files = json!({
        "kind": "https", "path": "/livez", "port": 6444, "interval": "1s", "timeout": "500ms",
        "rise": 3, "fall": 4, "reset-after": "2s", "accept-denial": true,
        "ca": "ca.crt", "cert": "probe.crt", "key": "probe.key", "token-file": "token",
    });
    let with_kubeconfig = json!({"kubeconfig": "kubeconfig", "reset-after": "never"});
    let any_kind = json!({"kind": "tcp"});
    json!({
        "interfaces": ["eth0"], "datapath": "xdp", "max-connections": 1000, "local-clients": false,
        "nat-ports": "2000-9999", "nat-addresses": ["192.0.2.5"],
        "peers": ["192.0.2.2"], "peer-port": 9000, "peer-key-file": "peer.key",
        "metrics": "127.0.0.1:9643", "connection-log": "connections.log",
        "services": [
            {
                "name": "one", "frontends": ["192.0.2.100:6443", "[2001:db8::100]:6443"],
                "backends": ["[2001:db8::11]:6443", "cp.test:6443", {"address": "192.0.2.12:6443", "weight": 2}],
                "algorithm": "maglev", "sticky": true, "slow-start": "5s", "nat-source": "frontend",
                "allow": ["192.0.2.0/24", "2001:db8::10"],
                "health": with_files, "extra-health": [with_files, with_kubeconfig, any_kind],
                "endpoint-slices": {"kubeconfig": "kubeconfig", "service": "a/b", "port": "https"},
            },
            {"name": "two", "frontends": [":443"], "backends": [], "slow-start": "never", "health": with_kubeconfig},
            {"name": "three", "frontends": [":80"], "backends": [], "health": any_kind},
        ],
    })
}

fn check(binary: &Path, config: &Value) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    serde_json::to_writer(&file, config).unwrap();
    Output::of(Command::new(binary).arg("check").arg(file.path()))
}

/// Each value in `value`, with its JSON pointer.
fn places<'a>(pointer: &str, value: &'a Value) -> Vec<(String, &'a Value)> {
    let children: Vec<_> = match value {
        Value::Object(fields) => fields.iter().map(|(key, child)| (key.clone(), child)).collect(),
        Value::Array(items) => (0..).map(|index: usize| index.to_string()).zip(items).collect(),
        _ => Vec::new(),
    };
    let below =
        children.into_iter().flat_map(|(key, child)| places(&format!("{pointer}/{key}"), child));
    below.chain([(pointer.to_owned(), value)]).collect()
}

fn edited(pointer: &str, edit: impl FnOnce(&mut Value)) -> Value {
    let mut config = full_config();
    edit(config.pointer_mut(pointer).unwrap());
    config
}

#[test]
fn every_key_stays() {
    let config = full_config();
    for binary in [released_binary(), sibling("apilb")] {
        check(&binary, &config).expect_success();
    }

    // For each kind of mapping: the keys that the config uses, and those that the release knows.
    let mut mappings = BTreeMap::<String, (Facts, Facts)>::new();
    for (pointer, value) in places("", &config) {
        let Some(fields) = value.as_object() else { continue };
        let error =
            check(&released_binary(), &edited(&pointer, |value| value[UNKNOWN] = json!(1))).stderr;
        let (_, expected) =
            error.split_once("expected").unwrap_or_else(|| panic!("{pointer}: {error}"));
        let (used, known) = mappings.entry(pointer.replace(char::is_numeric, "")).or_default();
        used.extend(fields.keys().cloned());
        known.extend(expected.split('`').skip(1).step_by(2).map(str::to_owned));
    }
    for (mapping, (used, known)) in mappings {
        assert_eq!(used, known, "the test's config lacks a key under {mapping:?}");
    }
}

#[test]
fn every_keyword_stays() {
    let (released, current, mut tried) = (released_binary(), sibling("apilb"), Facts::new());
    for (pointer, _) in
        places("", &full_config()).into_iter().filter(|(_, value)| value.is_string())
    {
        let with = |word: &str| edited(&pointer, |value| *value = json!(word));
        let error = check(&released, &with(UNKNOWN)).stderr;
        let Some((_, keywords)) = error.split_once("is not one of ") else { continue };
        for keyword in keywords.trim().split(", ") {
            // Some clash with a neighbouring key.
            if check(&released, &with(keyword)).code == Some(0) {
                check(&current, &with(keyword)).expect_success();
                tried.insert(keyword.to_owned());
            }
        }
    }
    for sample in ["auto", "round-robin", "node", "none"] {
        assert!(tried.contains(sample), "{sample:?} is not among {tried:?}");
    }
}
