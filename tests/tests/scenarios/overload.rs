//! Floods, and heavy use while the agent is away.

use std::{
    fs,
    io::{self, Read as _},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    thread,
    time::Duration,
};

use nix::sys::signal::Signal;
use socket2::SockRef;
use testbed::{
    Deadline, Flood, Lab, MIB,
    Stray::{Ack, Rst, Syn},
    Stream, Subnet, TIMEOUT, stretched, wait_until,
};

use crate::{any_lab, pins};

/// Real clients connect all through a flood. Returns how many did, and how many of them repeated a SYN.
fn connect_during(lab: &Lab, flood: impl FnOnce() + Send, held: &[Stream]) -> (usize, u64) {
    let (mut count, repeated) = (0, lab.client.statistic("TcpExtTCPSynRetrans"));
    thread::scope(|scope| {
        let sender = scope.spawn(flood);
        while !sender.is_finished() {
            // The others stay idle throughout, like watches.
            held[count % 6].assert_echoes(1000);
            lab.client.connect(lab.frontend()).close();
            count += 1;
        }
    });
    (count, lab.client.statistic("TcpExtTCPSynRetrans") - repeated)
}

#[test]
fn a_syn_flood_takes_no_connection_and_no_memory_and_keeps_nobody_out() {
    let lab = crate::heavy_lab();
    let agent = lab.balance(&lab.add_backends::<3>(), "");
    let (held, newcomer) =
        (lab.client.connect_many(lab.frontend(), 60), lab.add_host("new", Subnet::Near, 20));
    let flood = Flood::new(&lab, &[[Syn; 10].as_slice(), &[Ack, Rst]].concat(), 1);
    let memory = pins::map_memory(&lab);

    let has_arrived = || agent.counter("dropped/challenged") > 200_000;
    let send = || {
        thread::scope(|scope| {
            scope.spawn(|| {
                wait_until("the flood is noticed", || agent.counter("dropped/challenged") > 0);
                newcomer.connect(lab.frontend()).close();
            });
            // 50,000 SYNs a second for 10 s, and the strays among them.
            flood.send(600_000, 60_000);
        });
        // A loaded machine loses frames before XDP sees them.
        for _ in (0..20).take_while(|_| !has_arrived()) {
            flood.send(60_000, 60_000);
        }
    };
    let (count, repeated) = connect_during(&lab, send, &held);
    println!("{count} connects, {repeated} repeated SYNs");

    assert!(has_arrived(), "the flood did not arrive");
    assert_eq!(pins::map_memory(&lab), memory);
    agent.assert_none_was_reset(&held);
    agent.await_connections(60);
    assert!(!agent.warns_of("get through"));
}

#[test]
fn a_displaced_handshake_leaves_no_half_open_socket() {
    let lab = crate::heavy_lab();
    let backends = lab.add_backends::<1>();
    // Or the host's stack would answer the backend's repeated SYN-ACKs.
    lab.balancer.add_rules(
        "table inet t { chain c { type filter hook input priority 0; tcp dport < 29936 drop; }; }",
    );
    let agent = lab.balance(&backends, "");
    let held = lab.client.connect_many(lab.frontend(), 6);
    let mut flood = Flood::new(&lab, &[Syn], 1);
    flood.stutter();
    // Round the ring of handshakes twice, and round the NAT ports once.
    connect_during(&lab, || flood.send(70_000, 10_000), &held);
    assert!(backends[0].host.statistic("TcpExtEmbryonicRsts") >= 100, "no socket was cleared");
    // A RST is sent once, and a busy machine may lose one.
    let retried = agent.counter("packets/retried");
    assert!(retried < 5, "{retried} NAT ports met a half-open socket");
}

#[test]
fn half_a_million_connections_need_no_agent() {
    const COUNT: u64 = 500_000;
    /// Far more than a slow machine needs.
    const TOTAL_TIMEOUT: Duration = Duration::from_mins(10);

    let lab = crate::heavy_lab();
    let backend = SocketAddr::new(lab.address(11), 6443);
    let host = lab.add_host("b1", Subnet::Near, 11);
    // The NAT ports go round every few seconds. A SYN that meets TIME_WAIT may be repeated, which
    // takes milliseconds, so only a few hundred are to meet it.
    host.sysctl("ipv4/tcp_max_tw_buckets", "32");
    let timeout = stretched(TIMEOUT);
    let listener = host.inside(|| TcpListener::bind(backend)).unwrap();
    SockRef::from(&listener).set_read_timeout(Some(timeout)).unwrap();
    // XDP needs the backend's MAC address, which only an agent can give it.
    lab.balancer.inside(|| TcpStream::connect(backend)).and_then(|_| listener.accept()).unwrap();
    let config = lab.config(lab.frontend(), &[backend], "health: {kind: none}");
    lab.start(&config).process.stop(Signal::SIGKILL);

    // One thread plays both ends, which spares each connection several context switches.
    let one_connection = || -> io::Result<()> {
        let mut client = TcpStream::connect_timeout(&lab.frontend(), timeout)?;
        let (mut server, _) = listener.accept()?;
        server.shutdown(Shutdown::Write)?;
        client.set_read_timeout(Some(timeout))?;
        client.read_to_end(&mut Vec::new())?;
        drop(client);
        server.read_to_end(&mut Vec::new()).map(drop)
    };
    let deadline = Deadline::after(TOTAL_TIMEOUT);
    lab.client.inside(|| {
        for number in 0..COUNT {
            one_connection().unwrap_or_else(|error| panic!("connection {number} failed: {error}"));
            assert!(!deadline.has_passed(), "gave up after {number} connections");
        }
    });

    let agent = lab.start(&config);
    agent.await_connections(0);
    assert_eq!(agent.each_backend("connections_total"), [COUNT]);
}

#[test]
fn restarts_of_the_agent_break_no_connection_and_fail_no_connect() {
    let lab = any_lab();
    let mut agent = lab.balance(&lab.add_backends::<3>(), "");
    let config = fs::read_to_string(lab.sandbox.path("apilb.yaml")).unwrap();
    let held = [(); 3].map(|()| lab.client.connect(lab.frontend()));

    let mut made = 3;
    thread::scope(|scope| {
        let restarts = scope.spawn(|| {
            for signal in [Signal::SIGKILL, Signal::SIGTERM].repeat(4) {
                agent.process.stop(signal);
                agent = lab.start(&config);
            }
        });
        while !restarts.is_finished() {
            made += lab.client.spread(lab.frontend(), 20).values().sum::<usize>();
            held[made % held.len()].assert_echoes(MIB / 16);
        }
    });

    for stream in &held {
        stream.assert_echoes(MIB);
    }
    agent.await_connections(3);
    assert_eq!(agent.each_backend("connections_total").iter().sum::<u64>(), made as u64);
}
