//! `apilb init`, which needs no privilege.

use std::{fs, os::unix::fs::PermissionsExt as _, path::Path, process::Command};

use tempfile::tempdir;

const THREE_NODES: &str =
    "init --out . --vip 192.0.2.100 --node 192.0.2.1 192.0.2.2 --node 192.0.2.3";

/// Returns the exit status and all that it printed.
fn apilb(directory: impl AsRef<Path>, line: &str) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_apilb"));
    let output = command.current_dir(directory).args(line.split(' ')).output().unwrap();
    let text = String::from_utf8([output.stderr, output.stdout].concat()).unwrap();
    (output.status.code().unwrap(), text)
}

/// What `check --print` makes of the config that `init` writes.
fn printed(line: &str) -> String {
    let directory = tempdir().unwrap();
    assert_eq!(apilb(&directory, line).0, 0, "{line}");
    let (status, text) = apilb(&directory, "check --print apilb.yaml");
    assert!(status == 0 && !text.contains("warning"), "{text}");
    text
}

#[test]
fn it_writes_a_config_and_a_secret_key_and_says_where_they_go() {
    let directories = [(); 2].map(|()| tempdir().unwrap());
    let [one, other] = directories.each_ref().map(|directory| {
        let (status, advice) = apilb(directory, THREE_NODES);
        assert_eq!(status, 0);
        for step in [
            "./peer.key root@192.0.2.3:/etc/apilb/",
            "IP protocol 112",
            "enable --now apilb",
            "192.0.2.100:6443",
        ] {
            assert!(advice.contains(step), "{step} in {advice}");
        }
        let key = directory.path().join("peer.key");
        assert_eq!(key.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        Some(fs::read_to_string(key).unwrap()).filter(|key| !advice.contains(key.trim())).unwrap()
    });
    assert!(one != other && one.len() > 40);
}

#[test]
fn it_chooses_the_settings_that_fit_the_layout() {
    let apart =
        "init --out . --vip 192.0.2.100 --node 192.0.2.1,192.0.2.2 --backend 192.0.2.11:443";
    let dual = "init --out . --vip 2001:db8::100 192.0.2.100 --node 2001:db8::1 2001:db8::2 192.0.2.1 192.0.2.2";
    for (line, settings) in [
        (
            THREE_NODES,
            &["forwarding: direct", "nat-source: frontend", "{address: 192.0.2.3:6443,"][..],
        ),
        (
            &format!("{apart} --port 8443 --kubeconfig /a"),
            &["forwarding: nat", "[192.0.2.100:8443]", " kubeconfig: /a\n"],
        ),
        (dual, &["peers: [192.0.2.1, 192.0.2.2]", "[2001:db8::2]:6443", "[2001:db8::100]:6443"]),
        (
            "init --out . --vip 192.0.2.100 --node 192.0.2.1",
            &["forwarding: nat", "# peer-key-file"],
        ),
        (
            "init --out . --worker --backend cp.test:6443",
            &["profile: worker", "[127.0.0.1:7445]", "kubelet.conf", "guard: true"],
        ),
        ("init --out . --worker --node 2001:db8::1", &["[::1]:7445"]),
    ] {
        let config = printed(line);
        for setting in settings {
            assert!(config.contains(setting), "`{line}` lacks {setting}:\n{config}");
        }
    }
}

#[test]
fn a_frontend_on_the_apiservers_port_is_for_workers_only() {
    let directory = tempdir().unwrap();
    let (status, advice) = apilb(&directory, "init --out . --worker --port 6443 --node 192.0.2.1");
    assert!(status == 0 && advice.contains("no control-plane node"), "{advice}");
    assert!(!advice.contains("every node") && !advice.contains("kubeadm init"), "{advice}");
}

#[test]
fn it_overwrites_nothing() {
    let directory = tempdir().unwrap();
    let [config, key] = ["apilb.yaml", "peer.key"].map(|name| directory.path().join(name));
    fs::write(&config, "services: []\n").unwrap();
    let (status, error) = apilb(&directory, THREE_NODES);
    assert!(status == 1 && error.contains("apilb.yaml exists") && !key.exists(), "{error}");
    assert_eq!(fs::read_to_string(&config).unwrap(), "services: []\n");

    fs::remove_file(&config).unwrap();
    fs::write(&key, "the key of the other nodes").unwrap();
    assert!(apilb(&directory, THREE_NODES).1.contains("kept the key"));
    assert_eq!(fs::read_to_string(&key).unwrap(), "the key of the other nodes");
}

#[test]
fn a_mistake_is_named_and_leaves_no_file() {
    for (arguments, status, cause) in [
        ("--vip 192.0.2.1 --node 192.0.2.1 192.0.2.2", 1, "must be a free address"),
        ("--vip 2001:db8::100 --node 192.0.2.1", 1, "no backend of its address family"),
        ("--vip 192.0.2.100 --node 192.0.2.1 192.0.2.1", 1, "192.0.2.1 twice"),
        ("--vip 192.0.2.100:6443 --node 192.0.2.1", 2, "with no port"),
        ("--vip 192.0.2.100 --backend 192.0.2.1:6443", 2, "--node"),
        ("--vip 192.0.2.100 --worker --node 192.0.2.1", 2, "cannot be used with"),
        ("--node 192.0.2.1", 2, "--worker"),
    ] {
        let directory = tempdir().unwrap();
        let found = apilb(&directory, &format!("init --out new {arguments}"));
        assert!(found.0 == status && found.1.contains(cause), "{arguments}: {found:?}");
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
    }
}
