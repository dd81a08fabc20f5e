//! Who gets which backend, and who gets none.

use std::{collections::HashSet, io::ErrorKind, net::SocketAddr, time::Duration};

use testbed::{Agent, Backend, Carrier, Lab, Stream, Subnet};

use crate::shares;

on_two_wires!(
    least_connections_refills_by_weight,
    round_robin_follows_the_weights,
    maglev_is_weighted_and_consistent,
    sticky_clients_keep_their_backend,
    allow_admits_only_its_prefixes,
);

/// A config in which the backends have the weights 1, 2, 3, ...
fn weighted(lab: &Lab, backends: &[Backend], options: &str) -> String {
    let entry = |(weight, backend): (u8, &Backend)| {
        format!("{{address: '{}', weight: {weight}}}", backend.address)
    };
    let backends: Vec<_> = (1..).zip(backends).map(entry).collect();
    lab.config_of(&format!(
        "{{name: api, frontends: ['{}'], backends: [{}], {options}}}",
        lab.frontend(),
        backends.join(", ")
    ))
}

fn start_weighted(lab: &Lab, backends: &[Backend], options: &str) -> Agent {
    let agent = lab.start(&weighted(lab, backends, options));
    agent.await_all_up();
    agent
}

fn least_connections_refills_by_weight(lab: &Lab) {
    let agent = start_weighted(lab, &lab.add_backends::<3>(), "");
    let mut held: Vec<_> = (0..24).map(|_| lab.client.connect(lab.frontend())).collect();
    assert_eq!(agent.each_backend("connections"), [4, 8, 12]);

    held.retain(|stream| stream.backend != "b2");
    agent.await_connections(16);
    held.extend((0..8).map(|_| lab.client.connect(lab.frontend())));
    assert_eq!(agent.each_backend("connections"), [4, 8, 12]);
}

fn round_robin_follows_the_weights(lab: &Lab) {
    let _agent = start_weighted(lab, &lab.add_backends::<3>(), "algorithm: round-robin");
    let _held = lab.client.connect(lab.frontend());
    assert_eq!(lab.client.spread(lab.frontend(), 60), shares([("b1", 10), ("b2", 20), ("b3", 30)]));
}

fn maglev_is_weighted_and_consistent(lab: &Lab) {
    let backends = lab.add_backends::<3>();
    let agent = start_weighted(lab, &backends, "algorithm: maglev");
    let choice = |port| {
        let stream =
            lab.client.connect_from(SocketAddr::new(lab.client_address(), port), lab.frontend());
        let backend = stream.backend.clone();
        stream.abort();
        backend
    };
    let choices = || (20_000..20_300).map(choice).collect::<Vec<_>>();

    let first = choices();
    for (name, share) in [("b1", 50), ("b2", 100), ("b3", 150)] {
        assert!(
            first.iter().filter(|backend| *backend == name).count().abs_diff(share) < 25,
            "{first:?}"
        );
    }
    assert_eq!(choices(), first);

    agent.reload(&weighted(lab, &backends[..2], "algorithm: maglev")).expect_success();
    let moved = first
        .iter()
        .zip(choices())
        .filter(|(before, after)| *before != "b3" && *before != after)
        .count();
    assert!(moved <= 3, "{moved} clients of the remaining backends moved");
}

fn sticky_clients_keep_their_backend(lab: &Lab) {
    let mut backends = lab.add_backends::<3>();
    let agent = start_weighted(lab, &backends[..2], "sticky: true");
    for number in 30..46 {
        lab.client.run(&format!(
            "ip address add {} dev eth0 nodad",
            Subnet::Near.prefix(lab.family, number)
        ));
    }
    let choice = |number| {
        lab.client.connect_from(SocketAddr::new(lab.address(number), 0), lab.frontend()).backend
    };
    let choices = || (30..46).map(choice).collect::<Vec<_>>();

    let first = choices();
    assert_eq!(first.iter().collect::<HashSet<_>>().len(), 2);
    agent.reload(&weighted(lab, &backends, "sticky: true")).expect_success();
    agent.await_all_up();
    assert_eq!(choices(), first, "a new backend took clients away");

    backends[0].kill();
    agent.await_state(backends[0].address, "down");
    for (before, after) in first.iter().zip(choices()) {
        assert!(if before == "b1" { after != "b1" } else { after == *before });
    }
}

fn allow_admits_only_its_prefixes(lab: &Lab) {
    lab.expect_carrier(Carrier::Deferred("the only backend is local"));
    let (local, stranger) =
        (lab.serve(&lab.balancer, lab.frontend()), lab.add_host("stranger", Subnet::Near, 66));
    let only = |number| {
        let network =
            format!("{}/{}", lab.address(number), if local.address.is_ipv4() { 28 } else { 124 });
        lab.config(lab.frontend(), &[local.address], &format!("allow: ['{network}']"))
    };
    let is_ignored = |host: &testbed::Host| {
        let attempt =
            host.inside(|| Stream::open(None, lab.frontend(), Duration::from_millis(300)));
        attempt.is_err_and(|error| error.kind() == ErrorKind::TimedOut)
    };
    let agent = lab.start(&only(0));
    let admitted = lab.client.connect(lab.frontend());
    assert!(is_ignored(&stranger));
    testbed::wait_until("the drop is counted", || agent.counter("dropped/not_allowed") > 0);

    agent.reload(&only(64)).expect_success();
    stranger.connect(lab.frontend()).assert_echoes(100);
    assert!(is_ignored(&lab.client));
    admitted.assert_echoes(100);
}
