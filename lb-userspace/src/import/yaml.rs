//! A service as an entry of `services`, without the defaults.

use std::fmt::Display;

use serde_json::{Value, json};

use crate::config::{Backend, HealthCheck, Service};

pub(super) fn service(service: &Service) -> String {
    let mut lines = vec![
        format!("name: {}", quoted(&service.name)),
        format!("frontends: {}", list(service.frontends.iter().map(quoted))),
        "backends:".to_owned(),
    ];
    lines.extend(service.backends.iter().map(|Backend { address, weight, backup }| {
        let weight = if weight.0 == 1 { String::new() } else { format!(", weight: {}", weight.0) };
        match weight + if *backup { ", backup: true" } else { "" } {
            options if options.is_empty() => format!("  - {}", quoted(address)),
            options => format!("  - {{address: {}{options}}}", quoted(address)),
        }
    }));
    lines.push(if service.sticky {
        "sticky: true".to_owned()
    } else {
        format!("algorithm: {}", service.algorithm)
    });
    lines.extend(service.slow_start.map(|limit| format!("slow-start: {limit}")));
    let allow = service.allow.as_ref();
    lines.extend(allow.map(|allow| format!("allow: {}", list(allow.iter().map(quoted)))));
    if service.health != HealthCheck::default() {
        lines.push(format!("health: {}", check(&service.health)));
    }
    if !service.extra_health.is_empty() {
        lines.push(format!("extra-health: {}", list(service.extra_health.iter().map(check))));
    }
    format!("  - {}\n", lines.join("\n    "))
}

/// YAML takes JSON's strings, but for a few characters that a name may have.
fn quoted(text: impl Display) -> String {
    Value::from(text.to_string())
        .to_string()
        .replace(['\u{2028}', '\u{2029}', '\u{feff}', '\u{fffe}', '\u{ffff}'], "_")
}

fn list(items: impl Iterator<Item = String>) -> String {
    format!("[{}]", items.collect::<Vec<_>>().join(", "))
}

fn check(check: &HealthCheck) -> String {
    let (check, default) = (json!(check), json!(HealthCheck::default()));
    let changed =
        check.as_object().into_iter().flatten().filter(|(key, value)| default[key] != **value);
    let entry = |(key, value): (_, &Value)| match value.as_str() {
        Some(word) if word.bytes().all(|byte| byte.is_ascii_alphanumeric()) => {
            format!("{key}: {word}")
        }
        Some(text) => format!("{key}: {}", quoted(text)),
        None => format!("{key}: {value}"),
    };
    format!("{{{}}}", changed.map(entry).collect::<Vec<_>>().join(", "))
}
