//! Starting, stopping, adopting and detaching.

use std::{fs, os::unix::fs::PermissionsExt as _, process::Command};

use aya::maps::{Array, Map, MapData};
use nix::sys::signal::Signal;
use testbed::{Agent, Carrier, Lab, MIB, sibling};

use crate::{any_lab, default_lab, shares};

/// Asserts that the host has no pin and no XDP program, and that nothing takes the frontend.
#[track_caller]
fn assert_detached(lab: &Lab) {
    assert!(!lab.sandbox.path("bpf/lb").exists(), "pins are left");
    assert!(!lab.balancer.run("ip link show").contains("xdp"));
    let mut listener = lab.serve(&lab.balancer, lab.frontend());
    assert_eq!(lab.client.spread(lab.frontend(), 2), shares([("lb", 2)]));
    listener.kill();
}

fn run(lab: &Lab, config: &str) -> testbed::Output {
    lab.balancer.apilb(&["run", "--config", &lab.sandbox.write("other.yaml", config)])
}

#[test]
fn flags_are_enough_and_ctrl_c_detaches() {
    let lab = default_lab();
    let [one, two] = lab.add_backends().map(|backend| backend.address.to_string());
    let mut agent = Agent::start(&lab.balancer, &["--frontend", ":6443", "--backend", &one, &two]);
    agent.await_all_up();
    assert_eq!(lab.client.spread(lab.frontend(), 4), shares([("b1", 2), ("b2", 2)]));
    lab.balancer.apilb(&["reload"]).expect_error("without a config file");
    assert_eq!(agent.process.stop(Signal::SIGINT), Some(0));
    assert_detached(&lab);
}

#[test]
fn the_next_agent_adopts_what_a_stop_or_a_crash_left() {
    let lab = any_lab();
    let mut backends = lab.add_backends::<2>();
    let options = "allow: [192.0.2.0/24]";
    let mut agent = lab.balance(&backends, options);
    let config = fs::read_to_string(lab.sandbox.path("apilb.yaml")).unwrap();
    backends[1].kill();
    agent.await_state(backends[1].address, "down");
    let watch = lab.client.connect(lab.frontend());

    // The first agent made the datapath, so only the later ones leave it on Ctrl-C.
    for (round, signal) in (1..).zip([Signal::SIGTERM, Signal::SIGKILL, Signal::SIGINT]) {
        let old_program = agent.counter("programs/apilb_xdp");
        agent.process.stop(signal);
        watch.assert_echoes(MIB);
        assert_eq!(lab.client.spread(lab.frontend(), 10), shares([("b1", 10)]));

        agent = lab.start(&config);
        watch.assert_echoes(MIB);
        agent.await_connections(1);
        assert_eq!(agent.each_backend("connections_total"), [1 + 10 * round, 0]);
        let program = agent.counter("programs/apilb_xdp");
        // Some NICs reset whenever their program is replaced.
        assert!(
            program == old_program
                && lab.balancer.run("ip link show eth0").contains(&format!("id {program}"))
        );
    }

    lab.balancer.apilb(&["detach"]).expect_error("an agent is already running");
    agent.process.stop(Signal::SIGTERM);
    assert_eq!(lab.balancer.apilb(&["detach"]).expect_success(), "detached\n");
    assert_detached(&lab);
    assert!(lab.balancer.apilb(&["detach"]).expect_success().starts_with("nothing to detach"));
}

#[test]
fn a_second_agent_is_told_so() {
    let lab = any_lab();
    let mut agent = lab.balance(&lab.add_backends::<1>(), "");
    run(&lab, "services: []").expect_error("an agent is already running");
    lab.client.connect(lab.frontend()).assert_echoes(1000);
    let socket = fs::metadata(lab.sandbox.path("lb-state/control.sock")).unwrap();
    assert_eq!(socket.permissions().mode() & 0o777, 0o600);

    agent.process.stop(Signal::SIGTERM);
    for command in ["run", "detach"] {
        let mut stranger = Command::new(sibling("apilb"));
        stranger
            .args([command, "--state-dir"])
            .arg(lab.sandbox.path("other"))
            .arg("--pin-dir")
            .arg(lab.sandbox.path("bpf/lb"));
        lab.balancer.output(&mut stranger).expect_error("belong to the state directory");
    }
    lab.client.connect(lab.frontend()).assert_echoes(1000);
}

#[test]
fn a_failed_start_says_why_and_leaves_nothing() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::Nothing("no agent starts"));
    let config = lab.config(lab.frontend(), &[], "");
    run(&lab, &format!("{config}max-connections: many"))
        .expect_error("other.yaml: line 3: \"many\" is not a whole number");
    run(&lab, &format!("{config}interfaces: [eth0, eth7]"))
        .expect_error("there is no interface named \"eth7\"");
    run(&lab, &format!("{config}interfaces: [lo]")).expect_error("lo is not an Ethernet interface");
    // A bridge has no native XDP, and comes after eth0, which is attached by then.
    lab.balancer.run("ip link add br0 type bridge");
    run(&lab, &format!("{config}interfaces: [eth0, br0]"))
        .expect_error("cannot attach native XDP to br0: its driver");
    for usage in [
        &["run", "--frontend", ":6443"][..],
        &["run", "--frontend", "6443", "--backend", "192.0.2.11:6443"],
    ] {
        assert_eq!(lab.balancer.apilb(usage).code, Some(2));
    }

    let plain = lab.balancer.apilb_command(&["run"]);
    let mut unprivileged = Command::new("setpriv");
    unprivileged
        .args(["--bounding-set", "-bpf,-sys_admin"])
        .arg(plain.get_program())
        .args(plain.get_args());
    lab.balancer
        .output(&mut unprivileged)
        .expect_error("missing privilege: this process lacks CAP_BPF");

    let mut misplaced = Command::new(plain.get_program());
    misplaced
        .args(["run", "--state-dir"])
        .arg(lab.sandbox.path("other"))
        .arg("--pin-dir")
        .arg(lab.sandbox.path("pins"));
    lab.balancer.output(&mut misplaced).expect_error("is not on a BPF filesystem");
    assert_detached(&lab);
}

#[test]
fn auto_falls_back_to_tc_and_says_why() {
    let lab = default_lab();
    lab.balancer.run("ip link add br0 type bridge");
    let status = lab.start("interfaces: [br0]").status();
    assert_eq!(status["interfaces"][0]["datapath"], "tc");
    assert!(
        status["interfaces"][0]["note"].as_str().unwrap().contains("driver does not support it")
    );
}

#[test]
fn a_failed_restart_leaves_the_old_datapath_forwarding() {
    let lab = any_lab();
    lab.balance(&lab.add_backends::<1>(), "").process.stop(Signal::SIGTERM);
    lab.balancer.run("ip link add br0 type bridge");
    run(&lab, "datapath: xdp\ninterfaces: [eth0, br0]")
        .expect_error("cannot attach native XDP to br0");
    lab.client.connect(lab.frontend()).assert_echoes(MIB);

    let owner =
        Map::from_map_data(MapData::from_pin(lab.sandbox.path("bpf/lb/apilb_owner")).unwrap())
            .unwrap();
    let mut owner: Array<_, [u8; 4104]> = owner.try_into().unwrap();
    let mut record = owner.get(&0, 0).unwrap();
    record[..4].copy_from_slice(&99_u32.to_ne_bytes());
    owner.set(0, record, 0).unwrap();
    run(&lab, "services: []").expect_error("layout version 99");
    lab.client.connect(lab.frontend()).assert_echoes(MIB);

    lab.balancer.apilb(&["detach"]).expect_success();
    assert_detached(&lab);
}
