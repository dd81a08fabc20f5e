//! Clients on the balancer's own host, and in its pods.

use std::net::SocketAddr;

use testbed::{Agent, Carrier, Host, Lab, MIB, Subnet, wait_until};

use crate::{any_lab, shares};

on_two_wires!(
    the_host_and_its_pods_are_balanced,
    the_local_apiserver_keeps_its_address_while_it_listens,
    strictly_the_local_apiserver_keeps_its_address_when_it_is_dead,
    local_clients_are_retried_and_reset,
    a_vip_that_another_host_has,
    kube_proxys_connections_share_the_nat_ports,
);

/// The host, and a pod of each kind, made after the agent has started.
pub(crate) fn clients(lab: &Lab, agent: &Agent) -> [Host; 3] {
    let clients = [lab.balancer.clone(), lab.add_pod(2, false), lab.add_pod(3, true)];
    wait_until("the pods are served", || {
        agent.status()["local_interfaces"] == serde_json::json!(["lo", "pod2", "pod3"])
    });
    // The agent may not have seen the last pod join its bridge yet. A reload reads the host's network.
    lab.balancer.apilb(&["reload"]).expect_success();
    clients
}

fn the_host_and_its_pods_are_balanced(lab: &Lab) {
    lab.expect_carrier(Carrier::Deferred("every client is local"));
    lab.balancer.sysctl("ipv4/conf/all/rp_filter", "1");
    let ([b1, b2], local) = (lab.add_backends(), lab.serve(&lab.balancer, lab.node(6443)));
    // `allow` is for others, and the host is not in it.
    let allow = format!("allow: ['{}']", Subnet::Routed.prefix(lab.family, 0));
    let agent =
        lab.start(&lab.config(lab.node(443), &[local.address, b1.address, b2.address], &allow));
    agent.await_all_up();
    let clients = clients(lab, &agent);
    lab.add_kube_proxy(b1.address, "1024-65535");
    for client in clients {
        assert_eq!(
            client.spread(lab.node(443), 9),
            shares([("lb", 3), ("b1", 3), ("b2", 3)]),
            "{}",
            client.name
        );
        for backend in ["lb", "b1"] {
            let stream = client.connect_to(lab.node(443), backend);
            assert_eq!(stream.socket.peer_addr().unwrap(), lab.node(443));
            stream.assert_echoes(2 * MIB);
            stream.close();
        }
        agent.await_connections(0);
    }
    assert_eq!(lab.balancer.run("nft list ruleset").matches("packets 0 ").count(), 3);
}

fn the_local_apiserver_keeps_its_address_while_it_listens(lab: &Lab) {
    lab.expect_carrier(Carrier::Deferred("every client is local"));
    let ([remote], mut local) = (lab.add_backends(), lab.serve(&lab.balancer, lab.frontend()));
    let agent = lab.start(&lab.config(lab.frontend(), &[local.address, remote.address], ""));
    agent.await_all_up();
    let (loopback, clients) = (lab.loopback(6443), clients(lab, &agent));
    assert_eq!(lab.balancer.spread(loopback, 4), shares([("lb", 4)]));
    for client in &clients {
        assert_eq!(client.spread(lab.frontend(), 4), shares([("lb", 4)]));
    }

    local.kill();
    let streams = clients.each_ref().map(|client| client.connect(lab.frontend()));
    lab.balancer.assert_refused(loopback);
    // Its probe is not balanced, or it would still look alive.
    agent.await_state(local.address, "down");

    local.restart();
    for (client, stream) in clients.iter().zip(streams) {
        assert_eq!((&*stream.backend, &*client.connect(lab.frontend()).backend), ("b1", "lb"));
        stream.assert_echoes(MIB);
    }
}

/// So the kubelet's check of its apiserver is not answered by another one.
fn strictly_the_local_apiserver_keeps_its_address_when_it_is_dead(lab: &Lab) {
    lab.expect_carrier(Carrier::Deferred("all but one client are local"));
    let ([remote], mut local) = (lab.add_backends(), lab.serve(&lab.balancer, lab.frontend()));
    let vip = SocketAddr::new(lab.add_vip(), 6443);
    let agent = lab.start(&lab.config_of(&format!(
        "{{name: api, frontends: [':6443'], backends: ['{}', '{}'], own-address: strict}}",
        local.address, remote.address
    )));
    agent.await_all_up();
    let clients = clients(lab, &agent);
    for client in &clients {
        assert_eq!(client.spread(lab.frontend(), 4), shares([("lb", 4)]));
    }
    local.kill();
    for client in &clients {
        client.assert_refused(lab.frontend());
        assert_eq!(client.connect(vip).backend, "b1");
    }
    assert_eq!(lab.client.connect(lab.frontend()).backend, "b1");
}

fn local_clients_are_retried_and_reset(lab: &Lab) {
    lab.expect_carrier(Carrier::Deferred("every client is local"));
    let mut backends = lab.add_backends::<3>();
    let agent = lab.balance(&backends, "algorithm: round-robin");
    let clients = clients(lab, &agent);
    let watches = clients.each_ref().map(|client| client.connect_to(lab.frontend(), "b1"));
    lab.silence(&backends[0].host);
    for watch in watches {
        watch.await_reset();
    }

    let unchecked = lab.config(
        lab.frontend(),
        &[backends[1].address, backends[2].address],
        "health: {kind: none}",
    );
    agent.reload(&unchecked).expect_success();
    backends[1].kill();
    for client in clients {
        let retried = agent.counter("packets/retried");
        wait_until("a SYN is retried", || {
            assert_eq!(client.connect(lab.frontend()).backend, "b3");
            agent.counter("packets/retried") > retried
        });
    }
}

/// So a kubelet on a standby node depends on no other balancer.
fn a_vip_that_another_host_has(lab: &Lab) {
    lab.expect_carrier(Carrier::Deferred("every client is local"));
    let (holder, [backend]) = (lab.add_host("holder", Subnet::Near, 100), lab.add_backends());
    lab.balancer.sysctl("ipv4/conf/all/rp_filter", "1");
    let frontend = SocketAddr::new(lab.address(100), 6443);
    let agent = lab.start(&lab.config(frontend, &[backend.address], ""));
    for client in clients(lab, &agent) {
        client.connect(frontend).assert_echoes(MIB);
    }
    assert_eq!(holder.statistic("TcpInSegs"), 0);
}

/// The masquerade picks from the very ports that balanced connections have, and the other way round.
fn kube_proxys_connections_share_the_nat_ports(lab: &Lab) {
    lab.expect_carrier(Carrier::XdpAndTc("tc reserves the ports of local connections"));
    let [backend] = lab.add_backends();
    let config = lab.config(lab.frontend(), &[backend.address], "health: {kind: none}");
    let agent = lab.start(&format!("nat-ports: 2000-2063\n{config}"));
    let [host, pod, _] = clients(lab, &agent);
    let service = lab.add_kube_proxy(backend.address, "2000-2063");

    let mut streams = Vec::new();
    for _ in 0..16 {
        streams.extend([
            lab.client.connect(lab.frontend()),
            pod.connect(service),
            host.connect(service),
        ]);
    }
    for stream in &streams {
        assert!(
            stream.seen_as.ip() == lab.frontend().ip()
                && (2000..2064).contains(&stream.seen_as.port())
        );
        stream.assert_echoes(MIB / 8);
    }
    assert_eq!(agent.each_backend("connections"), [16]);
    for client in [&lab.client, &pod, &host] {
        assert_eq!(client.statistic("TcpExtTCPSynRetrans"), 0, "{}", client.name);
    }
    assert_eq!(lab.balancer.run("nft list ruleset").matches("packets 0 ").count(), 3);
}

#[test]
fn allow_applies_to_pods() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::Deferred("every client is local"));
    let agent = lab.balance(&lab.add_backends::<1>(), "allow: [192.0.2.10]");
    let [host, pod, _] = clients(&lab, &agent);
    host.connect(lab.frontend());
    let timeout = std::time::Duration::from_millis(300);
    assert!(pod.inside(|| testbed::Stream::open(None, lab.frontend(), timeout)).is_err());
    wait_until("the drop is counted", || agent.counter("dropped/not_allowed") > 0);
}

#[test]
fn turned_off_it_leaves_new_connections_alone_and_open_ones_whole() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::Deferred("every client is local"));
    let [backend] = lab.add_backends();
    let config = lab.config(lab.frontend(), &[backend.address], "");
    let off = format!("local-clients: false\n{config}");
    let agent = lab.start(&off);
    assert_eq!(agent.status()["local_interfaces"], serde_json::json!([]));
    lab.balancer.assert_refused(lab.frontend());

    agent.reload(&config).expect_success();
    let clients = clients(&lab, &agent);
    let streams = clients.each_ref().map(|client| client.connect(lab.frontend()));
    agent.reload(&off).expect_success();
    for (client, stream) in clients.iter().zip(streams) {
        client.assert_refused(lab.frontend());
        stream.assert_echoes(MIB);
    }
}

#[test]
fn a_cgroup_limits_which_processes_are_balanced() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::Deferred("every client is local"));
    let ([backend], cgroup) = (lab.add_backends(), lab.add_cgroup());
    let config =
        lab.sandbox.write("apilb.yaml", &lab.config(lab.frontend(), &[backend.address], ""));
    lab.balancer
        .apilb(&["run", "--config", &config, "--cgroup", "/tmp"])
        .expect_error("not a cgroup2 directory");

    let _agent = Agent::start(
        &lab.balancer,
        &["--config", &config, "--cgroup", cgroup.path.to_str().unwrap()],
    );
    assert!(cgroup.connect(&lab.balancer, lab.frontend()).starts_with("b1 "));
    lab.balancer.assert_refused(lab.frontend());
}

#[test]
fn a_pod_that_ends_leaves_nothing_behind() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::Nothing("nobody connects"));
    let agent = lab.balance(&lab.add_backends::<1>(), "");
    let pins = || std::fs::read_dir(lab.sandbox.path("bpf/lb")).unwrap().count();
    let before = pins();
    clients(&lab, &agent);
    for link in ["pod2", "pod3", "cni0"] {
        lab.balancer.run(&format!("ip link delete {link}"));
    }
    wait_until("their pins are gone", || pins() == before);
    assert_eq!(agent.status()["warnings"], serde_json::json!([]));
    assert!(!agent.process.log().contains("ERROR"), "{}", agent.process.log());
}
