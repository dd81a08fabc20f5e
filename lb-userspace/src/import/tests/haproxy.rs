//! What `HAProxy`'s manual says about its keywords.

use super::*;

/// A service that is no apiserver, so that its check is carried over.
fn web(defaults: &str, lines: &str) -> String {
    format!("defaults;{defaults};listen web;bind 192.0.2.1:80;{lines}").replace(';', "\n")
}

/// Each check's kind and port, and its path if it asks for one.
fn checks(text: &str) -> String {
    let service = &convert(text).0[0];
    let extra = service["extra-health"].as_array().into_iter().flatten();
    let describe = |check: &Value| {
        let keys = if check["kind"] == "tcp" { 2 } else { 3 };
        let values = ["kind", "port", "path"][..keys].iter().filter_map(|key| check[key].as_str());
        values.collect::<Vec<_>>().join(" ")
    };
    [&service["health"]].into_iter().chain(extra).map(describe).collect::<Vec<_>>().join(", ")
}

#[test]
fn the_check_is_the_one_that_haproxy_runs() {
    let cases = [
        ("option httpchk GET /a", "", "check", "http /a"),
        ("option httpchk GET /a", "", "", "tcp"),
        ("option httpchk GET /a", "", "check no-check", "tcp"),
        ("option httpchk GET /a", "option tcp-check", "check", "tcp"),
        ("", "option httpchk /a;option ssl-hello-chk", "check", "tcp"),
        ("option tcp-check", "option httpchk /a", "check check-ssl", "https /a"),
        ("option httpchk;http-check send uri /a", "option httpchk", "check", "http /"),
        ("option httpchk /a", "http-check expect status 200", "check", "http /"),
        ("", "http-check send uri /b;option httpchk /a", "check port 81", "http 81 /b"),
        ("default-server check-ssl check", "option httpchk /a", "no-check-ssl", "http /a"),
        ("", "option httpchk /a;http-check connect", "check check-ssl", "http /a"),
        ("", "option httpchk /a;http-check expect status 404", "check", "tcp"),
        ("", "option httpchk /a", "check addr 192.0.2.99", "tcp"),
        ("", "option httpchk /a?token=hunter2", "check", "http /a"),
        (
            "",
            "option tcp-check;tcp-check connect;tcp-check connect port 81",
            "check",
            "tcp, tcp 81",
        ),
        ("", "server two 192.0.2.12:80 check port 82", "check port 81", "tcp"),
    ];
    for (defaults, lines, options, expected) in cases {
        let text = web(defaults, &format!("{lines};server one 192.0.2.11:80 {options}"));
        assert_eq!(checks(&text), expected, "{text}");
    }
    let denied = "option httpchk /a;http-check expect status 403;server s 192.0.2.11:80 check";
    assert_eq!(convert(&web("", denied)).0[0]["health"]["accept-denial"], true);
    let tracking = "server one 192.0.2.11:80 track b/s;backend b;option httpchk /a;server s 192.0.2.11:81 check";
    assert_eq!(checks(&web("", tracking)), "http 81 /a");
}

#[test]
fn a_check_that_took_a_redirect_for_up_is_noted() {
    for (rule, is_noted) in [
        ("", true),
        ("http-check expect status 200-399", true),
        ("http-check expect status 200-499", true),
        ("http-check expect status 200-299,401-403", false),
        ("http-check expect status 203", false),
    ] {
        let text = web("", &format!("option httpchk /a;{rule};server s 192.0.2.11:80 check"));
        assert_eq!(convert(&text).1.contains("redirect"), is_noted, "{rule}");
    }
}

#[test]
fn a_checks_headers_are_noted_in_either_syntax() {
    for (rule, is_noted) in [
        (r"option httpchk GET /a HTTP/1.1\r\nHost:\ web.example", true),
        ("option httpchk;http-check send uri /a hdr Host web.example", true),
        ("option httpchk GET /a HTTP/1.1", false),
    ] {
        let text = web("", &format!("{rule};server s 192.0.2.11:80 check"));
        assert_eq!(convert(&text).1.contains("headers"), is_noted, "{rule}");
    }
}

#[test]
fn a_listener_without_tls_is_not_passed_on_to_a_server_with_it() {
    let haproxy = web("", "bind 192.0.2.1:443 ssl;server s 192.0.2.11:443 ssl");
    let nginx = "server { listen 192.0.2.1:80; listen 192.0.2.1:443 ssl; location / { proxy_pass https://192.0.2.11; } }";
    for text in [&haproxy, nginx] {
        assert_eq!(routes(text), ["192.0.2.1:443 > 192.0.2.11:443"]);
        assert!(convert(text).1.contains("on port 80 is left out"), "{text}");
    }
}

#[test]
fn a_backend_inherits_its_own_defaults_and_not_the_frontends() {
    let rest =
        "default_backend b;defaults;backend b;server one 192.0.2.11:80 check inter 5000 fall 4";
    let service = &convert(&web("balance source;option httpchk /a", rest)).0[0];
    assert_eq!(["kind", "interval", "fall"].map(|key| &service["health"][key]), ["tcp", "5s", "4"]);
    assert_eq!(service["sticky"], false);
}

#[test]
fn an_apiserver_gets_the_default_check_and_keeps_that_of_another_port() {
    let api = |lines: &str| web("", &format!("{lines};server one 192.0.2.11:6443 check"));
    for slow in [
        "option tcp-check;default-server inter 10s",
        "option httpchk /healthz;default-server check-ssl",
        "",
    ] {
        let (services, notes) = convert(&api(slow));
        assert_eq!(services[0]["health"], json!(HealthCheck::default()), "{slow}");
        assert!(notes.contains("quick default check"), "{notes}");
    }
    assert_eq!(checks(&api("option tcp-check")), "tcp");
    // No apiserver speaks plain HTTP.
    assert_eq!(checks(&api("option httpchk /a")), "http /a");
    assert_eq!(
        checks(&api("option httpchk /a;default-server port 81")),
        "https /readyz, http 81 /a"
    );
}

#[test]
fn the_clients_port_may_choose_the_backends() {
    let with_range = |lines: &str| routes(&web("", lines).replace(":80\n", ":80-81\n"));
    let apart = ["192.0.2.1:80 > 192.0.2.11:1080", "192.0.2.1:81 > 192.0.2.11:1081"];
    assert_eq!(with_range("server one 192.0.2.11:+1000"), apart);
    let switched = "acl high dst_port 81:90;use_backend b if high;server one 192.0.2.11:1080;backend b;server one 192.0.2.11:1081";
    assert_eq!(with_range(switched), apart);
    assert_eq!(with_range("server one 192.0.2.11:1"), ["192.0.2.1:80 192.0.2.1:81 > 192.0.2.11:1"]);
    let first_wins =
        "use_backend a;use_backend b;backend a;server s a.example:1;backend b;server s b.example:1";
    assert_eq!(routes(&web("", first_wins)), ["192.0.2.1:80 > a.example:1"]);
}

#[test]
fn variables_and_templates_are_filled_in() {
    let global =
        "global\n setenv HOST cp.example\n presetenv HOST other\n setenv MORE \"weight 3\"\n";
    let line = "server-template s 1-3 \"$HOST:${NO_SUCH_PORT-81}\" \"${MORE[*]}\" resolvers dns";
    let (services, notes) = convert(&format!("{global}{}", web("", line)));
    assert_eq!(services[0]["backends"], json!([{"address": "cp.example:81", "weight": "3"}]));
    assert!(notes.contains("does not set `NO_SUCH_PORT`"), "{notes}");
    let doubling = format!("global\n setenv A a\n{}", " setenv A \"$A$A\"\n".repeat(64));
    assert!(refusal(&doubling).contains("too long"));
}

#[test]
fn a_servers_own_options_override_the_defaults() {
    let lines = "default-server backup disabled weight 5 send-proxy;default-server no-send-proxy;\
        server a 192.0.2.11:80 no-backup enabled;server b 192.0.2.12:80 weight 2 enabled;\
        server c 192.0.2.13:80 agent-send hunter2;server d 192.0.2.11:80 enabled";
    let (services, notes) = convert(&web("", lines));
    let backends = json!([
        {"address": "192.0.2.11:80", "weight": "5"},
        {"address": "192.0.2.12:80", "weight": "2", "backup": true},
        {"address": "192.0.2.13:80", "weight": "0", "backup": true},
    ]);
    assert_eq!(services[0]["backends"], backends);
    assert!(notes.contains("only the first backup") && !notes.contains("hunter2"), "{notes}");
}

#[test]
fn a_section_that_cannot_be_balanced_leaves_one_note_and_spares_the_rest() {
    let cases = [
        ("bind stats.example:81;stats enable", "no balancer"),
        ("bind :81;http-request use-service prometheus-exporter if { path /m }", "no balancer"),
        ("bind :81;monitor-uri /healthz;option forwardfor", "no balancer"),
        ("bind 192.0.2.1:80;disabled;server s 192.0.2.12:80", "it is disabled"),
        ("bind :81;server s 192.0.2.12:80 disabled", "servers are disabled"),
        ("bind :81;server s 192.0.2.12:80 send-proxy-v2", "PROXY header"),
        ("bind :81;server s 127.0.0.1:5001", "loopback"),
        ("bind :30000-32767;server s 192.0.2.12", "more ports"),
        ("bind /run/a.sock;server s 192.0.2.12", "no TCP port"),
    ];
    for (lines, reason) in cases {
        let text = web("", &format!("server one 192.0.2.11:80;listen other;{lines}"));
        let notes = convert(&text).1;
        assert_eq!(routes(&text), ["192.0.2.1:80 > 192.0.2.11:80"]);
        assert!(notes.contains(reason) && notes.lines().count() == 1, "{lines}: {notes}");
    }
}
