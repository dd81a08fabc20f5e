//! A consumer's requests, read as strictly and as laxly as the `loadbalancer-interface` library does.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, de};
use serde_json::Value;

use super::model::Relation;

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(super) enum Protocol {
    Tcp,
    Udp,
    Http,
    Https,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Request {
    #[serde(rename = "id")]
    _id: String,
    #[serde(deserialize_with = "name")]
    pub name: String,
    pub protocol: Protocol,
    /// From the front port to the backends' port.
    pub port_mapping: BTreeMap<Number, Number>,
    #[serde(default)]
    pub backends: Vec<String>,
    #[serde(default)]
    pub algorithm: Vec<String>,
    #[serde(default, deserialize_with = "flag")]
    pub sticky: bool,
    #[serde(default)]
    pub health_checks: Vec<Check>,
    #[serde(default = "yes", deserialize_with = "flag")]
    pub public: bool,
    #[serde(default, deserialize_with = "flag")]
    pub tls_termination: bool,
    #[serde(default, rename = "tls_cert")]
    _tls_cert: de::IgnoredAny,
    /// A secret that we have no use for, so it is not even kept in memory.
    #[serde(default, rename = "tls_key")]
    _tls_key: de::IgnoredAny,
    #[serde(default, rename = "ingress_address")]
    _ingress_address: Option<String>,
    #[serde(default)]
    pub sent_hash: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Check {
    pub protocol: Protocol,
    pub port: Number,
    #[serde(default)]
    pub path: Option<String>,
    /// In seconds.
    #[serde(default = "number::<30>")]
    pub interval: Number,
    #[serde(default = "number::<3>")]
    pub retries: Number,
}

/// An integer, or its text. The library checks no range.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct Number(pub i64);

impl Number {
    pub(super) fn port(self) -> Result<u16, String> {
        u16::try_from(self.0)
            .ok()
            .filter(|&port| port != 0)
            .ok_or_else(|| format!("{} is not a port", self.0))
    }
}

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        let number = value.as_i64().or_else(|| value.as_str()?.trim().parse().ok());
        number.map(Self).ok_or_else(|| de::Error::custom("not an integer"))
    }
}

fn number<const N: i64>() -> Number {
    Number(N)
}

/// It becomes part of a key for `relation-set`, which fails on what YAML cannot have there.
fn name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let name = String::deserialize(deserializer)?;
    let is_odd = |letter: char| {
        letter.is_control()
            || matches!(letter, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
    };
    if name.len() > 200 || name.contains(is_odd) {
        Err(de::Error::custom("not a usable name"))
    } else {
        Ok(name)
    }
}

fn yes() -> bool {
    true
}

fn flag<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    match Value::deserialize(deserializer)?
        .to_string()
        .trim_matches('"')
        .to_ascii_lowercase()
        .as_str()
    {
        "true" | "t" | "yes" | "y" | "on" | "1" => Ok(true),
        "false" | "f" | "no" | "n" | "off" | "0" => Ok(false),
        _ => Err(de::Error::custom("not a boolean")),
    }
}

/// The relation's requests in key order, and for each unreadable one a complaint that quotes no value.
pub(super) fn requests(relation: &Relation) -> Vec<Result<Request, String>> {
    // Without a version the consumer is not ready. Any from 1 up is served as version 1.
    let Some(version) = relation.application.get("version") else { return Vec::new() };
    if !version.trim().parse::<u64>().is_ok_and(|version| version >= 1) {
        return vec![Err(format!("relation {} has an unsupported version", relation.id))];
    }
    let read = |(key, text): (&String, &String)| {
        // serde would take a list for a struct too.
        let parsed = if text.trim_start().starts_with('{') {
            serde_json::from_str(text)
        } else {
            Err(de::Error::custom(""))
        };
        parsed.map_err(|error: serde_json::Error| {
            let message = error.to_string();
            let about_a_name =
                message.starts_with("unknown field") || message.starts_with("missing field");
            let cause =
                message.split_inclusive('`').take(2).collect::<String>().escape_debug().to_string();
            format!(
                "{} in relation {} is invalid{}",
                key.escape_debug(),
                relation.id,
                if about_a_name { format!(": {cause}") } else { String::new() }
            )
        })
    };
    relation.application.iter().filter(|(key, _)| key.starts_with("request_")).map(read).collect()
}
