//! Probes get through to a backend, and clients do not.

use std::{net::SocketAddr, time::Duration};

use testbed::{
    Agent, Backend, Carrier, Flood, Host, Lab, MIB, Pair, Stray, Stream, Subnet, wait_until,
    wait_up_to,
};

use crate::{any_lab, shares};

on_two_wires!(
    a_firewalled_local_backend_gets_snat,
    a_vip_that_is_dropped_gives_way_to_the_nodes_address
);

/// Matches the SYNs of clients with SNAT. Probes come from the last of `nat-ports`.
const BALANCED: &str = "tcp dport 6443 tcp sport < 29936 tcp flags syn";

fn filter(host: &Host, rule: &str) {
    host.add_rules(&format!(
        "table inet fw {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}"
    ));
}

fn source(address: std::net::IpAddr) -> String {
    format!("{} saddr {address}", if address.is_ipv4() { "ip" } else { "ip6" })
}

/// Keeps a client trying until the condition holds.
#[track_caller]
fn try_until(lab: &Lab, to: SocketAddr, what: &str, condition: impl Fn() -> bool) {
    wait_up_to(Duration::from_secs(40), what, || {
        drop(lab.client.inside(|| Stream::open(None, to, Duration::from_millis(1500))));
        condition()
    });
}

#[track_caller]
fn try_until_path(lab: &Lab, agent: &Agent, to: SocketAddr, backend: usize, path: &str) {
    try_until(lab, to, &format!("the path is {path}"), || {
        agent.backends()[backend]["client_path"] == path
    });
}

fn a_firewalled_local_backend_gets_snat(lab: &Lab) {
    lab.expect_carrier(Carrier::Deferred("the backend is local"));
    let backends = [lab.serve(&lab.balancer, lab.node(7443))];
    filter(&lab.balancer, "iif != lo tcp dport 7443 drop");
    let agent = lab.balance(&backends, "");
    try_until_path(lab, &agent, lab.frontend(), 0, "detour");
    assert!(agent.warns_of("this host's firewall"));
    let detoured = lab.client.connect(lab.frontend());
    assert_eq!(detoured.seen_as.ip(), lab.frontend().ip());
    lab.balancer.apilb(&["ready"]).expect_success();

    lab.balancer.run("nft flush ruleset");
    lab.balancer.apilb(&["reload"]).expect_success();
    try_until_path(lab, &agent, lab.frontend(), 0, "open");
    assert_eq!(lab.client.connect(lab.frontend()).seen_as.ip(), lab.client_address());
    assert!(!agent.warns_of("firewall"));
    detoured.assert_echoes(MIB);
}

fn start_on_vip(lab: &Lab, backend: &Backend) -> (Agent, SocketAddr) {
    let vip = SocketAddr::new(lab.add_vip(), 6443);
    let agent = lab.start(&lab.config(vip, &[backend.address], "nat-source: frontend"));
    agent.await_all_up();
    (agent, vip)
}

fn a_vip_that_is_dropped_gives_way_to_the_nodes_address(lab: &Lab) {
    let [backend] = lab.add_backends();
    let (agent, vip) = start_on_vip(lab, &backend);
    filter(&backend.host, &format!("meta l4proto tcp {} drop", source(vip.ip())));
    try_until_path(lab, &agent, vip, 0, "detour");
    assert!(agent.warns_of("anti-spoofing") && agent.each_backend("unanswered_syns")[0] > 0);
    let stream = lab.client.connect(vip);
    assert_eq!(stream.seen_as.ip(), lab.frontend().ip());
    stream.assert_echoes(MIB);
}

#[test]
fn a_node_from_which_nothing_leaves_with_the_vip_is_not_ready() {
    let lab = any_lab();
    let [backend] = lab.add_backends();
    let (agent, vip) = start_on_vip(&lab, &backend);
    let rule = format!("iifname lb-eth0 {} drop", source(vip.ip()));
    lab.switch().add_rules(&format!(
        "table bridge t {{ chain c {{ type filter hook forward priority 0; {rule}; }}; }}"
    ));
    try_until_path(&lab, &agent, vip, 0, "blocked");
    lab.balancer.apilb(&["ready"]).expect_error("clients get through to no backend");

    lab.switch().run("nft flush ruleset");
    try_until_path(&lab, &agent, vip, 0, "open");
    lab.balancer.apilb(&["ready"]).expect_success();
}

fn a_blocked_backend_leaves_the_pool(verdict: &str) {
    let lab = any_lab();
    lab.expect_carrier(Carrier::XdpAndTc("tc retries a refused SYN"));
    let backends = lab.add_backends::<2>();
    let agent = lab.balance(&backends, "algorithm: round-robin");
    filter(&backends[0].host, &format!("{BALANCED} {verdict}"));
    try_until_path(&lab, &agent, lab.frontend(), 0, "blocked");
    let failures = || ["unanswered_syns", "retried_syns"].map(|field| agent.each_backend(field)[0]);
    let before = failures();
    assert_eq!(lab.client.spread(lab.frontend(), 6), shares([("b2", 6)]));
    assert!(before != [0, 0] && failures() == before);
    lab.balancer.apilb(&["ready"]).expect_success();

    filter(&backends[1].host, &format!("{BALANCED} reject with tcp reset"));
    try_until_path(&lab, &agent, lab.frontend(), 1, "blocked");
    assert_eq!(agent.status()["services"][0]["blocked"], true);
    lab.balancer
        .apilb(&["ready", "--service", "api"])
        .expect_error("clients get through to no backend");
}

#[test]
fn a_backend_that_drops_only_clients_leaves_the_pool() {
    a_blocked_backend_leaves_the_pool("drop");
}

#[test]
fn a_backend_that_rejects_only_clients_leaves_the_pool() {
    a_blocked_backend_leaves_the_pool("reject with tcp reset");
}

#[test]
fn a_blocked_node_gives_up_the_vip_only_for_a_peer_that_may_do_better() {
    let lab = any_lab();
    let pair = Pair::new(&lab);
    lab.expect_carrier(Carrier::Xdp);
    let apart = &pair.backends[2];
    let config = lab.config(pair.vip, &[apart.address], "nat-source: frontend");
    let config = format!("peers: [192.0.2.1, 192.0.2.2]\npeer-key-file: peer.key\n{config}");
    let agents = pair.hosts.each_ref().map(|host| lab.start_on(host, &config));
    agents.iter().for_each(Agent::await_peer);
    filter(&apart.host, &format!("{BALANCED} drop"));
    try_until_path(&lab, &agents[0], pair.vip, 0, "blocked");
    pair.hosts[0].apilb(&["ready"]).expect_error("clients get through to no backend");

    pair.move_vip(1, &agents);
    try_until_path(&lab, &agents[1], pair.vip, 0, "blocked");
    for host in &pair.hosts {
        wait_until("it is ready for want of a better node", || {
            host.apilb(&["ready"]).code == Some(0)
        });
    }
}

#[test]
fn forged_syns_that_go_unanswered_change_nothing() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::Deferred("the backend is local"));
    let backends = [lab.serve(&lab.balancer, lab.node(7443))];
    filter(
        &lab.balancer,
        &format!("ip saddr {} counter drop", Subnet::Routed.prefix(lab.family, 0)),
    );
    let agent = lab.balance(&backends, "");
    Flood::new(&lab, &[Stray::Syn, Stray::Syn, Stray::Rst], 1).send(10_000, 2000);
    assert!(!lab.balancer.run("nft list ruleset").contains("packets 0 "));
    assert_eq!(agent.backends()[0]["client_path"], "open");
    assert_eq!(lab.client.connect(lab.frontend()).seen_as.ip(), lab.client_address());
}

#[test]
fn a_backend_that_takes_no_new_connection_is_not_up_by_its_kept_probe() {
    let lab = any_lab();
    let backends = lab.add_backends::<1>();
    let agent = lab.balance(&backends, "");
    let held = lab.client.connect(lab.frontend());
    filter(&backends[0].host, "tcp flags syn drop");
    try_until(&lab, lab.frontend(), "it is down", || agent.backends()[0]["state"] == "down");
    lab.balancer.apilb(&["ready"]).expect_error("no service has a usable backend");
    held.assert_echoes(MIB);
}

#[test]
fn a_vip_that_cannot_answer_is_noticed_with_snat_to_the_node_too() {
    let lab = any_lab();
    let [backend] = lab.add_backends();
    let vip = SocketAddr::new(lab.add_vip(), 6443);
    let agent = lab.start(&lab.config(vip, &[backend.address], ""));
    agent.await_all_up();
    let rule = format!("iifname lb-eth0 {} drop", source(vip.ip()));
    lab.switch().add_rules(&format!(
        "table bridge t {{ chain c {{ type filter hook forward priority 0; {rule}; }}; }}"
    ));
    try_until_path(&lab, &agent, vip, 0, "blocked");
    assert!(agent.warns_of("anti-spoofing"));

    // Only a reload, or time, has the way tried again.
    lab.balancer.apilb(&["undrain", &backend.address.to_string()]).expect_success();
    std::thread::sleep(Duration::from_millis(300));
    lab.balancer.apilb(&["ready"]).expect_error("clients get through to no backend");
}
