//! Several active nodes behind a router, with the real BIRD and the files that we ship.

use std::{
    io::{ErrorKind, Read as _, Write as _},
    net::SocketAddr,
    process::Command,
};

use nix::sys::signal::Signal;
use testbed::{Agent, DEPLOY, Host, Lab, MIB, Process, Stream, Subnet, wait_until};

const ROUTER: &str = "
    protocol device {}
    protocol kernel { merge paths; ipv4 { export all; }; }
    template bgp node { local as 64496; passive; error wait time 1, 1; ipv4 { import all; export none; }; }
    protocol bgp from node { neighbor 192.0.2.1 as 64497; }
    protocol bgp from node { neighbor 192.0.2.2 as 64497; }
    protocol bgp from node { neighbor 192.0.2.3 as 64497; }";

/// Returns its control socket.
fn bird(lab: &Lab, host: &Host, config: &str) -> String {
    let socket = lab.sandbox.path(&format!("{}.ctl", host.name)).display().to_string();
    host.spawn(Command::new("bird").args(["-f", "-c", config, "-s", &socket]));
    socket
}

fn start_node(lab: &Lab, host: &Host, config: &str) -> (Agent, Process) {
    let socket = bird(lab, host, &format!("{DEPLOY}/bird/bird.conf"));
    let announcer = host.spawn(
        host.command_with_apilb(&format!("{DEPLOY}/bird/apilb-announce")).args(["-s", &socket]),
    );
    (lab.start_on(host, config), announcer)
}

/// Each either goes on whole, or is reset by its next segment. Returns the former.
fn survivors(streams: Vec<Stream>) -> Vec<Stream> {
    let lives = |stream: &Stream| {
        match stream.io().write_all(b"x").and_then(|()| stream.io().read_exact(&mut [0])) {
            Ok(()) => stream.assert_echoes(MIB / 64),
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::ConnectionReset);
                return false;
            }
        }
        true
    };
    streams.into_iter().filter(lives).collect()
}

#[test]
fn nodes_join_and_withdraw_under_connections() {
    let lab = crate::any_lab();
    let hosts = [
        lab.balancer.clone(),
        lab.add_host("lb2", Subnet::Near, 2),
        lab.add_host("lb3", Subnet::Near, 3),
    ];
    let (client, backends) = (lab.add_host("away", Subnet::Far, 15), lab.add_backends::<2>());
    let (router, frontend) = (
        lab.add_router(&[&client]),
        SocketAddr::new(Subnet::Routed.address(lab.family, 100), 6443),
    );
    // By addresses and ports, and not by a socket's own hash, which a veth carries along.
    router.sysctl("ipv4/fib_multipath_hash_policy", "3");
    router.sysctl("ipv4/fib_multipath_hash_fields", "0x37");
    client.run(&format!("ip route add {} via 198.51.100.254", frontend.ip()));
    bird(&lab, &router, &lab.sandbox.write("router.conf", ROUTER));
    let await_paths = |count| {
        wait_until(&format!("the router has {count} paths"), || {
            router.run(&format!("ip route show {}", frontend.ip())).matches("via ").count() == count
        });
    };
    let config = lab.config(frontend, &backends.each_ref().map(|backend| backend.address), "");
    let (_first, (mut second, _)) =
        (start_node(&lab, &hosts[0], &config), start_node(&lab, &hosts[1], &config));
    await_paths(2);
    let connect = || (0..90).map(|_| client.connect(frontend)).collect::<Vec<_>>();
    let nodes_of = |streams: &[Stream]| {
        [1, 2, 3].map(|number| streams.iter().any(|it| it.seen_as.ip() == lab.address(number)))
    };
    // The router says which node a connection goes to now.
    let stays = |stream: &Stream| {
        let from = stream.socket.local_addr().unwrap();
        let flow = format!(
            "{} from {} iif eth1 ipproto tcp sport {} dport 6443",
            frontend.ip(),
            from.ip(),
            from.port()
        );
        router
            .run(&format!("ip route get {flow}"))
            .contains(&format!("via {} ", stream.seen_as.ip()))
    };
    let assert_only_the_moved_end = |streams: Vec<Stream>| {
        let (staying, moved): (Vec<_>, Vec<_>) = streams.into_iter().partition(stays);
        let count = staying.len();
        assert!(count > 0 && !moved.is_empty());
        assert_eq!((survivors(staying).len(), survivors(moved).len()), (count, 0));
    };

    let streams = connect();
    assert_eq!(nodes_of(&streams), [true, true, false]);
    let _third = start_node(&lab, &hosts[2], &config);
    await_paths(3);
    assert_only_the_moved_end(streams);

    let streams = connect();
    assert_eq!(nodes_of(&streams), [true; 3]);
    second.process.stop(Signal::SIGKILL);
    await_paths(2);
    assert_only_the_moved_end(streams);
}
