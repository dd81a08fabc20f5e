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
    Deadline, Flood, MIB,
    Stray::{Ack, Rst, Syn},
    Stream, Subnet, TIMEOUT, stretched,
};

use crate::{any_lab, pins};

#[test]
fn a_syn_flood_takes_no_connection_and_no_memory() {
    let lab = crate::heavy_lab();
    let agent = lab.balance(&lab.add_backends::<3>(), "");
    let held: Vec<_> = (0..60).map(|_| lab.client.connect(lab.frontend())).collect();
    // Some stay idle throughout, like watches.
    let busy = &held[..6];
    let flood = Flood::new(&lab, &[[Syn; 10].as_slice(), &[Ack, Rst]].concat(), 1);
    let memory = pins::map_memory(&lab);

    let has_arrived = || agent.counter("packets/xdp") > 500_000;
    let (mut tried, mut failed) = (0, Vec::new());
    thread::scope(|scope| {
        // 50,000 SYNs a second for 10 s, and the strays among them.
        let sender = scope.spawn(|| {
            flood.send(600_000, 60_000);
            // A loaded machine loses frames before XDP sees them.
            for _ in (0..20).take_while(|_| !has_arrived()) {
                flood.send(60_000, 60_000);
            }
        });
        while !sender.is_finished() {
            busy[tried % busy.len()].assert_echoes(1000);
            let opened = lab.client.inside(|| Stream::open(None, lab.frontend(), TIMEOUT));
            failed.extend(opened.map(Stream::close).err());
            tried += 1;
        }
    });

    assert!(100 * failed.len() <= tried, "of {tried} connects: {failed:?}");
    assert!(has_arrived(), "the flood did not arrive");
    assert_eq!(pins::map_memory(&lab), memory);
    for stream in &held {
        stream.assert_echoes(1000);
    }
    agent.await_connections(60);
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
