//! A direct port is no way around anything.

use std::{net::SocketAddr, time::Duration};

use testbed::{Fleet, Host, Stream, Subnet, wait_until};

use crate::any_lab;

/// The direct port that the entry node tests, as the switch sees it.
fn direct_port(lab: &testbed::Lab) -> u16 {
    lab.switch().add_rules(
        "table bridge seen { set ports { type inet_service; flags dynamic; };
         chain c { type filter hook prerouting priority 0; iifname lb-eth0 tcp dport 61000-61999 add @ports { tcp dport }; }; }",
    );
    let mut port = None;
    wait_until("a test passes the switch", || {
        let listed = lab.switch().run("nft list set bridge seen ports");
        port = listed.split_once("elements = { ").and_then(|(_, rest)| rest[..5].parse().ok());
        port.is_some()
    });
    port.unwrap()
}

fn is_answered(host: &Host, to: SocketAddr) -> bool {
    host.inside(|| Stream::open(None, to, Duration::from_millis(300))).is_ok()
}

#[test]
fn allow_and_the_limits_hold_at_both_nodes() {
    let lab = any_lab();
    let (fleet, stranger) =
        (Fleet::new(&lab, 1, Subnet::Near), lab.add_host("other", Subnet::Near, 9));
    let options = format!("allow: ['{}'], max-connections-per-client: 2", lab.client_address());
    let [entry, node] = fleet.start_all(&options);
    let port = SocketAddr::new(fleet.backends[0].address.ip(), direct_port(&lab));
    assert!(!is_answered(&stranger, fleet.vip) && !is_answered(&stranger, port));
    assert!(entry.counter("dropped/not_allowed") > 0 && node.counter("dropped/not_allowed") > 0);

    let streams = [(); 2].map(|()| fleet.connect_to("lb2"));
    lab.client.assert_refused(fleet.vip);
    // The refusal's report has the token, and goes to the entry node whoever has drawn it.
    let reports = entry.counter("packets/direct_reports");
    lab.switch().add_rules(
        "table bridge leaks { chain c { type filter hook postrouting priority 0; oifname != lb-eth0 ip daddr 192.0.2.1 tcp sport 61000-61999 counter; }; }",
    );
    assert!(!is_answered(&lab.client, port));
    assert!(entry.counter("packets/direct_reports") > reports);
    assert!(lab.switch().run("nft list table bridge leaks").contains("packets 0 "));
    assert!(entry.counter("refused/client_limit") > 0 && node.counter("refused/client_limit") > 0);
    assert_eq!(node.each_backend("connections_total"), [2]);
    entry.assert_none_was_reset(&streams);
}

#[test]
fn the_hosts_own_use_of_a_direct_port_goes_on() {
    let lab = any_lab();
    let fleet = Fleet::new(&lab, 1, Subnet::Near);
    let [apart] = lab.add_backends();
    let _agents = fleet.start_all::<2>("");
    fleet.connect_to("lb2").close();
    let port = SocketAddr::new(fleet.backends[0].address.ip(), direct_port(&lab));
    fleet.hosts[1].connect_from(port, apart.address).abort();
    let listener = fleet.hosts[1].listen(port);
    lab.client.exchange(port, &listener).assert_converses();
}
