//! From the last release to this build, and back.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use testbed::{Agent, Carrier, Host, Lab, MIB, Pair, Stream, wait_until};

use crate::{any_lab, default_lab, shares};

on_two_wires!(a_stop_loses_nothing_either_way, a_kill_loses_nothing_either_way);
on_two_wires!(an_old_and_a_new_node_share_a_vip);

/// What an operator does, with the agent stopped, before the release may run again.
fn prepare_rollback(_lab: &Lab) {}

/// What an agent must take over from the one before: the services, and each backend's standing.
fn standing(agent: &Agent) -> Vec<Value> {
    let status = agent.status();
    let of_service = |service: &Value| {
        let backends = service["backends"].as_array().unwrap().iter();
        let fields = ["address", "state", "draining", "weight"];
        let backends: Vec<_> =
            backends.map(|backend| fields.map(|field| backend[field].clone())).collect();
        json!([service["source"], service["name"], service["frontends"], backends])
    };
    status["services"].as_array().unwrap().iter().map(of_service).collect()
}

fn a_stop_loses_nothing_either_way(lab: &Lab) {
    upgrade_and_roll_back(lab, Signal::SIGTERM);
}

fn a_kill_loses_nothing_either_way(lab: &Lab) {
    upgrade_and_roll_back(lab, Signal::SIGKILL);
}

fn upgrade_and_roll_back(lab: &Lab, signal: Signal) {
    lab.expect_carrier(Carrier::XdpAndTc("the applied service has a local backend"));
    let (old, new) = (lab.balancer.with_release(), &lab.balancer);
    let mut backends = lab.add_backends::<4>();
    let addresses = backends.each_ref().map(|backend| backend.address);
    let config = lab.config(lab.frontend(), &addresses, "algorithm: round-robin");
    let mut agent = lab.start_on(&old, &config);
    let local = lab.serve(&lab.balancer, lab.node(7443));
    let applied = format!(
        "services: [{{name: extra, frontends: ['{}'], backends: ['{}']}}]",
        lab.node(443),
        local.address
    );
    agent.apply("team", &applied).expect_success();
    agent.await_all_up();

    // b1 serves. b2 is drained and b3 unready, each with a connection. b4 is dead.
    let mut open: Vec<_> = (0..4).map(|_| lab.client.connect(lab.frontend())).collect();
    open.extract_if(.., |stream| stream.backend == "b4").for_each(Stream::close);
    open.push(lab.client.connect(lab.node(443)));
    old.apilb(&["drain", &addresses[1].to_string()]).expect_success();
    backends[2].answer_probes_with(503);
    backends[3].kill();
    agent.await_state(addresses[2], "unready");
    agent.await_state(addresses[3], "down");
    let (before, mut opened) = (standing(&agent), 1);

    for (next, is_rollback) in [(new, false), (&old, true), (new, false)] {
        let packets = |agent: &Agent| agent.counter("packets/local");
        let packets_before = packets(&agent);
        let ((), served) = lab.client.under_traffic(lab.frontend(), &open, || {
            agent.process.stop(signal);
            if is_rollback {
                prepare_rollback(lab);
            }
            agent = lab.start_on(next, &config);
        });
        assert_eq!(served.keys().collect::<Vec<_>>(), ["b1"], "the others take no new connection");
        opened += served["b1"];
        wait_until("the backends stand as before", || standing(&agent) == before);
        agent.await_connections(4);
        assert_eq!(agent.each_backend("connections"), [1, 1, 1, 0, 1]);
        assert_eq!(agent.each_backend("connections_total"), [opened, 1, 1, 1, 1]);
        assert_eq!(agent.counter("packets/retried"), 0, "a SYN went to the dead backend");
        assert!(packets(&agent) > packets_before);
        for stream in &open {
            stream.assert_echoes(MIB / 4);
        }
    }
    lab.assert_hook_carried(&agent);
    open.into_iter().for_each(Stream::close);
    agent.await_connections(0);
}

#[test]
fn each_reads_the_others_state_directory_after_a_reboot() {
    let lab = default_lab();
    let (old, new) = (lab.balancer.with_release(), &lab.balancer);
    let backends = lab.add_backends::<3>();
    let hosts = lab.sandbox.write("hosts", "");
    let reboot = |mut agent: Agent, from: &Host, to: &Host| {
        agent.process.stop(Signal::SIGTERM);
        from.apilb(&["detach"]).expect_success();
        assert!(!lab.sandbox.path("bpf/lb").exists());
        Agent::start_with_hosts_file(to, &[])
    };

    let mut agent = Agent::start_with_hosts_file(&old, &[]);
    for (writer, reader, name, drained, served) in
        [(&old, new, "one.test", 0, "b2"), (new, &old, "two.test", 1, "b1")]
    {
        fs::write(&hosts, format!("192.0.2.11 {name}\n192.0.2.12 {name}\n")).unwrap();
        let service = format!(
            "{{name: api, frontends: [':6443'], algorithm: round-robin, allow: [192.0.2.0/24],
               backends: ['{name}:6443', {{address: '192.0.2.13:6443', weight: 2}}],
               health: {{kind: http, interval: 100ms}}, extra-health: [{{kind: tcp}}]}}"
        );
        agent.apply("team", &format!("services: [{service}]")).expect_success();
        wait_until("the name is resolved", || agent.backends().len() == 3);
        for (backend, command) in [(1 - drained, "undrain"), (drained, "drain")] {
            writer.apilb(&[command, &backends[backend].address.to_string()]).expect_success();
        }
        agent.await_all_up();
        wait_until("the answer is stored", || {
            fs::read_to_string(lab.sandbox.path("lb-state/answers.json"))
                .is_ok_and(|answers| answers.contains(name))
        });
        let before = standing(&agent);

        // From now on only the stored answer knows the name.
        fs::write(&hosts, "").unwrap();
        agent = reboot(agent, writer, reader);
        agent.await_all_up();
        assert_eq!(standing(&agent), before);
        assert_eq!(lab.client.spread(lab.frontend(), 6), shares([(served, 2), ("b3", 4)]));
    }
}

#[test]
fn each_command_line_drives_the_others_agent() {
    let lab = any_lab();
    let (old, new) = (lab.balancer.with_release(), &lab.balancer);
    let [backend] = lab.add_backends();
    let (config, address) =
        (lab.config(lab.frontend(), &[backend.address], ""), backend.address.to_string());
    let applied =
        lab.sandbox.write("applied.yaml", &lab.config(lab.node(443), &[backend.address], ""));

    for (node, cli) in [(&old, new), (new, &old)] {
        let run = |arguments: &[&str]| cli.apilb(arguments).expect_success();
        let json = |command| serde_json::from_str::<Value>(&run(&[command, "--json"])).unwrap();
        let mut agent = lab.start_on(node, &config);
        agent.await_all_up();
        let open = [lab.client.connect(lab.frontend())];

        assert_eq!(run(&["ready", "--service", "api"]), "ready\n");
        assert!(run(&["status"]).contains(&address));
        assert_eq!(json("status")["connections"], 1);
        assert_eq!(json("connections")[0]["nat"], open[0].seen_as.to_string());
        let pins = lab.sandbox.path("bpf/lb").display().to_string();
        assert!(run(&["doctor", "--pin-dir", &pins]).contains(&address));
        let (trace, _) =
            lab.client.under_traffic(lab.frontend(), &open, || run(&["trace", "-c", "1"]));
        assert!(trace.contains("forwarded"), "{trace}");

        run(&["apply", "--source", "team", &applied]);
        agent.await_all_up();
        lab.client.connect(lab.node(443)).close();
        open.into_iter().for_each(Stream::close);
        run(&["drain", &address, "--wait"]);
        assert_eq!(agent.backends()[0]["draining"], true);
        run(&["undrain", &address]);
        assert_eq!(agent.backends()[0]["draining"], false);

        lab.sandbox.write("lb.yaml", &config.replace("name: api", "name: renamed"));
        run(&["reload"]);
        assert_eq!(agent.status()["services"][0]["name"], "renamed");
        lab.sandbox.write("lb.yaml", "unknown: key");
        cli.apilb(&["reload"]).expect_error("unknown field");

        agent.process.stop(Signal::SIGTERM);
        assert_eq!(run(&["detach"]), "detached\n");
        assert!(!lab.balancer.run("ip link show").contains("xdp"));
    }
}

fn an_old_and_a_new_node_share_a_vip(lab: &Lab) {
    let mut pair = Pair::new(lab);
    pair.hosts[0] = pair.hosts[0].with_release();
    let (agents, mut streams) = (pair.start_both(), Vec::new());
    for next in [1, 0, 1] {
        streams.extend(pair.connect());
        agents[next].await_connections(streams.len() as u64);
        pair.move_vip(next, &agents);
        pair.assert_echoes(next, &agents[next], &streams);
        // The end of a connection is replicated too.
        streams.remove(0).close();
        agents[1 - next].await_connections(streams.len() as u64);
    }
    for agent in &agents {
        assert_eq!(agent.status()["warnings"], json!([]));
        assert_eq!(agent.counter("replication/skipped") + agent.counter("replication/refused"), 0);
    }
}
