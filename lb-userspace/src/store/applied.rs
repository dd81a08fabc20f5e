//! The content of `applied.json`, which a newer release may have written.
//!
//! Reading never fails. It takes what it understands, and keeps the rest in an [`Unknown`], which
//! writing puts back.

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use serde_path_to_error::Segment;

use super::version;
use crate::{
    config::{Name, Service},
    model::{
        applied::{Applied, Unknown, UnknownSource},
        sources::{self, Sources},
    },
};

/// Marks a file that took the place of a damaged one, until an agent has looked in the datapath for
/// the services that were lost. Version 1 ignores the key.
pub(super) const DAMAGED: &str = "damaged";

const DEADLINES: &str = "drain-deadlines";

/// Also returns why the file is damaged, if a part of it can neither be read nor be written back.
pub(super) fn decode(bytes: &[u8]) -> (Applied, Option<String>) {
    let mut file: Map<String, Value> = match serde_json::from_slice(bytes) {
        Ok(file) => file,
        Err(error) => return (Applied::default(), Some(error.to_string())),
    };
    let mut damage = (!file.contains_key("sources")).then(|| "it has no `sources`".to_owned());
    let stored: Map<String, Value> = take(&mut file, "sources", &mut damage);
    let mut applied = Applied {
        sources: Sources::default(),
        peers: (take::<Map<_, _>>(&mut file, "peers", &mut damage).into_iter())
            .filter_map(|entry| read("peers", json!(entry), &mut damage))
            .collect(),
        drained: (take::<Vec<_>>(&mut file, "drained", &mut damage).into_iter())
            .filter_map(|entry| read("drained", entry, &mut damage))
            .collect(),
        drain_deadlines: (take::<Map<_, _>>(&mut file, DEADLINES, &mut damage).into_iter())
            .filter_map(|entry| read(DEADLINES, json!(entry), &mut damage))
            .collect(),
        unknown: Unknown {
            version: take(&mut file, "version", &mut damage),
            needs_recovery: take(&mut file, DAMAGED, &mut damage),
            keys: file,
            ..Unknown::default()
        },
    };
    // The recovered services go first, since they yield their frontends to those that follow.
    let mut stored: Vec<_> = stored.into_iter().collect();
    stored.sort_by_key(|(source, _)| source != sources::RECOVERED);
    for (source, services) in stored {
        let unknown = add_source(&mut applied.sources, &source, services);
        if !unknown.notes.is_empty() {
            applied.unknown.sources.insert(source, unknown);
        }
    }
    (applied, damage)
}

/// The file, with the lowest version that describes it.
pub(super) fn encode(applied: &Applied) -> Result<Value> {
    let Applied { sources, peers, drained, drain_deadlines, unknown } = applied;
    let mut file = json!({"sources": serde_json::to_value(sources.applied())?});
    for (source, UnknownSource { stored, .. }) in &unknown.sources {
        file["sources"][source] = stored.clone();
    }
    if !peers.is_empty() {
        file["peers"] = json!(peers);
    }
    if !drained.is_empty() {
        file["drained"] = json!(drained);
    }
    if !drain_deadlines.is_empty() {
        file[DEADLINES] = json!(drain_deadlines);
    }
    if unknown.needs_recovery {
        file[DAMAGED] = json!(true);
    }
    // A reader of version 1 ignores a key at the top, but not a source that it cannot read whole.
    let least = match (unknown.sources.is_empty(), unknown.keys.is_empty()) {
        (false, _) => unknown.version.max(2),
        (true, false) => unknown.version,
        (true, true) => 0,
    };
    file["version"] = json!(version::lowest_for(&file).max(least));
    for (key, value) in &unknown.keys {
        file[key] = value.clone();
    }
    Ok(file)
}

/// Removes a key from the file. If its value cannot be read, notes that in `damage`.
fn take<T: DeserializeOwned + Default>(
    file: &mut Map<String, Value>,
    key: &str,
    damage: &mut Option<String>,
) -> T {
    file.remove(key).and_then(|value| read(key, value, damage)).unwrap_or_default()
}

/// Reads the value of `key`, or one entry of it.
fn read<T: DeserializeOwned>(key: &str, value: Value, damage: &mut Option<String>) -> Option<T> {
    serde_json::from_value(value).map_err(|error| *damage = Some(format!("`{key}`: {error}"))).ok()
}

/// Adds each service of a source that can be read, and returns what is to be said of the others.
fn add_source(sources: &mut Sources, source: &str, stored: Value) -> UnknownSource {
    let mut unknown = UnknownSource { stored, ..UnknownSource::default() };
    let (Ok(source), Value::Array(list)) = (source.parse::<Name>(), unknown.stored.clone()) else {
        unknown.notes.push(format!("source {source:?} is no named list of services"));
        unknown.unread.insert(None);
        return unknown;
    };
    let mut services = Vec::new();
    for mut stored in list {
        let name = stored["name"].as_str().and_then(|name| name.parse::<Name>().ok());
        let subject = format!("service {} of source `{source}`", stored["name"]).replace('"', "`");
        match read_service(&mut stored) {
            Ok((service, dropped)) => {
                services.push(service);
                unknown.notes.extend(dropped.iter().map(|key| {
                    format!("{subject} has the unknown key `{key}`, and is served without it")
                }));
            }
            Err(error) => {
                unknown.notes.push(format!("{subject} cannot be read: {error}"));
                unknown.unread.insert(name.map(|name| sources::service_id(&source, &name)));
            }
        }
    }
    if sources.replace(&source, services.clone()).is_err() {
        for service in services {
            let id = sources::service_id(&source, &service.name);
            if let Err(error) = sources.replace(&source, [sources.of(&source), &[service]].concat())
            {
                unknown.notes.push(format!("source `{source}`: {error:#}"));
                unknown.unread.insert(Some(id));
            }
        }
    }
    unknown
}

/// Reads a service without its unknown keys, and returns their paths.
fn read_service(stored: &mut Value) -> Result<(Service, Vec<String>), String> {
    let mut dropped = Vec::new();
    loop {
        let error = match serde_path_to_error::deserialize(&*stored) {
            Ok(service) => return Ok((service, dropped)),
            Err(error) => error,
        };
        let is_unknown_key = error.inner().to_string().starts_with("unknown field");
        if !is_unknown_key || remove(stored, error.path()).is_none() {
            return Err(error.to_string());
        }
        dropped.push(error.path().to_string());
    }
}

fn remove(root: &mut Value, path: &serde_path_to_error::Path) -> Option<Value> {
    let mut steps = path.iter();
    let Segment::Map { key: last } = steps.next_back()? else { return None };
    let parent = steps.try_fold(root, |value, step| match step {
        Segment::Map { key } => value.get_mut(key),
        Segment::Seq { index } => value.get_mut(index),
        _ => None,
    })?;
    parent.as_object_mut()?.remove(last)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn released() -> Value {
        serde_json::from_str(include_str!("../../tests/fixtures/applied-v1.json")).unwrap()
    }

    fn read(file: &Value) -> Applied {
        let (applied, damage) = decode(file.to_string().as_bytes());
        assert_eq!(damage, None);
        applied
    }

    fn team() -> Name {
        Name::fixed("team")
    }

    #[test]
    fn version_1_opens_whole_and_is_written_alike() {
        let applied = read(&released());
        assert_eq!(applied.unknown.notes(version::KNOWN), [""; 0]);
        assert_eq!(encode(&applied).unwrap(), released());
    }

    #[test]
    fn unknown_keys_are_named_left_out_and_written_back() {
        let mut file = released();
        (file["version"], file["vip"]) = (json!(3), json!("192.0.2.100"));
        file["sources"]["team"][0]["mirror"] = json!(true);
        file["sources"]["team"][0]["backends"][1]["zone"] = json!(true);
        file["sources"]["team"][0]["health"]["jitter"] = json!("60s");
        let mut applied = read(&file);
        assert_eq!(applied.sources.of(&team()), read(&released()).sources.of(&team()));
        let notes = applied.unknown.notes(version::KNOWN).join("\n");
        for named in ["version 3", "`vip`", "`mirror`", "`backends[1].zone`", "`health.jitter`"] {
            assert!(notes.contains(named), "{named} is not in {notes}");
        }
        assert_eq!(encode(&applied).unwrap(), file);

        let services = applied.sources.of(&team()).to_vec();
        applied.replace(&team(), services, Vec::new()).unwrap();
        let written = encode(&applied).unwrap();
        assert_eq!((&written["version"], &written["sources"]), (&json!(3), &released()["sources"]));
    }

    #[test]
    fn only_what_would_harm_a_reader_of_version_1_raises_the_version() {
        let version_after = |edit: fn(&mut Value)| {
            let mut file = released();
            edit(&mut file);
            encode(&read(&file)).unwrap()["version"].clone()
        };
        assert_eq!(version_after(|file| file["comment"] = json!("by hand")), 1);
        assert_eq!(version_after(|file| file["sources"]["team"][0]["sticky"] = json!([])), 2);
        assert_eq!(version_after(|file| file["sources"]["other"] = json!(7)), 2);
    }

    #[test]
    fn the_keys_of_version_2_open_whole_and_are_written_alike() {
        let mut file = released();
        file["version"] = json!(2);
        file[DEADLINES] =
            json!({"192.0.2.11:6443": {"secs_since_epoch": 1_800_000_000, "nanos_since_epoch": 0}});
        file["sources"]["team"][0]["max-connections-per-client"] = json!("100");
        file["sources"]["team"][0]["forwarding"] = json!("direct");
        file["sources"]["team"][0]["guard"] = json!(true);
        file["sources"]["team"][0]["prefer-local"] = json!(true);
        file["sources"]["team"][0]["backends"][1]["backup"] = json!(true);
        file["sources"]["team"][0]["health"]["evict-after"] = json!("1m");
        let applied = read(&file);
        assert_eq!(applied.unknown.notes(version::KNOWN), [""; 0]);
        assert_eq!(encode(&applied).unwrap(), file);
    }

    #[test]
    fn a_bad_entry_takes_no_other_drain_or_peer_with_it() {
        let mut file = released();
        file["drained"] = json!(["nowhere", "192.0.2.11:6443"]);
        file["peers"] = json!({"other": 7, "team": ["192.0.2.2"]});
        let (applied, damage) = decode(file.to_string().as_bytes());
        assert_eq!((applied.drained.len(), applied.peers.len(), damage.is_some()), (1, 1, true));
    }

    #[test]
    fn a_service_that_cannot_be_read_takes_no_other_with_it() {
        let other = |frontend| json!({"name": "other", "frontends": [frontend], "backends": []});
        let mut unreadable = other(":1");
        unreadable["algorithm"] = json!("future");
        for (service, cause) in [(unreadable, "\"future\""), (other(":443"), "is taken")] {
            let mut file = released();
            file["sources"]["team"].as_array_mut().unwrap().push(service);
            let applied = read(&file);
            assert_eq!(applied.sources.of(&team()).len(), 1);
            assert!(applied.unknown.notes(version::KNOWN)[0].contains(cause));
            let is_lost = |name| {
                let id = sources::service_id(&team(), &Name::fixed(name));
                applied.unknown.has_lost(|lost| lost == id)
            };
            assert!(is_lost("other") && !is_lost("api"));
            assert_eq!(encode(&applied).unwrap()["sources"], file["sources"]);
        }
    }

    #[test]
    fn damage_to_one_key_leaves_the_services() {
        let mut file = released();
        file["drained"] = json!({"192.0.2.11:6443": "30s"});
        let (applied, damage) = decode(file.to_string().as_bytes());
        assert!(damage.unwrap().starts_with("`drained`"));
        assert_eq!(applied.sources.of(&team()).len(), 1);
    }
}
