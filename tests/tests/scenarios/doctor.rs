//! `apilb doctor`, on hosts that have one thing wrong at a time.

use std::{
    fs,
    net::{SocketAddr, TcpListener},
    os::unix::fs::PermissionsExt as _,
    process::Command,
};

use nix::sys::signal::Signal;
use serde_json::Value;
use testbed::{Family, Lab, Output, Subnet, Verdict, Wire};

use crate::{default_lab, foreign::Foreign};

/// What the doctor found.
struct Findings(Vec<Value>);

impl Findings {
    fn of(output: &Output) -> Self {
        let report: Value =
            serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:#?}"));
        let findings = report["findings"].as_array().unwrap().clone();
        for finding in &findings {
            assert_eq!(finding["fix"].is_string(), finding["level"] != "ok", "{finding}");
        }
        let has_error = findings.iter().any(|finding| finding["level"] == "error");
        assert_eq!(output.code, Some(has_error.into()), "{output:#?}");
        Self(findings)
    }

    #[track_caller]
    fn expect(&self, level: &str, check: &str, text: &str) -> &Self {
        let matches = |finding: &Value| {
            finding["level"] == level
                && finding["check"] == check
                && finding.to_string().contains(text)
        };
        assert!(self.0.iter().any(matches), "no {level} of {check} with {text:?} in {:#?}", self.0);
        self
    }

    #[track_caller]
    fn expect_no_complaint(&self) -> &Self {
        let is_fine = |finding: &Value| finding["level"] == "ok" || finding["level"] == "note";
        assert!(self.0.iter().all(is_fine), "{:#?}", self.0);
        self
    }
}

fn command(lab: &Lab, arguments: &[&str]) -> Command {
    let mut command = lab.balancer.apilb_command(&[&["doctor"], arguments].concat());
    command.arg("--pin-dir").arg(lab.sandbox.path("bpf/lb"));
    command
}

fn doctor(lab: &Lab, arguments: &[&str]) -> Findings {
    Findings::of(&lab.balancer.output(command(lab, arguments).arg("--json")))
}

fn examine(lab: &Lab, config: &str) -> Findings {
    doctor(lab, &["--config", &lab.sandbox.write("examined.yaml", config)])
}

#[test]
fn a_sound_host_passes_and_is_left_as_it_was() {
    for family in [Family::V4, Family::V6] {
        let lab = crate::lab_on(Wire::TcOffloaded, family);
        let [remote] = lab.add_backends();
        let local = lab.serve(&lab.balancer, lab.frontend());
        let look = || lab.balancer.run("ip -details link") + &lab.balancer.run("tc qdisc");
        let before = look();

        examine(&lab, &lab.config(lab.frontend(), &[remote.address, local.address], ""))
            .expect_no_complaint()
            .expect("ok", "kernel", "Linux")
            .expect("ok", "interface", "eth0 (driver veth) will use tc")
            .expect("ok", "route", &format!("{} is on the link of eth0", remote.address))
            .expect("ok", "certificate", &local.address.to_string())
            .expect("ok", "firewall", "no rule");
        assert_eq!(look(), before);
        assert!(!lab.sandbox.path("lb-state").exists() && !lab.sandbox.path("bpf/lb").exists());
    }
}

#[test]
fn it_examines_the_running_agent_and_else_what_was_applied() {
    let lab = default_lab();
    let [backend] = lab.add_backends();
    doctor(&lab, &[]).expect("note", "config", "--config");

    let mut agent = lab.start("nat-ports: 30000-40000\nservices: []");
    agent.apply("team", &lab.config(lab.frontend(), &[backend.address], "")).expect_success();
    doctor(&lab, &[])
        .expect("ok", "config", "the running agent")
        .expect("ok", "interface", "eth0 (driver veth) uses tc")
        .expect("ok", "programs", "no other program is attached to eth0")
        .expect("warning", "ports", "nat-ports 30000-40000 overlaps")
        .expect("ok", "certificate", &backend.address.to_string());

    agent.process.stop(Signal::SIGTERM);
    doctor(&lab, &[])
        .expect_no_complaint()
        .expect("ok", "config", "the applied services")
        .expect("ok", "bpffs", "holds")
        .expect("ok", "certificate", &backend.address.to_string());

    let damaged = lab.sandbox.write("lb-state/applied.json", "{");
    doctor(&lab, &[]).expect("error", "config", "applied.json");
    assert_eq!(fs::read_to_string(damaged).unwrap(), "{");
}

#[test]
fn it_names_what_the_host_lacks() {
    let lab = default_lab();
    let plain = command(&lab, &["--json"]);
    let mut unprivileged = Command::new("setpriv");
    unprivileged
        .args(["--bounding-set", "-bpf,-sys_admin"])
        .arg(plain.get_program())
        .args(plain.get_args());
    Findings::of(&lab.balancer.output(&mut unprivileged)).expect("error", "privileges", "CAP_BPF");

    let text =
        lab.balancer.apilb(&["doctor", "--pin-dir", lab.sandbox.path("pins").to_str().unwrap()]);
    assert!(
        text.stdout.contains("not on a BPF filesystem\n") && text.stdout.contains("fix: mount one"),
        "{text:#?}"
    );
    text.expect_error("found 1 error");

    examine(&lab, "interfaces: [eth7]").expect("error", "interface", "can name: eth0");
    examine(&lab, "datapath: fast").expect("error", "config", "line 1");
    examine(&lab, &lab.config(lab.frontend(), &[], "health: {ca: missing.crt}")).expect(
        "error",
        "health",
        "missing.crt",
    );
    lab.balancer.run("ip link set eth0 down");
    examine(&lab, "interfaces: [eth0]").expect("error", "interface", "ip link set eth0 up");
}

#[test]
fn it_names_other_programs() {
    let lab = default_lab();
    let _program = Foreign::load(&lab, "cni", Verdict::XdpPass);
    lab.balancer
        .run(&format!("ip link set eth0 xdpdrv pinned {}", lab.sandbox.path("bpf/cni").display()));
    examine(&lab, "interfaces: [eth0]").expect_no_complaint().expect(
        "note",
        "programs",
        "cni at xdp",
    );
    examine(&lab, "interfaces: [eth0]\ndatapath: xdp").expect(
        "error",
        "interface",
        "another XDP program",
    );
}

#[test]
fn it_follows_the_way_to_each_backend_and_reads_its_certificate() {
    let lab = default_lab();
    let [backend] = lab.add_backends();
    lab.add_second_interface();
    let at =
        |subnet: Subnet, number, port| SocketAddr::new(subnet.address(lab.family, number), port);
    let backends = [
        backend.address,
        at(Subnet::Near, 11, 1),
        at(Subnet::Far, 11, 6443),
        at(Subnet::Routed, 11, 6443),
    ];
    let config = lab.config(at(Subnet::Near, 77, 6443), &backends, "");
    examine(&lab, &format!("interfaces: [eth0]\n{config}"))
        .expect("note", "frontend", "ip address add 192.0.2.77")
        .expect("error", "certificate", "192.0.2.11:6443 does not name 192.0.2.77")
        .expect(
            "warning",
            "route",
            "192.0.2.11:1 is on the link of eth0, but accepts no connection",
        )
        .expect("error", "route", "add eth1 to `interfaces`")
        .expect("error", "route", "203.0.113.11:6443 has no route");

    // Beside other frontends, one on loopback may have no client.
    for (others, level) in [("", "error"), (", '192.0.2.1:6443'", "note")] {
        let service = format!(
            "{{name: api, frontends: ['127.0.0.9:7445'{others}], backends: ['{}']}}",
            backend.address
        );
        examine(&lab, &lab.config_of(&service)).expect(
            level,
            "certificate",
            "does not name 127.0.0.9",
        );
    }
}

#[test]
fn it_finds_what_a_frontend_would_bypass_or_shadow() {
    let lab = default_lab();
    let [backend] = lab.add_backends();
    let rules = "table inet guard { chain input { type filter hook input priority 0
        ct state invalid drop
        tcp dport 22 drop
        ip saddr != 192.0.2.0/28 tcp dport 6443 drop
        }
        }\n";
    lab.balancer.add_rules(rules);
    let config = |port, options| lab.config(lab.node(port), &[backend.address], options);
    examine(&lab, &config(6443, "")).expect(
        "warning",
        "firewall",
        "firewall's `ip saddr != 192.0.2.0/28 tcp dport 6443 drop`, and admits everyone",
    );
    examine(&lab, &config(6443, "allow: [192.0.2.0/28]")).expect_no_complaint();
    examine(&lab, &config(443, "")).expect_no_complaint();

    let _server = lab.balancer.inside(|| TcpListener::bind("0.0.0.0:443").unwrap());
    examine(&lab, &config(443, "")).expect(
        "warning",
        "shadow",
        "192.0.2.1:443 takes its new connections from a local server",
    );
}

#[test]
fn it_explains_the_choice_for_an_apiservers_own_address() {
    let lab = default_lab();
    let _local = lab.serve(&lab.balancer, lab.frontend());
    let examine = |frontends: &str, choice: &str| {
        let service = format!(
            "{{name: api, frontends: [{frontends}], backends: ['192.0.2.1:6443'], own-address: {choice}}}"
        );
        examine(&lab, &lab.config_of(&service))
    };
    let (alone, both) = ("192.0.2.1:6443", "192.0.2.1:6443, 192.0.2.100:6443");
    examine(alone, "fallback").expect("note", "own-address", "keeps its kubelet connected");
    examine(alone, "strict").expect("note", "own-address", "it has no other frontend");
    examine(both, "fallback").expect("warning", "own-address", "clients at 192.0.2.100:6443");
    examine(both, "strict").expect("ok", "own-address", "only its own backend");
}

#[test]
fn only_the_holder_of_a_vip_tries_it_as_a_source() {
    let lab = default_lab();
    let [good, strict] = lab.add_backends();
    let vip = lab.address(100);
    let rules = format!(
        "table ip guard {{ chain input {{ type filter hook input priority 0; ip saddr {vip} counter drop; }}; }}\n"
    );
    strict.host.add_rules(&rules);
    let config = lab.config(
        SocketAddr::new(vip, 6443),
        &[good.address, strict.address],
        "nat-source: frontend",
    );

    // Even where the kernel would let it.
    lab.balancer.sysctl("ipv4/ip_nonlocal_bind", "1");
    examine(&lab, &config)
        .expect_no_complaint()
        .expect("note", "nat-source", "is on its link")
        .expect("note", "nat-source", "on the host that holds 192.0.2.100");
    assert!(strict.host.run("nft list ruleset").contains("packets 0 "));

    lab.add_vip();
    examine(&lab, &config)
        .expect("ok", "nat-source", &format!("{} answers {vip}", good.address))
        .expect(
            "error",
            "nat-source",
            &format!("{} answers this host, but not {vip}", strict.address),
        );
}

#[test]
fn it_checks_nat_addresses_and_the_peer_key() {
    let lab = default_lab();
    let config = "nat-addresses: [192.0.2.1, 203.0.113.5]\npeer-key-file: peer.key";
    examine(&lab, config)
        .expect("ok", "nat-address", "192.0.2.1 is")
        .expect("warning", "nat-address", "203.0.113.5 is not this host's")
        .expect("error", "peer-key", "No such file");

    let key = lab.sandbox.write("peer.key", "a secret that is long enough for any use");
    for (mode, level, text) in [(0o640, "error", "chmod 600"), (0o600, "ok", "only its owner")] {
        fs::set_permissions(&key, fs::Permissions::from_mode(mode)).unwrap();
        examine(&lab, config).expect(level, "peer-key", text);
    }
}
