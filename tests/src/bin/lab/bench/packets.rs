//! What one packet costs the XDP program, by `BPF_PROG_TEST_RUN`.

use std::{fmt, io, net::SocketAddr};

use socket2::{Domain, SockRef, Socket, Type};
use testbed::{Agent, Family, Host, Lab, Subnet, TIMEOUT, Wire, XDP_PASS, XDP_REDIRECT, XDP_TX};

use super::{
    Options,
    balancer::Balancer,
    capture,
    estimate::Bound::AtMost,
    figures::{Findings, Table, interleave, named},
    path::{HTTP, Hook, SERVER},
    rig::{self, Rig},
    segment::{CLIENT_ADDRESSES, Segment, client, mac},
    stopwatch::{Ring, Stopwatch},
};

const MANY: u32 = 100_000;
const REPEAT: u32 = 200_000;
/// A ring is run through at least this often, so that its first pass, with cold caches, weighs little.
const MIN_PASSES: u32 = 5;
/// New handshakes in one measurement: several times what the table keeps.
const SYNS: u32 = 50_000;

// The services' ports.
const ESTABLISHED: u16 = 6443;
const ESTABLISHED_V6: u16 = 6444;
const FAR_BACKEND: u16 = 6445;
const FEW_BACKENDS: u16 = 3;
const MANY_BACKENDS: u16 = 256;

/// The number of the entry node for direct return.
const ENTRY: u8 = 21;
/// Its server accepts nothing, so every connection must fit the queue.
const BACKLOG: i32 = 4096;

const BARE: &str = "bare `XDP_PASS`";
const V4: &str = "established, IPv4";
const V6: &str = "established, IPv6";
const TWO_INTERFACES: &str = "established, IPv4, two interfaces";
const DIRECT: &str = "established, IPv4, direct return";
const THOUSAND: &str = "established, IPv4, 1,000 connections";
const CROWD: &str = "established, IPv4, 100,000 connections";
const FOREIGN: &str = "not ours";
const FOREIGN_WRAPPED: &str = "not ours, through the wrapper";
const SYN: &str = "SYN, 3 backends";
const SYN_MANY: &str = "SYN, 256 backends";
const SYN_DIRECT: &str = "SYN, direct return";

/// What is compared, at most how many times the one may be the other, and the two cases.
const TARGETS: [(&str, f64, &str, &str); 9] = [
    ("Established packet, IPv4, times a bare `XDP_PASS`", 4.0, V4, BARE),
    ("Established packet, IPv6, times a bare `XDP_PASS`", 4.0, V6, BARE),
    ("Established packet, two interfaces, times a bare `XDP_PASS`", 4.0, TWO_INTERFACES, BARE),
    ("Established packet, direct return, times a bare `XDP_PASS`", 4.0, DIRECT, BARE),
    ("The same over 100,000 connections, times one", 3.0, CROWD, V4),
    ("A packet that is not ours, times a bare `XDP_PASS`", 2.0, FOREIGN, BARE),
    ("A SYN with NAT, times a bare `XDP_PASS`", 25.0, SYN, BARE),
    ("A SYN with direct return, times a bare `XDP_PASS`", 15.0, SYN_DIRECT, BARE),
    ("Connection set-up with 256 backends, times that with 3", 1.5, SYN_MANY, SYN),
];

enum Work {
    Bare,
    /// A frame that stays as it is needs no wrapper.
    Foreign,
    /// A ring for each interface that frames come in on. The time is the mean.
    Rings(Vec<Ring>),
    /// SYNs to this frontend.
    SetUp(SocketAddr),
}

struct Case<'a>(&'static str, &'a Bench<'a>, Work);

impl fmt::Display for Case<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.0)
    }
}

/// One agent. Its methods must run inside its host.
struct Bench<'a> {
    host: &'a Host,
    agent: &'a Agent,
    /// The host's number.
    number: u8,
    rig: Rig,
    stopwatch: Stopwatch,
}

pub(super) fn run(options: &Options, findings: &mut Findings) {
    let [nat_lab, direct_lab] = [(); 2].map(|()| Lab::new(Wire::Xdp, Family::V4));
    let agent = start_nat(&nat_lab);
    let server = direct_lab.add_host("server", Subnet::Near, SERVER);
    let backend = SocketAddr::new(direct_lab.address(SERVER), HTTP);
    let listener = server.listen(backend);
    SockRef::from(&listener).listen(BACKLOG).expect("cannot lengthen the accept queue");
    let entry = Balancer::direct(&direct_lab, ENTRY, Hook::Xdp, (&server, backend.ip()), &[HTTP]);
    let vip = SocketAddr::new(entry.address, HTTP);
    let _known = introduce_clients(&direct_lab, &server, vip);
    let (_connection, syn_ack) = capture::connect(&direct_lab.client, vip);
    assert!(syn_ack.from_mac == mac(SERVER), "the SYN-ACK did not come straight from the server");
    let ack = Segment { to_mac: mac(ENTRY), ..syn_ack.answer() };

    // One thread takes all the turns, and moves from host to host.
    let [rows] = nat_lab.balancer.inside(|| {
        let nat = Bench::new(&nat_lab.balancer, &agent, rig::BALANCER);
        let mut cases = nat.nat_cases();
        let direct = Bench::new(&entry.host, &entry.agent, ENTRY);
        cases.push(Case(DIRECT, &direct, Work::Rings(vec![direct.ring(&[ack.bytes()], XDP_TX)])));
        cases.push(Case(SYN_DIRECT, &direct, Work::SetUp(vip)));
        // This also fills the tables of handshakes, so that every measured SYN displaces one.
        for case in &cases {
            case.measure();
        }
        interleave(options.rounds_over(2), &cases, |case| [case.measure()])
    });

    let row = |name| named(&rows, name).expect("there is a row for each case");
    for (what, most, case, baseline) in TARGETS {
        findings.target(what, AtMost(most), row(case).over(row(baseline)));
    }
    findings.tables.push(Table::new("One packet", "ns", rows.clone()).against([row(BARE)]));
}

fn start_nat(lab: &Lab) -> Agent {
    lab.add_second_interface();
    rig::invent_backends(lab);
    let far = rig::invent_far_backend(lab);
    let services = [
        rig::service(Family::V4, ESTABLISHED, 7000..7008),
        rig::service(Family::V6, ESTABLISHED_V6, 7000..7003),
        rig::service_on(far, FAR_BACKEND, 7000..7003),
        rig::service(Family::V4, FEW_BACKENDS, 8000..8000 + FEW_BACKENDS),
        rig::service(Family::V4, MANY_BACKENDS, 9000..9000 + MANY_BACKENDS),
    ];
    lab.start(&format!("max-connections: 131072\n{}", lab.config_of(&services.join(", "))))
}

/// Connects from each address of the invented clients. apilb would take SYNs from unknown addresses
/// at this rate for a flood. With NAT, the established cases make them known.
fn introduce_clients(lab: &Lab, server: &Host, frontend: SocketAddr) -> Vec<Socket> {
    let clients = Subnet::Routed.prefix(Family::V4, 0);
    lab.client.run(&format!("ip route add local {clients} dev lo"));
    server.run(&format!("ip route add {clients} via {}", lab.client_address()));
    let connect = |number| {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.bind(&SocketAddr::new(client(Family::V4, number).ip(), 0).into())?;
        socket.connect_timeout(&frontend.into(), TIMEOUT).map(|()| socket)
    };
    let sockets: io::Result<_> = lab.client.inside(|| (0..CLIENT_ADDRESSES).map(connect).collect());
    sockets.expect("an invented client cannot connect")
}

impl Case<'_> {
    /// Nanoseconds for each packet. It moves the calling thread to the agent's host.
    fn measure(&self) -> f64 {
        let Self(name, bench, work) = self;
        let Bench { host, rig, stopwatch, .. } = bench;
        let is_direct = [DIRECT, SYN_DIRECT].contains(name);
        let time = |ring: &Ring, count| {
            let hits = if ring.action == XDP_PASS { 0 } else { count };
            bench.counted(hits, is_direct, || stopwatch.time(ring, count))
        };
        host.enter();
        match work {
            Work::Bare => stopwatch.time_bare(REPEAT),
            Work::Foreign => {
                bench.counted(0, false, || stopwatch.time_foreign(&rig.program, REPEAT))
            }
            Work::Rings(rings) => {
                let each = |ring: &Ring| time(ring, REPEAT.max(MIN_PASSES * ring.length));
                rings.iter().map(each).reduce(f64::midpoint).expect("there is a ring or two")
            }
            Work::SetUp(frontend) => {
                let syn = |_| rig.syn_to(*frontend, bench.number).bytes();
                time(&bench.ring(&(0..SYNS).map(syn).collect::<Vec<_>>(), XDP_TX), SYNS)
            }
        }
    }
}

impl<'a> Bench<'a> {
    /// Moves the calling thread to `host`.
    fn new(host: &'a Host, agent: &'a Agent, number: u8) -> Self {
        host.enter();
        let rig = Rig::new(agent);
        Self { host, agent, number, stopwatch: Stopwatch::new(&rig), rig }
    }

    fn nat_cases(&'a self) -> Vec<Case<'a>> {
        let established = |family, port, count| {
            Work::Rings(vec![self.ring(&self.rig.established_frames(family, port, count), XDP_TX)])
        };
        let crossing = self.rig.connect(Family::V4, FAR_BACKEND).map(|ack| {
            let ring = self.ring(&[ack.bytes()], XDP_REDIRECT);
            ring.arriving_on(self.rig.interface_for(&ack))
        });
        let foreign = [self.stopwatch.foreign_frame().to_vec()];
        let set_up = |port| Work::SetUp(rig::frontend(Family::V4, port));
        let cases = [
            (BARE, Work::Bare),
            (V4, established(Family::V4, ESTABLISHED, 1)),
            (V6, established(Family::V6, ESTABLISHED_V6, 1)),
            (TWO_INTERFACES, Work::Rings(crossing.into())),
            (THOUSAND, established(Family::V4, ESTABLISHED, 1000)),
            (CROWD, established(Family::V4, ESTABLISHED, MANY)),
            (FOREIGN, Work::Foreign),
            (FOREIGN_WRAPPED, Work::Rings(vec![self.ring(&foreign, XDP_PASS)])),
            (SYN, set_up(FEW_BACKENDS)),
            (SYN_MANY, set_up(MANY_BACKENDS)),
        ];
        self.agent.await_connections(u64::from(MANY) + 1003);
        cases.map(|(name, work)| Case(name, self, work)).into()
    }

    fn ring(&self, frames: &[Vec<u8>], action: i32) -> Ring {
        self.stopwatch.ring(&self.rig.program, frames, action)
    }

    /// Voids the measure unless XDP forwarded exactly this many packets during `work`, in that mode.
    fn counted(&self, expected: u32, is_direct: bool, work: impl FnOnce() -> f64) -> f64 {
        let read = || {
            let packets = &self.agent.status()["packets"];
            ["xdp", "direct"].map(|path| packets[path].as_u64().unwrap_or_default())
        };
        let before = read();
        let result = work();
        let after = read();
        let [hits, direct] = [0, 1].map(|index| after[index] - before[index]);
        assert!(
            [hits, direct] == [expected, if is_direct { expected } else { 0 }].map(u64::from),
            "XDP forwarded {hits} of {expected} packets, and {direct} by direct return"
        );
        result
    }
}
