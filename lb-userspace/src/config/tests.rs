use std::time::Duration;

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

const FULL: &str = r#"
interfaces: [eth0]
datapath: auto
max-connections: 65536
nat-ports: 1024-29999
local-clients: true
peers: [192.0.2.2]
peer-key-file: /etc/apilb/peer.key
metrics: 127.0.0.1:9643
services:
  - name: api
    frontends: ["192.0.2.100:6443", "[2001:db8::100]:6443", ":443"]
    backends:
      - 192.0.2.11:6443
      - "[2001:db8::11]:6443"
      - {address: 192.0.2.12:6443, weight: 2}
    algorithm: least-connections
    sticky: false
    allow: [192.0.2.0/24]
    nat-source: node
    health: {kind: https, path: /readyz, interval: 250ms, reset-after: 750ms, ca: ca.crt}
"#;

fn parse(text: &str) -> Result<Config> {
    Config::parse(text, Path::new("/etc/apilb"))
}

#[test]
fn reads_every_key() {
    let config = parse(FULL).unwrap();
    assert_eq!(
        config.settings,
        Settings {
            interfaces: Some(vec!["eth0".into()]),
            peers: vec![[192, 0, 2, 2].into()],
            peer_key_file: Some("/etc/apilb/peer.key".into()),
            metrics: Some(([127, 0, 0, 1], 9643).into()),
            ..Settings::default()
        }
    );
    let service = &config.services.as_ref().unwrap()[0];
    assert_eq!(service.frontends[2], Frontend::Everywhere(443));
    assert_eq!(
        service.backends.iter().map(|backend| backend.weight.0).collect::<Vec<_>>(),
        [1, 1, 2]
    );
    assert_eq!(service.health.interval, Some(Period(Duration::from_millis(250))));
    assert_eq!(service.health.ca.as_deref(), Some(Path::new("/etc/apilb/ca.crt")));
}

#[test]
fn each_mistake_gets_its_line_and_cause() {
    let cases = [
        ("interfaces: [eth0]", "interfaces: []", "line 2: `interfaces` is empty"),
        ("datapath: auto", "datapath: fast", "line 3: \"fast\" is not one of auto, xdp, tc"),
        ("65536", "0", "line 4: \"0\" is not a whole number from 1 to"),
        ("1024-29999", "9-3", "line 5: the range \"9-3\" runs backwards"),
        (
            "local-clients",
            "local_clients",
            "line 6: unknown field `local_clients`\n  help: did you mean `local-clients`?",
        ),
        ("\":443\"", "\"0.0.0.0:443\"", "line 12: \"0.0.0.0:443\" names no host"),
        (
            "\":443\"",
            "\":6443\"",
            "line 11: service `api`: the frontend :6443 repeats 192.0.2.100:6443",
        ),
        (
            "192.0.2.11:6443",
            "192.0.2.11",
            "line 14: \"192.0.2.11\" is not an IP address and a port",
        ),
        (
            "192.0.2.11:6443",
            "192.0.2.11:70000",
            "line 14: \"192.0.2.11:70000\": \"70000\" is not a port",
        ),
        ("192.0.2.11:6443", "127.0.0.1:6443", "line 14: \"127.0.0.1:6443\" is a loopback address"),
        (
            "192.0.2.11:6443",
            "192.0.2.12:6443",
            "line 11: service `api`: the backend 192.0.2.12:6443 is listed twice",
        ),
        (
            "192.0.2.11:6443",
            "192.0.2.311:6443",
            "line 14: \"192.0.2.311:6443\" is not an IP address",
        ),
        ("192.0.2.11:6443", "cp.example", "line 14: \"cp.example\" lacks a port"),
        (
            "sticky: false",
            "endpoint-slices: {kubeconfig: k, service: api}",
            "line 11: service `api`: \"api\" is not NAMESPACE/NAME",
        ),
        ("weight: 2", "weight: -2", "line 16: \"-2\" is not a whole number"),
        (
            "backends",
            "backend",
            "line 13: unknown field `backend`\n  help: did you mean `backends`?",
        ),
        ("weight: 2", "wait: 2", "line 16: unknown field `wait`"),
        ("0/24]", "0/33]", "line 19: \"192.0.2.0/33\" is not an address or a prefix"),
        ("250ms", "250", "line 21: \"250\" is not a duration with a unit"),
        (
            "ca: ca.crt",
            "token-file: token",
            "line 11: service `api`: the health key `token-file` needs `ca`",
        ),
        ("    sticky: false", "    sticky: false\n    sticky: true", "line 19: duplicate"),
    ];
    for (right, wrong, expected) in cases {
        let error = format!("{:#}", parse(&FULL.replacen(right, wrong, 1)).unwrap_err());
        assert!(error.starts_with(expected), "{wrong}: {error}");
    }
}

#[test]
fn two_services_cannot_share_a_frontend() {
    let text = format!("{FULL}  - {{name: web, frontends: [192.0.2.7:443], backends: []}}\n");
    let error = format!("{:#}", parse(&text).unwrap_err());
    assert_eq!(
        error,
        "line 22: service `web`: the frontend 192.0.2.7:443 is taken by service `api`"
    );
}

#[test]
fn an_empty_file_is_refused() {
    for text in ["", "\n", "# nothing\n", "---\n"] {
        assert!(parse(text).unwrap_err().to_string().contains("empty"), "{text:?}");
    }
    assert_eq!(parse("services: []").unwrap().services, Some(vec![]));
}

#[test]
fn a_blank_list_is_refused() {
    for (text, line) in [(FULL.replace("[192.0.2.0/24]", ""), 19), ("services:\n".to_owned(), 1)] {
        let error = parse(&text).unwrap_err().to_string();
        assert!(error.starts_with(&format!("line {line}: expected a list")), "{error}");
    }
}

#[test]
fn spelling_that_means_the_same_gives_the_same() {
    let variants = [
        format!("\u{feff}{}", FULL.replace('\n', "\r\n")),
        FULL.replace("least-connections", "Least-Connections")
            .replace("false", "' No '")
            .replace("true", "\"true\""),
        FULL.replace("192.0.2.11:6443", "https://192.0.2.11:6443/")
            .replace("192.0.2.100", "HTTPS://192.0.2.100"),
        FULL.replace("[eth0]", "[' eth0 ']")
            .replace("[192.0.2.2]", "[' 192.0.2.2']")
            .replace("/readyz", "' /readyz'")
            .replace("ca.crt", "'ca.crt '"),
        FULL.replace('\n', " # a comment\n"),
        serde_json::to_string_pretty(&input::yaml::<serde_json::Value>(FULL).unwrap())
            .unwrap()
            .replace("  ", "\t"),
        FULL.replace("65536", "\"65536\"").replace("192.0.2.11:6443", "' 192.0.2.11:6443 '"),
        FULL.replace("192.0.2.11:6443", "'[::ffff:192.0.2.11]:6443'"),
    ];
    for variant in variants {
        assert_eq!(parse(&variant).unwrap(), parse(FULL).unwrap(), "{variant}");
    }
}

#[test]
fn bombs_are_refused() {
    let level =
        |number| format!("- &a{} [{}]\n", number + 1, vec![format!("*a{number}"); 9].join(", "));
    let aliases = format!("- &a0 [x]\n{}", (0..30).map(level).collect::<String>());
    let frontends: Vec<_> = (1..60_000).map(|port| format!("':{port}'")).collect();
    let many =
        format!("services: [{{name: a, backends: [], frontends: [{}]}}]", frontends.join(","));
    assert!(input::yaml::<serde_json::Value>(&aliases).is_err());
    assert!(input::yaml::<serde_json::Value>(&"[".repeat(1 << 20)).is_err());
    assert!(format!("{:#}", parse(&many).unwrap_err()).contains("the limit is 1024"));
}

#[test]
fn services_survive_being_stored() {
    let followed = FULL
        .replace("sticky: false", "endpoint-slices: {kubeconfig: k}")
        .replace("192.0.2.11", "cp.example");
    for text in [FULL, &followed, "services: [{name: a, frontends: [':1'], backends: []}]"] {
        let services = parse(text).unwrap().services.unwrap();
        assert_eq!(
            serde_json::from_str::<Vec<Service>>(&serde_json::to_string(&services).unwrap())
                .unwrap(),
            services
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_damaged_file_is_read_or_refused_with_a_line(at in 0..FULL.len(), junk in "[ -~\n]{1,4}") {
        if let Err(error) = parse(&format!("{}{junk}{}", &FULL[..at], &FULL[at + 1..])) {
            prop_assert!(format!("{error:#}").starts_with("line "), "{error:#}");
        }
    }
}

#[test]
fn a_vip_is_an_address_a_list_or_a_mapping() {
    let vip = |text: &str| parse(&format!("vip: {text}")).unwrap().settings.vip.unwrap();
    let one = vip("192.0.2.100");
    for shape in ["[' 192.0.2.100']", "{addresses: 192.0.2.100}", "{addresses: [192.0.2.100]}"] {
        assert_eq!(vip(shape), one, "{shape}");
    }
    let ids = ["['2001:db8::7', 192.0.2.100]", "192.0.2.0", "{addresses: 192.0.2.1, router-id: 9}"];
    assert_eq!(ids.map(|text| vip(text).router_id()), [7, 1, 9]);
}

#[test]
fn a_vip_that_cannot_work_is_refused_or_warned_of() {
    for (text, cause) in [
        ("vip: 192.0.2.100/24", "line 1: \"192.0.2.100/24\" is not a plain IP address"),
        ("vip: [127.0.0.1]", "no address by which other hosts"),
        ("vip: []", "has no address"),
        ("vip: [192.0.2.1, 192.0.2.1]", "twice"),
        ("vip: 192.0.2.1\npeers: [192.0.2.1]", "also in `peers`"),
        ("vip: '2001:db8::1'\npeers: [192.0.2.1]", "no address family in common"),
        ("vip: 192.0.2.1\npeers: ['2001:db8::1']", "no address family in common"),
        ("vip: {addresses: 192.0.2.1, routerid: 1}", "did you mean `router-id`?"),
        ("vip: {addresses: 192.0.2.1, router-id: 256}", "from 1 to 255"),
        ("vip: {addresses: 192.0.2.1, interval: 1m}", "above 40s"),
    ] {
        let error = format!("{:#}", parse(text).unwrap_err());
        assert!(error.contains(cause), "{text}: {error}");
    }
    let warnings = |frontend: &str| {
        let text = format!(
            "vip: 192.0.2.100\nservices: [{{name: a, frontends: ['{frontend}'], backends: []}}]"
        );
        parse(&text).unwrap().warnings.len()
    };
    assert_eq!(["192.0.2.100:1", ":1", "192.0.2.1:1", "127.0.0.1:1"].map(warnings), [0, 0, 1, 1]);
}

#[test]
fn a_printed_config_reads_back_with_the_same_meaning() {
    let odd = "profile: worker\nvip: {addresses: ['2001:db8::1'], interface: 'on'}\nservices:
      - {name: 'null', guard: true, backends: [{address: 'a.test:1', backup: true}], allow: [],
         endpoint-slices: {port: '1'}, extra-health: [{kubeconfig: 'a #b', server-name: a.test, reset-after: never}]}";
    for text in [FULL, odd, "services: []", "datapath: tc"] {
        let (written, printed) = (parse(text).unwrap(), parse(text).unwrap().to_yaml());
        let read = parse(&printed).unwrap_or_else(|error| panic!("{error:#} in\n{printed}"));
        assert_eq!(read.to_yaml(), printed);
        let essence = |config: Config| {
            let profile = config.settings.profile;
            let service = |it: Service| {
                let times = |it: &HealthCheck| {
                    (it.interval_on(profile), it.silence_limit(), it.kubeconfig.clone())
                };
                let checks: Vec<_> = it.checks().map(times).collect();
                (
                    it.ramp(),
                    checks,
                    it.name,
                    it.frontends,
                    it.backends,
                    it.allow,
                    it.endpoint_slices,
                )
            };
            let services =
                config.services.map(|all| all.into_iter().map(service).collect::<Vec<_>>());
            (Settings { vip: None, ..config.settings }, services)
        };
        assert_eq!(essence(read), essence(written));
    }
    let printed = parse(odd).unwrap().to_yaml();
    for line in ["max-connections: 8192", "interval: 30s", "router-id: 1", "# port: the backend's"]
    {
        assert!(printed.contains(line), "{line} in\n{printed}");
    }
}
