use serde_json::json;

use super::*;

const INSTANCE: &str = "vrrp_instance api {\n track_script {\n  check weight -20\n }\n}\n";

fn root_with(files: &[(&str, &str)]) -> (tempfile::TempDir, Root) {
    let directory = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let root = Root(directory.path().to_owned());
    (directory, root)
}

/// The findings about `/k.conf`, beside a proxy on two ports of which apilb serves 127.0.0.1:8443.
fn findings(files: &[(&str, &str)]) -> String {
    let proxy = Proxy {
        pids: [4242].into(),
        listeners: ["0.0.0.0:8443", "0.0.0.0:8404"].map(|it| it.parse().unwrap()).into(),
        is_frontend: &|address| address.to_string() == "127.0.0.1:8443",
    };
    let (_directory, root) = root_with(files);
    json!(examine(&root, "/k.conf".as_ref(), &proxy, "/usr/bin/apilb ready")).to_string()
}

fn tracking(command: &str) -> String {
    format!("vrrp_script check {{\n script \"{command}\"\n}}\n{INSTANCE}")
}

#[test]
fn a_script_is_judged_by_what_it_does_inline_or_in_a_file() {
    let cases = [
        ("killall -0 haproxy", "warning"),
        ("/usr/bin/pidof nginx", "warning"),
        ("ps ax | grep [h]aproxy", "warning"),
        ("systemctl is-active --quiet haproxy.service", "warning"),
        ("kill -0 $(cat /run/haproxy.pid)", "warning"),
        ("test -e /proc/4242", "warning"),
        ("ss -lnt | grep -q :8443", "warning"),
        ("curl -sf -H 'Authorization: Bearer hunter2' http://localhost:8404/healthz", "warning"),
        ("curl -k https://admin:hunter2@192.0.2.1:8443/", "warning"),
        ("nc -z 127.0.0.1 8404", "warning"),
        ("bash -c '</dev/tcp/127.0.0.1/8404'", "warning"),
        ("curl -sfk https://localhost:8443/healthz", "note"),
        ("curl -sfk https://localhost:6443/healthz", "note"),
        ("/usr/bin/env apilb ready", "ok"),
        ("/opt/bin/apilb --state-dir /srv ready", "ok"),
    ];
    for (command, level) in cases {
        let script = format!("#!/bin/sh\n# Asked haproxy once.\n{command} || exit 1\n");
        let in_file = tracking("/etc/check_haproxy");
        for found in [
            findings(&[("k.conf", &tracking(command))]),
            findings(&[("k.conf", &in_file), ("etc/check_haproxy", &script)]),
        ] {
            assert!(found.contains(&format!("\"level\":\"{level}\"")), "{command}: {found}");
            assert!(level == "ok" || found.contains("/k.conf:2"), "{command}: {found}");
            assert!(!found.contains("hunter2"), "{found}");
        }
    }
}

#[test]
fn includes_parameters_and_loose_braces_are_followed() {
    let found = findings(&[
        ("k.conf", "$PROXY=haproxy\ninclude conf.d/*.conf ! all of them\ninclude k.conf\n"),
        ("conf.d/a.conf", "vrrp_script check\n{\n@node1 script \"pgrep ${PROXY}\" # cheap\n}\n"),
        ("conf.d/b.conf", "vrrp_sync_group all { track_script { check } }\n"),
    ]);
    assert!(found.contains("/conf.d/a.conf:3 looks for haproxy"), "{found}");
}

#[test]
fn only_what_is_tracked_counts() {
    let defined = "vrrp_track_process proxy {\n process nginx\n}\nvrrp_script old {\n script \"pidof nginx\"\n}\n";
    assert!(findings(&[("k.conf", defined)]).contains("nothing that /k.conf tracks"));
    let used = format!("{defined}vrrp_instance api {{\n track_process {{\n  proxy\n }}\n}}\n");
    let found = findings(&[("k.conf", &used)]);
    assert!(
        found.contains("/k.conf:2 tracks that process") && found.contains("/k.conf:9"),
        "{found}"
    );
}

#[test]
fn apilb_ready_must_run_as_root() {
    let (config, users) = (tracking("/usr/bin/apilb ready"), "keepalived_script:x:900:900::/:\n");
    assert!(findings(&[("k.conf", &config), ("etc/passwd", users)]).contains("needs root"));
    let config = format!("global_defs {{\n script_user root\n}}\n{config}");
    assert!(findings(&[("k.conf", &config), ("etc/passwd", users)]).contains("nothing that"));
}

#[test]
fn a_unit_that_is_bound_to_the_proxy_is_found() {
    let unit = "[Unit]\nAfter=haproxy.service\nBindsTo=haproxy.service\n";
    let (_directory, root) = root_with(&[("etc/systemd/system/keepalived.service.d/a.conf", unit)]);
    let found = json!(unit_ties(&root));
    assert!(
        found[0]["fix"].as_str().unwrap().contains("a.conf:3") && found[1].is_null(),
        "{found}"
    );
}

#[test]
fn the_file_is_found_in_any_form_of_the_option() {
    for line in ["-f /a", "-nlPf /a", "-f/a", "-n --use-file /a", "--dont-fork --use-file=/a"] {
        let arguments: Vec<_> = line.split(' ').map(str::to_owned).collect();
        assert_eq!(file_argument(&arguments), Some("/a"), "{line}");
    }
    assert_eq!(file_argument(&["--dont-fork".to_owned(), "-p/run/foo".to_owned()]), None);
}
