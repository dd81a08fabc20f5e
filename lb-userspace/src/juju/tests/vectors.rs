//! The vectors that the real library and the old charm's logic produced.

use std::{fs, path::Path};

use serde_json::{Value, json};

use super::Case;
use crate::juju::{
    model::{CONSUMERS, Databag},
    response::{self, Refusal},
};

fn load(name: &str) -> Value {
    serde_json::from_slice(
        &fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/vectors").join(name)).unwrap(),
    )
    .unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn case(input: &Value) -> Case {
    let (mut case, provider) = (Case::new(), &input["provider"]);
    case.model.leader = provider["leader"] == true;
    case.model.config = provider["config"].as_object().unwrap().clone();
    case.model.network.bind = vec![provider["bind_address"].as_str().unwrap().to_owned()];
    case.model.network.public = provider["public_address"].as_str().unwrap().to_owned();
    for (id, relation) in (0..).zip(list(&input["relations"])) {
        assert_eq!(relation["relation_id"], id);
        case.relate(
            CONSUMERS,
            id,
            relation["consumer_app_databag"].clone(),
            relation["consumer_unit_databags"].clone(),
        );
        case.model.relations.last_mut().unwrap().own_application =
            serde_json::from_value(relation["provider_app_databag_before"].clone()).unwrap();
    }
    if provider["hacluster_joined"] == true {
        case.add_hacluster();
    }
    case
}

#[test]
fn every_vector_gives_its_services_and_its_answers() {
    let index = load("index.json");
    assert_eq!(list(&index["cases"]).len(), 20);
    for name in list(&index["cases"]).iter().map(|case| case["file"].as_str().unwrap()) {
        let vector = load(name);
        let (mut case, output) = (case(&vector["input"]), &vector["output"]);
        let decision = case.decide();
        // The old charm fails on UDP, and terminates TLS.
        let refused_field = match &name[..2] {
            "09" | "10" => Some("protocol"),
            "12" => Some("tls_termination"),
            _ => None,
        };

        let mut expected = Vec::new();
        for request in list(&output["requests"]).iter().filter(|_| refused_field.is_none()) {
            for ports in list(&request["ports"]) {
                let join = |host: &Value| {
                    crate::config::BackendAddress::new(
                        host.as_str().unwrap(),
                        ports["back"].to_string().parse().unwrap(),
                    )
                    .unwrap()
                };
                expected.push((
                    ports["front"].to_string(),
                    list(&request["effective_backends"]).iter().map(join).collect::<Vec<_>>(),
                ));
            }
        }
        let served = decision.services.iter().map(|service| {
            (
                service.frontends[0].port().to_string(),
                service.backends.iter().map(|backend| backend.address.clone()).collect(),
            )
        });
        // A VIP's frontends are in a service of their own.
        let mut served: Vec<_> = served.collect();
        served.dedup();
        assert_eq!(served, expected, "{name}");

        // A follower writes nothing, and the error of vector 11 was chosen by its author.
        for (relation, expected) in case
            .model
            .relations(CONSUMERS)
            .zip(list(&output["relations"]))
            .filter(|_| case.model.leader && &name[..2] != "11")
        {
            let mut written = decision.responses(relation);
            written.retain(|_, value| !value.is_empty());
            if let Some(field) = refused_field {
                let response: Value =
                    serde_json::from_str(written.values().next().unwrap()).unwrap();
                let (message, hash) = (
                    response["error_message"].as_str().unwrap(),
                    &output["requests"][0]["sent_hash"],
                );
                let well_formed = json!({"address": null, "error": "unsupported", "error_fields": {field: message}, "error_message": message, "received_hash": hash});
                assert_eq!(response, well_formed, "{name}");
            } else {
                let mut expected: Databag =
                    serde_json::from_value::<Option<_>>(expected["provider_app_databag"].clone())
                        .unwrap()
                        .unwrap_or_default();
                // The old charm cannot delete a response, and the hook writes the version before all this.
                expected.retain(|key, _| key != "response_gone" && key != "version");
                assert_eq!(written, expected, "{name}");
            }
        }
    }
}

#[test]
fn a_provider_error_is_written_as_the_library_writes_it() {
    let output = &load("11-error-provider-error.json")["output"];
    let refusal = Refusal::Obstacle("no address configured".to_owned());
    let response = response::encode(Err(&refusal), output["requests"][0]["sent_hash"].as_str());
    assert_eq!(response, output["relations"][0]["provider_app_databag"]["response_api"]);
}

#[test]
fn text_is_escaped_as_the_library_escapes_it() {
    for name in ["13-non-ascii-name.json", "12-https-tls-termination.json", "07-health-checks.json"]
    {
        let vector = load(name);
        let text = vector["output"]["requests"][0]["hash_input"].as_str().unwrap();
        assert_eq!(response::python_json(&serde_json::from_str(text).unwrap()), text);
    }
}

#[test]
fn checks_and_algorithms_are_honoured() {
    let service =
        |name| serde_json::to_value(&case(&load(name)["input"]).decide().services[0]).unwrap();
    let brief =
        |check: &Value| json!(["kind", "port", "path", "interval", "fall"].map(|key| &check[key]));
    for name in ["01-control-plane-pair.json", "03-k8s-charm.json"] {
        assert_eq!(brief(&service(name)["health"]), json!(["https", null, "/readyz", null, "2"]));
    }
    let checked = service("07-health-checks.json");
    assert_eq!(brief(&checked["health"]), json!(["tcp", null, "/", "30s", "3"]));
    assert_eq!(brief(&checked["extra-health"][1]), json!(["http", "8080", "/healthz", "30s", "3"]));
    let sticky = service("08-sticky-algorithm.json");
    assert_eq!(
        (&sticky["algorithm"], &sticky["sticky"]),
        (&json!("least-connections"), &json!(true))
    );
}
