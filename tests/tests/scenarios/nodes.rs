//! Hosts that are both a backend and a client, or a backend and a balancer.

use std::net::SocketAddr;

use testbed::{Carrier, Lab, MIB, Subnet};

use crate::shares;

on_two_wires!(
    a_backends_host_is_sent_back_to_itself,
    three_nodes_each_balance_on_their_apiservers_address
);

fn a_backends_host_is_sent_back_to_itself(lab: &Lab) {
    let backends = lab.add_backends::<2>();
    let _agent = lab.balance(&backends, "");
    assert_eq!(backends[0].host.spread(lab.frontend(), 8), shares([("b1", 4), ("b2", 4)]));
    backends[0].host.connect_to(lab.frontend(), "b1").assert_echoes(MIB);
}

fn three_nodes_each_balance_on_their_apiservers_address(lab: &Lab) {
    lab.expect_carrier(Carrier::XdpAndTc("each node has a local backend"));
    let hosts = [
        lab.balancer.clone(),
        lab.add_host("lb2", Subnet::Near, 2),
        lab.add_host("lb3", Subnet::Near, 3),
    ];
    let addresses = [1, 2, 3].map(|number| SocketAddr::new(lab.address(number), 6443));
    let mut backends = [0, 1, 2].map(|node| lab.serve(&hosts[node], addresses[node]));
    let agents = [0, 1, 2].map(|node| {
        lab.start_on(&hosts[node], &lab.config(addresses[node], &addresses, "slow-start: never"))
    });
    let totals = || {
        agents.each_ref().map(|agent| agent.each_backend("connections_total").iter().sum::<u64>())
    };
    for agent in &agents {
        agent.await_all_up();
    }

    for frontend in addresses {
        assert_eq!(lab.client.spread(frontend, 9), shares([("lb", 3), ("lb2", 3), ("lb3", 3)]));
    }
    assert_eq!(totals(), [9; 3], "each connection is balanced once, and no probe is");
    // An ordinary client on another node is balanced, back to its own node too.
    agents[0].await_connections(0);
    assert_eq!(hosts[1].spread(addresses[0], 3), shares([("lb", 1), ("lb2", 1), ("lb3", 1)]));
    hosts[1].connect_to(addresses[0], "lb2").assert_echoes(MIB);
    let remote = lab.client.connect_to(addresses[1], "lb3");
    lab.assert_hook_carries(&agents[1], || remote.assert_echoes(MIB));

    backends[1].answer_probes_with(500);
    backends[2].kill();
    for agent in &agents {
        agent.await_state(addresses[1], "unready");
        agent.await_state(addresses[2], "down");
    }
    for frontend in addresses {
        assert_eq!(lab.client.spread(frontend, 4), shares([("lb", 4)]));
    }
    assert_eq!(hosts[2].spread(addresses[2], 2), shares([("lb", 2)]));
    assert!(agents.iter().all(|agent| agent.counter("dropped/hop_limit") == 0));
}
