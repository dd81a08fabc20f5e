//! `profile: worker`: rare probes, a watch of the endpoints, and compact maps.

use std::{fs, net::SocketAddr, thread::sleep, time::Duration};

use nix::sys::signal::Signal;
use testbed::{
    Agent, Backend, Carrier, Cluster, Lab, MIB, Subnet, TIMEOUT, wait_until, wait_up_to,
};

use crate::{any_lab, shares};

on_two_wires!(a_silent_host_is_found_with_no_request_for_readiness);

const PORT: u16 = 7445;
const READINESS: &str = "GET /readyz";
/// So that any request for readiness but the first has a cause.
const NEVER: &str = "health: {interval: 1h}";

fn start(lab: &Lab, backends: &[Backend], options: &str) -> Agent {
    lab.expect_carrier(Carrier::Tc("a node with only loopback frontends has no XDP"));
    let addresses: Vec<_> = backends.iter().map(|backend| backend.address).collect();
    let config = lab.config(lab.loopback(PORT), &addresses, options);
    let agent = lab.start(&format!("profile: worker\n{config}"));
    agent.await_all_up();
    agent
}

fn a_silent_host_is_found_with_no_request_for_readiness(lab: &Lab) {
    let backends = lab.add_backends::<3>();
    let agent = start(lab, &backends, &format!("guard: true, {NEVER}"));
    let host = &lab.balancer;
    let watches = [host.connect_to(lab.loopback(PORT), "b1"), host.connect(backends[0].address)];
    let kept = host.connect_to(lab.loopback(PORT), "b2");
    // No witness but the other backends.
    for backend in &backends {
        backend.host.sysctl("ipv4/icmp_echo_ignore_all", "1");
    }
    lab.silence(&backends[0].host);
    watches.iter().for_each(testbed::Stream::await_reset);
    agent.await_log("a host on the same way answered");
    kept.assert_echoes(1000);
    assert_eq!(backends.each_ref().map(|backend| backend.requests(READINESS)), [1; 3]);

    lab.end_silence(&backends[0].host);
    wait_up_to(2 * TIMEOUT, "it is back", || agent.backends()[0]["state"] == "up");
}

#[test]
fn at_rest_only_the_kernels_talk() {
    let lab = any_lab();
    let backends = lab.add_backends::<1>();
    let (agent, backend) = (start(&lab, &backends, ""), &backends[0]);
    lab.balancer.connect(lab.loopback(PORT)).close();
    let opened = backend.host.statistic("TcpPassiveOpens");
    let keep_alives = || lab.balancer.statistic("TcpExtTCPKeepAlive");
    wait_until("the kernel has sent four keep-alives", || keep_alives() >= 4);
    assert!(backend.requests("") <= 1 + 4, "{}", backend.process.log());
    assert_eq!(backend.host.statistic("TcpPassiveOpens"), opened);
    assert_eq!(agent.status()["profile"], "worker");
}

#[test]
fn a_killed_a_frozen_and_an_unready_backend_are_noticed() {
    let lab = any_lab();
    let mut backends = lab.add_backends::<3>();
    let agent = start(&lab, &backends, NEVER);
    let stream = lab.balancer.connect_to(lab.loopback(PORT), "b2");
    backends[1].process.signal(Signal::SIGSTOP);
    backends[0].kill();
    agent.await_state(backends[0].address, "down");
    backends[0].answer_probes_with(500);
    backends[0].restart();
    wait_up_to(2 * TIMEOUT, "it is asked again", || agent.backends()[0]["state"] == "unready");
    wait_up_to(3 * TIMEOUT, "the frozen one's client is reset", || stream.is_reset());
    agent.await_resets("hung", 1);
    assert_eq!(lab.balancer.spread(lab.loopback(PORT), 2), shares([("b3", 2)]));
    backends[0].answer_probes_with(200);
    wait_up_to(3 * TIMEOUT, "it is ready again", || agent.backends()[0]["state"] == "up");
}

/// An apiserver denies every probe until it has loaded its RBAC rules.
#[test]
fn a_backend_that_denies_its_first_probe_is_soon_asked_again() {
    let lab = any_lab();
    let backends = lab.add_backends::<1>();
    backends[0].answer_probes_with(403);
    let agent = start(&lab, &backends, NEVER);
    lab.expect_carrier(Carrier::Nothing("there are only probes"));
    agent.await_log("probes are denied");
    backends[0].answer_probes_with(200);
    agent.await_backend(0, "reason", "/readyz answers 200");
}

#[test]
fn a_lost_link_of_our_own_resets_nobody_and_is_soon_forgotten() {
    let lab = any_lab();
    let backends = lab.add_backends::<2>();
    let agent = start(&lab, &backends, NEVER);
    let streams = lab.balancer.connect_many(lab.loopback(PORT), 2);
    lab.silence(&lab.balancer);
    for backend in &backends {
        agent.await_state(backend.address, "down");
    }
    // Longer than any worker's limit of silence.
    sleep(Duration::from_secs(3));
    lab.end_silence(&lab.balancer);
    agent.assert_none_was_reset(&streams);
}

#[test]
fn compact_maps_grow_at_a_restart_and_keep_their_connections() {
    let lab = any_lab();
    let backends = lab.add_backends::<2>();
    let mut agent = start(&lab, &backends, "guard: true");
    let (host, frontend) = (&lab.balancer, lab.loopback(PORT));
    let worker = fs::read_to_string(lab.sandbox.path("apilb.yaml")).unwrap();
    let streams = [host.connect(frontend), host.connect(backends[0].address)];
    // More handshakes than the ring has places.
    for _ in 0..600 {
        host.spread(frontend, 2);
    }
    agent.reload(&format!("max-connections: 15360\n{worker}")).expect_success();
    let standard = worker.replace("profile: worker", "");
    agent.reload(&standard).expect_error("restart the agent");
    assert_eq!(agent.counter("max_connections"), 15_360);

    for (config, limit) in [(&standard, 65_536), (&worker, 8192)] {
        agent.process.stop(Signal::SIGTERM);
        agent = lab.start(config);
        assert_eq!(agent.counter("max_connections"), limit);
        for stream in &streams {
            stream.assert_echoes(MIB);
        }
        agent.await_connections(1);
        assert_eq!(agent.each_backend("guarded"), [1, 0]);
        assert_eq!(agent.each_backend("connections_total").iter().sum::<u64>(), 1201);
    }
}

/// How many requests of this kind for `EndpointSlices` in `default` the apiservers have finished.
fn slice_requests(cluster: &Cluster, verb: &str) -> u64 {
    let count = |address| {
        let metrics = cluster.api.get(address, "/metrics").unwrap();
        let is_wanted = |line: &&str| {
            line.starts_with("apiserver_request_total{")
                && [r#"resource="endpointslices",scope="namespace""#, &format!(r#"verb="{verb}""#)]
                    .iter()
                    .all(|label| line.contains(label))
        };
        let number = |line: &str| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap();
        metrics.lines().filter(is_wanted).map(number).sum::<u64>()
    };
    cluster.addresses().into_iter().map(count).sum()
}

#[test]
fn it_learns_the_apiservers_through_its_own_frontend_and_remembers_them() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::Tc("a node with only loopback frontends has no XDP"));
    let mut cluster = Cluster::start_apart(&lab, "");
    let (frontend, all) = (lab.loopback(PORT), cluster.addresses());
    let addresses = |agent: &Agent| agent.backends().into_iter().map(|it| it["address"].clone());
    let are = |agent: &Agent, wanted: &[SocketAddr]| {
        addresses(agent).eq(wanted.iter().map(ToString::to_string))
    };
    let service = lab.config(frontend, &all[..1], "endpoint-slices: {kubeconfig: pki/node}");
    let config = format!("profile: worker\n{service}");
    let mut agent = lab.start(&config);
    wait_until("it misses its kubeconfig", || agent.warns_of("pki/node"));

    let kubeconfig = fs::read_to_string(lab.sandbox.path("pki/kubeconfig")).unwrap();
    lab.sandbox.write("pki/node", &kubeconfig.replace("192.0.2.1:6443", &frontend.to_string()));
    wait_up_to(2 * TIMEOUT, "all apiservers are found", || are(&agent, &all));
    assert_eq!(agent.each_backend("connections"), [1, 0, 0]);
    wait_up_to(2 * TIMEOUT, "all are up", || agent.backends().iter().all(|it| it["state"] == "up"));
    assert_eq!(slice_requests(&cluster, "LIST"), 1);

    cluster.apiservers[0].1.signal(Signal::SIGTERM);
    wait_until("the listed one is dropped", || are(&agent, &all[1..]));
    cluster.apiservers[0].1.stop(Signal::SIGKILL);
    wait_until("that is stored", || {
        !fs::read_to_string(lab.sandbox.path("lb-state/answers.json")).unwrap().contains(".11:")
    });
    agent.process.stop(Signal::SIGINT);
    fs::remove_file(lab.sandbox.path("pki/node")).unwrap();
    let agent = lab.start(&config);
    assert!(addresses(&agent).take(2).eq(all[1..].iter().map(ToString::to_string)));
    lab.balancer.output(&mut cluster.kubectl_command(frontend, "get namespaces")).expect_success();

    // The cluster is built anew, and the node needs its frontend to join and get a kubeconfig.
    let rebuilt = lab.serve(&lab.add_host("new", Subnet::Near, 30), (lab.address(30), 6443).into());
    agent
        .reload(&config.replace(&all[0].to_string(), &rebuilt.address.to_string()))
        .expect_success();
    wait_until("the listed one is a backup", || agent.backends().last().unwrap()["backup"] == true);
    for (_, apiserver) in &mut cluster.apiservers[1..] {
        apiserver.stop(Signal::SIGKILL);
    }
    for &address in &all[1..] {
        agent.await_state(address, "down");
    }
    assert_eq!(lab.balancer.connect(frontend).backend, "new");
}
