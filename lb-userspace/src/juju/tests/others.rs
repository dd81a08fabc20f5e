//! The other relations, `juju show-unit`, and the charm's own files.

use serde_json::{Value, json};

use super::{Case, HA_ID};
use crate::{
    config::input::{self, Input},
    juju::{
        model::{APISERVER, ENDPOINTS, LOADBALANCER, WEBSITE},
        options::Options,
        show_unit,
    },
};

#[test]
fn the_old_relations_work_beside_the_new_one() {
    let mut case = Case::new();
    let further = json!([{"hostname": "192.0.2.12", "port": 6443}, {"hostname": "192.0.2.11", "port": 6443}, {"hostname": "192.0.2.14"}]);
    let units = json!({"master/0": {"hostname": "192.0.2.11", "port": "6443", "extended_data": further.to_string()}, "master/1": {"private-address": "192.0.2.13"}});
    case.relate(APISERVER, 1, json!({}), units);
    case.ask(2, &json!({"port_mapping": {"6443": 6443}}), &["192.0.2.11"]);
    let backends: Vec<_> =
        case.decide().services[1].addresses().map(|address| address.to_string()).collect();
    assert_eq!(backends, ["192.0.2.11:6443", "192.0.2.12:6443"]);

    case.ask(3, &json!({"public": true}), &["192.0.2.11"]);
    case.relate(WEBSITE, 4, json!({}), json!({}));
    case.relate(LOADBALANCER, 5, json!({}), json!({}));
    let decision = case.decide();
    assert!(decision.problems.is_empty() && decision.services[1].name.to_string() == "api:443@3");
    assert_eq!(
        json!(case.relation(4).own),
        json!({"hostname": "192.0.2.5", "private-address": "192.0.2.5", "port": "6443"})
    );
    assert_eq!(
        json!(case.relation(5).own),
        json!({"public-address": "198.51.100.5", "port": "443"})
    );
}

#[test]
fn hacluster_is_told_to_float_and_to_drop_addresses_that_were_never_answered() {
    let mut case = Case::new();
    case.add_hacluster();
    let mut tell = |option, value| {
        case.configure(option, value);
        case.decide();
        json!(case.relation(HA_ID).own)
    };
    let text = |databag: &Value, key: &str| databag[key].as_str().unwrap().to_owned();
    let first = tell("ha-cluster-vip", "192.0.2.100");
    assert_eq!(
        first["json_resources"],
        r#"{"res_apilb_e3989ae_vip": "ocf:heartbeat:IPaddr2", "res_apilb_readiness": "ocf:apilb:readiness"}"#
    );
    assert_eq!(first["json_groups"], r#"{"grp_apilb_vips": "res_apilb_e3989ae_vip"}"#);
    assert!(
        text(&first, "json_locations")
            .contains("res_apilb_e3989ae_vip rule 1000: apilb-ready eq 1")
    );

    let second = tell("ha-cluster-vip", "2001:db8::100");
    assert!(text(&second, "json_resource_params").contains(r#"params ipv6addr=\"2001:db8::100\""#));
    assert_eq!(second["json_delete_resources"], r#"["res_apilb_e3989ae_vip"]"#);

    tell("ha-cluster-dns", "k8s.test");
    let third = tell("ha-cluster-vip", "");
    assert!(text(&third, "json_resources").contains(r#"_hostname": "ocf:maas:dns""#));
    assert_eq!(text(&third, "json_delete_resources").matches("_vip").count(), 2);
}

const SHOWN: &str = include_str!("../../../tests/fixtures/show-unit.yaml");

fn read_shown(text: &str, addresses: &[&str]) -> anyhow::Result<Value> {
    let input = Input { name: "shown".to_owned(), directory: "/".into(), text: text.to_owned() };
    let addresses: Vec<_> = addresses.iter().map(|address| address.parse().unwrap()).collect();
    Ok(json!(show_unit::read(&input, &addresses)?))
}

#[test]
fn show_unit_is_read_as_yaml_and_as_json() {
    let read = read_shown(SHOWN, &[]).unwrap();
    assert_eq!(
        (&read[0][1]["name"], &read[0][1]["frontends"]),
        (&json!("api-server-external:443@8"), &json!([":443"]))
    );
    assert_eq!(read[0][1]["backends"][1]["address"], "192.0.2.12:6443");
    assert_eq!(read_shown(&input::yaml::<Value>(SHOWN).unwrap().to_string(), &[]).unwrap(), read);
    assert_eq!(
        read_shown(SHOWN, &["192.0.2.100"]).unwrap()[0][0]["frontends"],
        json!(["192.0.2.100:6443"])
    );
    assert_eq!(read_shown("services: []", &[]).unwrap(), Value::Null);
}

#[test]
fn show_unit_output_that_would_empty_the_services_is_refused() {
    let cases = [
        ("request_", "response_", "as Juju 4 does"),
        ("endpoint: lb-consumers", "endpoint: loadbalancer-internal", "a unit of the balancer"),
        ("related-units", "other-units", "no request with backends"),
    ];
    for (right, wrong, cause) in cases {
        let error = format!("{:#}", read_shown(&SHOWN.replace(right, wrong), &[]).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn the_charm_declares_what_the_code_reads() {
    let metadata: Value =
        input::yaml(include_str!("../../../../deploy/charm/metadata.yaml")).unwrap();
    for endpoint in ENDPOINTS {
        assert!(
            ["provides", "requires", "peers"]
                .iter()
                .any(|role| metadata[role][endpoint].is_object()),
            "{endpoint}"
        );
    }
    let config: Value = input::yaml(include_str!("../../../../deploy/charm/config.yaml")).unwrap();
    let options = config["options"].as_object().unwrap();
    let defaults: serde_json::Map<_, _> =
        options.iter().map(|(name, option)| (name.clone(), option["default"].clone())).collect();
    assert_eq!(Options::read(&defaults).unwrap().port, 443);
    // The old charm took any word as a name.
    for name in options.keys().filter(|name| *name != "extra_sans") {
        let mut wrong = defaults.clone();
        wrong[name] = "?".into();
        assert!(
            Options::read(&wrong).is_err_and(|error| error.to_string().contains(name)),
            "{name} is not read"
        );
    }
}

#[test]
fn a_stranger_does_not_evict_the_old_relation() {
    let mut case = Case::new();
    case.relate(
        APISERVER,
        1,
        json!({}),
        json!({"master/0": {"hostname": "192.0.2.11", "port": "6443"}}),
    );
    case.decide();
    case.ask(2, &json!({}), &["192.0.2.77"]);
    assert_eq!(case.response(2)["error_message"], "port 443 is taken by apiserver");
    assert_eq!(case.decide().services[0].name.to_string(), "apiserver:443@1");
}
