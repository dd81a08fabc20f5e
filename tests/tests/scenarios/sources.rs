//! `reload` and `apply`.

use std::net::SocketAddr;

use nix::sys::signal::Signal;
use testbed::{Agent, Carrier, MIB, wait_until};

use crate::{any_lab, default_lab, shares};

fn owners(agent: &Agent) -> Vec<String> {
    let owner = |service: &serde_json::Value| {
        format!("{}/{}", service["source"].as_str().unwrap(), service["name"].as_str().unwrap())
    };
    agent.status()["services"].as_array().unwrap().iter().map(owner).collect()
}

#[test]
fn a_bad_reload_keeps_the_running_config() {
    let lab = any_lab();
    let backends = lab.add_backends::<2>();
    let agent = lab.balance(&backends[..1], "");
    let watch = lab.client.connect(lab.frontend());
    let next = lab.config(lab.frontend(), &[backends[1].address], "");
    lab.balancer.run("ip link add br0 type bridge");

    let mistakes = [
        (String::new(), "it is empty"),
        ("datapath: xdp".to_owned(), "has no `services`"),
        (next.replace(":6443\"],", ":6443\",,"), "line 2: "),
        (format!("{next}interfaces: [eth7]"), "there is no interface named"),
        (format!("{next}interfaces: [br0]"), "cannot attach native XDP to br0"),
    ];
    for (config, cause) in mistakes {
        agent.reload(&config).expect_error(cause);
        assert_eq!(lab.client.spread(lab.frontend(), 2), shares([("b1", 2)]));
        assert_eq!(agent.status()["interfaces"].as_array().unwrap().len(), 1);
    }

    lab.sandbox.write("apilb.yaml", &next);
    agent.process.signal(Signal::SIGHUP);
    agent.await_log("reloaded the config");
    assert_eq!(lab.client.spread(lab.frontend(), 2), shares([("b2", 2)]));
    watch.assert_echoes(MIB);
}

#[test]
fn a_reload_changes_the_hook_and_the_limit_under_a_connection() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::Tc("the hook is tc for a while"));
    let [backend] = lab.add_backends();
    let config = lab.config(lab.frontend(), &[backend.address], "");
    let agent = lab.start(&format!("{config}max-connections: 4"));
    let watch = lab.client.connect(lab.frontend());

    agent.reload(&format!("{}max-connections: 1", config.replace("xdp", "tc"))).expect_success();
    assert!(!lab.balancer.run("ip link show eth0").contains("xdp"));
    watch.assert_echoes(MIB);
    lab.client.assert_refused(lab.frontend());

    agent.reload(&format!("{config}max-connections: 5")).expect_success();
    assert_eq!(agent.counter("max_connections"), 5);
    assert!(lab.balancer.run("ip link show eth0").contains("xdp"));
    watch.assert_echoes(MIB);
}

#[test]
fn each_source_owns_its_services_across_restarts() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::Tc("the last agent has no config, and `auto` means tc on a veth"));
    let backends = lab.add_backends::<2>();
    let mut agent = lab.balance(&backends[..1], "");
    let team = lab.config(lab.node(443), &[backends[1].address], "");
    agent.apply("team", &team).expect_success();
    assert_eq!(lab.client.spread(lab.node(443), 2), shares([("b2", 2)]));

    agent.apply("config", &team).expect_error("reserved");
    agent
        .apply("rival", &team)
        .expect_error("192.0.2.1:443 is taken by service `api` of source `team`");
    agent
        .apply("team", &team.replace("192.0.2.12", "192.0.2"))
        .expect_error("standard input: line 2");
    let greedy = lab.config(lab.node(443), &[backends[0].address], "");
    agent.reload(&greedy).expect_error("of source `team`");
    assert_eq!(owners(&agent), ["config/api", "team/api"]);

    // As in a reboot, only the state directory is left.
    agent.process.stop(Signal::SIGINT);
    let mut agent = lab.start(&greedy);
    assert_eq!(owners(&agent), ["team/api"]);
    agent.await_log("it is left out");
    agent.process.stop(Signal::SIGINT);

    let agent = Agent::start(&lab.balancer, &[]);
    assert_eq!(lab.client.spread(lab.node(443), 2), shares([("b2", 2)]));
    agent.apply("team", "services: []").expect_success();
    assert!(owners(&agent).is_empty());
    lab.client.assert_refused(lab.node(443));
}

#[test]
fn an_apply_that_cannot_be_stored_is_undone() {
    let lab = default_lab();
    let [backend] = lab.add_backends();
    let agent = lab.start("services: []");
    std::fs::create_dir(lab.sandbox.path("lb-state/applied.new")).unwrap();
    agent
        .apply("team", &lab.config(lab.frontend(), &[backend.address], ""))
        .expect_error("cannot write");
    lab.client.assert_refused(lab.frontend());
}

#[test]
fn a_bare_port_follows_the_hosts_addresses_in_both_families() {
    let lab = any_lab();
    let _backends = lab.add_backends::<1>();
    let agent = lab.start(&lab.config_of(
        "{name: api, frontends: [':443'], backends: ['192.0.2.11:6443', '[2001:db8::b]:6443']}",
    ));
    for frontend in ["192.0.2.1:443", "[2001:db8::1]:443"] {
        lab.client.connect(frontend.parse().unwrap()).assert_echoes(1000);
    }
    let vip = SocketAddr::new(lab.add_vip(), 443);
    wait_until("the VIP is a frontend", || {
        agent.status()["services"][0]["frontends"].as_array().unwrap().len() == 3
    });
    lab.client.connect(vip).assert_echoes(1000);
}

#[test]
fn the_control_socket_refuses_oversized_and_deeply_nested_requests() {
    use std::io::Write as _;

    let lab = any_lab();
    lab.expect_carrier(Carrier::Nothing("nobody connects"));
    let _agent = lab.balance(&lab.add_backends::<1>(), "");
    let nested = format!(r#"{{"apply": {{"other": {}"#, "[".repeat(1 << 20));
    for (request, complaint) in
        [(" ".repeat((16 << 20) + 1), "larger than 16 MiB"), (nested, "cannot read the request")]
    {
        let mut socket =
            std::os::unix::net::UnixStream::connect(lab.sandbox.path("lb-state/control.sock"))
                .unwrap();
        socket.write_all(request.as_bytes()).unwrap();
        socket.shutdown(std::net::Shutdown::Write).unwrap();
        let answer = std::io::read_to_string(socket).unwrap();
        assert!(answer.contains(complaint), "{answer}");
    }
    lab.balancer.apilb(&["status"]).expect_success();
}
