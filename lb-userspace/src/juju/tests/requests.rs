//! Requests that the vectors do not cover.

use serde_json::json;

use super::{Case, PEERS_ID};
use crate::{
    config::{Algorithm, Name, Service},
    juju::{memory::Memory, model::PEERS},
    model::sources::Sources,
};

const UNITS: &[&str] = &["192.0.2.11", "192.0.2.12"];

#[test]
fn a_request_with_no_backend_is_answered() {
    let mut case = Case::new();
    case.ask(1, &json!({}), &[]);
    assert_eq!(case.response(1)["address"], "192.0.2.5");
    assert!(!case.decide().has_endpoints);
}

#[test]
fn the_librarys_lax_spellings_are_taken() {
    let mut case = Case::new();
    let fields = json!({"port_mapping": {"443": "6443"}, "sticky": "false", "algorithm": ["fancy", "ROUND_ROBIN"]});
    case.ask(1, &fields, &["192.0.2.11", "not an address", "192.0.2.11"]);
    let service = &case.decide().services[0];
    assert_eq!((service.sticky, service.algorithm), (false, Algorithm::RoundRobin));
    assert!(service.addresses().eq(["192.0.2.11:6443".parse().unwrap()]));
}

#[test]
fn a_bad_request_harms_no_neighbour() {
    let many: Vec<_> = (0..300).map(|number| format!("cp{number}.test")).collect();
    let cases = [
        (json!({"port_mapping": {}}), Some("unsupported")),
        (json!({"port_mapping": {"70000": 1}}), Some("unsupported")),
        (json!({"port_mapping": {"443": -1}}), Some("unsupported")),
        (json!({"backends": ["127.0.0.1"]}), Some("unsupported")),
        (json!({"health_checks": [{"protocol": "udp", "port": 1}]}), Some("unsupported")),
        (
            json!({"health_checks": [{"protocol": "http", "port": 1, "path": "a b"}]}),
            Some("provider_error"),
        ),
        (json!({"backends": many}), Some("provider_error")),
        (json!({"backends": null}), None),
        (json!({"protocol": "TCP"}), None),
        (json!({"health_checks": [{"protocol": "tcp", "port": 1, "timeout": 1}]}), None),
    ];
    for (fields, error) in cases {
        let mut case = Case::new();
        case.ask(1, &fields, UNITS);
        case.ask(2, &json!({}), UNITS);
        assert_eq!(case.frontends(), ["192.0.2.5:443"], "{fields}");
        assert_eq!(
            (case.decide().problems.len(), case.decide().claims.len()),
            (1, 1 + usize::from(error.is_some())),
            "{fields}"
        );
        if let Some(error) = error {
            assert_eq!(case.response(1)["error"], error, "{fields}");
        }
    }
}

#[test]
fn the_earlier_request_keeps_a_port_even_from_an_older_relation() {
    let mut case = Case::new();
    case.ask(5, &json!({}), UNITS);
    case.ask(6, &json!({"port_mapping": {"80": 80, "443": 8443}}), UNITS);
    assert_eq!(case.frontends(), ["192.0.2.5:443"], "a request is served whole or not at all");
    case.ask(2, &json!({}), UNITS);
    for loser in [2, 6] {
        assert_eq!(case.response(loser)["error_message"], "port 443 is taken by api (relation 5)");
    }

    // A new unit has no history, and learns the leader's choice from its peers.
    case.relate(PEERS, PEERS_ID, json!({}), json!({}));
    case.decide();
    (case.sources, case.memory) = (Sources::default(), Memory::default());
    assert_eq!(case.decide().services[0].name.to_string(), "api:443@5");

    case.model.relations.retain(|relation| relation.id != 5);
    assert_eq!(case.response(2)["address"], "192.0.2.5");
}

#[test]
fn another_sources_frontend_is_named() {
    let mut case = Case::new();
    let service = Service::new(Name::fixed("web"), vec![":443".parse().unwrap()], Vec::new());
    case.sources.replace(&Name::fixed("team"), vec![service]).unwrap();
    case.ask(1, &json!({}), UNITS);
    assert!(
        case.response(1)["error_message"]
            .as_str()
            .unwrap()
            .contains("service `web` of source `team`")
    );
    assert!(!case.decide().has_endpoints);
}

#[test]
fn nothing_that_a_consumer_writes_can_fail_a_hook_tool() {
    for fields in [json!({"\0": 1}), json!({"name": "a\u{7f}"}), json!({"name": "a".repeat(2000)})]
    {
        let mut case = Case::new();
        case.ask(1, &fields, UNITS);
        let decision = case.decide();
        assert!(decision.claims.is_empty() && !decision.problems[0].contains(char::is_control));
    }
}
