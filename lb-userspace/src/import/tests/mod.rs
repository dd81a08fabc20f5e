mod haproxy;
mod nginx;

use std::{fs, net::IpAddr, path::Path};

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use super::{clients::Clients, *};
use crate::config::{Config, HealthCheck};

const HAPROXY: &str = include_str!("../../../tests/fixtures/haproxy.cfg");
const CHARM: &str = include_str!("../../../tests/fixtures/nginx-charm.conf");

fn input(text: &str, directory: &Path) -> Input {
    Input { name: "file".to_owned(), directory: directory.to_owned(), text: text.to_owned() }
}

/// The services as apilb reads them back, and the notes.
fn convert_in(text: &str, directory: &Path) -> Result<(Value, String)> {
    let Imported { config, notes } = import(&input(text, directory))?;
    let read = Config::read(&input(&config, directory))
        .unwrap_or_else(|error| panic!("{error:#} in {config}"));
    Ok((json!(read.services), notes.join("\n")))
}

fn convert(text: &str) -> (Value, String) {
    convert_in(text, Path::new("/nonexistent")).unwrap()
}

fn refusal(text: &str) -> String {
    format!("{:#}", convert_in(text, Path::new("/nonexistent")).unwrap_err())
}

/// Each service's frontends and backends, on a line.
fn routes(text: &str) -> Vec<String> {
    let join = |list: &Value, pointer: &str| {
        let items = list.as_array().unwrap().iter();
        items.map(|it| it.pointer(pointer).unwrap().as_str().unwrap()).collect::<Vec<_>>().join(" ")
    };
    let route = |it: &Value| {
        format!("{} > {}", join(&it["frontends"], ""), join(&it["backends"], "/address"))
    };
    convert(text).0.as_array().unwrap().iter().map(route).collect()
}

fn listen(rules: &str) -> String {
    format!("listen api\n bind :6443\n server one 192.0.2.11:6443\n {}", rules.replace(';', "\n"))
}

fn stream(outer: &str, inner: &str) -> String {
    format!("stream {{ {outer} server {{ listen 6443; proxy_pass 192.0.2.11:6443; {inner} }} }}")
}

#[test]
fn only_a_wildcard_bind_serves_every_network() {
    let interfaces = |text: &str| {
        let config = import(&input(text, Path::new("/"))).unwrap().config;
        Config::read(&input(&config, Path::new("/"))).unwrap().settings.interfaces
    };
    for text in [listen(""), stream("", "")] {
        assert_eq!(interfaces(&text), Some(vec!["*".to_owned()]));
    }
    assert_eq!(interfaces(&listen("").replace("bind :", "bind 192.0.2.1:")), None);
}

#[test]
fn haproxy_is_carried_over_and_the_rest_is_listed() {
    let (services, notes) = convert(HAPROXY);
    let [service] = &services.as_array().unwrap()[..] else { panic!("{services}") };
    assert_eq!(
        (&service["frontends"], &service["algorithm"]),
        (&json!([":6443"]), &json!("least-connections"))
    );
    let backend = |address, weight| json!({"address": address, "weight": weight});
    assert_eq!(
        service["backends"],
        json!([
            backend("192.0.2.11:6443", "2"),
            backend("[2001:db8::12]:6443", "1"),
            {"address": "cp.example:6443", "weight": "1", "backup": true}
        ])
    );
    assert_eq!(service["allow"], json!(["192.0.2.0/25", "2001:db8::/64"]));
    assert_eq!(service["health"], json!(HealthCheck::default()));
    for note in [
        "line 9: `option forwardfor` is not",
        "line 35: `stats` on port 8404 is left out",
        "retries",
    ] {
        assert!(notes.contains(note), "{note} in {notes}");
    }
    assert!(!notes.contains("secret") && !notes.contains("by request"), "{notes}");
    assert_eq!(convert(&format!("\u{feff}{}", HAPROXY.replace('\n', "\r\n"))), (services, notes));
}

#[test]
fn the_old_charms_site_becomes_a_passthrough() {
    let (services, notes) = convert(CHARM);
    assert_eq!(
        (&services[0]["frontends"], services[0]["backends"].as_array().unwrap().len()),
        (&json!([":443", "127.0.0.1:443"]), 2)
    );
    assert!(
        services[0]["allow"].is_null()
            && notes.contains("TLS now passes through")
            && notes.contains("`proxy_set_header` is not"),
        "{notes}"
    );
    let plain =
        convert_in(&CHARM.replace("https:", "http:"), Path::new("/")).unwrap_err().to_string();
    assert!(plain.contains("only one side of it uses TLS"), "{plain}");
}

#[test]
fn nginx_follows_includes() {
    let directory = tempfile::tempdir().unwrap();
    fs::write(
        directory.path().join("a.conf"),
        "upstream api { hash $remote_addr consistent; server [2001:db8::1]:6443 weight=3; }",
    )
    .unwrap();
    fs::write(directory.path().join("rules"), "allow 2001:db8::/48; deny all;").unwrap();
    fs::write(directory.path().join("loop"), "include loop;").unwrap();
    let text = "stream { include *.conf; server { listen [2001:db8::9]:443; include rules; proxy_pass api; } }";
    let (services, _) = convert_in(text, directory.path()).unwrap();
    assert_eq!(
        [
            &services[0]["frontends"][0],
            &services[0]["sticky"],
            &services[0]["allow"][0],
            &services[0]["backends"][0]["weight"]
        ],
        [&json!("[2001:db8::9]:443"), &json!(true), &json!("2001:db8::/48"), &json!("3")]
    );
    assert!(
        format!("{:#}", convert_in("include loop;", directory.path()).unwrap_err())
            .contains("nested too deeply")
    );
}

#[test]
fn rules_on_addresses_become_allow() {
    let cases = [
        (
            listen(
                "tcp-request content accept if { src 10.0.0.0/255.0.0.0 };tcp-request content reject",
            ),
            json!(["10.0.0.0/8"]),
        ),
        (
            listen("acl a src 10.0.0.0/8;acl b src 10.128.0.0/9;http-request deny if !a || b"),
            json!(["10.0.0.0/9"]),
        ),
        (listen("tcp-request content accept if { req_ssl_hello_type 1 }"), Value::Null),
        (
            format!(
                "defaults d\n tcp-request connection reject if ! {{ src ::/0 }}\n{}",
                listen("")
            ),
            json!(["::/0"]),
        ),
        (stream("", "deny 128.0.0.0/1;"), json!(["0.0.0.0/1", "::/0"])),
        (stream("allow 10.0.0.1; deny all;", ""), json!(["10.0.0.1/32"])),
        (stream("deny all;", "allow 10.0.0.2; deny all;"), json!(["10.0.0.2/32"])),
    ];
    for (text, allow) in cases {
        assert_eq!(convert(&text).0[0]["allow"], allow, "{text}");
    }
}

#[test]
fn any_other_access_rule_admits_nobody_and_says_so() {
    let site = |inner: &str| CHARM.replace("server_name _;", inner);
    let cases = [
        listen("tcp-request connection reject if { src_conn_cur gt 10 }"),
        listen("acl a src -f missing;tcp-request connection reject unless a"),
        listen("acl a src host.example;tcp-request connection reject if a"),
        listen("http-request auth unless { http_auth(users) }"),
        listen("use_backend trap if { src 10.0.0.1 }"),
        listen("bind :443 interface eth1"),
        stream("", "include missing;"),
        stream("include gone/*.conf;", ""),
        site("auth_basic closed;"),
        site("ssl_verify_client on;"),
        site("location /admin { deny all; }"),
        site("if ($bad) { return 403; }"),
    ];
    for text in cases {
        let (services, notes) = convert(&text);
        assert!(
            services[0]["allow"] == json!([]) && notes.contains("admits nobody"),
            "{text}: {notes}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn allow_admits_whom_the_rules_did(rules in vec((any::<bool>(), any::<u8>(), 0..=8_u8), 0..8)) {
        let network = |first: u8, length| ipnet::IpNet::new(IpAddr::from([first, 0, 0, 0]), length).unwrap();
        let parse = |&(admits, first, length)| (admits, Clients::parse([&*network(first, length).to_string()]).unwrap());
        let admitted = Clients::admitted_by(&rules.iter().map(parse).collect::<Vec<_>>()).unwrap();
        for client in (0..=255).map(|first| IpAddr::from([first, 1, 2, 3])) {
            let first_match = rules.iter().find(|&&(_, first, length)| network(first, length).contains(&client));
            prop_assert_eq!(admitted.networks().iter().any(|network| network.contains(&client)), first_match.is_none_or(|rule| rule.0));
        }
    }

    #[test]
    fn a_damaged_file_gives_a_valid_config_or_an_error(is_nginx: bool, at: prop::sample::Index, junk in "[ -~\n\u{1b}é]{1,4}") {
        let text = if is_nginx { CHARM } else { HAPROXY };
        let (before, after) = text.split_at(at.index(text.len()));
        if let Ok((_, notes)) = convert_in(&format!("{before}{junk}{}", &after[1..]), Path::new("/nonexistent")) {
            prop_assert!(!notes.contains('\u{1b}'), "an escape got through");
        }
    }
}

#[test]
fn a_wildcard_serves_localhost_unless_the_proxy_did_not() {
    let closed = "tcp-request connection reject unless { src 10.0.0.0/8 }";
    assert_eq!(routes(&listen("")), [":6443 127.0.0.1:6443 > 192.0.2.11:6443"]);
    assert_eq!(routes(&listen(closed)), [":6443 > 192.0.2.11:6443"]);
    let other = "listen other;bind 127.0.0.1:6443;server two 192.0.2.12:6443";
    assert_eq!(
        routes(&listen(other)),
        [":6443 > 192.0.2.11:6443", "127.0.0.1:6443 > 192.0.2.12:6443"]
    );
    assert!(refusal(&listen(closed).replace("bind :", "bind localhost:")).contains("access rules"));
}

#[test]
fn a_family_that_is_lost_is_named() {
    let notes = convert(&listen("bind :::6443")).1;
    assert!(notes.contains("refuses the IPv6 clients"), "{notes}");
    let all_lost = refusal(&listen("").replace("192.0.2.11", "[2001:db8::11]"));
    assert!(all_lost.contains("different address families"), "{all_lost}");
}

#[test]
fn a_service_that_would_take_anothers_clients_is_left_out() {
    let text = listen("listen other;bind 192.0.2.100:6443;server two 192.0.2.12:6443");
    assert_eq!(routes(&text), ["192.0.2.100:6443 > 192.0.2.12:6443"]);
    assert!(convert(&text).1.contains("would take the clients of line 4"));
    assert_eq!(routes(&text.replace(".12:", ".11:")), [":6443 127.0.0.1:6443 > 192.0.2.11:6443"]);
}

#[test]
fn what_the_operator_must_settle_is_an_error_with_its_line() {
    let cases = [
        (listen("bind api.example:443"), "line 4: it listens on the name api.example"),
        (listen("bind fd@3"), "line 4: it listens on a socket that it inherits"),
        (listen("server two localhost:6443"), "line 4: a backend cannot be on a loopback"),
        (listen("server two ${ADDRESS}:6443"), "line 4: \"${ADDRESS}\" has a placeholder"),
        (listen("server two \"192.0.2.12:$NO_SUCH_PORT\""), "${NO_SUCH_PORT}"),
        (listen("server two 192.0.2.300:6443"), "line 4: \"192.0.2.300:6443\" is not"),
        (listen("server-template s 3 _api._tcp.example"), "line 4: the servers come from SRV"),
        (listen("default_backend elsewhere"), "line 4: the backend `elsewhere` is not in"),
        (listen("{% for host in hosts %}"), "line 4: this is a template"),
        (stream("", "listen {{ port }};"), "line 1: this is a template"),
        (stream("", "listen api.example:443;"), "line 1: it listens on the name"),
        (stream("", "").replace("192.0.2.11:6443", "api"), "the upstream `api` is not in"),
        (stream("", "").replace("192.0.2.11", "127.0.0.1"), "this node's own address"),
    ];
    for (text, cause) in cases {
        let error = refusal(&text);
        assert!(error.contains(cause) && error.contains("help: "), "{text}: {error}");
    }
}

#[test]
fn a_nodes_own_proxy_gets_the_advice_that_it_needs() {
    let (services, notes) = convert(
        "stream { server { listen 127.0.0.1:6443; listen [::1]:6443; proxy_pass 192.0.2.11:6443; } }",
    );
    assert_eq!(services[0]["frontends"], json!(["127.0.0.1:6443", "[::1]:6443"]));
    for note in ["add `profile: worker`", "[::1]:6443 has no backend of its address family"] {
        assert!(notes.contains(note), "{note} in {notes}");
    }
}
