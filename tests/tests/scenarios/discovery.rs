//! Backends without a charm: `juju show-unit`, DNS names and Kubernetes endpoints.

use std::fs;

use nix::sys::signal::Signal;
use testbed::{Agent, Carrier, Cluster, MIB, wait_until};

use crate::{any_lab, default_lab, shares};

fn addresses(agent: &Agent) -> Vec<String> {
    agent.backends().iter().map(|backend| backend["address"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn apply_takes_the_output_of_juju_show_unit() {
    let lab = any_lab();
    let _backends = lab.add_backends::<2>();
    let agent = lab.start("datapath: xdp");
    agent
        .apply("model", include_str!("../../../lb-userspace/tests/fixtures/show-unit.yaml"))
        .expect_success();
    agent.await_all_up();
    for port in [443, 6443] {
        assert_eq!(lab.client.spread(lab.node(port), 4), shares([("b1", 2), ("b2", 2)]));
    }
    agent
        .apply("model", r#"{"apilb/0": {"relation-info": []}}"#)
        .expect_error("shows no lb-consumers");
    assert_eq!(addresses(&agent).len(), 4);
}

#[test]
fn a_name_is_followed_and_its_last_answer_outlives_a_failure_and_a_reboot() {
    let lab = default_lab();
    let _backends = lab.add_backends::<2>();
    let hosts = lab.sandbox.write("hosts", "192.0.2.11 cp.test\n");
    let start = || Agent::start_with_hosts_file(&lab.balancer, &[]);
    let mut agent = start();
    agent
        .apply("team", "services: [{name: api, frontends: [':6443'], backends: ['cp.test:6443']}]")
        .expect_success();
    let watch = lab.client.connect(lab.frontend());

    fs::write(&hosts, "192.0.2.12 cp.test\nfe80::1 cp.test\n").unwrap();
    wait_until("the name is resolved again", || addresses(&agent) == ["192.0.2.12:6443"]);
    watch.assert_echoes(MIB);

    fs::write(&hosts, "").unwrap();
    agent.await_log("keeping the last answer");
    assert_eq!(lab.client.spread(lab.frontend(), 2), shares([("b2", 2)]));

    // An apply that would drop the name, but fails and is undone.
    fs::create_dir(lab.sandbox.path("lb-state/applied.new")).unwrap();
    agent.apply("team", "services: []").expect_error("cannot write");
    assert_eq!(addresses(&agent), ["192.0.2.12:6443"]);

    agent.process.stop(Signal::SIGINT);
    let _agent = start();
    assert_eq!(lab.client.spread(lab.frontend(), 2), shares([("b2", 2)]));
}

#[test]
fn a_name_with_a_loopback_address_means_this_host() {
    let lab = default_lab();
    let (_remote, _own) = (lab.add_backends::<1>(), lab.serve(&lab.balancer, lab.node(6443)));
    // The default route leads elsewhere than the other backends.
    lab.add_second_interface();
    lab.balancer.run("ip route add default via 198.51.100.254");
    let hosts = lab.sandbox.write("hosts", "127.0.1.1 cp1\n192.0.2.11 cp2\n127.0.0.1 localhost\n");
    let agent = Agent::start_with_hosts_file(&lab.balancer, &[]);
    let apply = |backends| {
        let config =
            format!("services: [{{name: api, frontends: [':443'], backends: {backends}}}]");
        agent.apply("team", &config).expect_success();
    };
    apply("['cp1:6443', 'cp2:6443']");
    assert_eq!(addresses(&agent), ["192.0.2.1:6443", "192.0.2.11:6443"]);
    agent.await_log("the name cp1 has a loopback address, so it means this host: 192.0.2.1");
    agent.await_all_up();
    let _watches = ["lb", "b1"].map(|name| lab.client.connect_to(lab.node(443), name));

    // With no other backend to go by, the default route decides, but only until there is one.
    apply("['localhost:6443', 'cp3:6443']");
    assert_eq!(addresses(&agent), ["198.51.100.1:6443"]);
    fs::write(hosts, "127.0.0.1 localhost\n192.0.2.11 cp3\n").unwrap();
    wait_until("it corrects its choice", || {
        addresses(&agent) == ["192.0.2.1:6443", "192.0.2.11:6443"]
    });
}

#[test]
fn endpoint_slices_are_followed_through_an_api_behind_apilb_itself() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::XdpAndTc(
        "one apiserver is local, and so is the agent as a client",
    ));
    let mut cluster = Cluster::start(&lab);
    // Nothing on the host listens on 443, and the host's own connections are not balanced.
    let (frontend, all) = (lab.node(443), cluster.addresses());
    let kubeconfig =
        fs::read_to_string(lab.sandbox.path("pki/kubeconfig")).unwrap().replace(":6443", ":443");
    lab.sandbox.write("pki/through", &kubeconfig);
    let config = |service| {
        let options = format!(
            "endpoint-slices: {{kubeconfig: pki/through, service: {service}}}, health: {{kubeconfig: pki/through}}"
        );
        lab.config(frontend, &all[2..], &options)
    };

    let mut agent = lab.start(&config("default/absent"));
    agent.await_log("the answer has no usable address");
    assert_eq!(addresses(&agent), ["192.0.2.13:6443"]);

    agent.reload(&config("default/kubernetes")).expect_success();
    wait_until("all apiservers are found", || addresses(&agent).len() == 3);
    wait_until("probes get real answers", || {
        agent.backends().iter().all(|backend| backend["reason"] == "/readyz answers 200")
    });
    cluster.kubectl(frontend, "get namespaces");

    // The only listed one, and the one that is being asked.
    cluster.apiservers[2].1.signal(Signal::SIGTERM);
    let remaining = ["192.0.2.1:6443", "192.0.2.12:6443"];
    wait_until("it is dropped", || addresses(&agent) == remaining);
    cluster.kubectl(frontend, "get namespaces");

    for (_, process) in &mut cluster.apiservers {
        process.signal(Signal::SIGKILL);
    }
    agent.await_log("keeping the last answer");
    assert_eq!(addresses(&agent), remaining);

    // The listed backend may be long gone by the next edit or reboot.
    agent.reload(&config("default/kubernetes").replace(":443", ":444")).expect_success();
    assert_eq!(addresses(&agent), remaining);
    agent.process.stop(Signal::SIGINT);
    assert_eq!(addresses(&lab.start(&config("default/kubernetes"))), remaining);
}

#[test]
fn a_damaged_state_file_is_set_aside_and_named() {
    let lab = any_lab();
    fs::create_dir(lab.sandbox.path("lb-state")).unwrap();
    lab.sandbox.write("lb-state/applied.json", "{\"version\": 1, \"sour");
    let agent = lab.balance(&lab.add_backends::<1>(), "");
    agent.await_log("lb-state/applied.json.damaged-");
    lab.client.connect(lab.frontend()).assert_echoes(1000);
}
