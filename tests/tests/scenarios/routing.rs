//! Packets go where the kernel's routing tables would send a proxy's.

use std::net::{IpAddr, SocketAddr, TcpListener};

use testbed::{Agent, Carrier, Family, Host, Lab, MIB, Medium, Subnet, wait_until};

on_two_wires!(
    the_way_back_is_not_the_way_in,
    a_rule_chooses_the_way_back_by_the_frontend,
    a_mark_sends_replies_back_the_way_in,
    one_of_two_routers_with_a_virtual_address_dies,
    a_backend_answers_by_another_uplink,
    an_unprobed_backend_changes_its_mac_address,
    a_client_without_a_route_back_is_answered_the_way_it_came,
);

const UNPROBED: &str = "health: {kind: none}";

/// A service on port 443 of `address` with a remote backend, and one on port 444 with a local one.
struct Site {
    agent: Agent,
    services: [(SocketAddr, TcpListener); 2],
}

impl Site {
    fn start(lab: &Lab, address: IpAddr, settings: &str) -> Self {
        let remote = lab.add_host("b1", Subnet::Near, 11);
        let services = [(443, &remote, lab.address(11)), (444, &lab.balancer, lab.address(1))].map(
            |(port, host, own)| {
                (SocketAddr::new(address, port), host.listen(SocketAddr::new(own, 6443)))
            },
        );
        let described = services.each_ref().map(|(frontend, listener)| {
            let (name, backend) = (frontend.port(), listener.local_addr().unwrap());
            format!(
                "{{name: s{name}, frontends: ['{frontend}'], backends: ['{backend}'], {UNPROBED}}}"
            )
        });
        let agent = lab.start(&format!("{settings}\n{}", lab.config_of(&described.join(", "))));
        Self { agent, services }
    }

    #[track_caller]
    fn connect(&self, client: &Host) -> [testbed::Exchange; 2] {
        self.services.each_ref().map(|(frontend, listener)| client.exchange(*frontend, listener))
    }
}

/// Has the agent notice a change that concerns nobody, as a CNI makes them all day.
fn change_another_route(lab: &Lab) {
    let unused = Subnet::Routed.address(lab.family, 250);
    lab.balancer.run(&format!("ip route add {unused} via {}", lab.address(250)));
    // A reload reads the host's network.
    lab.balancer.apilb(&["reload"]).expect_success();
}

fn change_another_route_back(lab: &Lab) {
    lab.balancer.run(&format!("ip route del {}", Subnet::Routed.address(lab.family, 250)));
    lab.balancer.apilb(&["reload"]).expect_success();
}

/// Serves `client` at `address` while other routes change, and then drains its remote backend.
fn assert_replies_and_resets_arrive(lab: &Lab, address: IpAddr, client: &Host) {
    let site = Site::start(lab, address, "");
    let watches = site.connect(client);
    change_another_route(lab);
    watches.iter().for_each(testbed::Exchange::assert_converses);

    change_another_route_back(lab);
    let drained = SocketAddr::new(lab.address(11), 6443).to_string();
    lab.balancer.apilb(&["drain", &drained, "--timeout", "1ms"]).expect_success();
    site.agent.await_resets("drained", 1);
    watches[0].await_reset();
}

fn forward_nothing_from(router: &Host, interface: &str) {
    router.add_rules(&format!(
        "table inet t {{ chain c {{ type filter hook forward priority 0; iifname {interface} drop; }}; }}"
    ));
}

fn the_way_back_is_not_the_way_in(lab: &Lab) {
    lab.expect_carrier(Carrier::XdpAndTc("one backend is local"));
    let client = lab.add_host("away", Subnet::Far, 15);
    let router = lab.add_router(&[&client]);
    let front = lab.add_cable(1, &router, Medium::Ethernet);
    client.run(&format!(
        "ip route add {} via {}",
        front.near,
        Subnet::Far.address(lab.family, 254)
    ));
    forward_nothing_from(&router, &front.name);

    assert_replies_and_resets_arrive(lab, front.near, &client);
}

fn a_rule_chooses_the_way_back_by_the_frontend(lab: &Lab) {
    lab.expect_carrier(Carrier::XdpAndTc("one backend is local"));
    let client = lab.add_host("away", Subnet::Far, 15);
    let router = lab.add_router(&[&client]);
    let (back, vip) = (lab.add_cable(1, &router, Medium::Ethernet), lab.add_vip());
    // The main table, and the way in, lead nowhere.
    forward_nothing_from(&router, "eth0");
    let (ip, far) = (if lab.family == Family::V4 { "ip -4" } else { "ip -6" }, Subnet::Far);
    lab.balancer.run(&format!("{ip} rule add from {vip} table 7"));
    lab.balancer.run(&format!(
        "ip route add {} via {} table 7",
        far.prefix(lab.family, 0),
        back.far
    ));

    assert_replies_and_resets_arrive(lab, vip, &client);
}

/// The usual way to give a host two providers: the connection is marked by the way that it came in.
fn a_mark_sends_replies_back_the_way_in(lab: &Lab) {
    lab.expect_carrier(Carrier::XdpAndTc("one backend is local"));
    let client = lab.add_host("away", Subnet::Far, 15);
    let router = lab.add_router(&[&client]);
    let second = lab.add_cable(1, &router, Medium::Ethernet);
    client.run(&format!(
        "ip route add {} via {}",
        second.near,
        Subnet::Far.address(lab.family, 254)
    ));
    forward_nothing_from(&router, "eth0");
    lab.balancer.add_rules(
        "table inet t {
            chain in { type filter hook prerouting priority -150; iifname link1 ct mark set 7; }
            chain out { type route hook output priority -150; meta mark set ct mark; }
        }",
    );
    let (ip, far) = (if lab.family == Family::V4 { "ip -4" } else { "ip -6" }, Subnet::Far);
    lab.balancer.run(&format!("{ip} rule add fwmark 7 table 7"));
    lab.balancer.run(&format!(
        "ip route add {} via {} table 7",
        far.prefix(lab.family, 0),
        second.far
    ));

    assert_replies_and_resets_arrive(lab, second.near, &client);
}

/// As with VRRP, the routers forward from their own MAC addresses, and answer at a shared one.
fn one_of_two_routers_with_a_virtual_address_dies(lab: &Lab) {
    lab.expect_carrier(Carrier::XdpAndTc("one backend is local"));
    let client = lab.add_host("away", Subnet::Far, 15);
    let [first, second] = [251, 252].map(|number| lab.add_numbered_router(number));
    let (near, far) = (Subnet::Near.prefix(lab.family, 0), Subnet::Far.prefix(lab.family, 0));
    let become_active = |router: &Host, number| {
        router.run(
            "ip link add vrrp link eth0 up address 00:00:5e:00:01:01 type macvlan mode bridge",
        );
        router.run(&format!("ip address add {} dev vrrp noprefixroute", lab.address(254)));
        let gateway = Subnet::Far.address(lab.family, number);
        client.run(&format!("ip route replace {near} via {gateway}"));
    };
    become_active(&first, 251);
    let gateway = lab.address(254);
    lab.balancer.run(&format!("ip neighbour add {gateway} lladdr 00:00:5e:00:01:01 dev eth0"));
    lab.balancer.run(&format!("ip route add {far} via {gateway}"));

    let site = Site::start(lab, lab.address(1), "");
    let watches = site.connect(&client);
    lab.assert_fast_path_carries(&site.agent, || {
        (0..50).for_each(|_| watches[0].assert_converses());
    });
    lab.silence(&first);
    become_active(&second, 252);
    watches.iter().for_each(testbed::Exchange::assert_converses);
}

fn a_backend_answers_by_another_uplink(lab: &Lab) {
    lab.expect_carrier(Carrier::SomeXdp("the other uplink has only tc"));
    let [backend] = lab.add_backends();
    let other = lab.add_cable(1, &backend.host, Medium::Ethernet);
    let agent = lab.balance(std::slice::from_ref(&backend), "");
    let stream = lab.client.connect(lab.frontend());
    backend.host.run(&format!("ip route add {} via {}", lab.address(1), other.near));
    stream.assert_echoes(MIB);
    lab.client.connect(lab.frontend()).assert_echoes(MIB);
    assert_eq!(agent.status()["transit_interfaces"], serde_json::json!([other.name]));

    // An open connection may move there, but no new one gets in.
    backend.host.run(&format!("ip route del {}", lab.address(1)));
    let moved = backend.host.connect(lab.frontend());
    backend.host.run(&format!("ip route add {} via {}", lab.address(1), other.near));
    moved.assert_echoes(MIB / 4);
    backend.host.assert_refused(lab.frontend());
}

fn an_unprobed_backend_changes_its_mac_address(lab: &Lab) {
    lab.expect_carrier(Carrier::SomeXdp(
        "tc carries the packets while the neighbour is looked for",
    ));
    let family = if lab.family == Family::V4 { "ipv4" } else { "ipv6" };
    for (timer, value) in [
        ("base_reachable_time_ms", "1000"),
        ("delay_first_probe_time", "1"),
        ("retrans_time_ms", "100"),
    ] {
        lab.balancer.sysctl(&format!("{family}/neigh/eth0/{timer}"), value);
    }
    let backends = lab.add_backends::<1>();
    let (agent, host) = (lab.balance(&backends, UNPROBED), &backends[0].host);
    // It never asks for our address, which would tell us its own.
    let own = format!("ip neighbour replace {} lladdr 02:00:00:00:00:01 dev eth0", lab.address(1));
    host.run(&own);
    let stream = lab.client.connect(lab.frontend());
    wait_until("the agent has written the neighbour", || {
        let before = agent.counter("packets/fast_path");
        stream.assert_echoes(1);
        agent.counter("packets/fast_path") >= before + 2
    });
    host.run("ip link set eth0 address 02:00:00:00:09:09");
    host.run(&own);
    stream.assert_echoes(MIB);
}

fn a_client_without_a_route_back_is_answered_the_way_it_came(lab: &Lab) {
    let client = lab.add_host("away", Subnet::Far, 15);
    lab.add_router(&[&client]);
    lab.balancer.run(&format!("ip route del {}", Subnet::Far.prefix(lab.family, 0)));
    let site = Site::start(lab, lab.address(1), "");
    let (frontend, listener) = &site.services[0];
    let watch = client.exchange(*frontend, listener);
    change_another_route(lab);
    (0..20).for_each(|_| watch.assert_converses());
}
